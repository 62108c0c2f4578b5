"""Whether the recordings of one rig, each solved alone, put a sensor at the same pose."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from calibnet.estimation.coarse_to_fine import AlignmentOptions, realign_fits
from calibnet.estimation.lidar_registration import LidarFit, register_lidar
from calibnet.estimation.refinement import refine_fit
from calibnet.geometry import poses
from calibnet.geometry.ground import Z_UP
from calibnet.geometry.motion import make_uniform_twist
from calibnet.matching.cascade import Cascade
from calibnet.matching.protocol import View
from calibnet.motion.surfel_alignment import LOCAL_KERNELS, align_pairs
from calibnet.progress import ignore_progress
from calibnet.results import compute_error_ratio
from calibnet.settings import Settings
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import Evidence, measure_evidence
from calibnet.validation.registration_evidence import MIN_MATCH_COUNT, measure_registration

_SCENE_SIGMA = (0.01, 0.03)
"""Metres and degrees per axis: the error that the frames of one recording share."""
_MIN_GAP_ERROR_RATIO = 0.5
"""Recordings agree if they are nearer than this, relative to the promise."""
_MIN_FRAME_COUNT = 3
"""With fewer frames, a missing consensus is no evidence against a recording."""


@dataclass(frozen=True)
class RecordingEstimate:
    """One sensor, from one recording."""

    frame_count: int
    pose: Tensor | None = None
    """`sensor_from_lidar`; None if the recording's data reach no consensus."""
    covariance: Tensor | None = None


@dataclass(frozen=True)
class Consistency:
    """Of one sensor. Recordings are given by their index."""

    gaps: Mapping[int, tuple[float, float]]
    """Metres and degrees from each own estimate to the joint one."""
    outliers: Collection[int] = ()
    """The recordings that disagree with the largest group."""
    has_majority: bool = True
    """Whether that group is larger than any other."""


def find_outliers(estimates: Mapping[int, RecordingEstimate]) -> tuple[set[int], bool]:
    """Return `Consistency.outliers` and `Consistency.has_majority`."""
    located = {index: item for index, item in estimates.items() if item.pose is not None}
    if not located:
        return set(), True
    groups = [
        {other for other in located if not _is_conflict(located[index], located[other])}
        for index in located
    ]
    # An imprecise estimate agrees with all others, so a group must also be consistent in itself.
    memberships = dict(zip(located, groups, strict=True))
    groups = [group for group in groups if all(group <= memberships[i] for i in group)] or groups
    best = max(groups, key=lambda group: (len(group), sum(located[i].frame_count for i in group)))
    has_majority = all(group == best or len(group) < len(best) for group in groups)
    lost = {i for i in estimates.keys() - located if estimates[i].frame_count >= _MIN_FRAME_COUNT}
    return lost | (located.keys() - best), has_majority


def measure_gaps(
    estimates: Mapping[int, RecordingEstimate], joint_pose: Tensor
) -> dict[int, tuple[float, float]]:
    return {
        index: poses.measure_distance(item.pose, joint_pose)
        for index, item in estimates.items()
        if item.pose is not None
    }


def compare_recordings(
    evidence: Mapping[str, Evidence], frame_ranges: Sequence[range], settings: Settings
) -> dict[str, Consistency]:
    """Test each camera on its matches as they are. A single recording needs no test."""
    consistency = {}
    for name, item in evidence.items() if len(frame_ranges) > 1 else ():
        estimates = estimate_camera_by_recording(item, frame_ranges, settings)
        gaps = measure_gaps(estimates, item.fit.camera_from_lidar)
        consistency[name] = Consistency(gaps, *find_outliers(estimates))
    return consistency


def estimate_camera_by_recording(
    evidence: Evidence,
    frame_ranges: Sequence[range],
    settings: Settings,
    views: Sequence[View] = (),
    cascade: Cascade = (),
    guess: Tensor | None = None,
) -> dict[int, RecordingEstimate]:
    """Solve each recording's matches for the pose, under the joint lens and timing.

    A matcher tends to agree with the pose that it is given. So a recording that moves the pose, or
    has no consensus, is matched again if there are `views`.
    """
    joint, estimates = replace(evidence.fit, free_parameters=frozenset()), {}
    frame_indices = {view.frame for view in views} or set(joint.matches.frame.unique().tolist())
    for index, frame_range in enumerate(frame_ranges):
        if not (frames := [frame for frame in frame_indices if frame in frame_range]):
            continue
        fit = joint.select_frames(frames)
        fit = refine_fit(fit, settings.adjustment) if len(fit.matches) else fit
        has_consensus = len(fit.matches) > 0 and fit.has_consensus(settings.adjustment)
        gap = poses.measure_distance(fit.camera_from_lidar, joint.camera_from_lidar)
        if views and (compute_error_ratio(gap) > _MIN_GAP_ERROR_RATIO or not has_consensus):
            pose = joint.camera_from_lidar if evidence.is_valid or guess is None else guess
            own_views = {"camera": [view for view in views if view.frame in frame_range]}
            starts = {"camera": replace(joint, camera_from_lidar=pose)}
            options = AlignmentOptions()
            [fit] = realign_fits(
                own_views, starts, cascade, settings, ignore_progress, options
            ).values()
        recording_evidence = measure_evidence(fit, (), Z_UP, settings.adjustment)
        estimates[index] = RecordingEstimate(len(frames))
        if recording_evidence.is_valid:
            estimates[index] = RecordingEstimate(
                len(frames), fit.camera_from_lidar, recording_evidence.noise_covariance
            )
    return estimates


def estimate_lidar_by_recording(
    fit: LidarFit, frame_ranges: Sequence[range]
) -> dict[int, RecordingEstimate]:
    """Register each recording's scans under the joint time offset, from the joint pose."""
    estimates = {}
    for index, frame_range in enumerate(frame_ranges):
        rows = [row for row, sample in enumerate(fit.samples) if sample.frame_index in frame_range]
        if not rows:
            continue
        samples, pairs = [fit.samples[row] for row in rows], [fit.pairs[row] for row in rows]
        alignment = align_pairs(pairs, fit.alignment, LOCAL_KERNELS)
        recording_evidence = measure_registration(
            LidarFit(samples, pairs, alignment, fit.scan_directions)
        )
        if not recording_evidence.is_valid:
            start = fit.alignment.source_from_reference
            recording_evidence = measure_registration(
                register_lidar(samples, start, fit.scan_directions[:1])
            )
        if recording_evidence.is_valid:
            change_s = fit.alignment.time_offset_s - recording_evidence.alignment.time_offset_s
            pose = (
                poses.exp(change_s * recording_evidence.pose_by_time_offset)
                @ recording_evidence.alignment.source_from_reference
            )
            estimates[index] = RecordingEstimate(
                len(rows), pose, recording_evidence.compute_pose_covariance()
            )
        elif recording_evidence.match_count >= MIN_MATCH_COUNT:
            estimates[index] = RecordingEstimate(len(rows))
    return estimates


def _is_conflict(first: RecordingEstimate, second: RecordingEstimate) -> bool:
    assert first.pose is not None and first.covariance is not None
    assert second.pose is not None and second.covariance is not None
    if compute_error_ratio(poses.measure_distance(first.pose, second.pose)) < _MIN_GAP_ERROR_RATIO:
        return False
    twist = poses.log(first.pose @ poses.inverse(second.pose))
    scene_covariance = make_uniform_twist(*_SCENE_SIGMA).square().diag()
    covariance = first.covariance + second.covariance + 2 * scene_covariance
    return float(twist @ covariance.inverse() @ twist) > VERDICT_THRESHOLDS.max_factor_chi2
