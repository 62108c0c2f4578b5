"""Tiny sensors and bags that the bag tests share."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.bag_writing import make_camera_matrix, open_bag_writer
from calibnet import DistortedPinhole, Pinhole, Scan
from calibnet.geometry import poses

FRAME_COUNT = 8
LENS = Pinhole(64, 48, 60.0, 60.0, 32.0, 24.0)
RAW_LENS = DistortedPinhole(64, 48, 80.0, 80.0, 33.0, 25.0, (-0.3, 0.1, 0.0, 0.0, 0.0))
RGB = np.dstack(np.broadcast_arrays(*np.ogrid[40:232:4, 20:212:3], 200)).astype(np.uint8)
POINTS = np.random.default_rng(0).uniform(1, 9, (60, 3)).astype(np.float32)
SCAN = Scan(torch.tensor(POINTS))
BAG = Path("a.bag")


def write_scans(bag, topic="/points", interval_s=0.1):
    for index in range(FRAME_COUNT):
        bag.write(topic, index / 10, bag.make_scan(index * interval_s, SCAN))


def write_images(bag, topic, frame="camera", pixels=RGB, encoding="rgb8", lag_s=0.0):
    for index in range(FRAME_COUNT):
        bag.write(topic, index / 10, bag.make_image(index / 10 + lag_s, pixels, encoding, frame))


def write_camera(bag, topic="/cam/image_raw", frame="camera", lens=LENS, pixels=RGB, **options):
    """Write images, and a CameraInfo beside them with these options."""
    write_images(bag, topic, frame, pixels, "rgb8" if pixels.ndim == 3 else "mono8")
    info_topic = f"{topic.rpartition('/')[0]}/camera_info"
    bag.write(info_topic, 0, bag.make_camera_info(lens, frame, **options))


def write_one_camera_bag(topic="/cam/image_raw", **options):
    with open_bag_writer(BAG) as bag:
        write_scans(bag)
        write_camera(bag, topic, **options)
    return BAG


def make_projection(lens=LENS, baseline_m=0.0):
    return np.column_stack([make_camera_matrix(lens), [-lens.fx * baseline_m, 0, 0]])


def make_mount(x=0.0, y=0.0, z=0.0, optical=False):
    """Return `parent_from_child` for a child at this position, with body or optical axes."""
    pose = poses.BODY_FROM_OPTICAL.clone() if optical else torch.eye(4, dtype=torch.float64)
    pose[:3, 3] = torch.tensor([x, y, z], dtype=torch.float64)
    return pose


def get_position(camera):
    return camera.camera_from_lidar.inverse()[:3, 3].tolist()
