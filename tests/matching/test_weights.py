import os

import pytest
import torch

import calibnet
from calibnet import InputError, bundled
from calibnet.matching.protocol import View
from calibnet.matching.weights import load_networks
from tests.helpers import load_cascade, make_synthetic_state, write_checkpoint


def test_the_bundled_cascade_is_small_and_ends_narrow():
    assert bundled.WEIGHTS.stat().st_size < 10_000_000
    cascade = load_cascade()
    assert (cascade[0].is_wide, cascade[-1].is_wide) == (True, False)


def test_packing_keeps_every_network_and_its_settings(tmp_path):
    files = [write_checkpoint(tmp_path / "a.tar", "der", max_r=1, max_depth=100), bundled.WEIGHTS]
    calibnet.pack(files, tmp_path / "all.safetensors")
    packed = load_networks([tmp_path / "all.safetensors"])
    assert (packed[0].settings.wide, packed[0].settings.max_depth_m) == (False, 100)
    for before, after in zip(load_networks(files), packed, strict=True):
        assert before.settings == after.settings
        torch.testing.assert_close(before.state_dict(), after.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="new file"):
        calibnet.pack(files, tmp_path / "all.safetensors")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("cnet.conv2.bias", None, r"such as cnet\.conv2\.bias"),
        ("extra.weight", torch.zeros(1), r"such as extra\.weight"),
        ("cnet.conv2.bias", torch.zeros(3), "wrong shape"),
        ("cnet.conv2.bias", torch.full((256,), torch.nan), "NaN"),
        ("cnet.conv1.weight", None, "CMRNext's layout"),
    ],
)
def test_loading_is_strict(key, value, message, tmp_path):
    state = {k: v for k, v in (make_synthetic_state() | {key: value}).items() if v is not None}
    with pytest.raises(InputError, match=message):
        load_networks([write_checkpoint(tmp_path / "a.tar", state=state)])


def test_a_checkpoint_cannot_run_code(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"config": MakesDirectory()}, tmp_path / "a.tar")
    with pytest.raises(InputError, match="safe to load"):
        load_networks([tmp_path / "a.tar"])
    assert not (tmp_path / "ran").exists()


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(bundled.WEIGHTS.read_bytes()[:-100])
    with pytest.raises(InputError, match="whole file"):
        load_networks([tmp_path / "a.safetensors"])


@pytest.mark.parametrize("variant", ["nll", "der"])
def test_uncertainty_becomes_confidence_and_the_flow_can_be_negated(variant, street, tmp_path):
    lens = street.rig.cameras["front"].lens.crop(180, 60, 131, 129)
    view = View(7, street.load_image(0, "front")[:, 60:189, 180:311], street.frames[0].scan(), lens)
    pose, shifts = street.rig.require_calibrated_poses()["front"], []
    for negated in (False, True):
        path = write_checkpoint(tmp_path / "a.tar", variant, al_contrario=negated)
        [matcher] = load_cascade(weights=(str(path),), half_resolution=True)
        matches = matcher.match_view(view, pose)
        assert 0 < matches.confidence.min() < matches.confidence.max() <= 1
        assert set(matches.frame.tolist()) == {7}
        sources = lens.project(calibnet.geometry.poses.transform(pose, matches.points))[0]
        shifts.append(
            dict(zip(map(tuple, sources.round().tolist()), matches.pixels - sources, strict=True))
        )
    shared = shifts[0].keys() & shifts[1].keys()
    assert shared
    assert max((shifts[0][key] + shifts[1][key]).norm() for key in shared) < 1e-3
