"""Whether self-trained weights are better, from held-out frames and without labels.

Each held-out frame is calibrated alone, from a wrong start. The rig is the same in all frames, so
the scatter of the results is error. A matcher that only reproduces the pose that it is given
scatters as much as the starts do.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.estimation.coarse_to_fine import AlignmentOptions, align_cameras
from calibnet.geometry import poses
from calibnet.geometry.motion import LEVER_ARM_M
from calibnet.matching.cascade import Cascade, select_local_passes
from calibnet.preprocessing.view_builder import ViewsByCamera
from calibnet.progress import Progress
from calibnet.results import Calibration, compute_error_ratio
from calibnet.settings import Settings

MIN_IMAGE_COUNT = 3
"""Per camera, for a meaningful scatter."""
_START_ERROR_M, _START_ERROR_DEG = 0.1, 0.5
_NEGLIGIBLE_ERROR_M = 0.005
_CRITICAL_VALUE = 1.65
"""In standard errors: a one-sided test at the 5% level."""


@dataclass(frozen=True)
class Judgement:
    """The content of `finetune.json`."""

    better: bool
    reason: str
    images: int = 0
    ratio: float = 1.0
    """The new scatter over the old one, as the geometric mean over the held-out images."""


def measure_scatter_m(
    views: ViewsByCamera,
    reference_poses: Mapping[str, Tensor],
    cascade: Cascade,
    settings: Settings,
    progress: Progress,
) -> list[float]:
    """Return each image's distance from the pose that all of its camera's images give together."""
    generator, distances_m = torch.Generator().manual_seed(settings.seed), []
    passes, options = select_local_passes(cascade), AlignmentOptions(task="Testing the weights")
    for name, camera_views in views.items():
        groups = {"all": camera_views} | {str(view.frame): [view] for view in camera_views}
        signs = 2.0 * torch.randint(2, (len(groups), 2, 3), generator=generator).double() - 1
        starts = poses.displaced(
            reference_poses[name], _START_ERROR_DEG * signs[:, 0], _START_ERROR_M * signs[:, 1]
        )
        initial_poses = dict(zip(groups, starts, strict=True))
        fits = align_cameras(groups, initial_poses, passes, settings, progress, options)
        joint_pose = fits.pop("all").camera_from_lidar
        for fit in fits.values():
            metres, degrees = poses.measure_distance(fit.camera_from_lidar, joint_pose)
            distances_m.append(metres + LEVER_ARM_M * math.radians(degrees))
    return distances_m


def compare_scatter(old_m: Sequence[float], new_m: Sequence[float]) -> Judgement:
    """Run a paired test on the logarithms of each image's distances."""
    if len(old_m) < MIN_IMAGE_COUNT:
        return Judgement(False, "Too few held-out images are usable; record more frames.")
    log_ratios = [
        math.log((new + _NEGLIGIBLE_ERROR_M) / (old + _NEGLIGIBLE_ERROR_M))
        for old, new in zip(old_m, new_m, strict=True)
    ]
    mean = statistics.mean(log_ratios)
    standard_error = statistics.stdev(log_ratios) / len(log_ratios) ** 0.5
    is_better, ratio = mean + _CRITICAL_VALUE * standard_error < 0, math.exp(mean)
    reason = (
        f"The new weights are {'better' if is_better else 'not clearly better'}: calibrations from "
        f"{len(log_ratios)} held-out images scatter {ratio:.2f} ± {ratio * standard_error:.2f} "
        "times as much as with the old ones."
    )
    return Judgement(is_better, reason, len(log_ratios), ratio)


def find_contradiction(old: Calibration, new: Calibration) -> str | None:
    """Test for an error that all frames share, which a `good` result shows and scatter does not."""
    for name, camera in old.cameras.items():
        if camera.verdict != "good":
            continue
        if new.cameras[name].verdict != "failed":
            change = poses.measure_distance(old.rig.get_poses()[name], new.rig.get_poses()[name])
            if compute_error_ratio(change) <= 1:
                continue
        return f"The new weights are no better: they contradict the good result for {name}."
    return None
