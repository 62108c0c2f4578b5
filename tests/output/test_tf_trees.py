"""Random tf trees, from a bag through `rig.yaml` and an export back into the bag's tree."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.bag_writing import open_mcap_writer
from calibnet import InputError, open_recording
from calibnet.formats.rig_file import parse_rig
from calibnet.formats.rig_writing import format_rig
from tests.output.ros_files import make_pose, parse_ros_links
from tests.recordings.small_bags import LENS, RGB, SCAN, make_projection

MCAP = Path("tree.mcap")
TREE_COUNT = 120
BASELINE_M = 0.3


@dataclass
class TreeLink:
    parent: str
    pose: np.ndarray
    topic: str = "/tf_static"
    is_moving: bool = False


def draw_pose(rng):
    return make_pose(Rotation.random(rng=rng), rng.normal(0, rng.choice([0.02, 1.0]), 3))


def draw_tree(rng):
    """Return the links by child of a forest, and its frames."""
    frames = [f"optical_{index}" for index in range(rng.integers(3, 11))]
    tree = {}
    for index, child in enumerate(frames):
        if index and rng.random() < 0.85:
            topic = rng.choice(["/tf_static", "/tf"], p=[0.7, 0.3])
            is_moving = topic == "/tf" and rng.random() < 0.5
            tree[child] = TreeLink(frames[rng.integers(index)], draw_pose(rng), topic, is_moving)
    return tree, frames


def write_tree_bag(rng, tree, lidar_frame, camera_frames):
    """A camera with the same frame as an earlier one is the second of a stereo pair."""
    with open_mcap_writer(MCAP) as bag:
        bag.write("/points", 0, bag.make_scan(0, SCAN, lidar_frame))
        for index, frame in enumerate(camera_frames):
            is_second = frame in camera_frames[:index]
            projection = make_projection(baseline_m=BASELINE_M * is_second)
            info = bag.make_camera_info(LENS, frame, projection=projection)
            bag.write(f"/cam{index}/camera_info", 0, info)
            bag.write(f"/cam{index}/image_rect", 0, bag.make_image(0, RGB, "rgb8", frame))
        for child, link in tree.items():
            is_constant = link.topic == "/tf" and not link.is_moving
            earlier_pose = link.pose if is_constant else draw_pose(rng)
            for time_s, pose in ((0, earlier_pose), (9, link.pose)):
                bag.write(str(link.topic), time_s, bag.make_tf([(link.parent, child, pose)]))


def find_root(tree, frame, static_only):
    """Return the root and `root_from_frame`."""
    pose = np.eye(4)
    for _ in range(len(tree) + 1):
        if frame not in tree or (static_only and tree[frame].is_moving):
            return frame, pose
        frame, pose = tree[frame].parent, tree[frame].pose @ pose
    raise AssertionError("the tree has a loop")


def can_be_joined(tree, frames):
    """Static links can join these frames unless two of their static trees hang from something."""
    static_roots = {find_root(tree, frame, static_only=True)[0] for frame in frames}
    roots = {find_root(tree, frame, static_only=False)[0] for frame in static_roots}
    return len(roots) == len(static_roots) and len(static_roots & tree.keys()) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_every_export_gives_the_calibrated_poses_with_one_parent_a_frame(seed):
    rng, exported_count = np.random.default_rng(seed), 0
    for _ in range(TREE_COUNT // 3):
        tree, frames = draw_tree(rng)
        lidar_frame, *camera_frames = rng.permutation(frames)[: rng.integers(2, 5)].tolist()
        if has_stereo_pair := rng.random() < 0.3:
            camera_frames.append(camera_frames[0])
        write_tree_bag(rng, tree, lidar_frame, camera_frames)
        extrinsics = {f"cam{index}": draw_pose(rng) for index in range(len(camera_frames))}
        rig = open_recording(MCAP).rig.with_poses(
            {n: torch.tensor(p) for n, p in extrinsics.items()}
        )
        rig = parse_rig(format_rig(rig))
        if not can_be_joined(tree, [lidar_frame, *camera_frames]):
            with pytest.raises(InputError, match="moves"):
                parse_ros_links(rig, "ros2")
            continue
        if has_stereo_pair:
            camera_frames[-1] = f"cam{len(camera_frames) - 1}_optical_frame"
        for export_format in ("ros2", "urdf"):
            links, result = parse_ros_links(rig, export_format), dict(tree)
            assert len({child for _, child, _ in links}) == len(links)
            for parent, child, pose in links:
                if child in tree:
                    assert (tree[child].parent, tree[child].is_moving) == (parent, False)
                result[child] = TreeLink(parent, pose)
            root, root_from_lidar = find_root(result, lidar_frame, static_only=True)
            for frame, expected in zip(camera_frames, extrinsics.values(), strict=True):
                find_root(result, frame, static_only=False)
                camera_root, root_from_camera = find_root(result, frame, static_only=True)
                assert camera_root == root
                actual = np.linalg.inv(root_from_camera) @ root_from_lidar
                np.testing.assert_allclose(actual, expected, atol=1e-8)
        exported_count += 1
    assert exported_count > TREE_COUNT // 6
