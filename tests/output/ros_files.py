"""Reading the ROS exports back without calibnet's geometry."""

import ast
from xml.etree import ElementTree

import numpy as np
from scipy.spatial.transform import Rotation

import calibnet


def make_pose(rotation, translation):
    return np.block([[rotation.as_matrix(), np.c_[translation]], [0, 0, 0, 1]])


def parse_ros_links(rig, export_format):
    """Export the rig, and return (parent, child, parent_from_child) for each link."""
    text, *_ = calibnet.export(rig, export_format).values()
    links = []
    if export_format == "ros2":
        [assignment] = [node for node in ast.parse(text).body if isinstance(node, ast.Assign)]
        for link in ast.literal_eval(assignment.value):
            rotation = Rotation.from_quat([link[key] for key in ("qx", "qy", "qz", "qw")])
            pose = make_pose(rotation, [link[key] for key in "xyz"])
            links.append((link["frame-id"], link["child-frame-id"], pose))
        return links
    robot = ElementTree.fromstring(text)
    for joint in robot.iter("joint"):
        xyz, rpy = (
            np.array(joint.find("origin").get(key).split(), float) for key in ("xyz", "rpy")
        )
        pose = make_pose(Rotation.from_euler("ZYX", rpy[::-1]), xyz)
        links.append((joint.find("parent").get("link"), joint.find("child").get("link"), pose))
    assert len(robot.findall("link")) == len(links) + 1, "a URDF has one root"
    return links
