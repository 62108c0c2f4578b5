"""What a step trains on: rigs, each with some cameras, each with crops of several frames."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import cycle, islice
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from calibnet.errors import InputError
from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Rows
from calibnet.training.data.examples import Example, load_example
from calibnet.training.data.recordings import LabelledRecording

_START_SIGMA_M, _START_SIGMA_DEG = 0.03, 0.1
"""For each axis: the error of the pose from which the adjustment starts."""
MAX_SAMPLING_ATTEMPTS = 50
TOO_FEW_POINTS = (
    "the images hold too few LiDAR points for crops of this size; "
    "check the rig's camera_from_lidar, or make the crops larger"
)


@dataclass(frozen=True)
class Crops(Rows):
    """B pairs of an image crop and a LiDAR crop from a perturbed pose, with N true matches each."""

    image: Tensor
    """(B, 3, H, W) RGB from 0 to 1."""
    lidar: Tensor
    """The compact matcher's (B, 3, H/2, W/2) splat, or CMRNext's (B, 1, H, W) depth."""
    sources: Tensor
    """(B, N, 2) pixels in the LiDAR crop."""
    targets: Tensor
    """(B, N, 2) pixels of the same points in the image crop."""
    points: Tensor
    """(B, N, 3) those points, in the true camera frame."""
    uncrop: Tensor
    """(B, 2, 3) the affine map from the image crop's pixels to the camera's."""
    shift_px: Tensor | None = None
    """(B,) for the compact matcher: the approximate limit of a target's offset from its source."""
    flow: Tensor | None = None
    """(B, 3, H, W) for CMRNext: the target flow, and 1 where it is valid."""


class CropSampler(Protocol):
    """Samples the crops that one kind of network trains on."""

    @property
    def example_limits(self) -> tuple[float, float]:
        """The `max_focal_px` and `border` of `load_example`."""

    def sample_crops(self, examples: Sequence[Example], rng: np.random.Generator) -> Crops | None:
        """Return one augmented crop for each example.

        Crops with too few points are replaced by copies of the others. If all have too few, the
        result is None.
        """


@dataclass(frozen=True)
class LabelledCamera(ABC):
    """One camera of a sample."""

    lens: Lens
    camera_from_lidar: Tensor
    """The label."""
    start: Tensor
    """The perturbed label, from which the adjustment starts."""

    @property
    @abstractmethod
    def frame_count(self) -> int: ...

    def to(self, device: torch.device) -> Self:
        """Move what the network reads. Poses and views stay on the CPU."""
        return self


@dataclass(frozen=True)
class CameraSample(LabelledCamera):
    crops: Crops

    @property
    def frame_count(self) -> int:
        return len(self.crops)

    def to(self, device: torch.device) -> Self:
        return replace(self, crops=self.crops.to(device))


RigSample = list[CameraSample]


def join_crops(batch: Sequence[RigSample]) -> Crops:
    return Crops.join([camera.crops for rig in batch for camera in rig])


def sample_solver_start(label: Tensor, rng: np.random.Generator) -> Tensor:
    angles_deg = torch.from_numpy(rng.normal(0, _START_SIGMA_DEG, 3))
    offset_m = torch.from_numpy(rng.normal(0, _START_SIGMA_M, 3))
    return poses.displaced(label, angles_deg, offset_m)


@dataclass(eq=False)
class RigSampler[Camera: LabelledCamera](Dataset[list[Camera]], ABC):
    """Sample i depends only on i and the seed, whichever process or worker draws it."""

    recordings: Sequence[LabelledRecording]
    camera_count: int
    frame_count: int
    seed: tuple[int, ...]
    cache_size: int

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker starts with an empty cache."""
        return {name: value for name, value in vars(self).items() if name != "_load_cached"}

    def __getitem__(self, index: int) -> list[Camera]:
        rng = np.random.default_rng([*self.seed, index])
        shares = np.array([recording.share for recording in self.recordings])
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            labelled = self.recordings[rng.choice(len(shares), p=shares / shares.sum())]
            camera_names = rng.permutation(list(labelled.frames))[: self.camera_count].tolist()
            samples = [self._sample_camera(labelled, name, rng) for name in camera_names]
            if any(samples):
                return [sample for sample in samples if sample]
        raise InputError(TOO_FEW_POINTS)

    @cached_property
    def _load_cached(self) -> Callable[..., Any]:
        """Calls its first argument with the others, and caches the result."""
        return lru_cache(self.cache_size)(operator.call)

    @abstractmethod
    def _sample_camera(
        self, labelled: LabelledRecording, camera_name: str, rng: np.random.Generator
    ) -> Camera | None:
        """Return up to `frame_count` random frames, or None if none of them is usable."""


class RigSamples(RigSampler[CameraSample]):
    """One crop of each frame. With too few frames, some give several crops."""

    def __init__(
        self,
        recordings: Sequence[LabelledRecording],
        crop_sampler: CropSampler,
        camera_count: int,
        frame_count: int,
        seed: tuple[int, ...],
        cache_size: int,
    ) -> None:
        super().__init__(recordings, camera_count, frame_count, seed, cache_size)
        self.crop_sampler = crop_sampler

    def _sample_camera(
        self, labelled: LabelledRecording, camera_name: str, rng: np.random.Generator
    ) -> CameraSample | None:
        frame_order = rng.permutation(labelled.frames[camera_name]).tolist()
        load = partial(self._load_cached, load_example, labelled, camera_name)
        loaded = (load(index, *self.crop_sampler.example_limits) for index in frame_order)
        examples = list(islice(filter(None, loaded), self.frame_count))
        if not examples:
            return None
        crops = self.crop_sampler.sample_crops(list(islice(cycle(examples), self.frame_count)), rng)
        if not crops:
            return None
        label = labelled.recording.rig.require_calibrated_poses()[camera_name]
        return CameraSample(examples[0].lens, label, sample_solver_start(label, rng), crops)
