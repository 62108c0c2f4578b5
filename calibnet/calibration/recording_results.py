"""Each recording's part of a joint result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from calibnet.recordings.recording import Recording
from calibnet.results import (
    Calibration,
    CameraResult,
    LidarResult,
    RecordingResult,
    format_pose_error,
)
from calibnet.validation.recording_consistency import Consistency

_TIE_REASON = (
    "the recordings disagree about its pose, and no majority shows which is right; calibrate from "
    "those that were made since it last moved"
)


def add_recording_results(
    calibration: Calibration,
    parts: Sequence[Recording],
    cameras: Mapping[str, Consistency],
    lidars: Mapping[str, Consistency],
    remarks: Mapping[int, str],
    unusable_indices: Collection[int] = (),
) -> Calibration:
    """Name the recordings that disagree. Without a majority, the sensor is `weak` too."""
    if len(parts) == 1:
        return calibration
    sensors = {f"camera {name}": item for name, item in cameras.items()}
    sensors |= {f"LiDAR {name}": item for name, item in lidars.items()}
    is_excluded = calibration.settings.procedure != "paper"
    results = []
    for index, part in enumerate(parts):
        reasons = [
            _describe_outlier(sensor, item, index, is_excluded)
            for sensor, item in sensors.items()
            if index in item.outliers
        ]
        results.append(
            RecordingResult(
                name=part.name,
                date=part.date,
                is_consistent=not reasons and index not in unusable_indices,
                reasons=(*reasons, *filter(None, [remarks.get(index)])),
                camera_gaps={
                    n: item.gaps[index] for n, item in cameras.items() if index in item.gaps
                },
                lidar_gaps={
                    n: item.gaps[index] for n, item in lidars.items() if index in item.gaps
                },
            )
        )
    camera_results = _weaken_results(calibration.cameras, cameras, is_excluded)
    lidar_results = _weaken_results(calibration.lidars, lidars, is_excluded)
    rig = calibration.rig.with_verdicts({n: item.verdict for n, item in camera_results.items()})
    rig = rig.with_lidars(
        {n: rig.lidars[n].with_verdict(r.verdict) for n, r in lidar_results.items()}
    )
    return replace(
        calibration, rig=rig, cameras=camera_results, lidars=lidar_results, recordings=results
    )


def _describe_outlier(sensor: str, consistency: Consistency, index: int, is_excluded: bool) -> str:
    consequence = "it is left out" if is_excluded else "calibrate without it"
    if index not in consistency.gaps:
        return (
            f"{sensor} reaches no consensus in it, unlike in the others, so {consequence}; "
            "check its data, and that it is of the same rig"
        )
    return (
        f"it puts {sensor} {format_pose_error(consistency.gaps[index])} from the joint result, so "
        f"{consequence}; check whether the sensor moved between the recordings"
    )


def _weaken_results[Result: (CameraResult, LidarResult)](
    results: Mapping[str, Result], consistency: Mapping[str, Consistency], is_excluded: bool
) -> dict[str, Result]:
    weakened = dict(results)
    for name, item in consistency.items():
        result = results[name]
        if item.outliers and not (item.has_majority and is_excluded) and result.verdict != "failed":
            reason = "it rests on a recording that disagrees with the others; leave that out"
            reason = reason if item.has_majority else _TIE_REASON
            reasons: tuple[str, ...] = () if result.verdict == "good" else result.reasons
            weakened[name] = replace(result, verdict="weak", reasons=(reason, *reasons))
    return weakened
