"""A URDF as a tf tree, and the first guesses that it gives a rig's sensors."""

import math
import re
import textwrap
from collections.abc import Collection
from dataclasses import replace
from xml.etree import ElementTree

import torch
from torch import Tensor

from calibnet.errors import RigError
from calibnet.formats import tf
from calibnet.formats.xyz_rpy import build_pose_from_rpy
from calibnet.geometry import poses
from calibnet.geometry.rig import Camera, Link, Rig

MAX_URDF_BYTES = 4_000_000
_MAX_JOINT_COUNT = 1000
_CAMERA_WORDS = frozenset({"camera", "cam", "optical"})
_LIDAR_WORDS = frozenset(
    {"lidar", "laser", "velodyne", "ouster", "os", "livox", "hesai", "pandar", "rslidar"}
)
_LINK_WORDS = frozenset({"link", "frame", "base", "sensor"})
_MIN_UPRIGHT_COSINE = 0.7


def parse_urdf(content: bytes) -> dict[str, Link]:
    """Return each joint's link by its child. A joint that is not fixed is a moving link."""
    try:
        robot = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise RigError(f"not valid XML: {error}") from error
    if robot.tag != "robot":
        raise RigError("a URDF's root element is <robot>; is it the right file?")
    for element in robot.iter():
        if "xacro" in element.tag or any("${" in value for value in element.attrib.values()):
            raise RigError("it is xacro; expand it first, as in `xacro robot.xacro > robot.urdf`")
    joints = robot.findall("joint")
    if not 0 < len(joints) <= _MAX_JOINT_COUNT:
        raise RigError(f"it has {len(joints)} joints; give a URDF with 1 to {_MAX_JOINT_COUNT}")
    tree: dict[str, Link] = {}
    for joint in joints:
        try:
            parent, child = _read_link_name(joint, "parent"), _read_link_name(joint, "child")
            if child in tree or child in tf.list_ancestors(tree, parent):
                raise RigError(f"{child} gets a second parent or closes a loop; remove one joint")
            tree[child] = Link(
                parent, _read_origin(joint) if joint.get("type") == "fixed" else None
            )
        except RigError as error:
            raise RigError(f"joint {joint.get('name')}: {error}") from error
    return tree


def apply_urdf(rig: Rig) -> Rig:
    """Return the rig with `urdf` merged into `tf`, and a guess for each sensor that has no pose."""
    if not rig.cameras:
        raise RigError(
            "a URDF has no intrinsics, and this format needs a rig file for them; write one, and "
            "name the URDF in it with `urdf:`"
        )
    tree = dict(rig.urdf)
    for child, link in rig.tf.items():  # a driver publishes the links inside its own device
        if child not in tree and child not in tf.list_ancestors(tree, link.parent):
            tree[child] = link
    lidar_frames = {
        name: lidar.frame_id
        if lidar.frame_id in _list_frames(tree)
        else _match_name(tree, name, _LIDAR_WORDS, _CAMERA_WORDS)
        for name, lidar in rig.lidars.items()
    }
    reference_frame = _find_reference_frame(tree, rig.lidar_frame_id, lidar_frames.values())
    lidars = dict(rig.lidars)
    for name, frame in lidar_frames.items():
        if frame and frame != reference_frame:
            lidars[name] = replace(lidars[name], frame_id=frame)
            pose = tf.lookup_transform(tree, reference_frame, frame)
            if pose is not None and lidars[name].reference_from_lidar is None:
                lidars[name] = replace(lidars[name], reference_from_lidar=pose, verdict="guess")
    cameras = {n: _locate_camera(tree, n, c, reference_frame) for n, c in rig.cameras.items()}
    rig = replace(rig, cameras=cameras, lidars=lidars, lidar_frame_id=reference_frame, urdf={})
    if not rig.get_poses():
        raise RigError(
            f"no fixed joints of the URDF join {reference_frame} to a link of camera "
            f"{next(iter(cameras))}; give its link as `frame_id:` in a rig file. {_describe(tree)}"
        )
    frames = [*(camera.frame_id for camera in cameras.values()), *lidar_frames.values()]
    return replace(rig, tf=tf.prune_tree(tree, [reference_frame, *filter(None, frames)]))


def _read_link_name(joint: ElementTree.Element, role: str) -> str:
    element = joint.find(role)
    if not (name := "" if element is None else element.get("link", "").strip().lstrip("/")):
        raise RigError(f'it lacks <{role} link="...">')
    return name


def _read_origin(joint: ElementTree.Element) -> Tensor:
    origin, vectors = joint.find("origin"), []
    for key in ("xyz", "rpy"):
        text = "0 0 0" if origin is None else origin.get(key, "0 0 0")
        try:
            vector = [float(word) for word in text.split()]
        except ValueError:
            vector = []
        if len(vector) != 3 or not all(map(math.isfinite, vector)):
            raise RigError(f'{key}="{text[:60]}" must be three numbers, as in "0.1 0 -0.2"')
        vectors.append(vector)
    if max(map(abs, vectors[1])) > 2 * math.tau:
        raise RigError(f"rpy is {vectors[1]}; a URDF's angles are in radians")
    return build_pose_from_rpy(*vectors)


def _find_reference_frame(
    tree: tf.Tree, stated_frame: str | None, further_frames: Collection[str | None]
) -> str:
    if stated_frame and stated_frame in _list_frames(tree):
        return stated_frame
    used_frames = {a for f in filter(None, further_frames) for a in tf.list_ancestors(tree, f)}
    candidates = [frame for frame in _list_frames(tree) if _LIDAR_WORDS & set(_split_words(frame))]
    frame = _select_lowest(tree, [frame for frame in candidates if frame not in further_frames])
    frame = frame or _select_lowest(tree, [f for f in candidates if f not in used_frames])
    if stated_frame or frame is None:
        problem = f"has no link {stated_frame}" if stated_frame else "has no single LiDAR link"
        raise RigError(
            f"the URDF {problem}; give the link of the reference LiDAR's points as "
            f"`lidar_frame_id:` in a rig file that has `urdf:`. {_describe(tree)}"
        )
    return frame


def _locate_camera(tree: tf.Tree, name: str, camera: Camera, reference_frame: str) -> Camera:
    frame = camera.frame_id
    if frame == reference_frame or frame not in _list_frames(tree):
        frame = _match_name(tree, name, _CAMERA_WORDS, _LIDAR_WORDS)
    if frame is None:
        return camera
    camera = replace(camera, frame_id=frame)
    pose = tf.lookup_transform(tree, frame, reference_frame)
    if pose is None or camera.camera_from_lidar is not None:
        return camera
    pose = _find_optical_from_frame(tree, frame) @ pose
    if camera.camera_from_frame is not None:
        pose = camera.camera_from_frame @ pose
    return replace(camera, camera_from_lidar=pose, verdict="guess", calibrated=True)


def _find_optical_from_frame(tree: tf.Tree, frame: str) -> Tensor:
    """A frame is optical if its name says so or its y points down. Any other has x forward."""
    root = tf.list_ancestors(tf.select_static_links(tree), frame)[-1]
    root_from_frame = tf.lookup_transform(tree, root, frame)
    assert root_from_frame is not None
    if "optical" in frame.lower() or root_from_frame[2, 1] < -_MIN_UPRIGHT_COSINE:
        return torch.eye(4, dtype=torch.float64)
    return poses.inverse(poses.BODY_FROM_OPTICAL)


def _match_name(
    tree: tf.Tree, name: str, kind_words: frozenset[str], other_kind_words: frozenset[str]
) -> str | None:
    """Return the link whose name differs from a sensor's only by words such as `camera`."""
    ignored_words, matching = kind_words | _LINK_WORDS, []
    expected_words = set(_split_words(name)) - ignored_words
    for frame in _list_frames(tree):
        words = set(_split_words(frame))
        is_of_kind = bool(words & kind_words) or (expected_words and not words & other_kind_words)
        if is_of_kind and words - ignored_words == expected_words:
            matching.append(frame)
    named = [frame for frame in matching if kind_words & set(_split_words(frame))]
    return _select_lowest(tree, named or matching)


def _select_lowest(tree: tf.Tree, frames: Collection[str]) -> str | None:
    """Return the frame that descends from all the others, as a sensor does from its housing."""
    return next((f for f in frames if set(frames) <= set(tf.list_ancestors(tree, f))), None)


def _list_frames(tree: tf.Tree) -> list[str]:
    return sorted({*tree, *(link.parent for link in tree.values())})


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.lower())


def _describe(tree: tf.Tree) -> str:
    return "Its links are " + textwrap.shorten(", ".join(_list_frames(tree)), 300)
