"""Testing the stated time offsets against all cameras' matches together.

One camera measures its offset too poorly to contradict an error of 10 ms, which is 10 cm at 10 m/s.
"""

from collections.abc import Collection, Mapping

from torch import Tensor

from calibnet.calibration.factor_builder import share_stated_clocks
from calibnet.estimation.pose_graph import PoseGraph, solve_pose_graph
from calibnet.geometry import poses
from calibnet.results import PROMISE_M
from calibnet.thresholds import VERDICT_THRESHOLDS


def describe_offset_doubts(
    initial_estimates: Mapping[str, tuple[Tensor, float]], graph: PoseGraph, names: Collection[str]
) -> dict[str, str]:
    """Return a message for each of the cameras `names` that a shared error of the offsets moves."""
    stated_names = [
        f.cameras[0] for f in graph.accepted if f.kind == "time_offset" and f.cameras[0] in names
    ]
    if not stated_names:
        return {}
    free_graph = solve_pose_graph(initial_estimates, share_stated_clocks(graph.accepted, names))
    messages = {}
    for name in stated_names:
        change_s = free_graph.get_time_offset_s(name) - graph.get_time_offset_s(name)
        sigma_s = float(free_graph.compute_sigmas(name)[6])
        move_m = poses.measure_distance(free_graph.get_pose(name), graph.get_pose(name))[0]
        if (
            abs(change_s) > VERDICT_THRESHOLDS.shared_offset_doubt_sigmas * sigma_s
            and move_m > PROMISE_M
        ):
            messages[name] = (
                f"the images fit a time offset that differs by {1000 * change_s:+.0f} ms from the "
                f"stated one, which would move the camera by {100 * move_m:.0f} cm; correct "
                "time_offset_s, or remove time_offset_sigma_s"
            )
    return messages
