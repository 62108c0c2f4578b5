"""ROS's formats: static transforms, a URDF, and CameraInfo files."""

import json
from xml.etree import ElementTree

import torch

from calibnet.formats import tf
from calibnet.formats.entries import serialize_tensor
from calibnet.formats.xyz_rpy import compute_rpy_rad
from calibnet.geometry import poses
from calibnet.geometry.rig import Rig
from calibnet.output.exports.cameras import export_opencv
from calibnet.output.exports.ros_camera_info import fits_camera_info, format_camera_info
from calibnet.output.exports.ros_links import assign_frames, compute_changed_links, get_lidar_frame
from calibnet.output.exports.text import (
    Files,
    format_numbers,
    format_warning,
    make_file_stems,
    make_identifier,
)

_LAUNCH = '''"""Publishes the calibration. Each link replaces any other to its child."""
{warning}
from launch import LaunchDescription
from launch_ros.actions import Node

# The child's pose in the parent's frame, in metres.
LINKS = {links}


def generate_launch_description():
    return LaunchDescription([
        Node(
            package="tf2_ros",
            executable="static_transform_publisher",
            arguments=[word for key, value in link.items() for word in ("--" + key, str(value))],
        )
        for link in LINKS
    ])
'''


def export_ros2(rig: Rig) -> Files:
    entries = []
    for child, link in compute_changed_links(rig).items():
        pose = link.parent_from_child
        assert pose is not None
        xyzw = poses.quaternion(pose[:3, :3]).roll(-1)
        numbers = serialize_tensor(torch.cat([pose[:3, 3], xyzw]))
        pose_arguments = dict(zip(("x", "y", "z", "qx", "qy", "qz", "qw"), numbers, strict=True))
        entries.append({"frame-id": link.parent, "child-frame-id": child} | pose_arguments)
    links_text = json.dumps(entries, indent=4, ensure_ascii=False)
    text = _LAUNCH.format(links=links_text, warning=format_warning(rig, "# {}\n"))
    return {"static_transforms.launch.py": text} | export_ros_lenses(rig)


def export_urdf(rig: Rig) -> Files:
    """Return a whole robot, with the unchanged static links too, so that it loads as it is."""
    changed_links = compute_changed_links(rig)
    links = tf.select_static_links({**rig.tf, **changed_links})
    root = tf.list_ancestors(links, get_lidar_frame(rig))[-1]
    links = {child: links[child] for child in links if tf.list_ancestors(links, child)[-1] == root}

    robot = ElementTree.Element("robot", name="calibration")
    if warning := format_warning(rig, " {} "):
        robot.append(ElementTree.Comment(warning))
    for frame in [root, *links]:
        ElementTree.SubElement(robot, "link", name=frame)
    for child, link in links.items():
        assert link.parent_from_child is not None
        robot.append(
            ElementTree.Comment(" calibrated " if child in changed_links else " unchanged ")
        )
        joint = ElementTree.SubElement(robot, "joint", name=f"{child}_joint", type="fixed")
        ElementTree.SubElement(joint, "parent", link=link.parent)
        ElementTree.SubElement(joint, "child", link=child)
        pose = link.parent_from_child
        xyz, rpy = format_numbers(pose[:3, 3].numpy()), format_numbers(compute_rpy_rad(pose))
        ElementTree.SubElement(joint, "origin", xyz=xyz, rpy=rpy)
    ElementTree.indent(robot)
    return {"calibration.urdf": ElementTree.tostring(robot, "unicode") + "\n"} | export_ros_lenses(
        rig
    )


def export_ros_lenses(rig: Rig) -> Files:
    """Return a CameraInfo file for each lens, or OpenCV's file if ROS has no model for it."""
    files, stems = {}, make_file_stems(rig.cameras)
    for name, frame in assign_frames(rig).lenses.items():
        camera, opencv_name = rig.cameras[name], f"{stems[name]}.opencv.yaml"
        if fits_camera_info(camera.lens):
            warning = format_warning(rig.select_cameras([name]).select_lidars(()), "# {}\n")
            text = format_camera_info(camera, make_identifier(name), frame)
            files[f"{stems[name]}.camera_info.yaml"] = warning + text
        else:
            files[opencv_name] = export_opencv(rig)[opencv_name]
    return files
