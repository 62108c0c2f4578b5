"""Summaries of the input that go with a result: lags and motion."""

import math
import statistics

from calibnet.calibration.rig_solution import RigSolution
from calibnet.estimation.pose_graph import RIG_CLOCK
from calibnet.motion.ego_motion import EgoMotion
from calibnet.recordings.recording import Recording
from calibnet.results import MotionResult

_LAG_SAMPLE_SIZE = 1000


def measure_median_lags_s(recording: Recording) -> dict[str, float]:
    """Return, by camera, the median absolute time between an exposure and its scan's stamp."""
    return {
        name: statistics.median(abs(recording.get_lag_s(index, name)) for index in indices)
        for name, indices in recording.sample_frames(_LAG_SAMPLE_SIZE).items()
    }


def summarize_motion(ego_motion: EgoMotion | None, solution: RigSolution) -> MotionResult | None:
    if ego_motion is None:
        return None
    speeds_m_s = [motion.speed_m_s for motion in ego_motion.motions.values()]
    sweep = ego_motion.sweep
    offset_s = sigma_s = None
    if solution.graph and any(item.shares_clock for item in solution.verdict_inputs.values()):
        offset_s = solution.graph.get_time_offset_s(RIG_CLOCK)
        sigma_s = float(solution.graph.compute_sigmas(RIG_CLOCK)[6])
    return MotionResult(
        source=ego_motion.source,
        speed_m_s=statistics.median(speeds_m_s),
        speed_range_m_s=(min(speeds_m_s), max(speeds_m_s)),
        sweep=sweep.direction,
        time_offset_s=offset_s,
        time_offset_sigma_s=sigma_s,
        sweep_start_deg=math.degrees(sweep.start_rad) if sweep.is_start_measured else None,
    )
