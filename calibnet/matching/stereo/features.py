"""SIFT matches between two cameras, for a second camera whose pose is unknown."""

import cv2
import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.matches import Matches
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.protocol import View
from calibnet.matching.stereo.surfaces import fit_surface, resample_to_grey, rescale_pixels

_MAX_FOCAL_PX = 520.0
_MAX_KEYPOINT_COUNT = 1500
_MAX_DISTANCE_RATIO = 0.75
"""Lowe's ratio test."""
_MAX_RELATIVE_RESIDUAL = 0.1
"""Of the surface fit at a keypoint, relative to its inverse depth."""


def match_features(
    first: View, second: View, first_from_scan: Tensor, cache: FeatureCache
) -> Matches:
    """Return the first image's keypoints, lifted onto the scan, with their pixels in the second."""
    first_pixels, first_descriptors = _detect_features(first, cache)
    second_pixels, second_descriptors = _detect_features(second, cache)
    first_rows = second_rows = torch.zeros(0, dtype=torch.long)
    if len(second_pixels) > 1:
        distances = torch.cdist(first_descriptors, second_descriptors)
        distances, nearest = distances.topk(2, largest=False)
        first_rows = (distances[:, 0] < _MAX_DISTANCE_RATIO * distances[:, 1]).nonzero()[:, 0]
        second_rows = nearest[first_rows, 0]
    pixels = first_pixels[first_rows]
    inverse_depths, residuals = (
        fit_surface(first, first.lens, first_from_scan).sample_maps(pixels).T
    )
    camera_points = first.lens.unproject(pixels) / inverse_depths[:, None]
    points = poses.transform(poses.inverse(first_from_scan), camera_points)
    frame = torch.full_like(first_rows, first.frame)
    matches = Matches(points, second_pixels[second_rows], torch.ones(len(points)), frame)
    is_planar = residuals < _MAX_RELATIVE_RESIDUAL * inverse_depths
    return matches[is_planar & points.isfinite().all(1)]


def _detect_features(view: View, cache: FeatureCache) -> tuple[Tensor, Tensor]:
    def run_detector() -> tuple[Tensor, Tensor]:
        image, lens = resample_to_grey(view, min(view.lens.focal_px, _MAX_FOCAL_PX))
        detector = cv2.SIFT.create(_MAX_KEYPOINT_COUNT, contrastThreshold=0.02)
        keypoints, descriptors = detector.detectAndCompute(image, None)
        pixels = torch.tensor([keypoint.pt for keypoint in keypoints]).view(-1, 2)
        descriptor_rows = torch.tensor(descriptors) if keypoints else torch.zeros(0, 128)
        return rescale_pixels(pixels, lens, view.lens), descriptor_rows

    return cache.get_or_compute(view.image, ("sift", view.lens), run_detector)
