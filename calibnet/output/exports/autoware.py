"""Autoware's sensor kit: the YAML files that its xacro descriptions look poses up in.

Each file maps a parent frame to its children, each with `x`, `y`, `z`, `roll`, `pitch` and `yaw`
in metres and radians. A child is the mount of a sensor, such as `camera0/camera_link`; the xacro
macros add the links from there to the frame of the data.
"""

from dataclasses import replace

import torch

from calibnet.errors import RigError
from calibnet.formats import tf
from calibnet.formats.rig_writing import dump_yaml
from calibnet.formats.xyz_rpy import compute_rpy_rad
from calibnet.geometry import poses
from calibnet.geometry.rig import Link, Rig
from calibnet.output.exports.ros import export_ros_lenses
from calibnet.output.exports.ros_links import assign_frames, get_lidar_frame
from calibnet.output.exports.text import Files, format_warning, make_identifier

_KIT_FRAME, _BASE_FRAME = "sensor_kit_base_link", "base_link"
_FILE_NAMES = {_KIT_FRAME: "sensor_kit_calibration.yaml", _BASE_FRAME: "sensors_calibration.yaml"}
_POSE_KEYS = ("x", "y", "z", "roll", "pitch", "yaw")
_HEADER = "# Replace the entries of these names in your file, and keep its others.\n"


def export_autoware(rig: Rig) -> Files:
    rig = attach_to_kit(rig)
    lidar_frame, tree = get_lidar_frame(rig), tf.select_static_links(rig.tf)
    frames_by_mount = dict.fromkeys(tf.list_ancestors(tree, lidar_frame), lidar_frame)
    entries: dict[str, dict[str, dict[str, float]]] = {}
    for frame, frame_from_lidar in assign_frames(rig).targets.items():
        mount = _find_mount(tree, frame)
        if mount is None or mount in frames_by_mount:
            other = frames_by_mount.get(mount or "", "another sensor")
            raise RigError(
                f"{frame} shares its mount with {other}, and Autoware's files hold one pose for "
                "each mount; leave one out with --cameras, or use --format urdf"
            )
        frames_by_mount[mount], parent = frame, tree[mount].parent
        parent_from_lidar = tf.lookup_transform(tree, parent, lidar_frame)
        frame_from_mount = tf.lookup_transform(tree, frame, mount)
        assert parent_from_lidar is not None
        assert frame_from_mount is not None
        pose = parent_from_lidar @ poses.inverse(frame_from_lidar) @ frame_from_mount
        values = [round(value, 9) + 0.0 for value in pose[:3, 3].tolist() + compute_rpy_rad(pose)]
        entries.setdefault(parent, {})[mount] = dict(zip(_POSE_KEYS, values, strict=True))
    header = _HEADER + format_warning(rig, "# {}\n")
    files = {
        _FILE_NAMES[parent]: header + dump_yaml({parent: children}, use_flow_style=False)
        for parent, children in entries.items()
    }
    return files | export_ros_lenses(rig)


def list_autoware_notes(rig: Rig) -> list[str]:
    if tf.lookup_transform(rig.tf, _KIT_FRAME, get_lidar_frame(rig)) is not None:
        return []
    if _KIT_FRAME not in {link.parent for link in attach_to_kit(rig).tf.values()}:
        return []
    return [
        f"the rig's tf tree has no {_KIT_FRAME}, so the frame of the reference LiDAR's points "
        "stands in for it; to use your kit's frames, calibrate with its URDF as --rig"
    ]


def attach_to_kit(rig: Rig) -> Rig:
    """Give each sensor that has no mount in the tree one on the kit, named as Autoware's are."""
    identity, lidar_frame = torch.eye(4, dtype=torch.float64), get_lidar_frame(rig)
    tree = tf.select_static_links(rig.tf)
    root = tf.list_ancestors(tree, lidar_frame)[-1]
    tree = {child: tree[child] for child in tree if tf.list_ancestors(tree, child)[-1] == root}

    def has_mount(frame: str | None) -> bool:
        return frame not in (None, lidar_frame) and bool(_find_mount(tree, str(frame)))

    links, cameras, lidars = {}, dict(rig.cameras), dict(rig.lidars)
    for name, camera in rig.cameras.items():
        if not has_mount(camera.frame_id):
            mount, frame = (f"{make_identifier(name)}/camera{s}_link" for s in ("", "_optical"))
            links[mount] = Link(_KIT_FRAME, identity)
            links[frame] = Link(mount, poses.BODY_FROM_OPTICAL)
            cameras[name] = replace(camera, frame_id=frame, camera_from_frame=None)
    for name, lidar in rig.lidars.items():
        if lidar.calibrated and not has_mount(lidar.frame_id):
            frame = lidar.frame_id or ""
            if frame in ("", *tf.list_ancestors(tree, lidar_frame), *links):
                frame = tf.make_lidar_frame_name(name)
            links[frame], lidars[name] = Link(_KIT_FRAME, identity), replace(lidar, frame_id=frame)
    if links and _KIT_FRAME not in (root, *tree):
        links[_KIT_FRAME] = Link(lidar_frame, identity)
    return replace(rig, cameras=cameras, lidars=lidars, tf=tree | links)


def _find_mount(tree: tf.Tree, frame: str) -> str | None:
    """Return the frame's nearest ancestor, or itself, whose parent has one of Autoware's files."""
    ancestors = tf.list_ancestors(tree, frame)[:-1]
    return next((child for child in ancestors if tree[child].parent in _FILE_NAMES), None)
