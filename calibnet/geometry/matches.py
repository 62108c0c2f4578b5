"""2D-3D correspondences of one camera."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """A table whose fields are tensors with one row per item, or None."""

    def get_columns(self) -> dict[str, Any]:
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: column for name, column in columns.items() if column is not None}

    def __len__(self) -> int:
        return len(next(iter(self.get_columns().values())))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]
        return type(self)(**{name: column[rows] for name, column in self.get_columns().items()})

    def to(self, device: torch.device | str) -> Self:
        columns = self.get_columns()
        return type(self)(**{name: column.to(device) for name, column in columns.items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        names = parts[0].get_columns()
        return cls(**{name: torch.cat([getattr(part, name) for part in parts]) for name in names})


@dataclass(frozen=True)
class Matches(Rows):
    points: Tensor
    """(N, 3) in the LiDAR frame, metres."""
    pixels: Tensor
    """(N, 2) where the camera sees each point, as (u, v)."""
    confidence: Tensor
    """(N,) from 0 to 1. It weights the squared error, so the residual's weight is √confidence."""
    frame: Tensor
    """(N,) integer index of each match's frame."""
    information: Tensor | None = None
    """(N, 2, 2) inverse covariance of the pixel, in px⁻². None stands for the identity."""
    velocities: Tensor | None = None
    """(N, 3) derivative of each point with respect to the exposure time, in m/s.

    If given, the bundle adjustment also solves for the camera's time offset.
    """
    has_likelihoods: ClassVar[bool] = False
    """Whether each match holds a distribution over pixels, of which `pixels` is only the mode."""

    def __len__(self) -> int:
        return self.points.shape[0]

    @property
    def cell_size_px(self) -> float | None:
        """The resolution of those distributions, or None if there are none."""
        return None

    def fit_gaussians(self, projections: Tensor, window_cells: float) -> Matches:
        """Return one Gaussian per match that is valid near the (N, 2) `projections`."""
        return self

    def count_inliers(self, projections: Tensor, threshold_px: float) -> int:
        """Return the number of `pixels` within the threshold of their (N, 2) projections."""
        return int(((projections - self.pixels).norm(dim=1) <= threshold_px).sum())

    def estimate_inlier_ratio(self, projections: Tensor, threshold_px: float) -> float:
        """Return the fraction of the matches that support these projections."""
        return self.count_inliers(projections, threshold_px) / max(len(self), 1)

    def scale_weights(self, factor: float) -> Self:
        """Return the matches with their terms of the objective weighted by a factor up to 1."""
        return replace(self, confidence=factor * self.confidence)

    def drop_likelihoods(self) -> Matches:
        """Return only the columns of `Matches`."""
        return Matches(*(getattr(self, field.name) for field in fields(Matches)))

    def rotate_90(self, width: int) -> Self:
        """Return the matches after an image of this width is rotated 90° anticlockwise."""
        information = self.information
        if information is not None:
            information = information.flip(1, 2) * information.new_tensor([[1, -1], [-1, 1]])
        return replace(self, pixels=rotate_pixels_90(self.pixels, width), information=information)


def join_matches(parts: Sequence[Matches]) -> Matches:
    """Concatenate matches of one type, keeping that type."""
    return type(parts[0]).join(parts)


def transfer_matches(parts: Sequence[Matches], device: torch.device | str) -> list[Matches]:
    """Move matches of one type to a device, with one copy per column for all of them."""
    if parts[0].points.device == torch.device(device):
        return list(parts)
    joined, bounds = join_matches(parts).to(device), accumulate(map(len, parts), initial=0)
    return [joined[start:stop] for start, stop in pairwise(bounds)]


def rotate_pixels_90(pixels: Tensor, width: int) -> Tensor:
    return torch.stack([pixels[:, 1], width - 1 - pixels[:, 0]], 1)


def clamp_eigenvalues(matrices: Tensor) -> Tensor:
    """Return symmetric (N, 2, 2) matrices with their negative eigenvalues set to zero."""
    uu, uv, _, vv = matrices.flatten(1).T
    mean = (uu + vv) / 2
    radius = ((uu - vv).square() / 4 + uv.square() + 1e-24).sqrt()
    larger, smaller = (mean + radius).clamp_min(0), (mean - radius).clamp_min(0)
    new_mean, scale = (larger + smaller) / 2, (larger - smaller) / (2 * radius)
    anisotropy = scale * (uu - mean)
    entries = [new_mean + anisotropy, scale * uv, scale * uv, new_mean - anisotropy]
    return torch.stack(entries, 1).view(-1, 2, 2)
