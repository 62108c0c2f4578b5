"""Losses on the poses after the bundle adjustment: against labels, and against each other."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.adjustment.bundle import AdjustmentBatch, BundleAdjustment, ZeroGradientWarning
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.refinement import FINAL_WINDOW_CELLS, make_solver_matches, refine_fits
from calibnet.geometry import poses
from calibnet.geometry.matches import Matches
from calibnet.geometry.motion import scale_twists_to_metres
from calibnet.settings import AdjustmentSettings
from calibnet.training.data.samples import LabelledCamera

_CAUCHY_SCALE_M = 0.02
"""The loss is quadratic in errors below this, and logarithmic above."""

Rigs = Sequence[Sequence[LabelledCamera]]


@dataclass(frozen=True)
class PoseLoss:
    adjustments: AdjustmentBatch
    loss: Tensor
    """The mean over rigs of the mean over cameras; a camera without a gradient contributes 0."""
    estimates: Tensor
    labels: Tensor
    """(cameras of all rigs, 4, 4)."""


def compute_pose_loss(
    rigs: Rigs, matches: Sequence[Sequence[Matches]], settings: AdjustmentSettings
) -> PoseLoss:
    """Adjust each rig as calibration does, and compare with its labels."""
    fits = [
        [CameraFit(c.lens, c.start, part) for c, part in zip(rig, parts, strict=True)]
        for rig, parts in zip(rigs, matches, strict=True)
    ]
    adjustments = _adjust_rigs(fits, settings)
    estimates, weights = _collect_poses(adjustments)
    labels = torch.stack([camera.camera_from_lidar for rig in rigs for camera in rig]).to(estimates)
    loss = _penalize_differences(estimates, labels) @ weights
    return PoseLoss(adjustments, loss.float(), estimates.detach(), labels)


def compute_consistency_loss(
    rigs: Rigs, matches: Sequence[Sequence[Matches]], settings: AdjustmentSettings
) -> PoseLoss:
    """Adjust the earlier and the later half of each rig's frames, and compare the two results.

    The labels only place the starts, on opposite sides of them, so that matches without weight do
    not agree. An error that all frames share has no loss. `labels` is the later half's result.
    """
    earlier_fits: list[list[CameraFit]] = [[] for _ in rigs]
    later_fits: list[list[CameraFit]] = [[] for _ in rigs]
    for index, (rig, parts) in enumerate(zip(rigs, matches, strict=True)):
        for camera, part in zip(rig, parts, strict=True):
            label, is_earlier = camera.camera_from_lidar, part.frame < camera.frame_count // 2
            opposite_start = label @ poses.inverse(camera.start) @ label
            earlier_fits[index].append(CameraFit(camera.lens, camera.start, part[is_earlier]))
            later_fits[index].append(CameraFit(camera.lens, opposite_start, part[~is_earlier]))
    halves = [_adjust_rigs(fits, settings) for fits in (earlier_fits, later_fits)]
    (earlier, earlier_weights), (later, later_weights) = map(_collect_poses, halves)
    loss = _penalize_differences(earlier, later) @ earlier_weights.minimum(later_weights)
    adjustments = AdjustmentBatch([rig for half in halves for rig in half.rigs])
    return PoseLoss(adjustments, loss.float(), earlier.detach(), later.detach())


def _adjust_rigs(
    rig_fits: Sequence[Sequence[CameraFit]], settings: AdjustmentSettings
) -> AdjustmentBatch:
    """Run the IRLS iterations of likelihoods without gradients, and differentiate the last one."""
    layer, adjustments = BundleAdjustment(settings), []
    # The gate and the priors, which follow each iterate, would not change where IRLS ends.
    irls_settings = replace(settings, gate_px=None, pose_prior=0, relative_prior=0)
    device_type = rig_fits[0][0].matches.points.device.type
    with torch.autocast(device_type, enabled=False), warnings.catch_warnings():
        warnings.simplefilter("ignore", ZeroGradientWarning)  # training logs these as counts
        for fits in rig_fits:
            if fits[0].matches.has_likelihoods:
                with torch.no_grad():
                    named_fits = {str(index): fit for index, fit in enumerate(fits)}
                    fits = list(
                        refine_fits(named_fits, irls_settings, [FINAL_WINDOW_CELLS]).values()
                    )
            starts = torch.stack([fit.camera_from_lidar for fit in fits])
            lenses, matches = [fit.lens for fit in fits], list(map(make_solver_matches, fits))
            adjustments.append(layer(lenses, matches, starts))
    return AdjustmentBatch(adjustments)


def _collect_poses(adjustments: AdjustmentBatch) -> tuple[Tensor, Tensor]:
    """Return all cameras' poses, and their weights in the mean: 0 for those without gradients."""
    estimates, weights = torch.cat([rig.camera_from_lidar for rig in adjustments.rigs]), []
    for rig in adjustments.rigs:
        faults = rig.skipped or [None] * len(rig.converged)
        weights += [(fault is None) / len(faults) / len(adjustments.rigs) for fault in faults]
    return estimates, estimates.new_tensor(weights)


def _penalize_differences(first: Tensor, second: Tensor) -> Tensor:
    errors_m = scale_twists_to_metres(poses.log(first @ poses.inverse(second)))
    return (errors_m.square().sum(1) / _CAUCHY_SCALE_M**2).log1p() / 2
