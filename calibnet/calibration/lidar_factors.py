"""The further LiDARs' nodes and factors in the pose graph."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from calibnet.calibration.factor_builder import (
    DEFAULT_TIME_OFFSET_SIGMA_S,
    PRIORITIES,
    make_stated_factor,
)
from calibnet.estimation.pose_graph import Factor, make_lidar_node
from calibnet.geometry import poses
from calibnet.geometry.motion import make_uniform_twist
from calibnet.geometry.rig import Lidar
from calibnet.motion.surfel_alignment import Alignment
from calibnet.validation.lidar_verdicts import SAFETY_MARGIN, LidarMeasurements
from calibnet.validation.registration_evidence import add_covariance


def collect_lidar_estimates(
    lidars: Mapping[str, LidarMeasurements],
) -> dict[str, tuple[Tensor, float]]:
    """Return, by node, a pose and a time offset for each LiDAR that anything measures."""
    estimates = {}
    for name, item in lidars.items():
        registered = item.registration.alignment if item.registration else None
        if alignment := item.alignment if item.is_located else registered:
            estimates[make_lidar_node(name)] = (
                alignment.source_from_reference,
                alignment.time_offset_s,
            )
    return estimates


def make_own_factors(name: str, lidar: Lidar, measurements: LidarMeasurements) -> Iterator[Factor]:
    """Yield its registration, and what the rig states about its time offset."""
    node, registration = make_lidar_node(name), measurements.registration
    if not (registration or measurements.is_located):
        return
    identity = poses.exp(make_uniform_twist(0, 0))
    if lidar.time_offset_sigma_s is None:
        sigma_s = DEFAULT_TIME_OFFSET_SIGMA_S
        yield make_stated_factor("time_offset_prior", (node,), identity, sigma_s=sigma_s)
    else:
        yield make_stated_factor(
            "time_offset", (node,), identity, sigma_s=lidar.time_offset_sigma_s
        )
    if registration is None:
        return
    nodes, target = tuple[str, ...]([node]), Alignment(identity)
    if measurements.target:
        nodes, target = (make_lidar_node(measurements.target[0]), node), measurements.target[1]
    margins = F.pad(make_uniform_twist(*SAFETY_MARGIN), (0, 1))
    yield Factor(
        kind="registration",
        cameras=nodes,
        pose=registration.alignment.source_from_reference
        @ poses.inverse(target.source_from_reference),
        time_offset_s=registration.alignment.time_offset_s - target.time_offset_s,
        information=registration.information,
        conservative_information=add_covariance(registration.information, margins.square().diag()),
        priority=PRIORITIES["confirmed registration" if measurements.is_registered else "invalid"],
    )


def refer_to_lidar(factor: Factor, name: str, measurements: LidarMeasurements) -> Factor:
    """Return a camera's factor as one against this LiDAR, whose views include its alignment."""
    assert measurements.alignment
    return replace(
        factor,
        cameras=(make_lidar_node(name), *factor.cameras),
        time_offset_s=factor.time_offset_s - measurements.alignment.time_offset_s,
    )
