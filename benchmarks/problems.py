"""Synthetic adjustment problems with a known truth, built with NumPy and SciPy alone."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from calibnet import Matches, Pinhole


@dataclass
class CameraProblem:
    lens: Pinhole
    truth: np.ndarray
    start: np.ndarray
    points: np.ndarray
    pixels: np.ndarray
    confidence: np.ndarray
    frame: np.ndarray

    def build_matches(self, dtype: torch.dtype = torch.float64) -> Matches:
        columns = (self.points, self.pixels, self.confidence)
        return Matches(*(torch.tensor(c, dtype=dtype) for c in columns), torch.tensor(self.frame))


def build_pose(rotation: Rotation, translation: np.ndarray) -> np.ndarray:
    return np.vstack([np.column_stack([rotation.as_matrix(), translation]), [0, 0, 0, 1]])


def make_problem(
    counts: list[int],
    seed: int = 0,
    noise_px: float = 1.0,
    outliers: float = 0.2,
    weighted: bool = False,
    start_m: float = 0.05,
    start_deg: float = 0.3,
) -> list[CameraProblem]:
    """Return cameras evenly spaced in yaw, with points at depths of 4 to 50 m in ten frames."""
    rng = np.random.default_rng(seed)
    cameras = []
    for index, count in enumerate(counts):
        focal = 700.0 + 15 * index
        lens = Pinhole(1242, 375, focal, focal + 3, 610.0, 175.0)
        orientation = Rotation.from_euler("zxz", [360 * index / len(counts), 90, 0], degrees=True)
        truth = build_pose(
            Rotation.from_rotvec(rng.normal(0, 0.05, 3)) * orientation, rng.uniform(-0.5, 0.5, 3)
        )
        pixels = rng.uniform(0, [lens.width - 1, lens.height - 1], (count, 2))
        rays = np.column_stack([(pixels - [lens.cx, lens.cy]) / [lens.fx, lens.fy], np.ones(count)])
        points = (rays * rng.uniform(4, 50, (count, 1)) - truth[:3, 3]) @ truth[:3, :3]
        pixels += rng.normal(0, noise_px, (count, 2))
        pixels += rng.uniform(-50, 50, (count, 2)) * (rng.random((count, 1)) < outliers)
        axis, direction = Rotation.random(2, rng).apply([1, 0, 0])
        start = (
            build_pose(Rotation.from_rotvec(np.radians(start_deg) * axis), start_m * direction)
            @ truth
        )
        confidence = rng.uniform(0.1, 1, count) if weighted else np.ones(count)
        frame = rng.integers(10, size=count)
        cameras.append(CameraProblem(lens, truth, start, points, pixels, confidence, frame))
    return cameras


def measure_max_error(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Return the maximum pose error between two (C, 4, 4) rigs, in metres and degrees."""
    difference = np.asarray(a) @ np.linalg.inv(np.asarray(b))
    angles = Rotation.from_matrix(difference[..., :3, :3]).magnitude()
    return np.linalg.norm(difference[..., :3, 3], axis=-1).max(), np.degrees(angles).max()
