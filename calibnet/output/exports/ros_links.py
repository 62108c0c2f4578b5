"""Which links of a tf tree a calibration changes, so that each frame keeps its one parent."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor

from calibnet.errors import RigError
from calibnet.formats import tf
from calibnet.geometry import poses
from calibnet.geometry.rig import Camera, Link, Rig

_MAX_DRIVER_LINK_M = 0.15
"""A shorter link above a sensor is taken for its driver's, and the link above that is changed."""
_MAX_BODY_FRAME_ANGLE_DEG = 40.0


@dataclass(frozen=True)
class SensorFrames:
    targets: dict[str, Tensor]
    """`frame_from_lidar` for a separate frame of each exported sensor."""
    lenses: dict[str, str]
    """By camera: the frame in which its lens applies.

    A camera that is offset from its `frame_id` has one only if its lens was replaced: otherwise
    the driver's CameraInfo, which states that offset, is still right.
    """
    lidars: dict[str, str]
    """By further LiDAR that did not fail: the frame of its points."""


def get_lidar_frame(rig: Rig) -> str:
    return rig.lidar_frame_id or "lidar"


def compute_changed_links(rig: Rig) -> dict[str, Link]:
    """Return static links by child. With them in place of its own, the tree gives the rig's poses.

    No moving link is changed, and no frame gets another parent.
    """
    tree, lidar_frame = dict(rig.tf), get_lidar_frame(rig)
    targets = assign_frames(rig).targets
    changed_links, placed_frames = {}, [lidar_frame]

    def rank_frame(frame: str) -> tuple[int, int]:
        """A frame that others descend from goes first, since moving it moves them."""
        lidar_ancestors = tf.list_ancestors(tree, lidar_frame)
        if frame in lidar_ancestors:
            return 0, lidar_ancestors.index(frame)
        return 1, len(tf.list_ancestors(tree, frame))

    while targets:
        frame = min(targets, key=rank_frame)
        child, parent = _choose_link(tree, frame, placed_frames)
        link = _solve_link(tree, child, parent, frame, targets.pop(frame), lidar_frame)
        tree[child] = changed_links[child] = link
        placed_frames.append(frame)
    return changed_links


def assign_frames(rig: Rig) -> SensorFrames:
    lidar_frame, extrinsics = get_lidar_frame(rig), rig.require_calibrated_poses()
    bag_frames = {*rig.tf, *(link.parent for link in rig.tf.values())}
    camera_frames = {camera.frame_id for camera in rig.cameras.values()}
    targets: dict[str, Tensor] = {}
    lens_frames, lidar_frames = {}, {}

    def make_unused_frame(frame: str, is_from_bag: bool) -> str:
        reserved_frames = {lidar_frame, *targets, *camera_frames}
        while frame in reserved_frames or (is_from_bag and frame in bag_frames):
            frame += "_"
        return frame

    for name, reference_from_lidar in rig.get_calibrated_lidar_poses().items():
        frame = rig.lidars[name].frame_id or ""
        if frame in ("", lidar_frame, *targets):
            frame = make_unused_frame(tf.make_lidar_frame_name(name), bool(frame))
        targets[frame], lidar_frames[name] = poses.inverse(reference_from_lidar), frame
    # Of a stereo pair that shares a frame, the camera without a baseline keeps it.
    for name in sorted(rig.cameras, key=lambda name: _measure_baseline_m(rig.cameras[name])):
        camera = rig.cameras[name]
        if camera.frame_id and camera.frame_id not in (lidar_frame, *targets):
            targets[camera.frame_id] = _compute_frame_pose(rig, camera, extrinsics[name])
            if camera.camera_from_frame is None:
                lens_frames[name] = camera.frame_id
            if name in lens_frames or not camera.replaced_lens:
                continue
        frame = make_unused_frame(tf.make_optical_frame_name(name), bool(camera.frame_id))
        targets[frame], lens_frames[name] = extrinsics[name], frame
    return SensorFrames(targets, lens_frames, lidar_frames)


def _measure_baseline_m(camera: Camera) -> float:
    offset = camera.camera_from_frame
    return 0.0 if offset is None else float(offset[:3, 3].norm())


def _compute_frame_pose(rig: Rig, camera: Camera, camera_from_lidar: Tensor) -> Tensor:
    """Images should be stamped with an optical frame, but often have one with x forward."""
    optical_from_lidar = camera_from_lidar
    if camera.camera_from_frame is not None:
        optical_from_lidar = poses.inverse(camera.camera_from_frame) @ camera_from_lidar
    frame = str(camera.frame_id)
    recorded_pose = tf.lookup_transform(rig.tf, frame, get_lidar_frame(rig))
    if "optical" in frame or recorded_pose is None:
        return optical_from_lidar
    body_from_lidar = poses.BODY_FROM_OPTICAL @ optical_from_lidar
    has_body_axes = poses.distance(recorded_pose, body_from_lidar)[1] < _MAX_BODY_FRAME_ANGLE_DEG
    return body_from_lidar if has_body_axes else optical_from_lidar


def _choose_link(tree: tf.Tree, frame: str, placed_frames: list[str]) -> tuple[str, str]:
    """Return the child and parent of the link that separates `frame` from all placed frames.

    The first placed frame is the LiDAR's.
    """
    static_tree = tf.select_static_links(tree)
    ancestors = tf.list_ancestors(static_tree, frame)
    lidar_ancestors = tf.list_ancestors(static_tree, placed_frames[0])
    if frame in lidar_ancestors:
        return lidar_ancestors[lidar_ancestors.index(frame) - 1], frame
    if ancestors[-1] == lidar_ancestors[-1]:
        return _choose_mount_link(static_tree, frame, placed_frames)

    # A new link can only go above a frame without a parent, and must not close a loop.
    root, lidar_root = ancestors[-1], lidar_ancestors[-1]
    if tf.list_ancestors(tree, root)[-1] != tf.list_ancestors(tree, lidar_root)[-1]:
        if root not in tree:
            return root, placed_frames[0]
        if lidar_root not in tree:
            return lidar_root, frame
    moving_child = root if root in tree else lidar_root
    raise RigError(
        f"{frame} and {placed_frames[0]} are not joined by static links, and the link from "
        f"{tree[moving_child].parent} to {moving_child} moves; if the sensors are rigidly "
        "mounted, give the sensor a new frame_id in the rig file"
    )


def _choose_mount_link(
    static_tree: tf.Tree, frame: str, placed_frames: Collection[str]
) -> tuple[str, str]:
    """Return the first link above `frame` that is not its driver's, or the last that is free."""
    fixed_frames = {
        ancestor for placed in placed_frames for ancestor in tf.list_ancestors(static_tree, placed)
    }
    child = frame
    while True:
        link = static_tree[child]
        assert link.parent_from_child is not None
        if (
            link.parent in fixed_frames
            or link.parent_from_child[:3, 3].norm() >= _MAX_DRIVER_LINK_M
        ):
            return child, link.parent
        child = link.parent


def _solve_link(
    tree: Mapping[str, Link],
    child: str,
    parent: str,
    frame: str,
    frame_from_lidar: Tensor,
    lidar_frame: str,
) -> Link:
    """Return the link to `child` with which the tree gives `frame_from_lidar`."""
    if child in tf.list_ancestors(tree, lidar_frame):
        upper_frame, lower_frame, upper_from_lower = frame, lidar_frame, frame_from_lidar
    else:
        upper_frame, lower_frame = lidar_frame, frame
        upper_from_lower = poses.inverse(frame_from_lidar)
    parent_from_upper = tf.lookup_transform(tree, parent, upper_frame)
    lower_from_child = tf.lookup_transform(tree, lower_frame, child)
    assert parent_from_upper is not None
    assert lower_from_child is not None
    return Link(parent, parent_from_upper @ upper_from_lower @ lower_from_child)
