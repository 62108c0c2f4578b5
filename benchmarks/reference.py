"""How far the stereo pairs' reference calibrations are from their own images.

    CALIBNET_DATA=... python -m benchmarks.reference

OpenCV's SIFT and SciPy fit the pose between two cameras, without calibnet's matcher or solver.
"""

import cv2
import numpy as np
import torch
from scipy.optimize import least_squares
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from benchmarks.outcomes import format_error, open_real_recording, print_table
from calibnet.geometry import poses
from calibnet.motion.deskewing import SweepModel, make_straight_motion

PAIRS = {
    "eval/kitti360": ("image_00", "image_01", 0),
    "eval/kitti-0009": ("image_02", "image_03", 10.6),
    "train/kitti-0005": ("image_02", "image_03", 4.3),
}
"""Two camera names and the deskewing speed in m/s. The last two share a reference calibration."""


def detect_features(recording, index, name):
    grey = cv2.cvtColor(
        recording.load_image(index, name).permute(1, 2, 0).numpy(), cv2.COLOR_RGB2GRAY
    )
    keypoints, descriptors = cv2.SIFT.create(2000).detectAndCompute(grey, None)
    return np.array([keypoint.pt for keypoint in keypoints]), descriptors


def match_features(recording, index, first, second, speed_m_s):
    """Return (N, 5) rows: a point in `second`'s frame by the reference poses, and its pixel."""
    (first_pixels, first_descriptors), (second_pixels, second_descriptors) = (
        detect_features(recording, index, name) for name in (first, second)
    )
    pairs = cv2.BFMatcher().knnMatch(first_descriptors, second_descriptors, k=2)
    rows = np.array([(a.queryIdx, a.trainIdx) for a, b in pairs if a.distance < 0.7 * b.distance])
    first_pixels, second_pixels = first_pixels[rows[:, 0]], second_pixels[rows[:, 1]]
    truth, lens = recording.rig.require_calibrated_poses(), recording.rig.cameras[first].lens
    scan = SweepModel().deskew_scan(recording.frames[index].scan(), make_straight_motion(speed_m_s))
    pixels, is_visible = lens.observe(cloud := poses.transform(truth[first], scan.points))
    distances, nearest = KDTree(pixels[is_visible].numpy()).query(first_pixels, 6)
    depths = cloud[is_visible].numpy()[nearest, 2]
    is_flat = (distances[:, 0] < 3) & (depths.std(1) < 0.03 * depths.mean(1))
    points = lens.unproject(torch.tensor(first_pixels)) * torch.tensor(depths[:, :1])
    return np.c_[poses.transform(truth[second] @ truth[first].inverse(), points), second_pixels][
        is_flat
    ]


def measure_pair(name, first, second, speed_m_s):
    recording = open_real_recording(name)
    lens, frames = recording.rig.cameras[second].lens, recording.sample_frames(30)[first]
    table = np.concatenate([match_features(recording, i, first, second, speed_m_s) for i in frames])

    def compute_residuals(change):
        points = Rotation.from_rotvec(change[:3]).apply(table[:, :3]) + change[3:]
        return (lens.project(torch.tensor(points))[0].numpy() - table[:, 3:]).ravel()

    change = least_squares(compute_residuals, np.zeros(6), loss="cauchy", f_scale=0.5).x
    degrees = np.degrees(change[:3])
    size = format_error((np.linalg.norm(change[3:]), np.linalg.norm(degrees)))
    return [name, len(table), size, " ".join(f"{angle:.3f}" for angle in degrees)]


if __name__ == "__main__":
    header = ["set", "matches", "from the reference (cm / °)", "about x, y, z (°)"]
    print_table(
        "The pose between the cameras",
        header,
        [measure_pair(name, *pair) for name, pair in PAIRS.items()],
    )
