"""Faults of a camera's images or scans that explain a missing consensus, or a doubtful one."""

import math
import statistics
from collections.abc import Mapping, Sequence

from calibnet.estimation.camera_fit import CameraFit
from calibnet.geometry import poses
from calibnet.matching.cascade import Cascade
from calibnet.matching.protocol import View
from calibnet.preprocessing.image_exposure import (
    describe_darkness,
    describe_overexposure,
)
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.progress import Progress, track_progress
from calibnet.recordings.recording import measure_interval_s, sample_evenly
from calibnet.settings import Settings
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import measure_median_beam_gap_rad
from calibnet.validation.input_hypotheses import Hypothesis, HypothesisTester

_COVERAGE_FRAME_COUNT = 3
_MIN_VISIBLE_POINT_COUNT = 1000
_MAX_BEAM_GAP_RAD = math.radians(4.0)
"""Twice that of the common 16-beam scanners, which do reach a consensus."""


def diagnose_inputs(
    prepared: PreparedViews,
    fits: Mapping[str, CameraFit],
    cascade: Cascade,
    settings: Settings,
    progress: Progress,
) -> dict[str, str]:
    """Return the cause and the remedy for each camera without a consensus for which one is found.

    The matcher tolerates poor exposure and sparse scans to a high degree, so those are named only
    if neither mirroring nor another pairing restores the consensus.
    """
    located_names = [name for name, fit in fits.items() if fit.has_consensus(settings.adjustment)]
    lost_names = [name for name in fits if name not in located_names]
    if not lost_names:
        return {}
    messages: dict[str, str | None] = {}
    mirrored: dict[str, Hypothesis] = {}
    for name in track_progress(lost_names, "Diagnosing", progress):
        views = prepared.views[name]
        tester = HypothesisTester(prepared, name, fits[name], cascade, settings)
        if message := prepared.blank_cameras.get(name):
            messages[name] = message
        elif hypothesis := tester.test_mirroring():
            mirrored[name] = hypothesis
        elif pairing := tester.test_pairing():
            messages[name] = _describe_pairing(prepared, name, *pairing)
        else:
            messages[name] = (
                _describe_sparse_scans(views, tester)
                or describe_darkness(prepared.list_images(name))
                or describe_overexposure(prepared.list_images(name))
            )
    for name, hypothesis in mirrored.items():
        messages[name] = _describe_mirroring(hypothesis, located_names, len(mirrored))
    return {name: message for name in lost_names if (message := messages[name])}


def diagnose_pairing(
    prepared: PreparedViews, fits: Mapping[str, CameraFit], cascade: Cascade, settings: Settings
) -> dict[str, str]:
    """Without a known motion, return the doubts about the pairing of cameras with a consensus."""
    messages = {}
    for name, fit in fits.items():
        if prepared.ego_motion is not None or not fit.has_consensus(settings.adjustment):
            continue
        tester = HypothesisTester(prepared, name, fit, cascade, settings)
        guess = fit.camera_from_lidar if tester.guess is None else tester.guess
        move_m = poses.measure_distance(fit.camera_from_lidar, guess)[0]
        inlier_ratio = fit.compute_inlier_ratio(settings.adjustment)
        has_outliers = inlier_ratio < VERDICT_THRESHOLDS.doubtful_inlier_ratio
        is_doubtful = move_m > VERDICT_THRESHOLDS.max_untested_move_m or has_outliers
        can_test = cascade[0].capabilities.supports_global_search
        if is_doubtful and can_test and (pairing := tester.test_rival_pairing()):
            messages[name] = _describe_pairing(prepared, name, *pairing)
    return messages


def _describe_sparse_scans(views: Sequence[View], tester: HypothesisTester) -> str | None:
    """The points are counted at the most favourable of the poses that the camera may have."""
    point_count = max(
        statistics.median_low(
            int(view.lens.observe(poses.transform(pose, view.scan.points))[1].sum())
            for view in sample_evenly(views, _COVERAGE_FRAME_COUNT)
        )
        for pose in (tester.fit.camera_from_lidar, *tester.starts)
    )
    if point_count < _MIN_VISIBLE_POINT_COUNT:
        return (
            f"only {point_count} points of a scan are in its view, below "
            f"{_MIN_VISIBLE_POINT_COUNT}; ensure that the LiDAR covers this view, and that the "
            "scans are neither downsampled nor cropped"
        )
    if (gap_rad := measure_median_beam_gap_rad(views, tester.prepared.ground)) > _MAX_BEAM_GAP_RAD:
        return (
            f"the scans are sparse, with beams {math.degrees(gap_rad):.1f}° apart, above "
            f"{math.degrees(_MAX_BEAM_GAP_RAD):.0f}°; record every scan with its stamp while "
            "moving, so that scans can be accumulated"
        )
    return None


def _describe_mirroring(
    hypothesis: Hypothesis, located_names: Sequence[str], mirrored_count: int
) -> str:
    evidence = f"flipping its images {_describe_gain(hypothesis)}"
    image_remedy = "turn off the flip in the camera's driver"
    point_remedy = "negate one axis of the points, usually y"
    if located_names:
        return (
            f"its images are mirrored: {evidence}, and the same scans fit {located_names[0]}; "
            f"{image_remedy}"
        )
    if mirrored_count > 1:
        return (
            f"the points are mirrored (left-handed), unless the images of {mirrored_count} cameras "
            f"are: {evidence}; {point_remedy}"
        )
    return (
        f"its images are mirrored, or the points are (left-handed): {evidence}; "
        f"{image_remedy}, or {point_remedy}"
    )


def _describe_pairing(
    prepared: PreparedViews, name: str, shift: int, hypothesis: Hypothesis
) -> str:
    recording, frame_count = prepared.loader.recording, abs(shift)
    frames = f"{frame_count} frame{'s' * (frame_count != 1)}"
    remedy = f"pair image i with scan i {'-' if shift > 0 else '+'} {frame_count}"
    interval_s = measure_interval_s([frame.lidar_stamp_s for frame in recording.frames])
    if interval_s:
        offset_s = (recording.rig.cameras[name].time_offset_s or 0.0) - shift * interval_s
        remedy += f", which in a bag takes `time_offset_s: {offset_s:.3f}`"
    return (
        f"its images are paired with the wrong scans: using the scan {frames} "
        f"{'earlier' if shift > 0 else 'later'} {_describe_gain(hypothesis)}; {remedy}"
    )


def _describe_gain(hypothesis: Hypothesis) -> str:
    if hypothesis.inlier_ratio <= hypothesis.recorded_inlier_ratio:
        return "fits as well, at a pose that is much nearer to the first guess"
    return (
        f"raises the inlier ratio from {hypothesis.recorded_inlier_ratio:.0%} "
        f"to {hypothesis.inlier_ratio:.0%}"
    )
