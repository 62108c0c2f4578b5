"""The images decide between a calibration's raw and rectified lens."""

from dataclasses import replace
from pathlib import Path

import pytest

import calibnet
from benchmarks.bag_writing import open_bag_writer
from calibnet import DistortedPinhole, Settings
from tests.helpers import assert_near, perturb_rig, select_camera
from tests.recordings.small_bags import make_projection

BAG = Path("drive.bag")


def write_bag(recording, raw_lens, rectified_lens):
    """Write the front camera on `image_raw`, with a CameraInfo of these two lenses."""
    with open_bag_writer(BAG) as bag:
        links = [("lidar", "front_optical", recording.rig.require_poses()["front"].inverse())]
        bag.write("/tf_static", 0, bag.make_tf(links))
        projection = make_projection(rectified_lens)
        info = bag.make_camera_info(raw_lens, "front_optical", projection=projection)
        bag.write("/front/camera_info", 0, info)
        bag.write_frames(recording, range(len(recording.frames)))


@pytest.mark.parametrize(("focal_scale", "k1"), [(1.3, -0.37), (1.02, -0.08)])
def test_rectified_pixels_on_a_raw_topic_take_p(street, focal_scale, k1):
    lens = street.rig.cameras["front"].lens
    focal_px = focal_scale * lens.fx
    raw_lens = DistortedPinhole(
        512, 224, focal_px, focal_px, lens.cx, lens.cy, (k1, k1**2, 0, 0, 0)
    )
    write_bag(perturb_rig(select_camera(street, "front"), 0.1, 2), raw_lens, lens)
    check = calibnet.check(BAG, out="out", settings=Settings(frames=6))
    rig = calibnet.read_rig("out/rig.yaml")
    assert (rig.cameras["front"].lens, rig.cameras["front"].rectified) == (lens, True)
    assert any("rectified lens (P)" in text for text in check.calibration.cameras["front"].reasons)
    assert "other lens" in check.cameras["front"].reason
    assert_near(rig.require_poses(), street.rig.require_poses(), 0.05, 0.2)
    assert calibnet.open_recording(BAG, "out/rig.yaml").rig.cameras["front"].lens == lens


def test_a_stated_lens_that_fits_is_kept(street):
    lens = street.rig.cameras["front"].lens
    write_bag(select_camera(street, "front"), lens, replace(lens, fx=0.95 * lens.fx))
    result = calibnet.calibrate(BAG, settings=Settings(frames=6))
    assert (result.rig.cameras["front"].lens, result.rig.cameras["front"].rectified) == (
        lens,
        False,
    )
