"""Recordings with known extrinsics, as sources of training views."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from calibnet.errors import InputError
from calibnet.evaluation.stated_motion import (
    COMPENSATED_SWEEP,
    StatedMotionBuilder,
    list_stated_motions,
)
from calibnet.geometry import poses
from calibnet.geometry.ground import GroundFrame, estimate_ground_frame
from calibnet.geometry.motion import Motion
from calibnet.geometry.rig import Rig
from calibnet.matching.cascade import apply_rolling_shutter
from calibnet.matching.protocol import View
from calibnet.motion.deskewing import SweepModel, make_straight_motion
from calibnet.motion.ego_motion import estimate_ego_motion
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.view_builder import ViewBuilder, ViewsByCamera
from calibnet.progress import Progress, ignore_progress
from calibnet.recordings.recording import Recording, Scan, sample_evenly
from calibnet.recordings.splits import expand_recordings
from calibnet.settings import Settings

MAX_MOTION_FRAME_COUNT = 200
"""The motion is estimated at this many frames at most, and only those are trained on."""
_GROUND_FRAME_COUNT = 30


@dataclass(frozen=True)
class Source:
    """A real recording whose rig holds the true calibration."""

    path: str
    """A recording, a glob or `FILE.yaml:SPLIT`, relative to the data root."""
    share: float = 1.0
    """Its sampling weight, relative to the other real recordings."""
    speed_m_s: float = 0.0
    """Forward speed, if the scans are not yet compensated for motion."""
    rig: str | None = None
    """A rig file that replaces the recording's, also relative to the data root."""
    cameras: tuple[str, ...] = ()
    """Only these, if any are named."""
    frames: tuple[int, int] | None = None
    """Only these: the index of the first frame, and that after the last."""
    scan_direction: Literal[-1, 0, 1] | None = None
    """If given, the rig's motion is estimated from its scans and stamps, as `calibrate` does.
    It is `sweep` of `result.json`: 0 for compensated scans, 1 or -1 by the scanner's rotation."""

    def open_recordings(self, root: Path) -> list[LabelledRecording]:
        """Open all that `path` names, each with the whole `share`."""
        if not self.share > 0:
            raise InputError(f"the share of {self.path} must be above 0")
        parts = [
            replace(part, cameras=self.cameras or part.cameras, frames=self.frames or part.frames)
            for part in expand_recordings(self.path, root)
        ]
        return [self._add_motion(part.open(self.rig and root / self.rig)) for part in parts]

    def open_recording(self, root: Path) -> LabelledRecording:
        """Open the only recording that `path` names."""
        first, *others = self.open_recordings(root)
        if others:
            raise InputError(f"{self.path} names {1 + len(others)} recordings; name one")
        return first

    def _add_motion(self, recording: Recording) -> LabelledRecording:
        labelled = LabelledRecording(recording, self.share, self.speed_m_s)
        if self.scan_direction is not None:
            labelled = labelled.with_estimated_motion(
                self.scan_direction, Settings(), ignore_progress
            )
            if not labelled.motions:
                raise InputError(
                    f"cannot estimate the motion of {recording.name}; it needs stamps and "
                    "consecutive scans, or else leave out scan_direction"
                )
        elif not self.speed_m_s and (motions := list_stated_motions(recording)):
            labelled = replace(
                labelled, sweep=COMPENSATED_SWEEP, motions=motions, is_motion_stated=True
            )
        return labelled


@dataclass(frozen=True, eq=False)
class LabelledRecording:
    """An open recording whose rig holds the labels."""

    recording: Recording
    share: float = 1.0
    speed_m_s: float = 0.0
    """See `Source`. The images are then taken to be exposed at their scans' stamps."""
    sweep: SweepModel = field(default_factory=SweepModel)
    motions: Mapping[int, Motion] = field(default_factory=dict)
    """Estimated motions by frame index. If there are any, the other frames are not used."""
    is_motion_stated: bool = False
    """Whether `motions` come from the recording's own trajectory."""

    @cached_property
    def frames(self) -> Mapping[str, Sequence[int]]:
        """The usable frame indices, by camera."""
        indices_by_camera = self.recording.sample_frames(len(self.recording.frames))
        if not self.motions:
            return indices_by_camera
        usable = {n: [i for i in row if i in self.motions] for n, row in indices_by_camera.items()}
        return {name: indices for name, indices in usable.items() if indices}

    def with_rig(self, rig: Rig) -> LabelledRecording:
        return replace(self, recording=self.recording.with_rig(rig))

    def with_estimated_motion(
        self, scan_direction: float, settings: Settings, progress: Progress
    ) -> LabelledRecording:
        scans = self._load_scans(MAX_MOTION_FRAME_COUNT)
        ground = _estimate_ground(sample_evenly(list(scans.values()), _GROUND_FRAME_COUNT))
        ego_motion = estimate_ego_motion(
            self.recording, scans, ground, settings.motion, progress, scan_direction=scan_direction
        )
        if ego_motion is None:
            return self
        return replace(
            self, sweep=ego_motion.sweep, motions=ego_motion.motions, is_motion_stated=False
        )

    def split(self, held_out: float) -> tuple[LabelledRecording, LabelledRecording]:
        """Return the start and the end. Consecutive frames are similar, so none are interleaved."""
        if not held_out:
            return self, self
        indices = self._list_frames_with_images()
        training_count = len(indices) - max(round(held_out * len(indices)), 1)
        if training_count < 1:
            raise InputError(f"{self.recording.name} has too few frames to hold some out; add more")
        boundary = indices[training_count]
        return self._slice_frames(0, boundary), self._slice_frames(
            boundary, len(self.recording.frames)
        )

    def load_view(self, camera_name: str, frame_index: int, with_vertical: bool = False) -> View:
        """Return the image, with the scan as at its exposure. It may raise `DamagedFrameError`."""
        loader = FrameLoader(self.recording, skip_damaged=False)
        builder = self._make_builder(loader, self._ground if with_vertical else None)
        views = builder.load_frame_views(frame_index, [camera_name])
        return self._move_scan_to_exposure(views[camera_name], camera_name)

    def load_views(self, camera_names: Iterable[str], max_count: int) -> ViewsByCamera:
        """Return such views for calibration: with the vertical, and without damaged frames."""
        if self._ground is None:
            return {}
        builder = self._make_builder(FrameLoader(self.recording), self._ground)
        indices = {
            name: sample_evenly(self.frames.get(name, ()), max_count) for name in camera_names
        }
        return {
            name: [self._move_scan_to_exposure(view, name) for view in views]
            for name, views in builder.load_views(indices).items()
            if views
        }

    @cached_property
    def _ground(self) -> GroundFrame | None:
        """None if no scan is readable."""
        scans = list(self._load_scans(_GROUND_FRAME_COUNT).values())
        return _estimate_ground(scans) if scans else None

    def _make_builder(self, loader: FrameLoader, ground: GroundFrame | None = None) -> ViewBuilder:
        motions = self.motions
        if self.speed_m_s and not motions:
            frame_indices = range(len(self.recording.frames))
            motions = dict.fromkeys(frame_indices, make_straight_motion(self.speed_m_s))
        builder_type = StatedMotionBuilder if self.is_motion_stated else ViewBuilder
        return builder_type(loader, ground, self.sweep, motions or None)

    def _move_scan_to_exposure(self, view: View, camera_name: str) -> View:
        """With a rolling shutter, each point is as at the exposure of the row that sees it."""
        if not self.motions:
            view = replace(view, lag_s=0.0)
        exposure_from_scan = view.compute_exposure_from_scan()
        if (label := self.recording.rig.cameras[camera_name].camera_from_lidar) is not None:
            view = apply_rolling_shutter(view, label @ exposure_from_scan, time_offset_s=0.0)
        points = view.scan.points
        if self.motions:
            points = poses.transform(exposure_from_scan, points)
        return replace(view, scan=replace(view.scan, points=points), motion=None, lag_s=0.0)

    def _list_frames_with_images(self) -> list[int]:
        cameras = self.recording.rig.cameras
        return [i for i, frame in enumerate(self.recording.frames) if frame.images.keys() & cameras]

    def _load_scans(self, max_count: int) -> dict[int, Scan]:
        loader = FrameLoader(self.recording)
        indices = sample_evenly(self._list_frames_with_images(), max_count)
        return {index: scan for index in indices if (scan := loader.load_scan(index))}

    def _slice_frames(self, start: int, stop: int) -> LabelledRecording:
        recording = replace(self.recording, frames=self.recording.frames[start:stop])
        motions = {i - start: motion for i, motion in self.motions.items() if start <= i < stop}
        return replace(self, recording=recording, motions=motions)


def _estimate_ground(scans: Sequence[Scan]) -> GroundFrame:
    return estimate_ground_frame([scan.points - scan.origin for scan in scans])
