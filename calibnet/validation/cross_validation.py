"""Split-half validation: each half of the frames must reproduce the result on its own.

A matcher tends to agree with the pose that it is given. So each half is matched again, from a
start that is outside the error bound of a `good` result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.coarse_to_fine import AlignmentOptions, realign_fits
from calibnet.estimation.stereo_constraints import STEREO_ADJUSTMENT, StereoPair
from calibnet.geometry import poses
from calibnet.matching.cascade import Cascade, select_local_passes
from calibnet.preprocessing.view_builder import ViewsByCamera
from calibnet.progress import Progress
from calibnet.recordings.recording import sample_evenly
from calibnet.settings import Settings
from calibnet.validation.evidence import Evidence, measure_evidence

_RESTART_M, _RESTART_DEG = 0.1, 0.5
"""The displacement of a camera's restart, per axis."""
_STEREO_RESTART_M, _STEREO_RESTART_DEG = 0.06, 0.3
"""Smaller, for the patch tracker's range, but over three axes still outside the error bound."""
_MAX_RESTART_FRAME_COUNT = 10
_STEREO_RESTART_MATCH_COUNT = 300
"""A stereo restart uses as many frames as should give this many matches, and at least two."""
_MIN_STEREO_RESTART_MATCH_COUNT = 15

HalfSolver = Callable[[Mapping[str, set[int]], int], Mapping[str, CameraFit]]
"""Fits cameras from the given frame indices alone. The second argument is the half, 0 or 1."""


@dataclass(frozen=True)
class StereoConstraint:
    first: str
    second: str
    evidence: Evidence
    """Its fit's pose is `second_from_first`."""
    time_offset_s: float
    """The second's offset minus the first's, both in addition to what the rig states."""


def validate_halves(
    evidence: Mapping[str, Evidence], solve_half: HalfSolver
) -> dict[str, Evidence]:
    """Return the evidence with `half_errors`, for each camera that has `half_frames`."""
    evidence = dict(evidence)
    for half_index in range(2):
        frames = {
            n: item.half_frames[half_index] for n, item in evidence.items() if item.half_frames
        }
        if not frames:
            break
        for name, half_fit in solve_half(frames, half_index).items():
            item, error = evidence[name], (math.inf, math.inf)
            if half_fit.is_converged:
                error = poses.measure_distance(
                    half_fit.camera_from_lidar, item.fit.camera_from_lidar
                )
            evidence[name] = replace(item, half_errors=(*item.half_errors, error))
    return evidence


def validate_cameras(
    evidence: Mapping[str, Evidence],
    get_views: Callable[[Mapping[str, Sequence[int]]], ViewsByCamera],
    cascade: Cascade,
    settings: Settings,
    progress: Progress,
) -> dict[str, Evidence]:
    """`get_views` returns each camera's views at the given frame indices."""

    def restart_half(frames: Mapping[str, set[int]], half_index: int) -> Mapping[str, CameraFit]:
        indices = {n: sample_evenly(sorted(frames[n]), _MAX_RESTART_FRAME_COUNT) for n in frames}
        starts = {}
        for name in frames:
            fit = evidence[name].fit
            pose = _displace_pose(fit.camera_from_lidar, half_index, _RESTART_M, _RESTART_DEG)
            starts[name] = replace(fit, camera_from_lidar=pose, free_parameters=frozenset())
        options = AlignmentOptions(
            task=f"Validating half {half_index + 1}",
            max_coarse_frame_count=_MAX_RESTART_FRAME_COUNT // 2,
        )
        passes = select_local_passes(cascade)
        return realign_fits(get_views(indices), starts, passes, settings, progress, options)

    return validate_halves(evidence, restart_half)


def validate_stereo_pair(pair: StereoPair, fit: CameraFit) -> StereoConstraint | None:
    """Return the constraint that a pair's fit gives, unless that is invalid."""
    matches_per_frame = len(fit.matches) / len(pair.view_pairs)
    frame_count = max(math.ceil(_STEREO_RESTART_MATCH_COUNT / matches_per_frame), 2)

    def restart_half(frames: Mapping[str, set[int]], half_index: int) -> Mapping[str, CameraFit]:
        view_pairs = [views for views in pair.view_pairs if views[0].frame in frames[pair.second]]
        start = _displace_pose(
            fit.camera_from_lidar, half_index, _STEREO_RESTART_M, _STEREO_RESTART_DEG
        )
        half_fit = replace(pair, view_pairs=sample_evenly(view_pairs, frame_count)).align_images(
            start,
            fit.time_offset_s,
            is_time_offset_free=False,
            min_match_count=_MIN_STEREO_RESTART_MATCH_COUNT,
        )
        return {pair.second: half_fit or CameraFit.without_matches(fit.lens, start)}

    evidence = measure_evidence(fit, (), None, STEREO_ADJUSTMENT)
    if evidence.is_valid:
        evidence = validate_halves({pair.second: evidence}, restart_half)[pair.second]
    if not evidence.is_valid:
        return None
    time_offset_s = fit.time_offset_s - pair.first_fit.time_offset_s
    return StereoConstraint(pair.first, pair.second, evidence, time_offset_s)


def _displace_pose(pose: Tensor, half_index: int, metres: float, degrees: float) -> Tensor:
    """Displace along every axis, in opposite directions for the two halves."""
    signs = torch.full((3,), (-1.0) ** half_index, dtype=torch.float64)
    return poses.displaced(pose, degrees * signs, metres * signs)
