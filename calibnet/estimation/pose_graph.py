"""The whole rig from Gaussian factors, without those that the other factors contradict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF, ParameterBlock
from calibnet.adjustment.factor_graph import FactorGraph, solve_factor_graph
from calibnet.adjustment.gaussian_factors import GaussianFactors
from calibnet.adjustment.sensor_model import make_time_offset_block
from calibnet.geometry import poses
from calibnet.thresholds import VERDICT_THRESHOLDS

FACTOR_DOF = POSE_DOF + 1
"""A twist in the axes of the factor's last camera, and a time offset."""

RIG_CLOCK = ""
"""A node whose time offset the cameras share. Nothing measures its pose."""

_LIDAR_PREFIX = "\0"
"""A LiDAR may have a camera's name, but no camera's name has this character."""

FactorKind = Literal[
    "lidar",
    "further_lidar",
    "registration",
    "stereo",
    "fixed_pose",
    "position",
    "relative_pose",
    "time_offset",
    "time_offset_prior",
    "shared_time_offset",
]


@dataclass(frozen=True)
class Factor:
    """A measurement of one sensor relative to the reference, or of a second relative to a first."""

    kind: FactorKind
    """`lidar` is a camera's own calibration, and `further_lidar` its matches to another LiDAR."""
    cameras: tuple[str, ...]
    """The nodes: cameras by their names, and further LiDARs by `make_lidar_node`."""
    pose: Tensor
    time_offset_s: float
    information: Tensor
    """(7, 7), for the reported sigmas. It may be singular."""
    conservative_information: Tensor
    """Including unmodelled errors, for the solution and for the test of each factor."""
    priority: int
    """Among factors that contradict the rest, the one with the lowest priority is rejected."""

    def scale_sigmas(self, factor: float) -> Factor:
        return replace(
            self,
            information=self.information / factor**2,
            conservative_information=self.conservative_information / factor**2,
        )


@dataclass(frozen=True)
class PoseGraph:
    """A solved graph."""

    graph: FactorGraph
    accepted: Sequence[Factor]
    rejected: Sequence[Factor]

    def get_pose(self, *cameras: str) -> Tensor:
        """Return one camera's `camera_from_lidar`, or for two cameras `second_from_first`."""
        *first, second = (self.graph.get_value(_get_block_names(name)[0]) for name in cameras)
        return second @ poses.inverse(first[0]) if first else second

    def get_time_offset_s(self, camera: str) -> float:
        return float(self.graph.get_value(_get_block_names(camera)[1]))

    def compute_sigmas(self, *cameras: str) -> Tensor:
        """Return the (7,) sigmas of that pose, and of the corresponding time offset."""
        query = _make_empty_factor(cameras, self.get_pose(*cameras))
        covariance = self.graph.propagate_covariance(_stack_factors([query], False))[0]
        return covariance.diagonal().clamp_min(0).sqrt()

    def measure_residual(self, factor: Factor) -> tuple[float, float]:
        """Return the metres and degrees between a factor's pose and the solution."""
        return poses.measure_distance(factor.pose, self.get_pose(*factor.cameras))


def make_lidar_node(name: str) -> str:
    return _LIDAR_PREFIX + name


def is_camera_node(node: str) -> bool:
    return node != RIG_CLOCK and not node.startswith(_LIDAR_PREFIX)


def solve_pose_graph(
    initial_estimates: Mapping[str, tuple[Tensor, float]], factors: Sequence[Factor]
) -> PoseGraph:
    """`initial_estimates` has each camera's pose and time offset, kept if it has no factor."""
    blocks: list[ParameterBlock] = []
    clock = {RIG_CLOCK: (torch.eye(4, dtype=torch.float64), 0.0)}
    for name, (pose, time_offset_s) in {**initial_estimates, **clock}.items():
        pose_block, offset_block = _get_block_names(name)
        blocks += (
            ParameterBlock(pose_block, pose),
            make_time_offset_block(offset_block, time_offset_s),
        )
    placeholder = _make_empty_factor((next(iter(initial_estimates)),), blocks[0].value)

    def solve_factors(selected: Sequence[Factor]) -> tuple[FactorGraph, list[float]]:
        graph = solve_factor_graph(blocks, _stack_factors(selected or [placeholder], True))
        return graph, graph.compute_leave_one_out_chi2().tolist()

    def select_rejected_factor(outlier: Factor) -> Factor:
        """The two directions of a stereo constraint confirm each other, so test them together."""
        best_chi2, selected = _get_chi2_limit(outlier), outlier
        for factor in accepted:
            is_adjacent = not set(factor.cameras).isdisjoint(outlier.cameras)
            if factor.kind == "stereo" and is_adjacent and factor.priority < outlier.priority:
                others = [f for f in accepted if not _is_same_measurement(f, factor)]
                chi2_values = solve_factors(others)[1]
                [chi2] = [c for f, c in zip(others, chi2_values, strict=True) if f is outlier]
                if chi2 < best_chi2:
                    best_chi2, selected = chi2, factor
        return selected

    accepted, rejected = list(factors), list[Factor]()
    while True:
        graph, chi2_values = solve_factors(accepted)
        outliers = [
            (factor.priority, -chi2, index)
            for index, (factor, chi2) in enumerate(zip(accepted, chi2_values, strict=False))
            if chi2 > _get_chi2_limit(factor)
        ]
        if not outliers:
            nominal_factors = _stack_factors(accepted or [placeholder], False)
            return PoseGraph(replace(graph, factors=nominal_factors), accepted, rejected)
        worst = accepted[min(outliers)[2]]
        if worst.kind == "lidar":
            worst = select_rejected_factor(worst)
        rejected += [factor for factor in accepted if _is_same_measurement(factor, worst)]
        accepted = [factor for factor in accepted if not _is_same_measurement(factor, worst)]


def _get_chi2_limit(factor: Factor) -> float:
    if factor.kind == "shared_time_offset":
        return VERDICT_THRESHOLDS.max_shared_offset_chi2
    return VERDICT_THRESHOLDS.max_factor_chi2


def _get_block_names(camera: str) -> tuple[str, str]:
    return f"pose/{camera}", f"time_offset/{camera}"


def _is_same_measurement(first: Factor, second: Factor) -> bool:
    """The two directions of a stereo constraint use the same pixels."""
    return first.kind == second.kind and set(first.cameras) == set(second.cameras)


def _make_empty_factor(cameras: tuple[str, ...], pose: Tensor) -> Factor:
    information = torch.zeros(FACTOR_DOF, FACTOR_DOF, dtype=torch.float64)
    return Factor("relative_pose", cameras, pose, 0.0, information, information, 0)


def _stack_factors(factors: Sequence[Factor], is_conservative: bool) -> GaussianFactors:
    return GaussianFactors(
        first=[_get_block_names(f.cameras[0]) if len(f.cameras) == 2 else None for f in factors],
        second=[_get_block_names(factor.cameras[-1]) for factor in factors],
        information=torch.stack(
            [f.conservative_information if is_conservative else f.information for f in factors]
        ),
        second_from_first=torch.stack([factor.pose for factor in factors]),
        differences=torch.tensor([[f.time_offset_s] for f in factors], dtype=torch.float64),
    )
