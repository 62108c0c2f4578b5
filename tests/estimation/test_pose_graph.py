import pytest
import torch

from calibnet.calibration.factor_builder import make_stated_factor
from calibnet.calibration.stated_offsets import describe_offset_doubts
from calibnet.estimation.pose_graph import RIG_CLOCK, Factor, solve_pose_graph
from calibnet.geometry import poses

IDENTITY = torch.eye(4, dtype=torch.float64)


def make_factor(kind, cameras, x_m, sigma, priority):
    information = torch.eye(7, dtype=torch.float64) / sigma**2
    pose = poses.exp(IDENTITY.new_tensor([0, 0, 0, x_m, 0, 0]))
    return Factor(kind, cameras, pose, 0.0, information, information, priority)


def test_a_wrong_stereo_constraint_is_rejected_although_its_two_directions_agree():
    lidar_factors = [make_factor("lidar", (name,), 0.0, 0.02, 5) for name in "ab"]
    stereo_factors = [
        make_factor("stereo", ("a", "b"), 0.3, 0.002, 4),
        make_factor("stereo", ("b", "a"), -0.3, 0.002, 4),
    ]
    graph = solve_pose_graph(dict.fromkeys("ab", (IDENTITY, 0.0)), lidar_factors + stereo_factors)
    assert [factor.kind for factor in graph.rejected] == ["stereo", "stereo"]
    assert poses.measure_distance(graph.get_pose("b"), IDENTITY)[0] < 1e-6


@pytest.mark.parametrize(("error_s", "doubted_names"), [(0.002, ""), (-0.012, "abcd")])
def test_stated_offsets_are_tested_against_all_cameras_together(error_s, doubted_names):
    """At 11 m/s, each camera measures its offset to 7 ms, so none contradicts 12 ms alone."""
    to_conditional = torch.eye(7, dtype=torch.float64)
    to_conditional[5, 6] = -11.0
    sigmas = IDENTITY.new_tensor([0.001] * 3 + [0.01] * 3 + [0.007])
    information = to_conditional.T @ sigmas.pow(-2).diag() @ to_conditional
    factors = [make_stated_factor("time_offset_prior", (RIG_CLOCK,), IDENTITY, sigma_s=0.05)]
    for name in "abcd":
        factors.append(Factor("lidar", (name,), IDENTITY, error_s, information, information, 5))
        factors.append(make_stated_factor("time_offset", (name,), IDENTITY, sigma_s=0.0))
    estimates = dict.fromkeys("abcd", (IDENTITY, 0.0))
    graph = solve_pose_graph(estimates, factors)
    doubts = describe_offset_doubts(estimates, graph, estimates)
    assert not graph.rejected
    assert "".join(doubts) == doubted_names
    assert all("-12 ms" in text and "13 cm" in text for text in doubts.values())
