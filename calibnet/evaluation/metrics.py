"""Calibration errors as torchmetrics metrics. They gather every estimate under DDP."""

import math

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from calibnet.geometry import poses
from calibnet.results import PROMISE_DEG, PROMISE_M


class PoseError(Metric):
    """Et, ER and the success rate.

    A failed estimate counts as an infinite error, so it raises the medians and lowers the rate.
    Medians take the lower middle value, as in CMRNext's tables.
    """

    full_state_update = False
    higher_is_better = False
    errors: list[Tensor]

    def __init__(self, success_m: float = PROMISE_M, success_deg: float = PROMISE_DEG) -> None:
        super().__init__()
        self.success_m, self.success_deg = success_m, success_deg
        self.add_state("errors", [], dist_reduce_fx="cat")

    def update(self, estimate: Tensor, truth: Tensor) -> None:
        """Add (..., 4, 4) extrinsics. An estimate that holds a NaN has failed."""
        errors = torch.stack(poses.distance(truth, estimate), -1)
        has_failed = errors.isnan().any(-1, keepdim=True)
        # Flat and in the metric's own dtype, which is what a process with no estimates sends.
        self.errors.append(
            errors.masked_fill(has_failed, math.inf).flatten().to(self.device, self.dtype)
        )

    def compute(self) -> dict[str, Tensor]:
        flat = dim_zero_cat(self.errors) if len(self.errors) else torch.zeros(0, device=self.device)
        metres, degrees = flat.view(-1, 2).T
        return {
            "et_m": metres.median(),
            "er_deg": degrees.median(),
            "success_rate": ((metres < self.success_m) & (degrees < self.success_deg))
            .float()
            .mean(),
            "failed": metres.isinf().sum(),
            "count": metres.new_tensor(len(metres), dtype=torch.long),
        }


class InterCameraError(PoseError):
    """The same for the relative pose of every pair of cameras."""

    def update(self, estimate: Tensor, truth: Tensor) -> None:
        """Add (..., C, 4, 4) extrinsics."""
        first, second = torch.triu_indices(truth.shape[-3], truth.shape[-3], 1)

        def compute_relative_poses(rig: Tensor) -> Tensor:
            return rig[..., second, :, :] @ poses.inverse(rig[..., first, :, :])

        super().update(compute_relative_poses(estimate), compute_relative_poses(truth))
