"""Patches that one camera tracks from a keyframe to a neighbouring frame, with LiDAR depth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from calibnet.estimation.camera_fit import CameraFit
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.moving_mask import find_static_points
from calibnet.matching.protocol import View
from calibnet.matching.stereo.patches import TrackedPatches, match_patches
from calibnet.motion.odometry import SHORT_SCAN_INTERVAL_S
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.recordings.recording import sample_evenly

_MAX_PAIR_COUNT, _MIN_PAIR_COUNT = 20, 8
_MIN_PATCH_COUNT = 25
_MIN_BASELINE_M = 0.3


@dataclass(frozen=True)
class ImageTracks:
    """Between two images of one camera. Both views have the keyframe's scan and motion."""

    first: View
    second: View
    patches: TrackedPatches


def track_images(
    views: Sequence[View], loader: FrameLoader, camera_name: str, fit: CameraFit
) -> list[ImageTracks]:
    """Return nothing unless the rig moves, and enough pairs of images are tracked."""
    neighbours = [
        (view, index)
        for view in views
        if (index := _choose_neighbour(view, loader, camera_name)) is not None
    ]
    if len(neighbours) < _MIN_PAIR_COUNT:
        return []
    tracks = []
    for view, index in sample_evenly(neighbours, _MAX_PAIR_COUNT):
        if (image := loader.load_images(index, [camera_name]).get(camera_name)) is None:
            continue
        first = fit.adapt_view(view)
        interval_s = _get_exposure_s(loader, index, camera_name)
        interval_s -= _get_exposure_s(loader, view.frame, camera_name)
        second = replace(first, image=image, lag_s=first.lag_s + interval_s)
        first_pose, second_pose = map(fit.compute_camera_from_scan, (first, second))
        patches, _ = match_patches(first, second, first_pose, second_pose, FeatureCache(0))
        patches = patches[find_static_points(patches.points, first, first_pose)]
        if len(patches) >= _MIN_PATCH_COUNT:
            # Without the second image, which would otherwise stay in memory.
            tracks.append(ImageTracks(first, replace(second, image=first.image), patches))
    return tracks if len(tracks) >= _MIN_PAIR_COUNT else []


def _choose_neighbour(view: View, loader: FrameLoader, camera_name: str) -> int | None:
    """Prefer the side on which the exposure lies between the scans that the motion is from."""
    frames = loader.recording.frames
    for index in (view.frame + step for step in ((1, -1) if view.lag_s <= 0 else (-1, 1))):
        if view.motion and 0 <= index < len(frames) and camera_name in frames[index].images:
            interval_s = _get_exposure_s(loader, index, camera_name)
            interval_s = abs(interval_s - _get_exposure_s(loader, view.frame, camera_name))
            baseline_m = interval_s * view.motion.speed_m_s
            if interval_s <= SHORT_SCAN_INTERVAL_S and baseline_m >= _MIN_BASELINE_M:
                return index
    return None


def _get_exposure_s(loader: FrameLoader, frame_index: int, camera_name: str) -> float:
    stamp_s = loader.recording.frames[frame_index].lidar_stamp_s or 0.0
    return stamp_s + loader.recording.get_lag_s(frame_index, camera_name)
