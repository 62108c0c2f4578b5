"""The lens, frame and initial pose of a stream, from the bag and from a rig file alike."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.errors import RigError
from calibnet.formats import tf
from calibnet.formats.camera_info import (
    CameraInfo,
    are_lenses_equivalent,
    describe_lens_option,
    drop_identity,
)
from calibnet.formats.checks import MAX_OFFSET_M, build_placeholder_lens
from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens, Pinhole
from calibnet.geometry.rig import Camera, LensOption
from calibnet.geometry.sensor_window import SensorWindow
from calibnet.recordings.ros.streams import Stream, is_named_rectified

_BASELINE_TOLERANCE = 0.15
"""As a fraction of the baseline."""
_MAX_STEREO_ANGLE_DEG = 5.0

_FrameOffsets = dict[bool, Tensor | None]
"""`camera_from_frame` of the raw (False) and of the rectified (True) camera."""


@dataclass(frozen=True)
class CameraContext:
    """What the rest of the bag says."""

    tree: tf.Tree
    lidar_frame: str
    infos: Collection[CameraInfo]


def build_camera(
    stream: Stream, stated: Camera | None, image_size: tuple[int, int], context: CameraContext
) -> tuple[Camera, str | None]:
    """Return the camera, and a note if the lens is not the one that its source puts first.

    `stated` is the rig file's entry. The topic's name chooses between the raw and the rectified
    lens, and the other is kept as the camera's alternative.
    """
    if stated is None and not _is_calibrated(stream.info):
        stated = Camera(_make_placeholder_lens(stream.info, image_size), has_intrinsics=False)
    if stated and not stated.has_intrinsics:
        # The intrinsics will be estimated for the images as recorded, so no CameraInfo applies.
        rectified = (
            is_named_rectified(stream.topic) if stated.rectified is None else stated.rectified
        )
        stream, stated = replace(stream, info=None), replace(stated, rectified=rectified)
    try:
        frame_id, offsets = _resolve_frame(stream, context)
    except RigError as error:
        if stated is None:
            raise RigError(f"{stream.info_topic}: {error}, or give the lens with --rig") from error
        frame_id, offsets = stream.frame_id, {False: None, True: None}
    if stated is None:
        camera, note = _read_lens(stream, image_size, offsets)
    else:
        camera, note = _adapt_lens(stream, stated, image_size, offsets)
    if camera.alternative:
        camera = replace(camera, rectified=not camera.alternative.rectified)
    elif camera.rectified is None and is_named_rectified(stream.topic):
        camera = replace(camera, rectified=isinstance(camera.lens, Pinhole) or None)
    camera = replace(camera, topic=stream.topic, frame_id=camera.frame_id or frame_id or None)

    if camera.camera_from_lidar is None and frame_id != context.lidar_frame:
        pose = tf.lookup_transform(context.tree, frame_id, context.lidar_frame)
        if pose is not None and pose[:3, 3].norm() < MAX_OFFSET_M:
            if camera.camera_from_frame is not None:
                pose = camera.camera_from_frame @ pose
            camera = replace(camera, camera_from_lidar=pose, verdict="guess")
    return camera, note


def _is_calibrated(info: CameraInfo | None) -> bool:
    return info is not None and (info.has_lens(rectified=False) or info.has_lens(rectified=True))


def _make_placeholder_lens(info: CameraInfo | None, image_size: tuple[int, int]) -> Lens:
    model = "pinhole"
    with suppress(RigError):
        model = info.model if info else model
    return build_placeholder_lens(*image_size, model)


def _read_lens(
    stream: Stream, image_size: tuple[int, int], offsets: _FrameOffsets
) -> tuple[Camera, str | None]:
    info = stream.info
    assert info is not None
    is_rectified, note = is_named_rectified(stream.topic), None
    other_lens = _try_build_lens(info, not is_rectified)
    try:
        lens = info.build_lens(is_rectified)
    except RigError as error:
        # An unsupported model, or an invalid D, says that raw images are distorted.
        undistorted = replace(info, distortion_model="", distortion=())
        if other_lens is None or _try_build_lens(undistorted, is_rectified):
            raise RigError(f"{stream.info_topic}: {error}, or give them with --rig") from error
        is_rectified = not is_rectified
        lens, other_lens = other_lens, None
        note = f"it uses {describe_lens_option(is_rectified)}, since the other lens is not valid"
    if info.window and image_size != (lens.width, lens.height):
        raise RigError(
            f"{stream.info_topic} states {info.window.describe()}, which gives {lens.width} × "
            f"{lens.height}, but the images are {image_size[0]} × {image_size[1]}; give their "
            "intrinsics with --rig"
        )
    camera = _add_window(Camera(lens, camera_from_frame=offsets[is_rectified]), info.window)
    return _add_alternative(camera, other_lens, not is_rectified, offsets), note


def _adapt_lens(
    stream: Stream, camera: Camera, image_size: tuple[int, int], offsets: _FrameOffsets
) -> tuple[Camera, str | None]:
    """Apply the stream's binning, region and rectification to a lens from a rig file."""
    info, option = stream.info, camera.alternative
    other_lens = option.lens if option else None
    lens_size, window = (camera.lens.width, camera.lens.height), info.window if info else None
    if window and lens_size == window.sensor_size != image_size:
        replaced_lens = camera.replaced_lens and window.apply(camera.replaced_lens)
        camera = replace(camera, lens=window.apply(camera.lens), replaced_lens=replaced_lens)
        other_lens = other_lens and window.apply(other_lens)
    if window and (camera.lens.width, camera.lens.height) == window.image_size:
        camera = _add_window(camera, window)
    if camera.replaced_lens:
        return camera, None  # it was fitted to these images, so neither of the bag's lenses applies

    should_be_rectified = camera.rectified
    if should_be_rectified is None:
        should_be_rectified = is_named_rectified(stream.topic)
    is_rectified = not option.rectified if option else should_be_rectified
    if option is None:
        is_rectified, other_lens = _identify_lens(camera.lens, info, should_be_rectified)
        if camera.rectified is None and not is_rectified and other_lens is None:
            other_lens = _guess_rectified_lens(camera.lens, info) if should_be_rectified else None
            should_be_rectified = False
    elif offsets[option.rectified] is None and is_named_rectified(stream.topic):
        offsets = offsets | {option.rectified: option.camera_from_frame}

    if camera.camera_from_frame is None and camera.frame_id in (None, stream.frame_id):
        camera = replace(camera, camera_from_frame=offsets[is_rectified])
    camera = _add_alternative(camera, other_lens, not is_rectified, offsets)
    if camera.alternative is None or is_rectified == should_be_rectified:
        return camera, None
    note = f"it uses {describe_lens_option(should_be_rectified)}, since its topic is {stream.topic}"
    return camera.swap_lens(), note


def _add_window(camera: Camera, window: SensorWindow | None) -> Camera:
    is_cropped = camera.cropped or bool(window and window.region)
    return replace(camera, sensor_window=window, cropped=is_cropped)


def _identify_lens(lens: Lens, info: CameraInfo | None, expected: bool) -> tuple[bool, Lens | None]:
    """Return whether a stated lens is a rectified one, and the other lens if the bag has both."""
    for is_rectified in (expected, not expected):
        bag_lens = _try_build_lens(info, is_rectified)
        if bag_lens and are_lenses_equivalent(lens, bag_lens):
            return is_rectified, _try_build_lens(info, not is_rectified)
    return expected and isinstance(lens, Pinhole), None


def _guess_rectified_lens(raw_lens: Lens, info: CameraInfo | None) -> Lens:
    """Return the bag's P, or else K without distortion, which OpenCV's `undistort` keeps."""
    lens = _try_build_lens(info, rectified=True)
    size = raw_lens.width, raw_lens.height
    if lens and (lens.width, lens.height) == size:
        return lens
    return Pinhole(*size, raw_lens.fx, raw_lens.fy, raw_lens.cx, raw_lens.cy)


def _try_build_lens(info: CameraInfo | None, rectified: bool) -> Lens | None:
    try:
        return info.build_lens(rectified) if info else None
    except RigError:
        return None


def _add_alternative(
    camera: Camera, lens: Lens | None, is_rectified: bool, offsets: _FrameOffsets
) -> Camera:
    if lens is None or are_lenses_equivalent(camera.lens, lens):
        return replace(camera, alternative=None)
    return replace(camera, alternative=LensOption(lens, is_rectified, offsets[is_rectified]))


def _resolve_frame(stream: Stream, context: CameraContext) -> tuple[str, _FrameOffsets]:
    """Return the camera's frame, and the offsets from it.

    P's baseline is from a stereo pair's first camera, so it applies only if the images carry that
    camera's frame. R applies if the topic says that ROS rectified the images.
    """
    frame_id, identity = stream.frame_id, torch.eye(4, dtype=torch.float64)
    if (info := stream.info) is None:
        return frame_id, {False: None, True: None}
    is_rectified = is_named_rectified(stream.topic)
    rotation = info.compute_rectifying_rotation() if is_rectified else identity
    baseline = info.compute_baseline()
    if drop_identity(baseline) is None or _has_own_frame(stream, info, baseline, context):
        return frame_id, {False: None, True: drop_identity(rotation)}
    if own_frame := _find_frame_at(context.tree, frame_id, -baseline[:3, 3]):
        return own_frame, {False: None, True: drop_identity(rotation)}
    rotation = info.compute_rectifying_rotation()
    first_infos = [other for other in _list_first_cameras(context) if other.frame_id == frame_id]
    first_rotation = first_infos[0].compute_rectifying_rotation() if first_infos else rotation
    rectified_from_frame = baseline @ first_rotation
    return frame_id, {
        False: poses.inverse(rotation) @ rectified_from_frame,
        True: rectified_from_frame,
    }


def _has_own_frame(
    stream: Stream, info: CameraInfo, baseline: Tensor, context: CameraContext
) -> bool:
    """Return whether a stereo pair's second camera stamps its images with its own frame."""
    if info.frame_id and info.frame_id != stream.frame_id:
        return True
    has_first_beside = bool(_find_frame_at(context.tree, stream.frame_id, baseline[:3, 3]))
    has_second_beside = bool(_find_frame_at(context.tree, stream.frame_id, -baseline[:3, 3]))
    if has_first_beside != has_second_beside:
        return has_first_beside
    if "right" in stream.frame_id.lower() and "left" not in stream.frame_id.lower():
        return True
    # The two cameras of a pair have the same rectified focal length.
    partner_frames = {
        other.frame_id
        for other in _list_first_cameras(context)
        if other.projection[:1] == info.projection[:1]
    }
    if partner_frames:
        return stream.frame_id not in partner_frames
    return not is_named_rectified(stream.topic)


def _list_first_cameras(context: CameraContext) -> list[CameraInfo]:
    return [info for info in context.infos if not any(info.projection[3::4])]


def _find_frame_at(tree: tf.Tree, frame_id: str, position_m: Tensor) -> str | None:
    """Return a frame with the axes of `frame_id` that is at this position in it."""
    frames = {*tree, *(link.parent for link in tree.values())}
    for frame in sorted(frames - {frame_id}):
        if (pose := tf.lookup_transform(tree, frame_id, frame)) is not None:
            error_m = (pose[:3, 3] - position_m).norm()
            angle_deg = poses.rotation_vector(pose[:3, :3]).norm().rad2deg()
            is_near = error_m < _BASELINE_TOLERANCE * position_m.norm()
            if is_near and angle_deg < _MAX_STEREO_ANGLE_DEG:
                return frame
    return None
