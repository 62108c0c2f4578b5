"""One pose and time offset from many pairs of clouds, by symmetric plane-to-plane ICP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.motion import Motion, scale_twists_to_metres
from calibnet.motion.registration import Surfels, build_kd_tree, extract_surfels
from calibnet.recordings.recording import Scan

POINT_SPACING_VOXELS = 1 / 9
"""Scans can be downsampled to this without losing surfels."""
_SURFEL_SCALES, _MAX_VARIANCE_RATIO = (1.0, 1 / 3), 0.1
_MIN_INCIDENCE_COSINE = 0.04
"""The points of a single beam span a plane through the scanner, which is no surface."""
_NORMAL_WEIGHT_VOXELS = 3.0
"""In the search for a correspondence, a unit difference of the normals counts as this distance."""
_SEARCH_RADIUS_VOXELS = 1.2
_MIN_NORMAL_COSINE = math.cos(math.radians(30))
_NORMAL_VARIANCE = 1e-3
"""Errors of the normals give this fraction of a point-to-point Hessian, even on a single plane."""
_TOLERANCE_WIDTHS = 0.03
_MAX_TIME_OFFSET_S = 0.3


@dataclass(frozen=True)
class Kernel:
    """The width of the robust loss, which grows with a surfel's range."""

    width_m: float
    width_rad: float


COARSE_KERNELS = (Kernel(0.6, 0.15), Kernel(0.5, 0.08), Kernel(0.4, 0.04))
MEDIUM_KERNELS = (Kernel(0.3, 0.015), Kernel(0.15, 0.005))
FINE_KERNEL = Kernel(0.05, 0.0015)
LOCAL_KERNELS = (*MEDIUM_KERNELS, FINE_KERNEL)


@dataclass(frozen=True, eq=False)
class SurfelMap:
    surfels: Surfels
    voxel_size_m: float
    path_m: Tensor | None = None
    """For a map of many scans: the distance along the trajectory at which each surfel was seen."""

    @cached_property
    def tree(self) -> KDTree:
        return build_kd_tree(self.compute_keys(self.surfels))

    def compute_keys(self, surfels: Surfels) -> Tensor:
        normal_weight_m = _NORMAL_WEIGHT_VOXELS * self.voxel_size_m
        return torch.cat([surfels.centres, normal_weight_m * surfels.normals], 1)


@dataclass(frozen=True)
class RigState:
    """The reference LiDAR at one instant, in a map of its surroundings."""

    target: SurfelMap
    target_from_reference: Tensor = field(default_factory=lambda: torch.eye(4, dtype=torch.float64))
    motion: Motion = field(default_factory=Motion)
    path_m: float = 0.0


@dataclass(frozen=True)
class ScanPair:
    state: RigState
    source: Surfels
    """In the source's frame, `lag_s` plus the unknown time offset after the state's instant."""
    lag_s: float = 0.0


@dataclass(frozen=True)
class Alignment:
    source_from_reference: Tensor
    time_offset_s: float = 0.0


@dataclass(frozen=True)
class Correspondences:
    """The surfels of one pair that have a near one with a similar normal, in the source's frame."""

    points: Tensor
    normals: Tensor
    normal_errors: Tensor
    """The mean and half the difference of both normals."""
    residuals_m: Tensor
    inlier_weights: Tensor
    """From 0 to 1."""
    weights: Tensor
    """In m⁻², including `inlier_weights`."""
    travel_m: Tensor
    """Of the rig, between the two observations."""
    twist_by_parameter: Tensor
    """(6, 7) derivative of the pair's pose by the alignment's twist and time offset."""

    def compute_jacobians(self, normals: Tensor) -> Tensor:
        """Return the (N, 7) derivatives of the distances along these normals."""
        by_twist = torch.cat([torch.linalg.cross(self.points, normals), normals], 1)
        return by_twist @ self.twist_by_parameter

    def compute_noise_hessian(self) -> Tensor:
        """Return the (7, 7) Hessian that errors of the normals alone can produce."""
        weighted_points = self.weights[:, None] * self.points
        moments, coupling = self.points.T @ weighted_points, poses.hat(weighted_points.sum(0))
        identity = torch.eye(3, dtype=torch.float64)
        rotation_rows = torch.cat([moments.trace() * identity - moments, coupling], 1)
        translation_rows = torch.cat([coupling.T, self.weights.sum() * identity], 1)
        hessian = _NORMAL_VARIANCE * torch.cat([rotation_rows, translation_rows])
        return self.twist_by_parameter.T @ hessian @ self.twist_by_parameter


def extract_oriented_surfels(scan: Scan, voxel_size_m: float, max_count: int) -> Surfels:
    """Return surfels whose normals face the scanner, so that an object's two sides differ.

    Large ones are precise. In a street, often only small ones face along the direction of travel.
    """
    surfels = Surfels.join(
        [
            extract_surfels(scan.points, scale * voxel_size_m, max_count // 2, _MAX_VARIANCE_RATIO)
            for scale in _SURFEL_SCALES
        ]
    )
    cosines = (F.normalize(scan.origin - surfels.centres) * surfels.normals).sum(1, keepdim=True)
    oriented = Surfels(surfels.centres, surfels.normals * cosines.sign(), surfels.thicknesses_m)
    return oriented[cosines[:, 0].abs() > _MIN_INCIDENCE_COSINE]


def find_correspondences(pair: ScanPair, alignment: Alignment, kernel: Kernel) -> Correspondences:
    state, target, time_s = pair.state, pair.state.target, pair.lag_s + alignment.time_offset_s
    target_from_reference = state.target_from_reference @ state.motion.compute_pose(time_s)
    target_from_source = target_from_reference @ poses.inverse(alignment.source_from_reference)
    widths_m = kernel.width_m + kernel.width_rad * pair.source.centres.norm(dim=1)
    radii_m = _SEARCH_RADIUS_VOXELS * target.voxel_size_m + 2 * widths_m
    keys = target.compute_keys(pair.source.transform(target_from_source)).numpy()
    max_radius_m = float(radii_m.numpy().max(initial=0))
    distances_m, rows = map(
        torch.from_numpy, target.tree.query(keys, distance_upper_bound=max_radius_m)
    )
    source_rows = (distances_m < radii_m).nonzero()[:, 0]
    source, rows = pair.source[source_rows], rows[source_rows]
    nearest = target.surfels[rows].transform(poses.inverse(target_from_source))

    is_similar = (nearest.normals * source.normals).sum(1) > _MIN_NORMAL_COSINE
    similar_rows = is_similar.nonzero()[:, 0]
    source, nearest, rows = source[similar_rows], nearest[similar_rows], rows[similar_rows]
    widths_m = widths_m[source_rows[similar_rows]]
    normals = (nearest.normals + source.normals) / 2
    residuals_m = ((nearest.centres - source.centres) * normals).sum(1)
    inlier_weights = (1 + (residuals_m / widths_m).square()).pow(-2)
    variances = (
        (widths_m / 4).square() + source.thicknesses_m.square() + nearest.thicknesses_m.square()
    )
    velocity = (
        poses.adjoint(alignment.source_from_reference) @ state.motion.advance(time_s).velocity
    )
    path_m = torch.zeros_like(widths_m) if target.path_m is None else target.path_m[rows]
    return Correspondences(
        points=(nearest.centres + source.centres) / 2,
        normals=normals,
        normal_errors=normals - source.normals,
        residuals_m=residuals_m,
        inlier_weights=inlier_weights,
        weights=inlier_weights / variances,
        travel_m=(path_m - state.path_m).abs(),
        twist_by_parameter=torch.column_stack([torch.eye(6), -velocity]),
    )


def align_pairs(
    pairs: Sequence[ScanPair],
    start: Alignment,
    kernels: Sequence[Kernel],
    is_time_offset_free: bool = False,
    max_iteration_count: int = 5,
) -> Alignment:
    """Iterate with each kernel in turn. A direction that no surface constrains hardly changes."""
    alignment, free = start, slice(7 if is_time_offset_free else 6)
    for kernel in kernels:
        for _ in range(max_iteration_count):
            hessian = torch.eye(7, dtype=torch.float64)
            gradient, step = torch.zeros(2, 7, dtype=torch.float64)
            for pair in pairs:
                matches = find_correspondences(pair, alignment, kernel)
                jacobians = matches.compute_jacobians(matches.normals)
                weighted_jacobians = jacobians.T * matches.weights
                hessian += weighted_jacobians @ jacobians + matches.compute_noise_hessian()
                gradient += weighted_jacobians @ matches.residuals_m
            step[free] = torch.linalg.solve(hessian[free, free], -gradient[free])
            offset_s = alignment.time_offset_s + float(step[6])
            if abs(offset_s) > _MAX_TIME_OFFSET_S:
                return alignment
            alignment = Alignment(poses.exp(step[:6]) @ alignment.source_from_reference, offset_s)
            if scale_twists_to_metres(step[:6]).norm() < _TOLERANCE_WIDTHS * kernel.width_m:
                break
    return alignment


@dataclass(frozen=True)
class Support:
    """How well surfels agree. The ground fits at many poses, so the worst direction counts."""

    inlier_count: float
    """Of the surfels that face the direction with the fewest."""
    inlier_ratio: float
    """Of the correspondences that face the direction with the lowest ratio."""


def measure_support(correspondences: Sequence[Correspondences]) -> Support:
    normals = torch.cat([matches.normals for matches in correspondences])
    weights = torch.cat([matches.inlier_weights for matches in correspondences])
    inlier_moments = (normals.T * weights) @ normals
    whitening = torch.linalg.cholesky(normals.T @ normals + 1e-3 * torch.eye(3)).inverse()
    return Support(
        inlier_count=float(torch.linalg.eigvalsh(inlier_moments)[0]),
        inlier_ratio=float(torch.linalg.eigvalsh(whitening @ inlier_moments @ whitening.T)[0]),
    )


def score_alignment(pairs: Sequence[ScanPair], alignment: Alignment) -> Support:
    return measure_support([find_correspondences(pair, alignment, FINE_KERNEL) for pair in pairs])
