"""The frames that go with a result, for the report and for W&B."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.matching.cascade import apply_rolling_shutter
from calibnet.matching.protocol import View
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.view_builder import ViewBuilder, ViewsByCamera
from calibnet.recordings.recording import Recording, sample_evenly
from calibnet.results import MAX_PREVIEW_SIDE_PX, Calibration, Preview

FRAME_COUNT = 4
"""For each camera, with the reference LiDAR. A further LiDAR adds one."""
_CANDIDATE_COUNT = 5


def add_previews(
    calibration: Calibration,
    views: ViewsByCamera,
    views_by_lidar: Mapping[str, ViewsByCamera] | None = None,
    recording: Recording | None = None,
) -> Calibration:
    """Add previews from these views. A further LiDAR's views have points in its own frame.

    Frames that all cameras have are preferred, so that one cloud is coloured from all of them.
    The views' lags must include the time offsets of `calibration.guess`, and no others. A camera
    that is not in `views` takes its main frames from the LiDAR that has several of its views.
    `recording` is that of `views`, from which images that were shrunk for matching are read again.
    """
    camera_counts = Counter(view.frame for camera_views in views.values() for view in camera_views)
    previews: dict[str, list[Preview]] = {}
    for name, camera_views in views.items():
        shared_views = [view for view in camera_views if camera_counts[view.frame] == len(views)]
        candidates = shared_views if len(shared_views) >= FRAME_COUNT else camera_views
        selected_views = sample_evenly(candidates, FRAME_COUNT)
        if recording:
            selected_views = [_restore_image(view, recording, name) for view in selected_views]
        previews[name] = [_make_preview(view, calibration, name) for view in selected_views]
    lidar_poses, further_previews = calibration.rig.get_lidar_poses(), []
    for lidar, lidar_views in (views_by_lidar or {}).items():
        for name in lidar_views if lidar in lidar_poses else ():
            is_main = name not in previews and len(lidar_views[name]) > 1
            frames = [
                _make_preview(view, calibration, name, lidar)
                for view in sample_evenly(lidar_views[name], FRAME_COUNT if is_main else 1)
            ]
            if is_main:
                previews[name] = [_move_to_reference(frame, lidar_poses[lidar]) for frame in frames]
            else:
                further_previews.append((name, frames))
    calibration = _with_previews(calibration, previews)
    for name, frames in further_previews:
        previews[name] = previews.get(name, []) + frames
    return replace(calibration, preview_frames=previews)


def add_loaded_previews(calibration: Calibration, builder: ViewBuilder) -> Calibration:
    """Add previews for a procedure that keeps no views."""
    return _with_previews(calibration, _load_frames(builder, FRAME_COUNT))


def load_previews(builder: ViewBuilder) -> dict[str, Preview]:
    """Return each camera's middle frame, or another if that one is damaged."""
    return {name: frames[0] for name, frames in _load_frames(builder, 1).items() if frames}


def _load_frames(builder: ViewBuilder, count: int) -> dict[str, list[Preview]]:
    """Return at most `count` readable frames of each camera, as they were recorded."""
    recording, previews = builder.loader.recording, {}
    candidates = recording.sample_frames(_CANDIDATE_COUNT)
    for name, indices in recording.sample_frames(count).items():
        views: list[View] = []
        for index in dict.fromkeys([*indices, *candidates[name]]):
            if len(views) < count:
                views += builder.load_frame_views(index, [name]).values()
        previews[name] = [_convert_view(view) for view in sorted(views, key=lambda v: v.frame)]
    return previews


def _restore_image(view: View, recording: Recording, name: str) -> View:
    lens = recording.rig.cameras[name].lens
    scale = min(MAX_PREVIEW_SIDE_PX / max(lens.width, lens.height), 1)
    if view.image.shape[2] >= int(scale * lens.width):
        return view
    loader = FrameLoader(recording, max_focal_px=scale * lens.focal_px)
    return replace(view, image=loader.load_images(view.frame, [name]).get(name, view.image))


def _with_previews(
    calibration: Calibration, frames: Mapping[str, Sequence[Preview]]
) -> Calibration:
    middle_frames = {
        name: previews[len(previews) // 2] for name, previews in frames.items() if previews
    }
    return replace(calibration, previews=middle_frames, preview_frames=frames)


def _make_preview(
    view: View, calibration: Calibration, name: str, lidar: str | None = None
) -> Preview:
    """Return the view with its points as at the estimated time of each one's exposure."""
    guess, pose = calibration.guess, calibration.rig.cameras[name].camera_from_lidar
    change_s = _measure_change_s(
        calibration.cameras[name].time_offset_s, guess.cameras[name].time_offset_s
    )
    if lidar is not None:
        pose = calibration.rig.change_reference(lidar).cameras[name].camera_from_lidar
        change_s -= _measure_change_s(
            calibration.lidars[lidar].time_offset_s, guess.lidars[lidar].time_offset_s
        )
    exposure_from_scan = view.compute_exposure_from_scan(change_s)
    if pose is not None:
        view = apply_rolling_shutter(view, pose @ exposure_from_scan, change_s)
    points = poses.transform(exposure_from_scan, view.scan.points)
    return replace(_convert_view(view), points=points, lidar=lidar)


def _move_to_reference(preview: Preview, reference_from_lidar: Tensor) -> Preview:
    origin = torch.zeros(3) if preview.origin is None else preview.origin
    points = poses.transform(reference_from_lidar, torch.cat([origin[None], preview.points]))
    return replace(preview, points=points[1:], origin=points[0], lidar=None)


def _convert_view(view: View) -> Preview:
    return Preview(view.name, view.image, view.scan.points, view.scan.intensity, view.scan.origin)


def _measure_change_s(estimated_s: float | None, stated_s: float | None) -> float:
    return 0.0 if estimated_s is None else estimated_s - (stated_s or 0.0)
