"""Class paths: in configs and in weights files, they name only code that the user has imported."""

import sys
from pathlib import Path

import pytest
import torch

import calibnet
from calibnet import InputError, Settings, bundled
from calibnet.matching import plugins
from calibnet.matching.weights import (
    load_configured_networks,
    load_matchers,
    load_networks,
    save_networks,
)

SOURCE = """
from pathlib import Path
from subprocess import Popen
import torch, calibnet

Path("imported").touch()

class Echo(torch.nn.Module):
    wide, label_sigma = False, (0.0, 0.0)

    def __init__(self, stride=50):
        super().__init__()
        self.stride, self.shift = stride, torch.nn.Parameter(torch.rand(2) / 100)
        self.one = torch.nn.Buffer(torch.ones(()), persistent=False)

    def match(self, view, camera_from_lidar):
        points, pose = view.scan.points[:: self.stride], camera_from_lidar.float()
        pixels, is_visible = view.lens.observe(points @ pose[:3, :3].T + pose[:3, 3])
        ones = self.one.expand(len(points))
        return calibnet.Matches(points, pixels + self.shift, ones, ones.long())[is_visible]
"""


@pytest.fixture(autouse=True)
def plugin_file(monkeypatch, use_temporary_directory):
    Path("my_matchers.py").write_text(SOURCE)
    monkeypatch.setattr(plugins, "_SOURCE_BY_MODULE", {})
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_matchers", None)


def test_a_config_names_a_class_only_with_the_plugin_flag(cli, street_directory):
    Path("mine.yaml").write_text("matcher: my_matchers.Echo\nmatcher_arguments: {stride: 77}")
    command = ["calibrate", street_directory, "--config=mine.yaml", "--frames=2", "--cameras=front"]
    status, text = cli(*command)
    assert (status, Path("imported").exists()) == (2, False)
    assert "--plugin" in text
    assert cli(*command, "--plugin", "my_matchers.py", "--procedure=paper")[0] in (0, 1)
    result = Path("calibration/result.json").read_text()
    assert '"my_matchers.Echo"' in result
    assert '"stride": 77' in result


@pytest.mark.parametrize(
    ("command", "content"),
    [
        ("calibrate", "plugin: my_matchers.py"),
        ("calibrate", "matcher: {class_path: my_matchers.Echo}"),
        ("calibrate", "matcher: a.B\nmatcher_arguments: {x: {class_path: my_matchers.Echo}}"),
        ("finetune", "trainer: {x: {class_path: my_matchers.Echo}}"),
        ("finetune", "model: {matcher_arguments: {x: {class_path: my_matchers.Echo}}}"),
    ],
)
def test_no_config_imports_a_module(cli, street_directory, command, content):
    Path("bad.yaml").write_text(content)
    option = "--recipe" if command == "finetune" else "--config"
    status, _ = cli(command, street_directory, option, "bad.yaml")
    assert (status, Path("imported").exists()) == (2, False)


def test_weights_restore_the_matcher_but_never_import_it():
    calibnet.import_plugin("my_matchers.py")
    settings = Settings(
        weights=("bundled",), matcher="my_matchers.Echo", matcher_arguments={"stride": 9}
    )
    networks = load_configured_networks(settings)
    assert len(networks) == len(load_networks([bundled.WEIGHTS])) + 1
    save_networks(networks, Path("mine.safetensors"))
    restored = load_matchers(Settings(weights=("mine.safetensors",), device="cpu"))[-1].matcher
    assert (restored.stride, float(restored.one)) == (9, 1)
    assert torch.equal(restored.shift, networks[-1].matcher.shift)

    plugins._SOURCE_BY_MODULE.clear()
    del sys.modules["my_matchers"]
    Path("imported").unlink()
    with pytest.raises(InputError, match="add --plugin"):
        load_networks(["mine.safetensors"])
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("class_path", "arguments", "message"),
    [
        ("my_matchers.Popen", {"args": "true"}, "defines no class"),
        ("my_matchers.Path", {}, "defines no class"),
        ("pathlib.Path", {}, "--plugin"),
        ("Echo", {}, "module.Class"),
        ("my_matchers.Echo", {"strid": 2}, "check matcher_arguments"),
    ],
)
def test_only_a_plugins_own_matcher_classes_are_constructed(class_path, arguments, message):
    calibnet.import_plugin("my_matchers")
    with pytest.raises(InputError, match=message):
        load_matchers(Settings(matcher=class_path, matcher_arguments=arguments))


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent.py", "no file"), ("absent", "cannot import"), ("json.py", "already named")],
)
def test_bad_plugins(source, message):
    Path("json.py").touch()
    with pytest.raises(InputError, match=message):
        calibnet.import_plugin(source)
