"""Registering two point clouds by point-to-plane ICP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.motion import scale_twists_to_metres
from calibnet.recordings.recording import Scan

_MAX_SURFEL_COUNT = 2500
_SURFEL_POINT_COUNT = 16
_MAX_DISPLACEMENT_VOXELS = 0.025
"""ICP keeps its correspondences until the pose has changed by this much."""


@dataclass(frozen=True)
class Surfels:
    """Small planar patches of a cloud."""

    centres: Tensor
    normals: Tensor
    thicknesses_m: Tensor
    """The RMS distance of each one's points from its plane."""

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, rows: Tensor | slice) -> Surfels:
        return Surfels(self.centres[rows], self.normals[rows], self.thicknesses_m[rows])

    @classmethod
    def join(cls, parts: Sequence[Surfels]) -> Surfels:
        columns = [(part.centres, part.normals, part.thicknesses_m) for part in parts]
        return cls(*map(torch.cat, zip(*columns, strict=True)))

    def transform(self, other_from_cloud: Tensor) -> Surfels:
        centres = poses.transform(other_from_cloud, self.centres)
        return Surfels(centres, self.normals @ other_from_cloud[:3, :3].T, self.thicknesses_m)


def downsample_scan(scan: Scan, voxel_size_m: float) -> Scan:
    """Keep the first point of each voxel, in the scan's order."""
    return scan[select_voxel_rows(scan.points, voxel_size_m)]


def select_voxel_rows(points: Tensor, voxel_size_m: float) -> Tensor:
    """Return the row of the first point of each voxel, in increasing order."""
    # Sorting voxel and row packed into one integer is much faster than a stable argsort. The
    # grid wraps after thousands of voxels.
    row_bits = len(points).bit_length()
    axis_bits = (63 - row_bits) // 3
    x, y, z = ((points / voxel_size_m).floor().long().numpy() & (2**axis_bits - 1)).T
    voxels = (x << axis_bits | y) << axis_bits | z
    keys = np.sort(voxels << row_bits | np.arange(len(voxels)))
    is_first = np.diff(keys >> row_bits, prepend=-1) > 0
    return torch.from_numpy(np.sort(keys[is_first] & (2**row_bits - 1)))


def build_kd_tree(points: Tensor) -> KDTree:
    return KDTree(points.numpy(), 32, compact_nodes=False, balanced_tree=False)


def extract_surfels(
    points: Tensor,
    voxel_size_m: float,
    max_count: int = _MAX_SURFEL_COUNT,
    max_variance_ratio: float = 0.02,
) -> Surfels:
    """`max_variance_ratio` limits a patch's variance along its normal, relative to its width."""
    cloud = downsample_scan(Scan(points), voxel_size_m / 3).points.double()
    seeds = cloud[:: len(cloud) // max_count + 1]
    neighbour_ranks = list(range(1, min(_SURFEL_POINT_COUNT, len(cloud)) + 1))
    _, neighbour_rows = build_kd_tree(cloud).query(seeds.numpy(), neighbour_ranks)
    neighbours = cloud[torch.from_numpy(neighbour_rows)]
    centres = neighbours.mean(1)
    offsets = neighbours - centres[:, None]
    variances, axes = torch.linalg.eigh(offsets.mT @ offsets)
    is_thin = variances[:, 0] < max_variance_ratio * variances[:, 1]
    is_planar = is_thin & (variances[:, 1] > 0.03 * variances[:, 2])
    thicknesses_m = (variances[is_planar, 0].abs() / len(neighbour_ranks)).sqrt()
    return Surfels(centres[is_planar], axes[is_planar, :, 0], thicknesses_m)


def register_point_to_plane(
    target: Surfels,
    source: Tensor,
    target_from_source: Tensor,
    voxel_size_m: float,
    kernel_widths: Sequence[float],
) -> tuple[Tensor, Tensor]:
    """Return the refined pose, and each surfel's final robust weight from 0 to 1.

    Point-to-point ICP would be biased by centimetres by the pattern of the beams. There is one
    iteration for each of `kernel_widths`, which are in voxels.
    """
    tree, displacement_m = build_kd_tree(source), math.inf
    for kernel_width in kernel_widths:
        if displacement_m > _MAX_DISPLACEMENT_VOXELS * voxel_size_m:
            queries = poses.transform(poses.inverse(target_from_source), target.centres).numpy()
            rows = torch.from_numpy(tree.query(queries, distance_upper_bound=voxel_size_m)[1])
            displacement_m = 0.0
        is_matched = rows < len(source)
        points = poses.transform(target_from_source, source[rows[is_matched]])
        normals = target.normals[is_matched]
        residuals = ((points - target.centres[is_matched]) * normals).sum(1)
        weights = (1 + (residuals / (voxel_size_m * kernel_width)) ** 2) ** -2
        weighted_jacobian, hessian = _linearize(points, normals, weights)
        step = torch.linalg.solve(hessian, -weighted_jacobian @ residuals)
        target_from_source = poses.exp(step) @ target_from_source
        displacement_m += float(scale_twists_to_metres(step).norm())
    surfel_weights = weights.new_zeros(len(target.centres)).masked_scatter(is_matched, weights)
    return target_from_source, surfel_weights


def compute_unit_sigmas(target: Surfels, weights: Tensor) -> Tensor:
    """Return the (6,) standard deviations of a registered pose, for residuals of 1 m."""
    _, hessian = _linearize(target.centres, target.normals, weights)
    return hessian.inverse().diagonal().sqrt()


def _linearize(points: Tensor, normals: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted (6, N) transposed Jacobian of the residuals, and the Hessian."""
    jacobian = torch.cat([torch.linalg.cross(points, normals), normals], 1)
    weighted_jacobian = jacobian.T * weights
    # The damping keeps an unconstrained direction at its initial value.
    return weighted_jacobian, weighted_jacobian @ jacobian + torch.eye(6)
