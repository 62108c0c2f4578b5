"""The motion at a recording's keyframes, from the best source that is available."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from calibnet.errors import InputError
from calibnet.geometry.ground import GroundFrame
from calibnet.geometry.motion import Motion, scale_twists_to_metres
from calibnet.motion.deskewing import SweepModel, list_scan_directions
from calibnet.motion.odometry import (
    ScanRegistration,
    load_neighbours,
    register_neighbours,
    reject_inconsistent_motions,
)
from calibnet.motion.sweep_start import measure_sweep_start
from calibnet.parallel import map_in_threads
from calibnet.progress import Progress, ignore_progress
from calibnet.recordings.recording import Recording, Scan, sample_evenly
from calibnet.recordings.sweeps import estimate_period_s

_MIN_KNOWN_FRAME_RATIO = 0.6
"""A source that gives the motion at a smaller fraction of the frames is not used."""
_OWN_ACCELERATION_WEIGHT = 0.3
_MIN_TESTED_SCAN_COUNT, _MAX_TESTED_SCAN_COUNT = 5, 8
_MIN_INLIER_GAIN, _MIN_GAIN_SIGMAS = 0.012, 2.0
"""Raw scans that cover only a sector can align up to half as much better without deskewing."""

MotionSource = Literal["auto", "scans", "odometry", "off"]


@dataclass(frozen=True)
class EgoMotion:
    source: Literal["scans", "odometry"]
    sweep: SweepModel
    scan_directions: tuple[float, ...]
    """The values that `sweep.direction` may have."""
    motions: Mapping[int, Motion]
    """By frame index, without the frames at which it is unknown."""
    registrations: Mapping[int, ScanRegistration]
    """What the motions are refined from. A motion without one is kept as it is."""
    stamps_s: Mapping[int, float] = field(default_factory=dict)
    """The scans' stamps, by frame index."""

    def with_scan_direction(self, direction: float) -> EgoMotion:
        sweep = replace(self.sweep, direction=direction)
        if self.source == "odometry":
            return replace(self, sweep=sweep)
        items = list(self.registrations.values())
        refined = map_in_threads(lambda item: item.refine_motion(sweep), items)
        motions = {i: m for i, m in zip(self.registrations, refined, strict=True) if m}
        motions = reject_inconsistent_motions(motions, self.stamps_s)
        motions = scale_uncertainties(motions, sweep.vehicle_from_lidar[2])
        given_motions = {i: m for i, m in self.motions.items() if i not in self.registrations}
        return replace(self, sweep=sweep, motions=motions | given_motions)

    @property
    def velocity_variation_m_s(self) -> float:
        return measure_velocity_variation_m_s(self.motions.values())


def measure_velocity_variation_m_s(motions: Iterable[Motion]) -> float:
    """Return the typical spread of the velocities, which makes time offsets observable."""
    twists = scale_twists_to_metres(torch.stack([motion.velocity for motion in motions]))
    return float((twists - twists.median(0).values).norm(dim=1).quantile(0.6))


def estimate_ego_motion(
    recording: Recording,
    scans: Mapping[int, Scan],
    ground: GroundFrame,
    source: MotionSource,
    progress: Progress = ignore_progress,
    *,
    odometry: Mapping[int, Motion] | None = None,
    scan_direction: float | None = None,
    past_velocities: Sequence[Tensor] = (),
) -> EgoMotion | None:
    """Return None if `source` is off, or if no source gives the motion at enough frames.

    Args:
        recording: Provides the stamps, the neighbouring scans and the trajectory.
        scans: The raw scans of the frames to solve, by index.
        ground: The vertical.
        source: auto tries the scans, and then the odometry.
        progress: Receives the progress of the registration.
        odometry: Motions by frame index, in place of the recording's trajectory.
        scan_direction: If it is known; otherwise the most likely one is used.
        past_velocities: Earlier (6,) twists, which also count towards the direction of travel.
    """
    if source == "off":
        return None
    if odometry is None:
        require_motion_source(recording, source)
        odometry = sample_odometry(recording, list(scans))
    stamps_s = [frame.lidar_stamp_s for frame in recording.frames]

    def make_ego_motion(
        motions: Mapping[int, Motion], registrations: Mapping[int, ScanRegistration]
    ) -> EgoMotion:
        velocities = [*(motion.velocity for motion in motions.values()), *past_velocities]
        travel_direction = torch.stack(velocities)[:, 3:].median(0).values
        sweep = SweepModel(
            1.0, estimate_period_s(stamps_s), ground.compute_rotation(travel_direction)
        )
        if recording.rig.lidar_stamp is None and not recording.compensated:
            sweep = measure_sweep_start(sweep, recording, scans)
        directions = list_scan_directions(
            scans.values(), recording.compensated, sweep.measured_direction
        )
        name: Literal["scans", "odometry"] = "scans" if registrations else "odometry"
        known_stamps_s = {i: stamp_s for i in motions if (stamp_s := stamps_s[i]) is not None}
        result = EgoMotion(name, sweep, directions, motions, registrations, known_stamps_s)
        if scan_direction is not None:
            return result.with_scan_direction(scan_direction)
        return result.with_scan_direction(0.0 if _appears_compensated(result) else directions[0])

    min_count = _MIN_KNOWN_FRAME_RATIO * len(scans)
    items = _register_scans(recording, scans, ground, progress) if source != "odometry" else {}
    if items and len(items) >= min_count:
        result = make_ego_motion({i: item.initial_motion for i, item in items.items()}, items)
        if len(result.motions) >= min_count:
            return result
    if source != "scans" and len(odometry) >= min_count:
        return make_ego_motion(odometry, {})
    return None


def scale_uncertainties(motions: Mapping[int, Motion], up_axis: Tensor) -> dict[int, Motion]:
    """Let the accelerations of each frame, and of all, set how much its interpolation misses."""
    squares = {index: motion.acceleration.square() for index, motion in motions.items()}
    mean_square = sum(squares.values()) / max(len(squares), 1)

    def scale_uncertainty(index: int, motion: Motion) -> Motion:
        assert motion.uncertainty
        accelerations = torch.sqrt(_OWN_ACCELERATION_WEIGHT * squares[index] + mean_square)
        return replace(
            motion,
            uncertainty=motion.uncertainty.with_accelerations(
                accelerations, motion.velocity, up_axis
            ),
        )

    return {index: scale_uncertainty(index, motion) for index, motion in motions.items()}


def require_motion_source(recording: Recording, source: MotionSource) -> None:
    if source == "odometry" and not recording.trajectory:
        raise InputError("the recording has no odometry for its LiDAR; use --motion scans")


def sample_odometry(recording: Recording, frame_indices: Sequence[int]) -> dict[int, Motion]:
    """Return the motion at those of the frames that the recording's trajectory covers."""
    motions = {}
    for index in frame_indices:
        stamp_s, trajectory = recording.frames[index].lidar_stamp_s, recording.trajectory
        if trajectory and stamp_s is not None and (motion := trajectory.estimate_motion(stamp_s)):
            motions[index] = motion
    return motions


def _appears_compensated(ego_motion: EgoMotion) -> bool:
    """Return whether the scans align clearly better as they are. The images test that again."""
    direction, items = ego_motion.scan_directions[0], list(ego_motion.registrations.values())
    if not direction or len(items) < _MIN_TESTED_SCAN_COUNT:
        return False

    def measure_gain(item: ScanRegistration) -> float:
        compensated, raw = (replace(ego_motion.sweep, direction=d) for d in (0.0, direction))
        return item.measure_inlier_ratio(compensated) - item.measure_inlier_ratio(raw)

    sampled_items = sample_evenly(items, _MAX_TESTED_SCAN_COUNT)
    gains = torch.tensor(map_in_threads(measure_gain, sampled_items)).nan_to_num()
    standard_error = float(gains.std()) / len(gains) ** 0.5
    return float(gains.mean()) > max(_MIN_INLIER_GAIN, _MIN_GAIN_SIGMAS * standard_error)


def _register_scans(
    recording: Recording, scans: Mapping[int, Scan], ground: GroundFrame, progress: Progress
) -> dict[int, ScanRegistration]:
    indices = [index for index in scans if recording.frames[index].lidar_stamp_s is not None]
    if not indices:
        return {}

    def register_scan(index: int) -> ScanRegistration | None:
        neighbours = load_neighbours(recording, index)
        return register_neighbours(scans[index], neighbours, ground) if neighbours else None

    registrations = map_in_threads(register_scan, indices, "Estimating the motion", progress)
    return {index: item for index, item in zip(indices, registrations, strict=True) if item}
