"""Stage 2 of the paper as an `nn.Module`: the bundle adjustment over the cameras' poses."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from calibnet.adjustment.blocks import ParameterBlock
from calibnet.adjustment.sensor_model import CameraObservations, make_time_offset_block
from calibnet.adjustment.shapes import validate_matches, validate_shapes
from calibnet.adjustment.solver import BlockSolution, GradientFault, solve_blocks
from calibnet.errors import InputError
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches
from calibnet.settings import AdjustmentSettings

_REMEDIES: dict[GradientFault, str] = {
    "degenerate": "too few of its matches are within gate_px, or they do not constrain the pose; "
    "for noisy matches, raise gate_px or set it to None",
    "indefinite": "the solve did not end at a strict minimum; raise cauchy_scale_px",
    "unconverged": "the solve did not converge; raise max_iterations or cauchy_scale_px",
}
_LIBRARY_PREFIXES = (str(Path(__file__).parent), str(Path(torch.__file__).parent))
"""A warning names the first caller outside these."""


class ZeroGradientWarning(RuntimeWarning):
    """A camera's pose passes back a gradient of zero. Each layer warns once."""


@dataclass(frozen=True)
class Adjustment:
    camera_from_lidar: Tensor
    """(C, 4, 4) float64."""
    converged: Tensor
    """(C,) whether the camera had enough matches and converged. It may still be wrong."""
    inliers: list[Tensor]
    """Per camera, the (N,) mask of the matches in the last solve."""
    hessian: Tensor
    """(6·C, 6·C) approximate Hessian over [ω, t] in each camera's axes; 0 for a fixed camera."""
    cost: float
    """The objective of the last solve."""
    skipped: tuple[GradientFault | None, ...] = ()
    """If any input requires gradients: per camera, why its pose has none, or else None."""
    time_offsets_s: Tensor | None = None
    """(C,) if any matches have velocities: how much later than assumed each camera exposes."""


@dataclass(frozen=True)
class AdjustmentBatch:
    rigs: list[Adjustment]

    @property
    def skipped(self) -> Counter[GradientFault]:
        """The number of cameras without a gradient, by cause."""
        return Counter(fault for rig in self.rigs for fault in rig.skipped if fault)


class BundleAdjustment(nn.Module):
    """Solves, rejects the matches beyond the gate, and solves again.

    It runs on the matches' device and in their precision, float32 or float64. The poses are
    differentiable with respect to the matches, the intrinsics and the first estimates. A camera
    that does not reach a strict minimum has zero gradients, and is named in `skipped`. The first
    one raises a `ZeroGradientWarning`.
    """

    def __init__(self, settings: AdjustmentSettings = AdjustmentSettings()) -> None:
        super().__init__()
        self.settings = settings
        self._has_warned = False

    def forward(
        self,
        lenses: Sequence[Lens],
        matches: Sequence[Matches],
        camera_from_lidar: Tensor,
        fixed: Sequence[bool] | None = None,
        inliers: Sequence[Tensor] | None = None,
    ) -> Adjustment:
        """Adjust C cameras from their (C, 4, 4) first estimates, which centre the priors.

        `inliers`, such as those of an earlier result, replace the gate's choice.
        """
        if isinstance(lenses, Lens) or isinstance(matches, Matches):
            raise InputError("give lenses and matches as lists, with one entry for each camera")
        count = len(lenses)
        fixed = [False] * count if fixed is None else fixed
        shape = tuple(getattr(camera_from_lidar, "shape", ()))
        if shape != (count, 4, 4) or not len(matches) == len(fixed) == count:
            raise InputError(
                "give one lens, one set of matches and one 4 × 4 pose for each camera, not "
                f"{count} lenses, {len(matches)} sets of matches, {len(fixed)} `fixed` flags and "
                f"poses of shape {shape}"
            )
        pose_names = [f"pose/{index}" for index in range(count)]
        offset_names = [f"time_offset/{index}" for index in range(count)]
        blocks = list(
            map(ParameterBlock, pose_names, camera_from_lidar, map(bool, fixed), strict=True)
        )
        for index, part in enumerate(matches):
            if not isinstance(part, Matches) or part.velocities is not None:
                validate_matches(part, f"camera {index}")  # `solve_blocks` validates the others
        has_velocities = any(part.velocities is not None for part in matches)
        if has_velocities:
            blocks += map(make_time_offset_block, offset_names)
        cameras = []
        for index, (lens, part) in enumerate(zip(lenses, matches, strict=True)):
            point_jacobians = {}
            if part.velocities is not None:
                point_jacobians[offset_names[index]] = part.velocities[..., None]
            cameras.append(CameraObservations(lens, part, pose_names[index], point_jacobians))

        solution = self.solve_blocks(blocks, cameras, inliers)
        values, pose_dof = solution.values, solution.layout.pose_dof
        return Adjustment(
            camera_from_lidar=torch.stack([values[name] for name in pose_names]),
            converged=solution.converged,
            inliers=solution.inliers,
            hessian=solution.hessian[:pose_dof, :pose_dof],
            cost=solution.cost,
            skipped=solution.skipped,
            time_offsets_s=torch.cat([values[n] for n in offset_names]) if has_velocities else None,
        )

    def solve_blocks(
        self,
        blocks: Sequence[ParameterBlock],
        cameras: Sequence[CameraObservations],
        inliers: Sequence[Tensor] | None = None,
    ) -> BlockSolution:
        """Solve for any set of named blocks, such as poses, time offsets and intrinsics."""
        validate_shapes(blocks, cameras)
        solution = solve_blocks(blocks, cameras, self.settings, inliers)
        if not self._has_warned and (fault := next(filter(None, solution.skipped), None)):
            self._has_warned = True
            message = (
                f"camera {solution.skipped.index(fault)} passes back a zero gradient: "
                f"{_REMEDIES[fault]}. This layer warns only once; see `skipped` in each result"
            )
            warnings.warn(message, ZeroGradientWarning, skip_file_prefixes=_LIBRARY_PREFIXES)
        return solution

    def batch(
        self,
        lenses: Sequence[Sequence[Lens]],
        matches: Sequence[Sequence[Matches]],
        camera_from_lidar: Sequence[Tensor] | Tensor,
    ) -> AdjustmentBatch:
        """Adjust several independent rigs, with any numbers of cameras and matches."""
        if not len(lenses) == len(matches) == len(camera_from_lidar):
            raise InputError("give lenses, matches and first estimates for each rig")
        return AdjustmentBatch(list(map(self, lenses, matches, camera_from_lidar, strict=True)))
