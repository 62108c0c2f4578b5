"""What every reader gives: a rig, and frames that load when they are asked for."""

import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from calibnet.errors import DamagedFrameError, RecordingError
from calibnet.formats.urdf import apply_urdf
from calibnet.geometry.lenses import Lens
from calibnet.geometry.motion import Trajectory
from calibnet.geometry.rig import Rig
from calibnet.recordings.nearest_stamps import MAX_LAG_S, pair_stamps

MIN_SCAN_POINT_COUNT = 20
_READ_LOCK = threading.RLock()
"""Frames may share a file handle or a video decoder, so threads read in turn."""
_UNIX_TIME_RANGE_S = (1e9, 4e9)
"""From 2001 to 2096. A stamp outside it counts from a sensor's or a simulation's start."""


@dataclass(frozen=True)
class Scan:
    points: Tensor
    """(N, 3) float32, metres, in the frame that the extrinsics call the LiDAR's."""
    intensity: Tensor | None = None
    """(N,) float32 on any scale."""
    times_s: Tensor | None = None
    """(N,) when each point was measured, relative to the scan's stamp."""
    origin: Tensor = field(default_factory=lambda: torch.zeros(3))
    """(3,) the scanner's position; not zero for a cloud given in a vehicle frame."""

    def __getitem__(self, rows: Tensor | slice) -> Scan:
        intensity = None if self.intensity is None else self.intensity[rows]
        times_s = None if self.times_s is None else self.times_s[rows]
        return Scan(self.points[rows], intensity, times_s, self.origin)

    @classmethod
    def join(cls, scans: Sequence[Scan]) -> Scan:
        """Concatenate scans. An optional column is kept only if all of them have it."""

        def concatenate_column(parts: list[Tensor | None]) -> Tensor | None:
            present_parts = [part for part in parts if part is not None]
            return torch.cat(present_parts) if len(present_parts) == len(parts) else None

        return cls(
            points=torch.cat([scan.points for scan in scans]),
            intensity=concatenate_column([scan.intensity for scan in scans]),
            times_s=concatenate_column([scan.times_s for scan in scans]),
            origin=scans[0].origin,
        )


@dataclass(frozen=True)
class Frame:
    """One scan and the images taken with it. Nothing is cached: each call reads again."""

    name: str
    scan: Callable[[], Scan]
    images: Mapping[str, Callable[[], Tensor]]
    """Per camera that has an image here: a (3, H, W) uint8 RGB tensor."""
    lidar_stamp_s: float | None = None
    camera_stamps_s: Mapping[str, float] = field(default_factory=dict)

    def get_image_stamp_s(self, camera: str) -> float:
        """An image without a stamp of its own has the scan's."""
        return self.camera_stamps_s.get(camera, self.lidar_stamp_s or 0.0)

    def load_valid_scan(self) -> Scan:
        with _READ_LOCK:
            scan = self.scan()
        if len(scan.points) < MIN_SCAN_POINT_COUNT:
            raise DamagedFrameError(
                f"scan {self.name} is empty, with {len(scan.points)} points; replace or remove it"
            )
        return scan


@dataclass(frozen=True)
class LidarScans:
    """What a further LiDAR recorded."""

    frames: Sequence[Frame]
    """In order, with the stamps as recorded. Their images are ignored."""
    compensated: bool = False
    non_repetitive: bool = False


@dataclass(frozen=True)
class Recording:
    name: str
    rig: Rig
    frames: Sequence[Frame]
    cmrnext_rig: Rig | None = None
    """For KITTI odometry: the slightly different truth that CMRNext is scored against."""
    trajectory: Trajectory | None = None
    compensated: bool = False
    """Whether the scans are known to be compensated for motion already."""
    non_repetitive: bool = False
    """Whether each scan covers other directions, as a Livox's does."""
    lens_notes: Mapping[str, str] = field(default_factory=dict)
    """By camera: why its lens is not the one that its calibration puts first."""
    lidars: Mapping[str, LidarScans] = field(default_factory=dict)
    """By the names in `rig.lidars`. `select_lidar` pairs them with the images."""
    start_time_s: float | None = None
    """Unix time by the recorder's clock, if the format has that beside the stamps."""

    def __post_init__(self) -> None:
        if self.rig.urdf:
            object.__setattr__(self, "rig", apply_urdf(self.rig))
        for camera in self.rig.cameras:
            if not any(camera in frame.images for frame in self.frames):
                recorded_cameras = sorted({name for frame in self.frames for name in frame.images})
                raise RecordingError(
                    f"{self.name} has no image of camera {camera} with a scan of the same name "
                    f"(cameras that have: {', '.join(recorded_cameras) or 'none'}); "
                    "add its images or remove it from the rig file"
                )

    def with_rig(self, rig: Rig) -> Recording:
        rig = self.rig.with_urdf(rig.urdf) if rig.is_urdf_only else rig
        return replace(self, rig=rig, cmrnext_rig=None)

    @property
    def date(self) -> datetime | None:
        """When it started, in UTC; None unless its times are Unix times."""
        stamps_s = [frame.lidar_stamp_s for frame in self.frames[:1]]
        for time_s in filter(None, [self.start_time_s, *stamps_s]):
            if _UNIX_TIME_RANGE_S[0] < time_s < _UNIX_TIME_RANGE_S[1]:
                return datetime.fromtimestamp(int(time_s), UTC)
        return None

    def select_lidar(self, name: str) -> Recording:
        """Return an ordinary recording of a further LiDAR and the cameras. No file is read.

        Its stamps include the LiDAR's `time_offset_s`, so they are on this recording's clock. Each
        scan has the nearest of this recording's images; without stamps, those of its frame's name.
        A camera that pairs with no scan is left out. The cameras' poses and the trajectory go
        through `reference_from_lidar`, and are None without it.
        """
        lidar, scans = self.rig.lidars[name], self.lidars.get(name)
        if scans is None or not scans.frames:
            raise RecordingError(
                f"{self.name} has no scan of LiDAR {name}; add its scans, or remove the LiDAR"
            )
        if any(frames[0].lidar_stamp_s is None for frames in (scans.frames, self._image_frames)):
            frames = self._pair_by_name(name, scans.frames)
        else:
            frames = self._pair_by_stamp(name, scans.frames)
        paired_cameras = {camera for frame in frames for camera in frame.images}
        rig = self.rig.change_reference(name)
        trajectory = None
        if self.trajectory and lidar.reference_from_lidar is not None:
            world_from_lidar = self.trajectory.world_from_lidar @ lidar.reference_from_lidar
            trajectory = replace(self.trajectory, world_from_lidar=world_from_lidar)
        return Recording(
            name=self.name,
            rig=rig.select_cameras(camera for camera in rig.cameras if camera in paired_cameras),
            frames=frames,
            trajectory=trajectory,
            compensated=scans.compensated,
            non_repetitive=scans.non_repetitive,
            lens_notes=self.lens_notes,
            start_time_s=self.start_time_s,
        )

    @property
    def _image_frames(self) -> Sequence[Frame]:
        return [frame for frame in self.frames if frame.images] or self.frames

    def _pair_by_name(self, name: str, scans: Sequence[Frame]) -> list[Frame]:
        images_by_name = {frame.name: frame.images for frame in self.frames}
        if not any(scan.name in images_by_name for scan in scans):
            raise RecordingError(
                f"no scan of LiDAR {name} has the name of a reference scan, such as "
                f"{self.frames[0].name}; rename them, or give both LiDARs timestamps"
            )
        return [Frame(scan.name, scan.scan, images_by_name.get(scan.name, {})) for scan in scans]

    def _pair_by_stamp(self, name: str, scans: Sequence[Frame]) -> list[Frame]:
        offset_s = self.rig.lidars[name].time_offset_s or 0.0
        stamps_s = np.array([scan.lidar_stamp_s for scan in scans], np.float64) + offset_s
        reference_s = [f.lidar_stamp_s for f in self.frames if f.lidar_stamp_s is not None]
        if max(stamps_s[0] - max(reference_s), min(reference_s) - stamps_s[-1]) > MAX_LAG_S:
            gap_s = float(np.median(stamps_s) - np.median(reference_s))
            raise RecordingError(
                f"the stamps of LiDAR {name} are {gap_s:+.3f} s from the reference's, so their "
                "clocks are unrelated; synchronise the sensors, or give its time_offset_s "
                f"(about {offset_s - gap_s:.3f}) in a rig file"
            )
        sources: list[dict[str, Frame]] = [{} for _ in scans]
        for camera_name, camera in self.rig.cameras.items():
            frames = [frame for frame in self.frames if camera_name in frame.images]
            exposures_s = np.array([frame.get_image_stamp_s(camera_name) for frame in frames])
            order = np.argsort(exposures_s)
            indices = pair_stamps(stamps_s, exposures_s[order] + (camera.time_offset_s or 0.0))
            for scan_index in np.flatnonzero(indices >= 0):
                sources[scan_index][camera_name] = frames[order[indices[scan_index]]]
        return [
            Frame(
                name=scan.name,
                scan=scan.scan,
                images={camera: frame.images[camera] for camera, frame in frames.items()},
                lidar_stamp_s=stamp_s,
                camera_stamps_s={c: frame.get_image_stamp_s(c) for c, frame in frames.items()},
            )
            for scan, stamp_s, frames in zip(scans, stamps_s.tolist(), sources, strict=True)
        ]

    def sample_frames(self, count: int) -> dict[str, list[int]]:
        """Per camera, the indices of at most `count` of its frames, evenly over the recording."""
        return {
            name: sample_evenly(
                [i for i, frame in enumerate(self.frames) if name in frame.images], count
            )
            for name in self.rig.cameras
        }

    def get_lag_s(self, index: int, camera: str) -> float:
        """From the scan's stamp to the exposure, as the rig states it; 0 without stamps."""
        frame = self.frames[index]
        if frame.lidar_stamp_s is None or camera not in frame.camera_stamps_s:
            return 0.0
        offset_s = self.rig.cameras[camera].time_offset_s or 0.0
        return frame.camera_stamps_s[camera] - frame.lidar_stamp_s + offset_s

    def load_image(self, index: int, camera: str) -> Tensor:
        """Load an image, and check that the rig's intrinsics are for its size."""
        frame, lens = self.frames[index], self.rig.cameras[camera].lens
        with _READ_LOCK:
            image = frame.images[camera]()
        validate_image_size(image, lens, f"image {frame.name} of camera {camera}")
        return image


def validate_image_size(image: Tensor, lens: Lens, image_name: str) -> None:
    if image.shape[1:] != (lens.height, lens.width):
        raise DamagedFrameError(
            f"{image_name} is {image.shape[2]} × {image.shape[1]}, "
            f"but the rig says {lens.width} × {lens.height}; "
            "give the size and the intrinsics of the images as they are stored"
        )


def measure_interval_s(stamps_s: Sequence[float | None]) -> float | None:
    """Return the median time between consecutive stamps, or None without two different ones."""
    known_s = [stamp_s for stamp_s in stamps_s if stamp_s is not None]
    intervals_s = [later - earlier for earlier, later in pairwise(known_s) if later > earlier]
    return statistics.median(intervals_s) if intervals_s else None


def sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return the midpoints of `count` equal parts of a sequence, or all of a shorter one."""
    count = min(count, len(items))
    return [items[(2 * part + 1) * len(items) // (2 * count)] for part in range(count)]
