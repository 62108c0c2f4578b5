"""The pose error on held-out frames, before and after a training run."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.errors import InputError
from calibnet.estimation.coarse_to_fine import align_cameras
from calibnet.evaluation.perturbations import sample_starts
from calibnet.evaluation.statistics import Change, compare_errors
from calibnet.geometry import poses
from calibnet.matching.cascade import make_cascade
from calibnet.matching.registry import Network, build_matchers
from calibnet.output.tables import Table, format_error_cell
from calibnet.recordings.recording import sample_evenly
from calibnet.settings import Settings
from calibnet.training.data.recordings import LabelledRecording


@dataclass(frozen=True)
class HeldOutSettings:
    """The calibrations that end a run. `trainer.limit_val_batches: 0` also leaves them out."""

    camera_count: int = 12
    """The most cameras to calibrate, over all held-out recordings; 0 for none."""
    frame_count: int = 8
    """The most frames for each."""
    translation_m: float = 0.1
    rotation_deg: float = 0.5
    """Largest error of their starts, along and about each axis."""

    def __post_init__(self) -> None:
        if self.camera_count < 0 or self.frame_count < 1:
            raise InputError("report.camera_count must be 0 or more, and frame_count 1 or more")


@dataclass(frozen=True)
class HeldOutErrors:
    camera_count: int
    translation_m: Change
    rotation_deg: Change

    def build_table(self, reference: str) -> Table:
        """`reference` says what the errors are measured from."""
        translation, rotation = self.translation_m, self.rotation_deg
        rows = [
            ["before", format_error_cell(translation.baseline, rotation.baseline)],
            ["after", format_error_cell(translation.candidate, rotation.candidate)],
            ["change of Et", translation.format_text()],
            ["change of ER", rotation.format_text()],
        ]
        title = f"Held-out pose error from {reference} (cameras: {self.camera_count})"
        return Table(title, ["weights", "median cm / °"], rows)


def measure_held_out_errors(
    recordings: Sequence[LabelledRecording],
    before: Sequence[Network],
    after: Sequence[Network],
    options: HeldOutSettings,
    device: torch.device,
) -> HeldOutErrors | None:
    """Calibrate each camera with both cascades from one start. None if no camera has frames."""
    settings = Settings(device=str(device))
    cascades = [make_cascade(build_matchers(networks, settings)) for networks in (before, after)]
    cameras = [(index, name) for index, item in enumerate(recordings) for name in item.frames]
    errors: list[list[Tensor]] = [[], []]
    recording_indices = []
    for position, (index, name) in enumerate(sample_evenly(cameras, options.camera_count)):
        if not (views := recordings[index].load_views([name], options.frame_count)):
            continue
        label = recordings[index].recording.rig.require_calibrated_poses()[name]
        [start] = sample_starts(
            label, 1, options.translation_m, options.rotation_deg, (4, position)
        )
        for cascade, cascade_errors in zip(cascades, errors, strict=True):
            fit = align_cameras(views, {name: start}, cascade, settings)[name]
            cascade_errors.append(torch.stack(poses.distance(fit.camera_from_lidar, label)))
        recording_indices.append(index)
    if not recording_indices:
        return None
    old, new = (torch.stack(cascade_errors).numpy() for cascade_errors in errors)
    return HeldOutErrors(len(recording_indices), *compare_errors(old, new, recording_indices))
