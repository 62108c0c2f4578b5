"""A rig: named cameras and further LiDARs, each with a pose relative to the reference LiDAR."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from calibnet.errors import RigError
from calibnet.geometry.lenses import Lens
from calibnet.geometry.sensor_window import SensorWindow

PoseVerdict = Literal["good", "weak", "failed", "guess"]
SweepStamp = Literal["first_point", "last_point", "forward"]


@dataclass(frozen=True)
class LensOption:
    """One reading of a ROS calibration: raw images with K and D, or rectified images with P."""

    lens: Lens
    rectified: bool
    camera_from_frame: Tensor | None = None


@dataclass(frozen=True)
class Camera:
    lens: Lens
    camera_from_lidar: Tensor | None = None
    """(4, 4) float64, in metres; None if unknown."""
    time_offset_s: float | None = None
    """The exposure, on the LiDAR's clock, is the image's stamp plus this."""
    time_offset_sigma_s: float | None = None
    """Standard deviation of `time_offset_s`."""
    calibrated: bool = True
    """False if the calibration failed: the pose is then only the initial guess."""
    fixed: bool = False
    """Whether the pose is known and must be kept."""
    position_m: tuple[float, float, float] | None = None
    """Known position in the LiDAR frame, as from CAD."""
    position_sigma_m: float | None = None
    topic: str | None = None
    """Image topic in a bag."""
    frame_id: str | None = None
    """The tf frame of the camera."""
    camera_from_frame: Tensor | None = None
    """(4, 4) rectifying rotation and stereo baseline, if the camera differs from `frame_id`."""
    verdict: PoseVerdict | None = None
    """How far the pose was validated. None if its source does not say."""
    cropped: bool = False
    """Whether the images are a region of the sensor, so that the principal point is anywhere."""
    rectified: bool | None = None
    """Whether `lens` is the rectified or the raw one, if the calibration has both."""
    alternative: LensOption | None = None
    """The other of those two, which calibration tests against the images. It is never saved."""
    readout_time_s: float | None = None
    """From the top row's exposure to the bottom row's, so negative for a sensor read bottom-up.

    The time offset refers to the middle row.
    """
    has_intrinsics: bool = True
    """If false, only the lens's model and size are known, and its other values are placeholders."""
    replaced_lens: Lens | None = None
    """The stated lens, if a calibration replaced it by `lens`."""
    sensor_window: SensorWindow | None = None
    """The driver's binning and region, which `lens` already includes."""

    def with_pose(self, camera_from_lidar: Tensor | None) -> Camera:
        """Return the camera at another pose, to which its verdict no longer applies."""
        if _is_same_pose(self.camera_from_lidar, camera_from_lidar):
            return self
        verdict: PoseVerdict | None = "guess" if self.verdict else None
        return replace(self, camera_from_lidar=camera_from_lidar, verdict=verdict)

    def with_verdict(self, verdict: PoseVerdict) -> Camera:
        return replace(self, verdict=verdict, calibrated=verdict != "failed")

    def swap_lens(self) -> Camera:
        """Exchange `lens` and `alternative`. A pose from tf stays the same pose of `frame_id`."""
        assert self.alternative is not None
        option, pose = self.alternative, self.camera_from_lidar
        if pose is not None and self.verdict == "guess":
            if self.camera_from_frame is not None:
                pose = self.camera_from_frame.inverse() @ pose
            if option.camera_from_frame is not None:
                pose = option.camera_from_frame @ pose
        return replace(
            self,
            lens=option.lens,
            camera_from_lidar=pose,
            camera_from_frame=option.camera_from_frame,
            rectified=option.rectified,
            verdict="guess" if self.verdict in ("good", "weak") else self.verdict,
            alternative=LensOption(self.lens, not option.rectified, self.camera_from_frame),
        )


@dataclass(frozen=True)
class Lidar:
    """A scanner other than the reference."""

    reference_from_lidar: Tensor | None = None
    """(4, 4) float64, in metres; None if unknown."""
    time_offset_s: float | None = None
    """The scan's time, on the reference LiDAR's clock, is its stamp plus this."""
    time_offset_sigma_s: float | None = None
    verdict: PoseVerdict | None = None
    """How far the pose was validated. With `failed`, the pose is only the initial guess."""
    topic: str | None = None
    frame_id: str | None = None
    columns: tuple[str, ...] | None = None
    stamp: SweepStamp | None = None
    start_deg: float | None = None
    """These five are as the reference's `Rig.lidar_topic` to `Rig.lidar_start_deg`."""

    @property
    def calibrated(self) -> bool:
        return self.verdict != "failed" and self.reference_from_lidar is not None

    def with_pose(self, reference_from_lidar: Tensor | None) -> Lidar:
        """Return the LiDAR at another pose, to which its verdict no longer applies."""
        if _is_same_pose(self.reference_from_lidar, reference_from_lidar):
            return self
        verdict: PoseVerdict | None = "guess" if self.verdict else None
        return replace(self, reference_from_lidar=reference_from_lidar, verdict=verdict)

    def with_verdict(self, verdict: PoseVerdict) -> Lidar:
        return replace(self, verdict=verdict)


def _is_same_pose(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and first.equal(second)


@dataclass(frozen=True)
class KnownPair:
    """The relative pose of two cameras, as from a stereo calibration."""

    first: str
    second: str
    second_from_first: Tensor
    sigma_m: float
    sigma_deg: float


@dataclass(frozen=True)
class Link:
    """An edge of a ROS tf tree."""

    parent: str
    parent_from_child: Tensor | None
    """None for a moving link, which has no single value."""


@dataclass(frozen=True)
class Rig:
    cameras: Mapping[str, Camera]
    pairs: tuple[KnownPair, ...] = ()
    lidar_topic: str | None = None
    lidar_frame_id: str | None = None
    tf: Mapping[str, Link] = field(default_factory=dict)
    """By child: the links above the sensors in a bag, which the ROS exports preserve."""
    lidar_columns: tuple[str, ...] | None = None
    """The layout of headerless `.bin` scans, each column as `name` or `name:dtype`."""
    lidar_stamp: SweepStamp | None = None
    """For scans without point times: the instant of the sweep that the stamp refers to."""
    lidar_start_deg: float | None = None
    """The azimuth at which that sweep starts, anticlockwise from x. None means 0."""
    lidars: Mapping[str, Lidar] = field(default_factory=dict)
    """The further scanners. A name may also be a camera's."""
    urdf: Mapping[str, Link] = field(default_factory=dict)
    """A robot's joints. A recording, which knows the sensors' frames, turns them into first guesses
    and `tf`. They are never saved."""

    @property
    def is_urdf_only(self) -> bool:
        """Whether it leaves the sensors and their intrinsics to the recording."""
        return bool(self.urdf) and not self.cameras

    def select_lidars(self, names: Iterable[str]) -> Rig:
        return replace(self, lidars={name: self.lidars[name] for name in names})

    def with_lidars(self, lidars: Mapping[str, Lidar]) -> Rig:
        """Return the rig with these LiDARs added or replaced."""
        return replace(self, lidars={**self.lidars, **lidars})

    def get_lidar_poses(self) -> dict[str, Tensor]:
        """Return the `reference_from_lidar` of the further LiDARs that have one."""
        poses = {name: lidar.reference_from_lidar for name, lidar in self.lidars.items()}
        return {name: pose for name, pose in poses.items() if pose is not None}

    def with_lidar_poses(self, reference_from_lidar: Mapping[str, Tensor | None]) -> Rig:
        """Return the rig with these LiDARs at other poses."""
        return self.with_lidars(
            {name: self.lidars[name].with_pose(pose) for name, pose in reference_from_lidar.items()}
        )

    def get_calibrated_lidar_poses(self) -> dict[str, Tensor]:
        poses = self.get_lidar_poses()
        return {name: poses[name] for name in poses if self.lidars[name].calibrated}

    def with_lidar_guesses(self) -> Rig:
        """Mark LiDAR poses without a verdict as guesses, so that they pass for no calibration."""
        names = [name for name in self.get_lidar_poses() if not self.lidars[name].verdict]
        return self.with_lidars({name: self.lidars[name].with_verdict("guess") for name in names})

    def with_urdf(self, urdf: Mapping[str, Link]) -> Rig:
        """Return the rig without its poses and priors, and with the URDF that replaces them."""
        cameras = {
            name: replace(camera, camera_from_lidar=None, verdict=None, calibrated=True)
            for name, camera in self.without_priors().cameras.items()
        }
        lidars = {
            name: replace(lidar, reference_from_lidar=None, verdict=None)
            for name, lidar in self.lidars.items()
        }
        return replace(self, cameras=cameras, lidars=lidars, pairs=(), urdf=urdf)

    def change_reference(self, name: str) -> Rig:
        """Return the rig of the cameras and this further LiDAR alone.

        The cameras have poses only if the LiDAR has one. `fixed`, `position_m` and `tf` refer to
        the old reference, and are dropped.
        """
        lidar = self.lidars[name]
        camera_poses: dict[str, Tensor | None] = dict.fromkeys(self.cameras)
        if (reference_from_lidar := lidar.reference_from_lidar) is not None:
            camera_poses |= {n: pose @ reference_from_lidar for n, pose in self.get_poses().items()}
        return Rig(
            self.without_priors().with_poses(camera_poses).cameras,
            pairs=self.pairs,
            lidar_topic=lidar.topic,
            lidar_frame_id=lidar.frame_id,
            lidar_columns=lidar.columns,
            lidar_stamp=lidar.stamp,
            lidar_start_deg=lidar.start_deg,
        )

    def select_cameras(self, names: Iterable[str]) -> Rig:
        cameras = {name: self.cameras[name] for name in names}
        pairs = tuple(p for p in self.pairs if p.first in cameras and p.second in cameras)
        return replace(self, cameras=cameras, pairs=pairs)

    def without_priors(self) -> Rig:
        """Return the rig without `fixed`, `position_m` and `pairs`."""
        cameras = {
            name: replace(camera, fixed=False, position_m=None, position_sigma_m=None)
            for name, camera in self.cameras.items()
        }
        return replace(self, cameras=cameras, pairs=())

    def get_poses(self) -> dict[str, Tensor]:
        """Return the `camera_from_lidar` of the cameras that have one."""
        poses = {name: camera.camera_from_lidar for name, camera in self.cameras.items()}
        return {name: pose for name, pose in poses.items() if pose is not None}

    def require_poses(self) -> dict[str, Tensor]:
        """Return every camera's `camera_from_lidar`, or raise if one has none."""
        poses = self.get_poses()
        if missing := [name for name in self.cameras if name not in poses]:
            raise RigError(f"camera {missing[0]} has no camera_from_lidar; add it to the rig file")
        return poses

    def require_intrinsics(self, purpose: str) -> None:
        """Raise if a camera's lens is a placeholder. `purpose` names what needs the intrinsics."""
        for name, camera in self.cameras.items():
            if not camera.has_intrinsics:
                raise RigError(
                    f"camera {name} has no intrinsics, which {purpose} needs; state them in a rig "
                    "file, or estimate them with the default settings of `calibnet calibrate`"
                )

    def require_calibrated_poses(self) -> dict[str, Tensor]:
        """Return the poses for use as a reference, or raise if a camera is not calibrated."""
        for name, camera in self.cameras.items():
            if not camera.calibrated:
                raise RigError(
                    f"camera {name} is marked as not calibrated, so it is no reference; "
                    "calibrate it or remove it from the rig file"
                )
        self.require_intrinsics("a calibrated rig")
        return self.require_poses()

    def with_poses(self, camera_from_lidar: Mapping[str, Tensor | None]) -> Rig:
        """Return the rig with these cameras at other poses."""
        changed = {
            name: self.cameras[name].with_pose(pose) for name, pose in camera_from_lidar.items()
        }
        return replace(self, cameras={**self.cameras, **changed})

    def with_verdicts(self, verdicts: Mapping[str, PoseVerdict]) -> Rig:
        """Return the rig with the verdicts of these cameras replaced."""
        changed = {name: self.cameras[name].with_verdict(verdicts[name]) for name in verdicts}
        return replace(self, cameras={**self.cameras, **changed})

    def with_labels(self, camera_from_lidar: Mapping[str, Tensor]) -> Rig:
        """Return only these cameras, with these poses as training labels."""
        rig = self.with_poses(camera_from_lidar).select_cameras(camera_from_lidar)
        cameras = {name: replace(camera, calibrated=True) for name, camera in rig.cameras.items()}
        return replace(rig, cameras=cameras)
