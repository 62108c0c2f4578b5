"""Matches that keep their whole local distribution, and not only its mode.

Modes are biased, above all along edges. The pose should instead maximize Σ log Z, where Z is a
point's likelihood, blurred by a Gaussian window, at its projection. `fit_gaussians` returns
ordinary matches with the same gradient, so that repeated adjustments (IRLS) reach that maximum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry.matches import Matches, clamp_eigenvalues, rotate_pixels_90

_OUTLIER_ODDS = 0.5
"""Added to every likelihood ratio, which bounds the influence of a wrong distribution."""
_INLIER_SAMPLE_SIZE = 16_000
_MIN_MEAN_SCORE = 0.3
"""Distributions with less information, as for a blank image, have few inliers by definition."""


@dataclass(frozen=True, kw_only=True)
class Likelihoods(Matches):
    """`pixels` and `confidence` describe the modes."""

    ratios: Tensor
    """(N, S, S) likelihood of each cell of a window, relative to the window's mean."""
    centres: Tensor
    """(N, 2) pixel of the window's central cell."""
    cell_px: Tensor
    """(N, 2) width and height of a cell; negative along an axis that the window mirrors."""
    weight: Tensor | None = None
    """(N,) a learnt confidence, which scales the log likelihood. None stands for 1."""
    has_likelihoods = True

    def __post_init__(self) -> None:
        # With the matches innermost in memory, the sums over a window are vectorized across them.
        ratios = self.ratios.movedim(0, -1).contiguous().movedim(-1, 0)
        object.__setattr__(self, "ratios", ratios)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `ratios` in their own memory order, which saves two copies of them."""
        ratios = torch.cat([part.ratios.movedim(0, -1) for part in parts], -1).movedim(-1, 0)
        names = parts[0].get_columns().keys() - {"ratios"}
        return cls(ratios=ratios, **{n: torch.cat([getattr(p, n) for p in parts]) for n in names})

    @property
    def cell_size_px(self) -> float | None:
        return float(self.cell_px[0].abs().max()) if len(self.cell_px) else None

    def rotate_90(self, width: int) -> Self:
        return replace(
            super().rotate_90(width),
            ratios=self.ratios.rot90(1, (1, 2)),
            centres=rotate_pixels_90(self.centres, width),
            cell_px=self.cell_px.flip(1),
        )

    def scale_weights(self, factor: float) -> Self:
        weight = torch.ones_like(self.confidence) if self.weight is None else self.weight
        return replace(self, weight=factor * weight)

    def fit_gaussians(self, projections: Tensor, window_cells: float) -> Matches:
        _, gradient, curvature = self.compute_log_likelihood(projections, window_cells)
        # Along an edge, or in a convex region, the curvature gives no usable step length. The
        # outer product bounds the error at one sigma, so that the robust loss keeps the gradient.
        information = clamp_eigenvalues(curvature) + gradient[:, :, None] * gradient[:, None, :]
        uu, uv, _, vv = information.flatten(1).T
        regularizer = 1e-4 * (uu + vv) + 1e-8
        uu, vv = uu + regularizer, vv + regularizer
        du, dv = gradient.T
        determinant = uu * vv - uv**2
        step_cells = torch.stack([vv * du - uv * dv, uu * dv - uv * du], 1) / determinant[:, None]
        information = torch.stack([uu, uv, uv, vv], 1).view(-1, 2, 2)
        return Matches(
            points=self.points,
            pixels=projections + step_cells * self.cell_px,
            confidence=torch.ones_like(uu) if self.weight is None else self.weight,
            frame=self.frame,
            information=information / (self.cell_px[:, :, None] * self.cell_px[:, None, :]),
            velocities=self.velocities,
        )

    def estimate_inlier_ratio(self, projections: Tensor, threshold_px: float) -> float:
        """Return the mixture weight of the distributions against a uniform one, by their moments.

        The log likelihood at the projections is placed between its mean for uniform pixels (0) and
        its mean for pixels drawn from the distributions (1). A broad distribution, as on a plain
        surface or between sparse beams, adds to neither, so the scan's density has no effect.
        """
        stride = len(self) // _INLIER_SAMPLE_SIZE + 1
        sample = self[::stride] if stride > 1 else self
        scores = (sample.ratios + _OUTLIER_ODDS).log()
        scores = scores - scores.mean((1, 2), keepdim=True)
        grid = (projections[::stride] - sample.centres) / sample.cell_px / (scores.shape[-1] / 2)
        grid = grid.to(scores).nan_to_num(2)[:, None, None]
        observed = F.grid_sample(scores[:, None], grid, align_corners=False).sum()
        expected = (scores * sample.ratios).mean((1, 2)).sum()
        min_expected = _MIN_MEAN_SCORE * max(len(sample), 1)
        return float((observed / expected.clamp_min(min_expected)).clamp(0, 1))

    def compute_log_likelihood(
        self, projections: Tensor, window_cells: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return log Z, its (N, 2) gradient, and the (N, 2, 2) curvature -∇²Z/Z, in cells."""
        side, sigma = self.ratios.shape[-1], window_cells
        cells = torch.arange(side, device=projections.device)[:, None] - side // 2
        positions = ((projections - self.centres) / self.cell_px).T.contiguous()
        offsets = (cells - positions[:, None]) / sigma
        squares = offsets.square()
        gaussian = (-0.5 * squares.clamp_max(60)).exp() / (sigma * (2 * torch.pi) ** 0.5)
        derivatives = gaussian * offsets / sigma, gaussian * (squares - 1) / sigma**2
        kernels_u, kernels_v = torch.stack([gaussian, *derivatives], 1)  # [order, cell, match]
        # The ratio is 1 outside the window, so only the excess over 1 is integrated.
        row_moments = -kernels_v.sum(1, keepdim=True).repeat(1, side, 1)
        for row, ratios in enumerate(self.ratios.movedim(0, -1)):
            row_moments.addcmul_(kernels_v[:, row, None], ratios)

        def integrate(order_u: int, order_v: int) -> Tensor:
            return (kernels_u[order_u] * row_moments[order_v]).sum(0)

        total = integrate(0, 0) + 1 + _OUTLIER_ODDS
        gradient = torch.stack([integrate(1, 0), integrate(0, 1)], 1) / total[:, None]
        mixed = integrate(1, 1)
        curvature = (
            -torch.stack([integrate(2, 0), mixed, mixed, integrate(0, 2)], 1) / total[:, None]
        )
        return (total / (1 + _OUTLIER_ODDS)).log(), gradient, curvature.view(-1, 2, 2)
