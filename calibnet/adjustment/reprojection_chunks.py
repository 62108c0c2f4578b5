"""The memory layout of the reprojection term, and its evaluation on one chunk of matches.

Matches are stored as rows of equal length, each from one camera, so that cameras with unequal
match counts share every tensor operation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF, BlockLayout, State
from calibnet.adjustment.objective import HessianMode
from calibnet.adjustment.sensor_model import CameraObservations, compute_pixel_jacobians
from calibnet.geometry.lenses import Lens, Pinhole
from calibnet.geometry.matches import Matches
from calibnet.geometry.precision import multiply_matrices

_MAX_ROW_LENGTH = 1024
_CPU_CHUNK_MATCH_COUNT = 65536
"""Matches per chunk on a CPU, so that the intermediate tensors stay in the cache."""
_MAX_ERROR_PX = 1e6
"""Errors are clamped to this. It is also the error of a point that stops projecting."""


@dataclass(frozen=True)
class Chunk:
    """R rows of B matches, whose cameras have the same model."""

    pose_indices: Tensor
    """(R,) into `State.poses`."""
    vector_indices: Tensor
    """(R, D) into `State.vector`: the entries of the point blocks, then of the lens blocks."""
    lens: Lens
    """With tensor parameters that broadcast over (R, B)."""
    lens_parameters: Tensor
    """(R, P)."""
    points: Tensor
    """(R, 3, B)."""
    pixels: Tensor
    """(2, R, B)."""
    weights: Tensor
    """(R, B): the square root of the confidence, or 0 for padding and for rejected matches."""
    whitening: Tensor | None
    """(3, R, B): the entries a, b, d of U = [[a, b], [0, d]], where UᵀU is the information."""
    point_jacobians: Tensor | None
    """(D, R, 3, B)."""
    lens_jacobians: Tensor | None
    """(R, P, D)."""

    def apply_state(self, state: State) -> tuple[Lens, Tensor, Tensor]:
        """Return the lens, the (R, 3, 3) rotations and the (R, 3, B) camera-frame points."""
        pose = state.poses.index_select(0, self.pose_indices).to(self.points.dtype)
        lens, points = self.lens, self.points
        if self.point_jacobians is not None:
            values = state.vector[self.vector_indices].to(points.dtype).T
            for value, jacobian in zip(values, self.point_jacobians, strict=False):
                points = points + value[:, None, None] * jacobian
        if self.lens_jacobians is not None:
            values = state.vector[self.vector_indices[:, None, -self.lens_jacobians.shape[2] :]]
            corrections = (self.lens_jacobians * values.to(points.dtype)).sum(2)
            lens = _bind_parameters(lens, self.lens_parameters + corrections)
        rotations = pose[:, :3, :3]
        return lens, rotations, multiply_matrices(rotations, points).add_(pose[:, :3, 3:])

    def compute_residuals(self, lens: Lens, camera_points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitened (2, R, B) residuals, and the mask of the points that project."""
        pixels, is_valid = lens.project(camera_points.mT)
        return self._whiten(pixels.movedim(-1, 0) - self.pixels), is_valid

    def linearize(self, state: State, scale_px: float, mode: HessianMode) -> tuple[Tensor, Tensor]:
        """Return each row's Σ log(1 + s/δ²), and its (R, 6 + D, K) normal equations [H, g]."""
        lens, rotations, camera_points = self.apply_state(state)
        residuals, is_valid = self.compute_residuals(lens, camera_points)
        weights, max_ratio = self.weights, (_MAX_ERROR_PX / scale_px) ** 2
        residuals = residuals * weights
        ratios = (residuals[0] * residuals[0]).addcmul_(residuals[1], residuals[1])
        ratios = ratios.mul_(scale_px**-2)
        # On a CPU the test is cheaper than the masking; on a GPU it would synchronize.
        if not (is_valid.is_cpu and is_valid.view(torch.uint8).min()):
            ratios = torch.where(is_valid, ratios, max_ratio * (weights > 0))
            weights, residuals = weights * is_valid, residuals * is_valid
        ratios = ratios.clamp_max(max_ratio)
        losses, divisors = ratios.log1p().sum(-1), ratios + 1
        compute_columns = partial(
            compute_pixel_jacobians,
            lens,
            camera_points,
            rotations,
            self.point_jacobians,
            self.lens_jacobians,
        )
        if mode is HessianMode.OMITTED:
            by_u, by_v = residuals * (weights / divisors)

            def contract_vectors(vectors: Tensor) -> Tensor:
                u, v = self._whiten(vectors)
                return (u * by_u).addcmul_(v, by_v)[None]

            sums = [column.sum(-1) for column in compute_columns(contract_vectors)]
            return losses, torch.cat(sums).T[..., None]
        if mode is HessianMode.REWEIGHTED:
            divisors = divisors.sqrt()
            residuals = residuals / divisors
        robust_weights = weights / divisors
        columns = compute_columns(lambda vectors: self._whiten(vectors) * robust_weights)
        rows = torch.stack([*columns, residuals]).flatten(1, 2).transpose(0, 1)
        return losses, multiply_matrices(rows[:, :-1], rows.mT).unflatten(0, (2, -1)).sum(0)

    def _whiten(self, vectors: Tensor) -> Tensor:
        """Multiply (2, ..., R, B) pixel vectors by U."""
        if self.whitening is None:
            return vectors
        a, b, d = self.whitening
        return torch.stack([torch.addcmul(a * vectors[0], b, vectors[1]), d * vectors[1]])


@dataclass(frozen=True)
class ChunkedMatches:
    chunks: Sequence[Chunk]
    columns: Tensor
    """(rows, 6 + D) the state's columns that each row depends on."""
    camera_slices: Sequence[slice]
    """Where each camera's matches are in the flattened rows."""


def split_into_chunks(layout: BlockLayout, cameras: Sequence[CameraObservations]) -> ChunkedMatches:
    """Matches with a NaN or an infinity get weight 0."""
    counts = [len(camera.matches) for camera in cameras]
    row_length = _choose_row_length(max(*counts, 1))
    row_counts = [max(math.ceil(count / row_length), 1) for count in counts]
    offsets = [row_length * row for row in accumulate(row_counts, initial=0)]
    camera_of_row = [index for index, count in enumerate(row_counts) for _ in range(count)]

    # Cameras with fewer block entries than the others are padded with zero Jacobians.
    point_columns = _pad_columns(layout, [layout.get_columns(c.point_jacobians) for c in cameras])
    lens_columns = _pad_columns(layout, [layout.get_columns(c.lens_jacobians) for c in cameras])
    point_dof, lens_dof = len(point_columns[0]), len(lens_columns[0])
    camera_columns = [
        layout.get_columns([camera.pose_block]) + point_columns[index] + lens_columns[index]
        for index, camera in enumerate(cameras)
    ]
    columns = layout.make_indices([camera_columns[index] for index in camera_of_row])
    pose_indices, vector_indices = (
        columns[:, 0] // POSE_DOF,
        columns[:, POSE_DOF:] - layout.pose_dof,
    )

    has_information = any(camera.matches.information is not None for camera in cameras)
    table = _fill_table(cameras, offsets, has_information, point_dof)
    table = table.view(len(table), -1, row_length)
    max_row_count = _CPU_CHUNK_MATCH_COUNT // row_length if table.is_cpu else len(camera_of_row)
    sizes = _choose_chunk_sizes(cameras, camera_of_row, max_row_count)
    parameters = [camera.lens.parameters for camera in cameras]
    camera_jacobians = [_join_lens_jacobians(c, lens_dof) for c in cameras] if lens_dof else []
    chunks = []
    for end, size, entries in zip(accumulate(sizes), sizes, table.split(sizes, 1), strict=True):
        rows = slice(end - size, end)
        indices = camera_of_row[rows]
        lens_parameters = torch.stack([parameters[index] for index in indices]).to(table)
        lens_jacobians = point_jacobians = None
        if lens_dof:
            lens_jacobians = torch.stack([camera_jacobians[index] for index in indices]).to(table)
        if point_dof:
            point_jacobians = entries[-3 * point_dof :].unflatten(0, (-1, 3)).transpose(1, 2)
        confidence = entries[5]
        chunk = Chunk(
            pose_indices=pose_indices[rows],
            vector_indices=vector_indices[rows],
            lens=_bind_parameters(cameras[indices[0]].lens, lens_parameters),
            lens_parameters=lens_parameters,
            points=entries[:3].transpose(0, 1),
            pixels=entries[3:5],
            # The lower bound keeps the derivative of the square root finite at 0.
            weights=confidence.clamp_min(1e-30).sqrt() * confidence.sign().clamp_min(0),
            whitening=_factorize_information(entries[6:9]) if has_information else None,
            point_jacobians=point_jacobians,
            lens_jacobians=lens_jacobians,
        )
        chunks.append(chunk)
    slices = [slice(start, start + count) for start, count in zip(offsets, counts, strict=False)]
    return ChunkedMatches(chunks, columns, slices)


def _choose_row_length(match_count: int) -> int:
    """Return the length at which a camera with this many matches needs no padding."""
    return math.ceil(match_count / math.ceil(match_count / _MAX_ROW_LENGTH))


def _fill_table(
    cameras: Sequence[CameraObservations],
    offsets: Sequence[int],
    has_information: bool,
    point_dof: int,
) -> Tensor:
    """Return one column per match: point, pixel, confidence, information and point Jacobians."""
    parts: list[list[Tensor]] = []
    for camera, start, padded_end in zip(cameras, offsets, offsets[1:], strict=False):
        matches = camera.matches
        columns = [matches.points, matches.pixels, matches.confidence]
        if has_information:
            columns += _get_information_entries(matches)
        jacobians = [item for part in camera.point_jacobians.values() for item in part.unbind(2)]
        columns += jacobians + [
            torch.zeros_like(matches.points) for _ in range(point_dof - len(jacobians))
        ]
        parts.append(columns)
        if padding_count := padded_end - start - len(matches):
            parts.append([column.new_zeros(padding_count, *column.shape[1:]) for column in columns])
            if len(matches):  # a real point projects, and so needs no masking
                parts[-1][0] += matches.points[:1].detach()
    rows: list[Tensor] = []
    for joined in map(torch.cat, zip(*parts, strict=True)):
        rows += joined.unbind(1) if joined.ndim == 2 else [joined]
    table = cameras[0].matches.points.new_empty(len(rows), offsets[-1])
    for index, row in enumerate(rows):  # several times faster than `stack` for strided rows
        table[index] = row
    if not table.sum().isfinite():
        table = torch.where(table.isfinite().all(0), table, 0)
    return table


def _choose_chunk_sizes(
    cameras: Sequence[CameraObservations], camera_of_row: Sequence[int], max_row_count: int
) -> list[int]:
    """Consecutive cameras share chunks if they are pinholes, or have the very same lens model."""
    camera_keys = [
        None if isinstance(camera.lens, Pinhole) else (id(camera.lens), id(camera.lens_jacobians))
        for camera in cameras
    ]
    keys = [camera_keys[index] for index in camera_of_row]
    sizes = []
    for _, group in groupby(keys):
        row_count = len(list(group))
        starts = range(0, row_count, max_row_count)
        sizes += [min(max_row_count, row_count - start) for start in starts]
    return sizes


def _bind_parameters(lens: Lens, parameters: Tensor) -> Lens:
    """Apply (R, P) parameters, which differ between rows only for pinholes."""
    return lens.with_parameters(parameters[:, None] if isinstance(lens, Pinhole) else parameters[0])


def _pad_columns(layout: BlockLayout, columns: Sequence[list[int]]) -> list[list[int]]:
    length = max(map(len, columns))
    return [row + [layout.pose_dof] * (length - len(row)) for row in columns]


def _join_lens_jacobians(camera: CameraObservations, dof: int) -> Tensor:
    empty = torch.zeros(len(camera.lens.parameters), 0, dtype=torch.float64)
    jacobian = torch.cat([empty, *(part.cpu() for part in camera.lens_jacobians.values())], 1)
    return F.pad(jacobian, (0, dof - jacobian.shape[1]))


def _get_information_entries(matches: Matches) -> list[Tensor]:
    if matches.information is None:
        ones = matches.points.new_ones(len(matches))
        return [ones, torch.zeros_like(ones), ones]
    uu, uv, vu, vv = matches.information.flatten(1).T
    return [uu, (uv + vu) / 2, vv]


def _factorize_information(entries: Tensor) -> Tensor:
    """Return the Cholesky factor's entries, also for a singular matrix, as along an edge."""
    uu, uv, vv = entries
    a = uu.clamp_min(1e-20).sqrt()
    b = uv / a
    return torch.stack([a, b, (vv - b.square()).clamp_min(1e-20).sqrt()])
