"""Every setting of a calibration. Imports no torch, so that `--help` answers at once."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from calibnet.errors import InputError

MatcherArguments = dict[str, bool | int | float | str | list[int] | list[float] | None]
"""Plain values only: the config parser would construct any class that a nested mapping names."""


def _check(settings: object, least: float, most: float, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not least <= value <= most:
            raise InputError(f"{name} must be from {least:g} to {most:g}, not {value}")


@dataclass(frozen=True)
class SelectionSettings:
    """Which matches enter the adjustment."""

    min_confidence: float = 0.05
    """c_min: matches under this confidence are dropped."""
    grid: tuple[int, int] | None = (40, 25)
    """Columns and rows of a grid whose cells each keep an image's best match; null keeps all."""
    max_per_frame: int | None = 500
    """M_max: the most matches that one image keeps; null for no limit."""

    def __post_init__(self) -> None:
        _check(self, 0, 1, "min_confidence")
        _check(self, 1, math.inf, "max_per_frame")
        if self.grid and not all(1 <= cells <= 16384 for cells in self.grid):
            raise InputError(f"grid must have 1 to 16384 columns and rows, not {self.grid}")


@dataclass(frozen=True)
class AdjustmentSettings:
    """The bundle adjustment's objective."""

    cauchy_scale_px: float = 4.0
    """δ: the error at which a match counts half."""
    gate_px: float | None = 3.0
    """τ: matches with a larger error are dropped before the second solve; null solves once."""
    pose_prior: float = 1.0
    """λ: the weight that holds each camera to its first estimate."""
    relative_prior: float = 5.0
    """μ: the weight that holds each pair of cameras to their first relative pose."""
    max_iterations: int = 100
    """The most Levenberg-Marquardt steps in one solve."""
    tolerance_m: float | None = None
    """A solve ends with a step shorter than this; null is 0.5 mm in float32 and 1 µm in float64."""

    def __post_init__(self) -> None:
        _check(self, 1e-3, 1e6, "cauchy_scale_px", "gate_px")
        _check(self, 0, 1e15, "pose_prior", "relative_prior")
        _check(self, 1, 100_000, "max_iterations")
        _check(self, 1e-15, 1e-3, "tolerance_m")


@dataclass(frozen=True)
class Settings:
    """How to calibrate."""

    procedure: Literal["rounds", "paper"] = "rounds"
    """rounds: match and adjust all frames in turn. paper: a pose a frame, then one adjustment."""
    weights: tuple[str, ...] = ()
    """Matcher files (.safetensors, or CMRNext's .tar), coarse to fine. Default: the bundled one."""
    frames: int = 30
    """The most frames a camera to use, from different places along the recording."""
    device: str = "auto"
    """cpu, cuda, cuda:1 and so on; auto takes a CUDA GPU if there is one."""
    seed: int = 0
    """Fixes every random choice."""
    half_resolution: bool = False
    """Run CMRNext on halved images, as its authors do for images about 1920 pixels wide."""
    selection: SelectionSettings = SelectionSettings()
    adjustment: AdjustmentSettings = AdjustmentSettings()
    motion: Literal["auto", "scans", "odometry", "off"] = "auto"
    """Where the rig's motion comes from; auto tries the scans, then the recording's odometry."""
    pairs: bool = True
    """Also match the images of cameras whose views overlap."""
    lidar: str | None = None
    """In a bag with several LiDARs: the topic of the one to use."""
    cameras: tuple[str, ...] = ()
    """Only these cameras, by name or by topic."""
    reduced_precision: bool = False
    """Run the networks in bfloat16, if the hardware has it."""
    intrinsics: Literal["auto", "fixed"] = "auto"
    """auto replaces stated intrinsics that the data contradict; fixed holds them."""
    matcher: str | None = None
    """Your own matcher as module.Class, from --plugin FILE.py. It follows any --weights."""
    matcher_arguments: MatcherArguments = field(default_factory=dict, hash=False)
    """The keyword arguments of that class."""
    occlusion_radius_px: int = 9
    """Of CMRNext's filter, which drops points that nearer ones surround; 0 turns it off."""
    occlusion_threshold: float = 3.9999
    """The filter drops a point if the cosines of its four quadrants sum to this or more."""

    def __post_init__(self) -> None:
        _check(self, 1, 100_000, "frames")
        _check(self, 0, 2**31 - 1, "seed")
        _check(self, 0, 32, "occlusion_radius_px")
        _check(self, 0, 4, "occlusion_threshold")
        if self.matcher_arguments and not self.matcher:
            raise InputError("matcher_arguments needs a class; give it as matcher")
        if self.intrinsics not in ("auto", "fixed"):
            raise InputError(f"intrinsics must be auto or fixed, not {self.intrinsics}")

    def to_shareable_dict(self) -> dict[str, Any]:
        """Plain values for a file that may be passed on, so without the user's folders."""
        return asdict(self) | {"weights": [Path(path).name for path in self.weights]}


@dataclass(frozen=True)
class EvaluationSettings:
    """The paper's protocol: start from known errors, and see what is left of them."""

    trials: int = 10
    """Independent starts."""
    translation_m: float = 1.5
    """Starts are up to this far off along each axis."""
    rotation_deg: float = 20.0
    """And up to this far about each axis."""
    protocols: tuple[Literal["per_frame", "per_camera"], ...] = ("per_frame", "per_camera")
    """A new start for each frame, as in CMRNext, or one for each camera, as a user has."""
    default_procedure: bool = True
    """Also run `calibnet calibrate` with its default settings from each camera's start."""
    cameras: tuple[str, ...] = ()
    """Score only these cameras, where the recording has any of them."""
    truth: Literal["recording", "cmrnext"] = "recording"
    """cmrnext: on KITTI odometry, ignore two entries of P as CMRNext does (up to 8 mm)."""
    published: Literal["kitti", "walkley"] | None = None
    """Show the paper's figures for this data set beside the measured ones."""
    cache: str = "runs/matches"
    """Where matches are kept between runs."""
    devices: int = 1
    """GPUs, or processes on the CPU, that share the matching."""

    def __post_init__(self) -> None:
        _check(self, 1, 10_000, "trials")
        _check(self, 1, 64, "devices")
        _check(self, 0, 100, "translation_m")
        _check(self, 0, 180, "rotation_deg")
        if not (self.protocols or self.default_procedure):
            raise InputError("nothing to evaluate; give protocols, or turn default_procedure on")
