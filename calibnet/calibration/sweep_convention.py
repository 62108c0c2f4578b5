"""Stating a measured sweep in the result, under the stamp convention that fits best."""

import math
import statistics
from collections.abc import Collection
from dataclasses import replace

from calibnet.motion.deskewing import FORWARD_START_RAD, convert_to_rig_sweep
from calibnet.motion.ego_motion import EgoMotion
from calibnet.results import Calibration


def state_sweep(calibration: Calibration, ego_motion: EgoMotion | None) -> Calibration:
    """Refer the estimated time offsets to a stamp convention that the rig file can express.

    Offsets that the rig did not state were estimated from the middle of the sweep. A convention
    and a shared offset have the same effect, so the one that leaves the smallest offset is chosen.
    """
    if ego_motion is None or not ego_motion.sweep.is_start_measured:
        return calibration
    sweep, stated_cameras = ego_motion.sweep, calibration.guess.cameras
    unstated_names = [name for name in stated_cameras if stated_cameras[name].time_offset_s is None]
    offsets_s = [
        offset_s
        for name in unstated_names
        if (offset_s := calibration.rig.cameras[name].time_offset_s) is not None
    ]
    forward_change_s = -sweep.forward_time_s
    rig_sweeps = [convert_to_rig_sweep(sweep, stamp) for stamp in ("first_point", "last_point")]
    if not offsets_s or len(unstated_names) < len(stated_cameras) or None in rig_sweeps:
        return _shift_offsets(calibration, unstated_names, forward_change_s)

    median_s = statistics.median(offsets_s)
    best = min(filter(None, rig_sweeps), key=lambda item: abs(median_s + item.time_offset_change_s))
    is_forward_defined = abs(math.remainder(sweep.start_rad, math.tau)) > FORWARD_START_RAD
    is_forward_nearer = abs(median_s + forward_change_s) < abs(median_s + best.time_offset_change_s)
    if is_forward_defined and is_forward_nearer:
        return _shift_offsets(calibration, unstated_names, forward_change_s)
    rig = replace(
        calibration.rig,
        lidar_stamp=best.lidar_stamp,
        lidar_start_deg=round(best.lidar_start_deg, 2),
    )
    calibration = _shift_lidar_offsets(
        replace(calibration, rig=rig), best.time_offset_change_s - forward_change_s
    )
    return _shift_offsets(calibration, unstated_names, best.time_offset_change_s)


def _shift_lidar_offsets(calibration: Calibration, change_s: float) -> Calibration:
    """These offsets were estimated from the instant at which the reference faces forward."""
    lidars = {
        name: replace(lidar, time_offset_s=_add_change(lidar.time_offset_s, change_s))
        for name, lidar in calibration.rig.lidars.items()
    }
    results = {
        name: replace(result, time_offset_s=_add_change(result.time_offset_s, change_s))
        for name, result in calibration.lidars.items()
    }
    return replace(calibration, rig=calibration.rig.with_lidars(lidars), lidars=results)


def _add_change(offset_s: float | None, change_s: float) -> float | None:
    return None if offset_s is None else round(offset_s + change_s, 6)


def _shift_offsets(
    calibration: Calibration, names: Collection[str], change_s: float
) -> Calibration:
    cameras, results = dict(calibration.rig.cameras), dict(calibration.cameras)
    for name in names:
        offset_s = _add_change(cameras[name].time_offset_s, change_s)
        cameras[name] = replace(cameras[name], time_offset_s=offset_s)
        offset_s = _add_change(results[name].time_offset_s, change_s)
        results[name] = replace(results[name], time_offset_s=offset_s)
    motion = calibration.motion
    if motion and len(names) == len(cameras):
        motion = replace(motion, time_offset_s=_add_change(motion.time_offset_s, change_s))
    rig = replace(calibration.rig, cameras=cameras)
    return replace(calibration, rig=rig, cameras=results, motion=motion)
