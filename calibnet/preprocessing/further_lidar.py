"""A further LiDAR's scans, paired with the reference's frames for registration and for matching."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import RecordingError
from calibnet.geometry import poses
from calibnet.geometry.ground import Z_UP, estimate_ground_frame
from calibnet.geometry.motion import Motion
from calibnet.geometry.rig import Rig
from calibnet.motion.deskewing import SweepModel, list_scan_directions
from calibnet.motion.ego_motion import EgoMotion
from calibnet.motion.local_map import accumulate_stationary_scans
from calibnet.motion.surfel_alignment import Alignment
from calibnet.motion.sweep_start import measure_sweep_start
from calibnet.preprocessing.frame_loader import FrameLoader, cache_scans
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.recordings.nearest_stamps import MAX_LAG_S
from calibnet.recordings.recording import Frame, Recording, Scan, sample_evenly
from calibnet.recordings.sweeps import estimate_period_s

_SWEEP_SCAN_COUNT = 12


@dataclass(frozen=True)
class PairedScan:
    index: int
    """In the further LiDAR's frames."""
    scan: Scan
    lag_s: float
    """From the instant that the reference's motion refers to, to this scan's stamp."""


@dataclass(frozen=True, eq=False)
class FurtherLidar:
    reference: PreparedViews
    loader: FrameLoader
    """Its scans have point times, and its stamps include the stated time offset."""
    possible_directions: tuple[float, ...] = (0.0,)
    """See `EgoMotion.scan_directions`."""

    @property
    def scan_directions(self) -> tuple[float, ...]:
        """The most likely first. A recording tends to have all scans compensated, or none."""
        ego_motion = self.reference.ego_motion
        if ego_motion and ego_motion.sweep.direction:
            return self.possible_directions
        return tuple(sorted(self.possible_directions, key=bool))

    def pair_scans(self, frame_indices: Iterable[int]) -> dict[int, PairedScan]:
        """Return the nearest readable scan of each reference frame, and no scan twice."""
        return {
            frame_index: PairedScan(index, scan, lag_s + self._forward_time_s)
            for frame_index, (index, lag_s) in self._pair_frames(frame_indices).items()
            if (scan := self.loader.load_scan(index)) is not None
        }

    def sample_scans(self, count: int) -> list[Scan]:
        """Return the scans of a few keyframes."""
        paired_scans = self.pair_scans(sample_evenly(list(self._keyframe_lags_s), count))
        return [item.scan for item in paired_scans.values()]

    def measure_median_lag_s(self) -> float:
        return statistics.median([abs(lag_s) for lag_s in self._keyframe_lags_s.values()] or [0.0])

    def prepare_views(
        self,
        rig: Rig,
        alignment: Alignment,
        scan_directions: Sequence[float],
        max_count: int | None = None,
    ) -> PreparedViews:
        """Return views of `rig`'s cameras with this LiDAR's scans, at the reference's keyframes.

        The images are the reference's own tensors, so their features stay cached.
        """
        reference = self.reference
        images = {
            index: {n: image for n, image in reference.images[index].items() if n in rig.cameras}
            for index in self._keyframe_lags_s
        }
        indices = [index for index in images if images[index]]
        paired_scans = self.pair_scans(sample_evenly(indices, max_count or len(indices)))
        names = {name for index in paired_scans for name in images[index]}
        rig = rig.select_cameras(name for name in rig.cameras if name in names)
        recording = self._retime_recording(rig, paired_scans, alignment.time_offset_s)
        scans = {item.index: item.scan for item in paired_scans.values()}
        clouds = [scan.points - scan.origin for scan in scans.values()]
        ground = estimate_ground_frame(clouds) if clouds else Z_UP
        if recording.non_repetitive:
            scans = {
                i: accumulate_stationary_scans(recording, i, s, ground) for i, s in scans.items()
            }
        ego_motion = None
        if reference.ego_motion and paired_scans:
            motions = {
                item.index: transform_motion(
                    reference.ego_motion.motions[index].advance(
                        item.lag_s + alignment.time_offset_s
                    ),
                    alignment.source_from_reference,
                )
                for index, item in paired_scans.items()
            }
            sweep = SweepModel(scan_directions[0], vehicle_from_lidar=ground.compute_rotation())
            ego_motion = EgoMotion("odometry", sweep, tuple(scan_directions), motions, {})
        own_images = {item.index: images[index] for index, item in paired_scans.items()}
        loader = replace(self.loader, recording=recording)
        return PreparedViews(loader, ground, scans, own_images, ego_motion)

    @property
    def _forward_time_s(self) -> float:
        """A LiDAR's time offset refers to the instant at which the reference faces forward."""
        ego_motion = self.reference.ego_motion
        return ego_motion.sweep.forward_time_s if ego_motion else 0.0

    @cached_property
    def _stamps_s(self) -> NDArray[np.float64]:
        return np.array([frame.lidar_stamp_s for frame in self.loader.recording.frames], np.float64)

    @cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return {frame.name: index for index, frame in enumerate(self.loader.recording.frames)}

    @cached_property
    def _keyframe_lags_s(self) -> dict[int, float]:
        pairs = self._pair_frames(list_usable_keyframes(self.reference))
        return {frame_index: lag_s for frame_index, (_, lag_s) in pairs.items()}

    def _pair_frames(self, frame_indices: Iterable[int]) -> dict[int, tuple[int, float]]:
        nearest: dict[int, tuple[float, int, float]] = {}
        for frame_index in frame_indices:
            index, lag_s = self._find_nearest(self.reference.loader.recording.frames[frame_index])
            if abs(lag_s) <= MAX_LAG_S:
                candidate = abs(lag_s), frame_index, lag_s
                nearest[index] = min(nearest.get(index, candidate), candidate)
        return {frame_index: (index, lag_s) for index, (_, frame_index, lag_s) in nearest.items()}

    def _find_nearest(self, frame: Frame) -> tuple[int, float]:
        """Return a scan's index, and the time from `frame` to it; infinite if there is none."""
        if frame.lidar_stamp_s is None or np.isnan(self._stamps_s[0]):
            index = self._indices_by_name.get(frame.name)
            return (0, np.inf) if index is None else (index, 0.0)
        index = int(np.nanargmin(np.abs(self._stamps_s - frame.lidar_stamp_s)))
        return index, float(self._stamps_s[index] - frame.lidar_stamp_s)

    def _retime_recording(
        self, rig: Rig, paired_scans: Mapping[int, PairedScan], time_offset_s: float
    ) -> Recording:
        """Give the keyframes the reference's images, and put all stamps on its clock."""
        frames, forward_s = list(self.loader.recording.frames), self._forward_time_s
        for index, item in paired_scans.items():
            source = self.reference.loader.recording.frames[index]
            stamp_s = source.lidar_stamp_s
            if stamp_s is not None:
                stamp_s += item.lag_s - forward_s
            frames[item.index] = replace(
                source, scan=frames[item.index].scan, lidar_stamp_s=stamp_s
            )
        stated_names = {n for n, camera in rig.cameras.items() if camera.time_offset_s is not None}

        def retime_frame(frame: Frame) -> Frame:
            if frame.lidar_stamp_s is None:
                return frame
            camera_stamps_s = {
                name: stamp_s + forward_s * (name in stated_names)
                for name, stamp_s in frame.camera_stamps_s.items()
            }
            stamp_s = frame.lidar_stamp_s + forward_s + time_offset_s
            return replace(frame, lidar_stamp_s=stamp_s, camera_stamps_s=camera_stamps_s)

        return replace(self.loader.recording, rig=rig, frames=list(map(retime_frame, frames)))


def open_further_lidar(reference: PreparedViews, name: str) -> FurtherLidar:
    """Raise `RecordingError` if none of its scans can be paired with a keyframe."""
    recording = cache_scans(reference.loader.recording.select_lidar(name))
    lidar = FurtherLidar(reference, FrameLoader(recording))
    paired_scans = list(lidar.pair_scans(list_usable_keyframes(reference)).values())
    if not paired_scans:
        raise RecordingError(
            next(iter(lidar.loader.damage_messages), None)
            or f"none of its scans is within {MAX_LAG_S} s of a keyframe; synchronise the sensors, "
            "or give its time_offset_s"
        )
    if reference.ego_motion is None:
        return lidar
    scans = {item.index: item.scan for item in sample_evenly(paired_scans, _SWEEP_SCAN_COUNT)}
    sweep = _measure_sweep(recording, scans)
    frames = [replace(f, scan=partial(_load_timed_scan, f.scan, sweep)) for f in recording.frames]
    return FurtherLidar(
        reference,
        replace(lidar.loader, recording=replace(recording, frames=frames)),
        list_scan_directions(scans.values(), recording.compensated, sweep.measured_direction),
    )


def list_usable_keyframes(prepared: PreparedViews) -> list[int]:
    """If the motion is known, only the keyframes that have one are usable."""
    ego_motion = prepared.ego_motion
    return [i for i in prepared.raw_scans if ego_motion is None or i in ego_motion.motions]


def transform_motion(motion: Motion, sensor_from_reference: Tensor) -> Motion:
    """Return the motion of another sensor. The uncertainty keeps the reference's axes."""
    adjoint = poses.adjoint(sensor_from_reference)
    return Motion(adjoint @ motion.velocity, adjoint @ motion.acceleration, motion.uncertainty)


def _measure_sweep(recording: Recording, scans: Mapping[int, Scan]) -> SweepModel:
    """Forward is the middle of a scanner's sector, or the x axis of one that sees all around."""
    rays = torch.cat([F.normalize(scan.points[::16] - scan.origin) for scan in scans.values()])
    period_s = estimate_period_s([frame.lidar_stamp_s for frame in recording.frames])
    sweep = SweepModel(1.0, period_s, Z_UP.compute_rotation(rays.mean(0).double()))
    if recording.rig.lidar_stamp is None and not recording.compensated:
        return measure_sweep_start(sweep, recording, scans)
    return sweep


def _load_timed_scan(load_scan: Callable[[], Scan], sweep: SweepModel) -> Scan:
    scan = load_scan()
    if not len(scan.points):
        return scan
    return replace(scan, times_s=sweep.compute_point_times(scan) - sweep.forward_time_s)
