"""Each cause is named on a case that was built for it, and no cause is named without one."""

from dataclasses import replace

import pytest
import torch

from calibnet import Settings
from calibnet.estimation.camera_fit import CameraFit
from calibnet.geometry import poses
from calibnet.preprocessing.image_exposure import describe_darkness
from calibnet.preprocessing.prepared_views import prepare_views
from calibnet.progress import ignore_progress
from calibnet.validation.input_diagnosis import diagnose_inputs
from tests.helpers import (
    MinimalMatcher,
    load_cascade,
    load_views,
    perturb_rig,
    replace_frames,
    select_camera,
)

SETTINGS = Settings(frames=5, motion="off")


@pytest.fixture(scope="module")
def cascade():
    return load_cascade()


@pytest.fixture
def front(street):
    return perturb_rig(select_camera(street, "front"), 0.2, 5)


def diagnose(recording, cascade, true_poses=None):
    """The cameras in `true_poses` get a fit with a consensus, and the others an empty one."""
    prepared, fits = prepare_views(recording, SETTINGS, ignore_progress), {}
    for name, [view, *_] in prepared.views.items():
        pose = recording.rig.get_poses().get(name, poses.inverse(poses.BODY_FROM_OPTICAL))
        fits[name] = CameraFit.without_matches(view.lens, pose)
        if (pose := (true_poses or {}).get(name)) is not None:
            fits[name] = CameraFit(view.lens, pose, MinimalMatcher(pose).match(view, pose), True)
    return diagnose_inputs(prepared, fits, cascade, SETTINGS, ignore_progress)


def change_images(recording, change, name="front"):
    def get_changes(index):
        images = recording.frames[index].images
        return {"images": images | {name: lambda: change(images[name]())}}

    return replace_frames(recording, get_changes)


def change_scans(recording, change):
    return replace_frames(recording, lambda i: {"scan": lambda: change(recording.frames[i].scan())})


def reorder_images(recording, get_source_index):
    frames = recording.frames
    return replace_frames(
        recording, lambda i: {"images": frames[get_source_index(i) % len(frames)].images}
    )


def negate_y(scan):
    return replace(scan, points=scan.points * torch.tensor([1, -1, 1]))


def keep_every_tenth_beam(scan):
    elevations_deg = (scan.points[:, 2] / scan.points.norm(dim=1)).asin().rad2deg()
    return scan[((elevations_deg + 22) / (34 / 63)).round() % 10 == 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda image: torch.full_like(image, 16), "blank, at grey level 16 of 255"),
        (lambda image: image // 64 + 4 * (image % 2), "dark, with a median grey level of"),
        (lambda image: (image.float() * 7).clamp_max(255).byte(), "overexposed"),
    ],
    ids=["blank", "dark", "overexposed"],
)
def test_poor_exposure_is_named(front, cascade, change, message):
    assert message in diagnose(change_images(front, change), cascade)["front"]


def test_darkness_is_not_named_for_daylight_or_a_black_border(front):
    [view] = load_views(front, {"front": [0]})["front"]
    is_inside = (view.lens.make_pixel_grid() - torch.tensor([256, 112])).norm(dim=-1) < 140
    assert describe_darkness([view.image]) is None
    assert describe_darkness([view.image * is_inside]) is None
    assert "dark" in describe_darkness([view.image // 10])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scan: scan[scan.points[:, 0] < 0], "only 0 points of a scan are in its view"),
        (keep_every_tenth_beam, "beams 5.4° apart"),
    ],
    ids=["coverage", "beam gap"],
)
def test_sparse_scans_are_named(front, cascade, change, message):
    assert message in diagnose(change_scans(front, change), cascade)["front"]


def test_mirrored_images_are_told_by_another_camera(street, cascade):
    recording = change_images(street, lambda image: image.flip(2), "left")
    messages = diagnose(recording, cascade, {"front": street.rig.get_poses()["front"]})
    assert list(messages) == ["left"]
    assert messages["left"].startswith("its images are mirrored: ")


def test_mirrored_points_are_told_by_all_cameras(street, cascade):
    messages = diagnose(change_scans(street, negate_y), cascade)
    assert [text.startswith("the points are mirrored") for text in messages.values()] == [True] * 2


def test_one_camera_without_a_guess_names_both_mirrors(front, cascade):
    recording = change_scans(front.with_rig(front.rig.with_poses({"front": None})), negate_y)
    assert "images are mirrored, or the points are" in diagnose(recording, cascade)["front"]


@pytest.mark.parametrize(
    ("offset", "message"), [(-1, "pair image i with scan i - 1"), (2, "with scan i + 2")]
)
def test_a_pairing_offset_is_named(front, cascade, offset, message):
    assert message in diagnose(reorder_images(front, lambda i: i + offset), cascade)["front"]


def test_shuffled_images_have_no_diagnosis(front, cascade):
    assert diagnose(reorder_images(front, lambda i: i + 5), cascade) == {}


def test_a_wrong_lens_has_no_diagnosis(front, cascade):
    camera = front.rig.cameras["front"]
    camera = replace(camera, lens=replace(camera.lens, fx=600.0, fy=600.0))
    assert diagnose(front.with_rig(replace(front.rig, cameras={"front": camera})), cascade) == {}
