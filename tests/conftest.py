import os
from pathlib import Path

import pytest
import torch

from calibnet import Pinhole, Rig
from calibnet.cli.main import main
from calibnet.recordings import rig_folder
from calibnet.simulation.recordings import mounted, simulate

os.environ["WANDB_MODE"] = "offline"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path_factory, monkeypatch, data_root):
    """Default outputs never land in the checkout."""
    directory = tmp_path_factory.mktemp("cwd")
    monkeypatch.chdir(directory)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(directory))


@pytest.fixture(scope="session")
def data_root():
    return Path(os.environ["CALIBNET_DATA"]).resolve() if os.environ.get("CALIBNET_DATA") else None


@pytest.fixture
def data(data_root):
    return data_root or pytest.skip("CALIBNET_DATA is not set")


@pytest.fixture(scope="session")
def street():
    """Two small cameras in a simulated street; the rig is the truth."""
    lens = Pinhole(512, 224, 380.0, 380.0, 250.0, 105.0)
    cameras = {"front": mounted(lens, (0.3, 0, -0.2)), "left": mounted(lens, (0.1, 0.3, -0.2), 40)}
    return simulate(Rig(cameras), frames=10, seed=5)


@pytest.fixture(scope="session")
def street_directory(street, tmp_path_factory):
    directory = tmp_path_factory.mktemp("street") / "street"
    rig_folder.write_rig_folder(street, directory)
    return directory


@pytest.fixture
def cli(capsys):
    """Runs a command line, and returns its status and all that it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, "".join(capsys.readouterr())

    return run
