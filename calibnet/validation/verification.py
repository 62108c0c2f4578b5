"""Whether an existing calibration is still right, by comparison with a new one."""

import math
from dataclasses import replace

from torch import Tensor

from calibnet.checks import Check as Check
from calibnet.checks import SensorCheck
from calibnet.formats.xyz_rpy import convert_to_body_pose, serialize_xyz_rpy
from calibnet.geometry import poses
from calibnet.geometry.projection_errors import compute_projection_errors_deg
from calibnet.geometry.rig import Rig
from calibnet.results import (
    PROMISE_DEG,
    PROMISE_M,
    PROMISE_PROJECTION_DEG,
    PROMISE_RANGES_M,
    Calibration,
    CameraResult,
    LidarResult,
    compute_error_ratio,
    format_pose_error,
)
from calibnet.thresholds import VERDICT_THRESHOLDS


def verify_calibration(existing: Rig, calibration: Calibration) -> Check:
    """`calibration` must have been made from `existing.without_priors()`."""
    checks = {name: _check_camera(calibration, name) for name in calibration.cameras}
    cameras = {}
    for name, stated in existing.cameras.items():
        if stated.alternative and calibration.rig.cameras[name].lens == stated.alternative.lens:
            reason = "its images fit the other lens of its calibration; use the new result"
            checks[name] = replace(checks[name], status="wrong", reason=reason)
        if stated.fixed and checks[name].status != "wrong":
            is_right = checks[name].status == "right"
            cameras[name] = stated.with_verdict(
                calibration.cameras[name].verdict if is_right else "weak"
            )
        else:
            cameras[name] = replace(
                calibration.rig.cameras[name],
                fixed=stated.fixed,
                position_m=stated.position_m,
                position_sigma_m=stated.position_sigma_m,
            )
    rig = replace(calibration.rig, cameras=cameras, pairs=existing.pairs)
    lidar_checks = {
        name: _check_pose(calibration.lidars[name], pose, rig.get_lidar_poses().get(name))
        for name, pose in existing.get_lidar_poses().items()
        if name in calibration.lidars
    }
    return Check(cameras=checks, lidars=lidar_checks, calibration=replace(calibration, rig=rig))


def _check_camera(calibration: Calibration, name: str) -> SensorCheck:
    result = calibration.cameras[name]
    old_pose, new_pose = (
        convert_to_body_pose(rig.get_poses()[name]) if name in rig.get_poses() else None
        for rig in (calibration.guess, calibration.rig)
    )
    check = _check_pose(result, old_pose, new_pose)
    is_comparable = result.verdict == "good" and check.gap_m is not None
    if is_comparable and (error_deg := _measure_lens_error_deg(calibration, name)):
        reason = f"its intrinsics put points {error_deg:.2f}° from their pixels; use the new result"
        return replace(check, status="wrong", reason=reason)
    return check


def _check_pose(
    result: CameraResult | LidarResult, old_pose: Tensor | None, new_pose: Tensor | None
) -> SensorCheck:
    """The poses are of the sensor's body frame in the reference LiDAR's."""
    if (
        result.verdict == "failed"
        or old_pose is None
        or new_pose is None
        or not (result.sigma_m and result.sigma_deg)
    ):
        return SensorCheck("unknown", f"a new calibration failed: {result.reasons[0]}")
    distance = poses.measure_distance(poses.inverse(new_pose), poses.inverse(old_pose))
    xyz_m, rpy_deg = serialize_xyz_rpy(poses.inverse(old_pose) @ new_pose).values()
    drift = (*distance, xyz_m, rpy_deg)
    sigma_m, sigma_deg = math.hypot(*result.sigma_m), math.hypot(*result.sigma_deg)

    def compute_ratio(error: tuple[float, float], sigma_count: float) -> float:
        metres, degrees = error
        return compute_error_ratio(
            (metres + sigma_count * sigma_m, degrees + sigma_count * sigma_deg)
        )

    summary = f"a new calibration is {format_pose_error(distance)} away"
    if result.verdict == "good" and compute_ratio(distance, 1) < 1:
        return SensorCheck("right", summary, *drift)
    if result.verdict == "good" and compute_error_ratio(distance) > 1:
        return SensorCheck("wrong", f"{summary}; use that one", *drift)
    if result.verdict == "good":
        limit = f"{100 * PROMISE_M:.0f} cm and {PROMISE_DEG}°"
        return SensorCheck(
            "unknown", f"{summary}, within one sigma of the limit of {limit}", *drift
        )
    is_wrong = (
        compute_ratio(distance, -VERDICT_THRESHOLDS.check_weak_sigmas) > 1
        and result.frames >= VERDICT_THRESHOLDS.min_viewpoint_count
    )
    reason = f"{summary}, but weak: {result.reasons[0]}"
    return SensorCheck("wrong" if is_wrong else "unknown", reason, *drift)


def _measure_lens_error_deg(calibration: Calibration, name: str) -> float | None:
    """If the lens was replaced, return the old median projection error beyond the promise."""
    old, new = calibration.guess, calibration.rig
    if old.cameras[name].lens == new.cameras[name].lens:
        return None
    errors_deg = compute_projection_errors_deg(
        calibration.previews[name].points,
        old.cameras[name].lens,
        old.get_poses()[name],
        new.cameras[name].lens,
        new.get_poses()[name],
        PROMISE_RANGES_M,
    )
    error_deg = float(errors_deg.median())
    return error_deg if error_deg > PROMISE_PROJECTION_DEG else None
