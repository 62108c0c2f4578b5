import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

from calibnet import Camera, DistortedPinhole, InputError, Pinhole, Rig, read_rig
from calibnet.formats.rig_file import parse_rig
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry import poses

CLEAN = """\
version: 1
cameras:
  left:
    model: pinhole
    width: 1242
    height: 375
    intrinsics: [721.5, 721.5, 609.6, 172.9]
    distortion: []
    time_offset_s: 0.001
    camera_from_lidar: [[0, -1, 0, 0.1], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
"""


def test_any_rig_survives_writing_and_reading():
    rng = np.random.default_rng(0)
    lens = Pinhole(640, 480, 500.25, 501.0, 320.0, 240.0)
    names = ["00", "1e3", "no", "null", "a: b", "<script>", "vorne links ü", "#1"]
    cameras = {
        name: Camera(lens, poses.exp(torch.tensor(rng.normal(size=6))), 1e-5, 0.002, bool(i % 2))
        for i, name in enumerate(names)
    }
    reloaded = parse_rig(format_rig(Rig(cameras))).cameras
    assert list(reloaded) == names
    for name, camera in cameras.items():
        np.testing.assert_allclose(
            reloaded[name].camera_from_lidar, camera.camera_from_lidar, atol=1e-11
        )
        assert vars(reloaded[name]) | {"camera_from_lidar": 0} == vars(camera) | {
            "camera_from_lidar": 0
        }


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3").replace("721.5", '"721.5"'),
        CLEAN.replace("1242", "1242.0").replace("375", "0375"),
        CLEAN.replace("[]", "[0, 0, 0, 0, 0]").replace(", [0, 0, 0, 1]]", "]"),
        "---\n\n" + CLEAN.replace(" []", ""),
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "rig.yaml").write_bytes(text.encode())
    assert format_rig(read_rig(tmp_path / "rig.yaml")) == format_rig(parse_rig(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "version 2"),
        ("width", "widht", "widht"),
        ("721.5, 721.5, 609.6, 172.9", "0.58, 1.9, 0.49, 0.46", "in pixels"),
        ("609.6, 172.9", "1609.6, 672.9", "for this size"),
        ("721.5, 721.5", "721,5, 721,5", "at most 4"),
        ("721.5,", "nan,", "finite"),
        ("[]", "[-0.3, 0.1, 0]", "must be k1, k2, p1, p2"),
        ("[]", "[-90, 0, 0, 0]", "folds"),
        ("    height", "    position_m: [1, 0, 0]\n    height", "position_sigma_m"),
        ("pinhole", "mei", "xi, k1"),
        ("[0, -1, 0,", "[0, 1, 0,", "not a rotation"),
        ("0.1]", "350]", "metres"),
        ("[0, 0, 0, 1]", "[0.1, 0, 0, 1]", "transposed"),
        ("    height", "    width: 5\n    height", "only once"),
        ("pinhole", "!!python/object/apply:os.getcwd []", "not valid YAML"),
        (CLEAN, "", "mapping"),
        ("time_offset_s: 0.001", "readout_time_s: 25", "for 25 ms, write 0.025"),
        ("[721.5, 721.5, 609.6, 172.9]", "[fx, fy, cx, cy]", "or remove the key"),
        (
            "intrinsics: [721.5, 721.5, 609.6, 172.9]\n    distortion: []",
            "distortion: [-0.3, 0.1, 0, 0]",
            "distortion but no intrinsics",
        ),
        ("intrinsics: [721.5, 721.5, 609.6, 172.9]", "fixed: true", "needs the intrinsics"),
        ("distortion: []", "replaced_lens: {width: 64, height: 48}", "replaced_lens: it lacks"),
    ],
)
def test_mistakes_are_named(old, new, message):
    with pytest.raises(InputError, match=message):
        parse_rig(CLEAN.replace(old, new, 1))


@pytest.mark.parametrize("model", ["pinhole", "fisheye", "mei"])
@pytest.mark.parametrize("size", [(1242, 375), (1080, 1920), (16, 16384)])
def test_a_placeholder_lens_is_valid_and_is_never_written(model, size):
    entry = {"model": model, "width": size[0], "height": size[1]}
    rig = parse_rig(yaml.safe_dump({"cameras": {"left": entry}}))
    camera = rig.cameras["left"]
    pixels, is_visible = camera.lens.observe(torch.tensor([0.0, 0.0, 1.0]))
    assert (camera.has_intrinsics, bool(is_visible)) == (False, True)
    assert pixels.tolist() == [(side - 1) / 2 for side in size]
    assert yaml.safe_load(format_rig(rig))["cameras"]["left"] == entry


def test_the_replaced_lens_and_the_readout_time_are_stored():
    stated = parse_rig(CLEAN).cameras["left"]
    lens = DistortedPinhole(1242, 375, 730.0, 730.0, 609.6, 172.9, (0.02, 0.0, 0.0, 0.0))
    camera = replace(stated, lens=lens, replaced_lens=stated.lens, readout_time_s=-0.025)
    text = format_rig(Rig({"left": camera.with_verdict("good")}))
    reloaded = parse_rig(text).cameras["left"]
    assert (reloaded.lens, reloaded.replaced_lens) == (lens, stated.lens)
    assert (reloaded.readout_time_s, reloaded.verdict) == (-0.025, "good")
    for edited in (text.replace("-0.025", "0.025"), text.replace("readout_time_s", "#")):
        assert parse_rig(edited).cameras["left"].verdict == "guess"


def test_a_fixed_camera_that_failed_can_be_read_again():
    rig = parse_rig(CLEAN + "    fixed: true\n").with_verdicts({"left": "failed"})
    camera = parse_rig(format_rig(rig)).cameras["left"]
    assert (camera.verdict, camera.calibrated, camera.fixed) == ("failed", False, False)


def test_damaged_text_is_read_or_refused_but_never_crashes():
    rng, refused_count = random.Random(0), 0
    for _ in range(400):
        offset = rng.randrange(len(CLEAN))
        try:
            rig = parse_rig(
                CLEAN[:offset]
                + rng.choice("[]{}:,-#&*!\n\t e9.'")
                + CLEAN[offset + rng.randrange(3) :]
            )
        except InputError:
            refused_count += 1
        else:
            assert all(c.lens.fx > 0 for c in rig.cameras.values())
    assert 100 < refused_count < 400
