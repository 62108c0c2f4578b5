"""Messages that explain a surprising result: a large move from the guess, or a rejected factor."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from calibnet.estimation.pose_graph import PoseGraph, is_camera_node, make_lidar_node
from calibnet.geometry import poses
from calibnet.results import compute_error_ratio, format_pose_error

_LARGE_MOVE_M, _LARGE_MOVE_DEG = 0.5, 10.0
_MIN_CONVENTION_ERROR_DEG = 55.0
"""A larger rotation from the guess suggests a wrong convention."""
_MAX_INVERSE_ERROR_DEG = 35.0
_MAX_PERMUTATION_ERROR = 0.4
_STATEMENT_REMEDY = "and the result ignores it; correct it, or give it a larger sigma"
STATED_PRIORITY = 3
"""Of the rig file's statements. Confirmed measurements are above it, and the others below."""


def diagnose_large_move(
    name: str, estimates: Mapping[str, Tensor], guesses: Mapping[str, Tensor]
) -> str | None:
    """Return a message with the likely cause if the camera ended far from its first guess."""
    if name not in guesses:
        return None
    pose, guess = estimates[name], guesses[name]
    metres, degrees = poses.measure_distance(pose, guess)
    move = f"it moved {100 * metres:.0f} cm and {degrees:.1f}° from the first guess"
    for other in sorted(estimates.keys() & guesses.keys() - {name}):
        direct = _score_distance(pose, guess) + _score_distance(estimates[other], guesses[other])
        swapped = _score_distance(pose, guesses[other]) + _score_distance(estimates[other], guess)
        if swapped < direct / 3:
            return f"{move}, to the guess of {other}; are the two cameras swapped?"
    if degrees > _MIN_CONVENTION_ERROR_DEG:
        if poses.measure_distance(pose, poses.inverse(guess))[1] < _MAX_INVERSE_ERROR_DEG:
            return f"{move}, which is its inverse; the rig file needs camera_from_lidar"
        if _is_axis_permutation((pose @ poses.inverse(guess))[:3, :3]):
            return (
                f"{move}, whose axes look swapped, unless the cameras are; "
                "a camera has x right, y down and z forward"
            )
    if metres > _LARGE_MOVE_M or degrees > _LARGE_MOVE_DEG:
        return f"{move}; if the guess was better than that, look for swapped cameras"
    return None


def describe_conflicts(name: str, graph: PoseGraph) -> Iterator[str]:
    """Yield a message for each rejected factor that casts doubt on this camera's result."""
    remedy = _STATEMENT_REMEDY
    has_stated_factor = any(
        factor.kind in ("relative_pose", "position") and name in factor.cameras
        for factor in graph.accepted
    )
    for factor in graph.rejected:
        if name not in factor.cameras:
            continue
        residual = graph.measure_residual(factor)
        distance = format_pose_error(residual)
        other = "".join(
            camera for camera in filter(is_camera_node, factor.cameras) if camera != name
        )
        is_serious = factor.priority > STATED_PRIORITY and compute_error_ratio(residual) > 1
        match factor.kind:
            case "fixed_pose":
                yield f"it is held fixed, but the data put it {distance} away; remove `fixed`"
            case "position":
                yield f"the data contradict its position_m by {100 * residual[0]:.1f} cm, {remedy}"
            case "relative_pose":
                yield f"the data contradict its pose relative to {other} by {distance}, {remedy}"
            case "time_offset":
                yield _describe_offset_conflict(name, graph)
            case "lidar" if factor.priority and has_stated_factor:
                yield (
                    f"its LiDAR matches put it {distance} from where the rig file's pairs or "
                    "position_m constrain it; check those"
                )
            case _ if is_serious and factor.cameras[-1] == name:
                source = f"its images and those of {other}" if other else "its own LiDAR matches"
                yield f"{source} put it {distance} away; check the intrinsics and the stamps"


def diagnose_lidar_move(reference_from_lidar: Tensor, guess: Tensor | None) -> str | None:
    """Return a message with the likely cause if a further LiDAR ended far from its first guess."""
    if guess is None:
        return None
    pose = poses.inverse(reference_from_lidar)
    metres, degrees = poses.measure_distance(pose, poses.inverse(guess))
    move = f"it moved {100 * metres:.0f} cm and {degrees:.1f}° from the first guess"
    if degrees <= _MIN_CONVENTION_ERROR_DEG:
        return move if metres > 2 * _LARGE_MOVE_M or degrees > 2 * _LARGE_MOVE_DEG else None
    if poses.measure_distance(pose, guess)[1] < _MAX_INVERSE_ERROR_DEG:
        return f"{move}, which is its inverse; the rig file needs reference_from_lidar"
    return f"{move}; check the guess's axes, and whether two LiDARs are swapped"


def describe_lidar_conflicts(name: str, graph: PoseGraph) -> Iterator[str]:
    """Yield a message for each rejected factor that casts doubt on a further LiDAR's result."""
    node = make_lidar_node(name)
    has_camera = any(f.kind == "further_lidar" and node in f.cameras for f in graph.accepted)
    for factor in (factor for factor in graph.rejected if node in factor.cameras):
        residual = graph.measure_residual(factor)
        distance, is_large = format_pose_error(residual), compute_error_ratio(residual) > 1
        if factor.kind == "time_offset":
            yield _describe_offset_conflict(node, graph)
        elif factor.kind == "registration" and factor.cameras[-1] == node and is_large:
            yield f"its registration puts it {distance} from where the cameras do; check the stamps"
        elif factor.kind == "further_lidar" and is_large and not has_camera:
            yield (
                f"the images of {factor.cameras[-1]} put it {distance} away; check that camera's "
                "intrinsics, and the stamps"
            )


def _describe_offset_conflict(node: str, graph: PoseGraph) -> str:
    offset_ms = 1000 * abs(graph.get_time_offset_s(node))
    return f"the data contradict its time_offset_s by {offset_ms:.0f} ms, {_STATEMENT_REMEDY}"


def _is_axis_permutation(rotation: Tensor) -> bool:
    rounded = rotation.round()
    is_permutation = rounded.det() > 0.5 and (rounded.abs().sum(0) == 1).all()
    return bool(is_permutation and (rotation - rounded).abs().max() < _MAX_PERMUTATION_ERROR)


def _score_distance(first: Tensor, second: Tensor) -> float:
    metres, degrees = poses.measure_distance(first, second)
    return metres / _LARGE_MOVE_M + degrees / _LARGE_MOVE_DEG
