"""Samples of whole frames, for a user's matcher and for the match head."""

from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from calibnet.errors import DamagedFrameError, InputError
from calibnet.evaluation.perturbations import sample_starts
from calibnet.matching import warps
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.protocol import View
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.data.samples import LabelledCamera, RigSampler, sample_solver_start


@dataclass(frozen=True)
class FrameSettings:
    translation_m: float = 0.05
    """Largest error of the pose that frames are matched from, along each axis."""
    rotation_deg: float = 0.3
    """Its largest error about each axis."""
    cached_pose_count: int = 2
    """For a match head: the poses per camera. Each frame is matched once from each of them."""

    def __post_init__(self) -> None:
        if not (0 <= self.translation_m <= 100 and 0 <= self.rotation_deg <= 180):
            raise InputError("data.whole_frames takes 0 to 100 m, and 0 to 180 degrees")
        if self.cached_pose_count < 2:
            raise InputError("data.whole_frames.cached_pose_count must be 2 or more")


@dataclass(frozen=True)
class FrameSample(LabelledCamera):
    views: list[View]
    """Upright, in the order of recording, with each scan as at its image's exposure."""
    matching_poses: list[Tensor]
    """For each view, the wrong pose that it is matched from."""

    @property
    def frame_count(self) -> int:
        return len(self.views)


@dataclass(eq=False)
class FrameSamples(RigSampler[FrameSample]):
    """The earlier and the later half of a camera's frames are each matched from one wrong pose.

    With a new pose for each frame, the errors would average out, and a matcher that only returned
    its projections would have a low pose loss. With one pose, it would have no consistency loss.
    """

    settings: FrameSettings
    has_fixed_poses: bool
    """Whether to draw from `settings.cached_pose_count` poses, which do not depend on the seed."""

    def _sample_camera(
        self, labelled: LabelledRecording, camera_name: str, rng: np.random.Generator
    ) -> FrameSample | None:
        load = partial(self._load_cached, _load_upright_view, labelled, camera_name)
        loaded = map(load, rng.permutation(labelled.frames[camera_name]).tolist())
        results = sorted(islice(filter(None, loaded), self.frame_count), key=lambda r: r[0].frame)
        if not results:
            return None
        views, label = [view for view, _ in results], results[0][1]
        if self.has_fixed_poses:
            camera_index = list(labelled.recording.rig.cameras).index(camera_name)
            stream: tuple[int, ...] = (2, self.recordings.index(labelled), camera_index)
            pose_count = self.settings.cached_pose_count
        else:
            stream, pose_count = (3, int(rng.integers(2**32))), 2
        ranges = self.settings.translation_m, self.settings.rotation_deg
        candidates = sample_starts(label, pose_count, *ranges, stream)
        earlier, later = candidates[torch.from_numpy(rng.permutation(pose_count)[:2])]
        matching_poses = [earlier if i < len(views) // 2 else later for i in range(len(views))]
        return FrameSample(
            views[0].lens, label, sample_solver_start(label, rng), views, matching_poses
        )


def _load_upright_view(
    labelled: LabelledRecording, camera_name: str, frame_index: int
) -> tuple[View, Tensor] | None:
    """Return the view as calibration gives it to a matcher, and its label; None if damaged."""
    try:
        view = labelled.load_view(camera_name, frame_index, with_vertical=True)
    except DamagedFrameError:
        return None
    label = labelled.recording.rig.require_calibrated_poses()[camera_name]
    rotation_count = warps.count_upright_rotations(view, label)
    upright_view = warps.rotate_view(view, rotation_count, FeatureCache(0))
    return upright_view, warps.rotate_pose(label, rotation_count)
