"""A pose from matches by RANSAC, which needs no initial estimate."""

import cv2
import numpy as np
import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches

_MIN_INLIER_COUNT = 10
_MAX_MATCH_COUNT = 4000
_MIN_AXIS_COSINE = 0.25
"""Rays further from the optical axis are not usable on the plane z = 1."""
_INLIER_THRESHOLD_PX = 2.0
"""CMRNext's threshold. Likelihoods use the size of one cell instead."""
_MAX_DISTANCE_FROM_GUESS_M = 4.0
_RANSAC_CONFIDENCE = 0.9999


def solve_pnp(
    matches: Matches, lens: Lens, guess: Tensor, seed: int, max_iterations: int = 5000
) -> Tensor | None:
    """Return the pose with most inliers, refined on them, unless it is far from `guess`."""
    if len(matches) < _MIN_INLIER_COUNT:
        return None
    threshold_px = matches.cell_size_px or _INLIER_THRESHOLD_PX
    rows = torch.randperm(len(matches), generator=torch.Generator().manual_seed(seed))
    rows = rows[:_MAX_MATCH_COUNT].to(matches.points.device)
    pixels, points = matches.pixels[rows].double().cpu(), matches.points[rows].double().cpu()
    # OpenCV gets the pixels of an equivalent pinhole, so that it needs no model of the lens.
    rays, focal_px = lens.unproject(pixels), lens.focal_px
    is_in_front = rays[:, 2] > _MIN_AXIS_COSINE * rays.norm(dim=1)
    if is_in_front.sum() < _MIN_INLIER_COUNT:
        return None
    image_points = (rays[is_in_front, :2] / rays[is_in_front, 2:] * focal_px).numpy()
    object_points, camera_matrix = points[is_in_front].numpy(), np.diag([focal_px, focal_px, 1])
    options = cv2.UsacParams()
    options.threshold, options.maxIterations = threshold_px, max_iterations
    options.confidence, options.randomGeneratorState = _RANSAC_CONFIDENCE, seed % 2**31
    is_found, _, rotation, translation, inlier_rows = cv2.solvePnPRansac(
        object_points, image_points, camera_matrix, None, params=options
    )
    if not is_found or len(inlier_rows) < _MIN_INLIER_COUNT:
        return None
    inliers = object_points[inlier_rows.ravel()], image_points[inlier_rows.ravel()]
    rotation, translation = cv2.solvePnPRefineLM(
        *inliers, camera_matrix, None, rotation, translation
    )
    camera_from_lidar = poses.rigid(
        torch.tensor(cv2.Rodrigues(rotation)[0]), torch.tensor(translation).flatten()
    )
    is_near = poses.distance(camera_from_lidar, guess)[0] < _MAX_DISTANCE_FROM_GUESS_M
    return camera_from_lidar if is_near else None


def solve_confident_pnp(
    matches: Matches, lens: Lens, guess: Tensor, seed: int, max_iterations: int = 5000
) -> Tensor | None:
    """Run `solve_pnp` on the more confident half of the matches."""
    confident_matches = matches[matches.confidence >= matches.confidence.median()]
    return solve_pnp(confident_matches, lens, guess, seed, max_iterations)
