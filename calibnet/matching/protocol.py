"""The interface between calibration and a matcher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches
from calibnet.geometry.motion import Motion
from calibnet.matching.feature_cache import FeatureCache
from calibnet.recordings.recording import Scan


@dataclass(frozen=True, eq=False)
class View:
    """An image and its scan. It holds no extrinsic, so a matcher cannot read the ground truth."""

    frame: int
    """The frame's index in the recording."""
    image: Tensor
    """(3, H, W) uint8 RGB, on the CPU."""
    scan: Scan
    """Compensated for motion to the scan's stamp, if `motion` is known."""
    lens: Lens
    up: tuple[float, ...] | None = None
    """The vertical in the scan's frame, if a ground surface determines it."""
    motion: Motion | None = None
    """Of the rig around the scan's stamp; None if unknown."""
    lag_s: float = 0.0
    """From the scan's stamp to the exposure, with the rig's stated time offset."""
    name: str = ""
    """The frame's name."""
    readout_time_s: float = 0.0
    """Of a rolling shutter. A matcher gets a scan that is already corrected for it."""
    stated_lens: Lens | None = None
    """If `lens` is being estimated: the one to choose a scale by, so that features stay cached."""
    moving_points: Tensor | None = None
    """(M, 3) on moving objects. Matches that project near them are dropped."""

    def compute_exposure_from_scan(self, time_offset_s: float = 0.0) -> Tensor:
        """Return the transform into the LiDAR frame at `lag_s + time_offset_s`."""
        if self.motion is None:
            return torch.eye(4, dtype=torch.float64)
        return poses.inverse(self.motion.compute_pose(self.lag_s + time_offset_s))


class Matcher(Protocol):
    """The minimal interface of one pass of a cascade. `BatchMatcher` is the full one."""

    @property
    def wide(self) -> bool:
        """Whether it tolerates a pose that is many degrees off."""

    @property
    def label_sigma(self) -> tuple[float, float]:
        """See `MatcherCapabilities.label_sigma`."""

    def match(self, view: View, camera_from_lidar: Tensor) -> Matches:
        """Match the scan, as seen from this (4, 4) float64 pose, to the image.

        The points are in the scan's frame, and need not be returns of the scan.
        """


@dataclass(frozen=True)
class MatcherCapabilities:
    """What calibration may assume of a matcher."""

    search_range: Literal["local", "wide"] = "local"
    """wide: it tolerates a pose that is many degrees off, and RANSAC follows it."""
    output: Literal["points", "likelihoods"] = "points"
    """One pixel per point, or `Likelihoods` with a distribution over pixels."""
    max_batch_pixels: int = 0
    """The total image area of one `match_batch` call, which always gets at least one view."""
    supports_global_search: bool = False
    """Whether it is wide, and fast enough for the hundreds of passes that replace a first guess."""
    feature_cache_bytes: int = 200_000_000
    """The capacity that it adds to the cascade's `FeatureCache`."""
    label_sigma: tuple[float, float] = (0.0, 0.0)
    """If it was self-trained: its labels' sigma per axis, in metres and degrees."""
    max_focal_px: float = math.inf
    """If it resamples images to at most this focal length, `View.image` may be smaller than its
    lens states."""
    is_thread_safe: bool = False
    """Whether several threads may call `match_batch` at once, each with other images."""

    def get_batch_size(self, lens: Lens) -> int:
        return max(self.max_batch_pixels // (lens.width * lens.height), 1)

    def with_label_sigma(self, label_sigma: tuple[float, float]) -> MatcherCapabilities:
        """Return the capabilities with a `label_sigma` of at least these values."""
        metres, degrees = map(max, self.label_sigma, label_sigma, strict=True)
        return replace(self, label_sigma=(metres, degrees))


class BatchMatcher(Protocol):
    """One pass of a cascade, which declares its capabilities and takes several views at once."""

    @property
    def capabilities(self) -> MatcherCapabilities: ...

    def match_batch(
        self, views: Sequence[View], camera_from_lidar: Sequence[Tensor], cache: FeatureCache
    ) -> list[Matches]:
        """Return what `Matcher.match` would for each of one camera's views, on any one device.

        `cache` keeps what does not depend on the pose, such as image features, for later calls.
        """


def use_reduced_precision(device: torch.device, is_enabled: bool) -> torch.autocast:
    """Return a context that runs a network in bfloat16. Coordinates must stay outside it."""
    return torch.autocast(device.type, torch.bfloat16, is_enabled)
