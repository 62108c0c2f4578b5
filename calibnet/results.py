"""What a calibration returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.rig import Rig
from calibnet.settings import Settings

Verdict = Literal["good", "weak", "failed"]
Triple = tuple[float, float, float]

PROMISE_M = 0.10
PROMISE_DEG = 0.5
"""`good` promises pose errors under these, with the rotation taken about the principal point."""
PROMISE_PROJECTION_DEG = 0.25
PROMISE_RANGES_M = (5.0, 50.0)
"""It also promises that points at these ranges project within this angle of their true pixels."""


def compute_error_ratio(error: tuple[float, float]) -> float:
    """Return the larger of an error's metres and degrees, each relative to the promise."""
    metres, degrees = error
    return max(metres / PROMISE_M, degrees / PROMISE_DEG)


def format_pose_error(error: tuple[float, float]) -> str:
    metres, degrees = error
    return f"{100 * metres:.1f} cm and {degrees:.2f}°"


@dataclass(frozen=True)
class ParameterResult:
    """One parameter of a camera's sensor model."""

    stated: float | None
    """None if the rig does not state it."""
    value: float
    """The one that goes with the pose."""
    sigma: float
    is_estimated: bool
    """If false, it was held at the stated value, or else at the default."""


@dataclass(frozen=True)
class SensorResult:
    """The leading fields of `CameraResult` and `LidarResult`."""

    verdict: Verdict
    reasons: tuple[str, ...]
    """Why it is not `good` and what to do; for a `good` sensor, the evidence and any remarks."""
    sigma_m: Triple | None = None
    """Of the position, along the sensor's x, y and z. None if the data cannot tell."""
    sigma_deg: Triple | None = None
    """Of the orientation, about the same axes."""
    frames: int = 0
    matches: int = 0
    agreement: float = 0.0
    """The inlier ratio of a camera's matches, or of a LiDAR's registration."""
    time_offset_s: float | None = None
    time_offset_sigma_s: float | None = None
    """None unless the rig's motion is known."""


@dataclass(frozen=True)
class CameraResult(SensorResult):
    assumptions: tuple[str, ...] = ()
    """The inputs that the data could not test."""
    parameters: Mapping[str, ParameterResult] = field(default_factory=dict)
    """By name: `focal_length_px`, `k1`, `k2`, `cx_px`, `cy_px` and, if moving, `readout_time_s`."""
    projection_sigma_deg: float | None = None
    """Of the direction in which points from 5 to 50 m are projected."""


@dataclass(frozen=True)
class LidarResult(SensorResult):
    """A scanner other than the reference. Its pose is in `Calibration.rig.lidars`."""

    cameras: tuple[str, ...] = ()
    """The cameras that were matched to its scans."""
    assumptions: tuple[str, ...] = ()
    """The inputs that the data could not test."""


@dataclass(frozen=True)
class RecordingResult:
    """One of several recordings that gave a joint result."""

    name: str
    date: datetime | None = None
    is_consistent: bool = True
    """Whether it agrees with the others."""
    reasons: tuple[str, ...] = ()
    camera_gaps: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """By camera: metres and degrees from this recording's own estimate to the joint result."""
    lidar_gaps: Mapping[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class PairResult:
    """Two cameras whose views overlap, or whose relative pose the rig states."""

    first: str
    second: str
    verdict: Verdict
    reasons: tuple[str, ...]
    second_from_first: Tensor
    sigma_m: Triple | None
    sigma_deg: Triple | None
    """In the second camera's axes."""
    matches: int
    """Between their images."""


@dataclass(frozen=True)
class MotionResult:
    source: Literal["scans", "odometry"]
    speed_m_s: float
    """The median over the frames."""
    speed_range_m_s: tuple[float, float]
    sweep: float
    """1 for a scanner that turns clockwise, -1 for the other way, 0 for compensated scans."""
    time_offset_s: float | None = None
    time_offset_sigma_s: float | None = None
    """The part of the time offsets that the cameras share."""
    sweep_start_deg: float | None = None
    """For points without times: the measured start of a sweep, anticlockwise from forward."""


@dataclass(frozen=True)
class Residuals:
    """Over a grid on the image. A cell with few matches has NaN."""

    mean_px: Tensor
    """(rows, columns, 2) from projection to match, over the inliers."""
    agreement: Tensor
    """(rows, columns) inlier ratios."""


MAX_PREVIEW_SIDE_PX = 1920


@dataclass(frozen=True)
class Preview:
    """One frame of one camera, for drawing."""

    frame: str
    image: Tensor
    """(3, H, W) uint8 RGB. It may be smaller than the lens's size."""
    points: Tensor
    intensity: Tensor | None = None
    origin: Tensor | None = None
    """The scanner's position among the points."""
    lidar: str | None = None
    """The further LiDAR in whose frame the points are; None for the reference."""


@dataclass(frozen=True)
class Calibration:
    rig: Rig
    """The result. A failed camera keeps its first guess, and has `calibrated` false."""
    guess: Rig
    cameras: Mapping[str, CameraResult]
    settings: Settings
    previews: Mapping[str, Preview] = field(default_factory=dict)
    pairs: Sequence[PairResult] = ()
    unpaired: Mapping[str, Tensor] = field(default_factory=dict)
    """The poses without stereo constraints."""
    residuals: Mapping[str, Residuals] = field(default_factory=dict)
    motion: MotionResult | None = None
    """None if the rig's motion is unknown, and so was not allowed for."""
    skipped: tuple[str, ...] = ()
    """A message for each damaged image or scan."""
    lidars: Mapping[str, LidarResult] = field(default_factory=dict)
    recordings: Sequence[RecordingResult] = ()
    """Empty for a single recording."""
    preview_frames: Mapping[str, Sequence[Preview]] = field(default_factory=dict)
    """By camera: the frames for the report, of which `previews` has the middle one."""

    @property
    def trusted(self) -> bool:
        """Whether every sensor is `good`, and no recording disagrees with the others."""
        return (
            all(camera.verdict == "good" for camera in self.cameras.values())
            and all(lidar.verdict == "good" for lidar in self.lidars.values())
            and all(recording.is_consistent for recording in self.recordings)
        )

    def list_previews(self, camera: str) -> Sequence[Preview]:
        middle_frames = [self.previews[camera]] if camera in self.previews else []
        return self.preview_frames.get(camera) or middle_frames

    def measure_lidar_move(self, lidar: str) -> tuple[float, float] | None:
        """Return what `moved` does for a camera."""
        guess, pose = (rig.get_lidar_poses().get(lidar) for rig in (self.guess, self.rig))
        if guess is None or pose is None:
            return None
        return poses.measure_distance(poses.inverse(pose), poses.inverse(guess))

    def moved(self, camera: str) -> tuple[float, float] | None:
        """Metres and degrees from the first guess to the result; None if there was no guess."""
        if (guess := self.guess.get_poses().get(camera)) is None:
            return None
        return poses.measure_distance(self.rig.get_poses()[camera], guess)
