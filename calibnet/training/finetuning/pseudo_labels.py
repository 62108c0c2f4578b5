"""Labels for self-training: the recordings' calibration with the current weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from calibnet.calibration.pipeline import calibrate_recording
from calibnet.errors import InputError
from calibnet.estimation.coarse_to_fine import AlignmentOptions, align_cameras
from calibnet.formats.rig_file import parse_rig
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry.poses import measure_distance
from calibnet.geometry.rig import Rig
from calibnet.matching.cascade import make_cascade, select_local_passes
from calibnet.matching.registry import Network, build_matchers
from calibnet.progress import Progress, ignore_progress
from calibnet.results import PROMISE_DEG, PROMISE_M, Calibration, compute_error_ratio
from calibnet.settings import Settings
from calibnet.training.data.recordings import LabelledRecording

_CHECKPOINT_FIELDS = ("poses", "timings", "sigma", "epoch")
_WEAK_LABEL_SIGMA = PROMISE_M / 3, PROMISE_DEG / 3
"""Large enough that no result of the trained weights is `good`."""

Timing = tuple[float | None, dict[str, float | None]]
"""A recording's scan direction, if its motion is known, and its cameras' time offsets."""


class NoLabelsError(InputError):
    """Every camera failed to calibrate."""


@dataclass
class PseudoLabels:
    settings: Settings = Settings()
    progress: Progress = ignore_progress
    poses: list[dict[str, Tensor]] = field(default_factory=list)
    """Per recording, the labels of the cameras that are trained on."""
    timings: list[Timing] = field(default_factory=list)
    rigs: list[Rig] = field(default_factory=list)
    """Per recording, the calibrated rig, whose lenses and readout times go with the labels."""
    sigma: tuple[float, float] = (0.0, 0.0)
    """Of the initial labels: metres and degrees per axis."""
    epoch: int = -1
    initial_calibrations: Sequence[Calibration] = ()
    """With the weights before training. Checkpoints do not store them."""
    timed_recordings: Sequence[LabelledRecording] = ()
    """The recordings, with the lenses, the motion and the timing that their labels assume."""

    def update(
        self,
        recordings: Sequence[LabelledRecording],
        held_out: float,
        networks: Sequence[Network],
        device: str,
        epoch: int,
    ) -> None:
        """Calibrate on the first call, and refine the labels once in each later epoch."""
        settings = replace(self.settings, device=device)
        if not self.poses:
            matchers = build_matchers(networks, settings)
            self.initial_calibrations = [
                calibrate_recording(
                    item.split(held_out)[0].recording, matchers, settings, self.progress
                )
                for item in recordings
            ]
            self._select_labels(self.initial_calibrations)
            self.epoch = epoch
        if not self.timed_recordings:
            if self.rigs:
                recordings = list(
                    map(LabelledRecording.with_rig, recordings, self.rigs, strict=True)
                )
            self.timed_recordings = list(
                map(self._apply_timing, recordings, self.timings, strict=True)
            )
        if self.epoch != epoch:
            self._refine_labels(held_out, networks, settings)
            self.epoch = epoch

    def get_recordings(self) -> list[LabelledRecording]:
        """Return the recordings that have labels, each with only its labelled cameras."""
        return [
            item.with_rig(item.recording.rig.with_labels(labels))
            for item, labels in zip(self.timed_recordings, self.poses, strict=True)
            if labels
        ]

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self, key) for key in _CHECKPOINT_FIELDS}
        return state | {"rigs": list(map(format_rig, self.rigs))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({key: state[key] for key in _CHECKPOINT_FIELDS})
        # A checkpoint without them has labels for the stated lenses.
        self.rigs = list(map(parse_rig, state.get("rigs", ())))

    def _apply_timing(self, labelled: LabelledRecording, timing: Timing) -> LabelledRecording:
        (scan_direction, offsets_s), rig = timing, labelled.recording.rig
        cameras = {n: replace(c, time_offset_s=offsets_s[n]) for n, c in rig.cameras.items()}
        labelled = labelled.with_rig(replace(rig, cameras=cameras))
        if scan_direction is None:
            return labelled
        return labelled.with_estimated_motion(scan_direction, self.settings, self.progress)

    def _select_labels(self, calibrations: Sequence[Calibration]) -> None:
        """Use the `good` cameras, or the `weak` ones if there is none.

        A network can learn its labels' error, and then reproduces it in every validation. So it
        inherits their sigma, and a network that was trained on `weak` labels never gives `good`.
        """
        results = [result for item in calibrations for result in item.cameras.values()]
        verdict = "good" if any(result.verdict == "good" for result in results) else "weak"
        selected = [result for result in results if result.verdict == verdict]
        if not selected:
            raise NoLabelsError(f"no camera gives labels to train on: {results[0].reasons[0]}")
        self.poses, self.timings, self.rigs = [], [], [item.rig for item in calibrations]
        for item in calibrations:
            estimates = item.rig.get_poses().items()
            self.poses.append(
                {n: pose for n, pose in estimates if item.cameras[n].verdict == verdict}
            )
            offsets_s = {name: camera.time_offset_s for name, camera in item.rig.cameras.items()}
            self.timings.append((item.motion.sweep if item.motion else None, offsets_s))
        self.sigma = _WEAK_LABEL_SIGMA
        if verdict == "good":
            self.sigma = (
                max(math.hypot(*result.sigma_m or ()) for result in selected) / 3**0.5,
                max(math.hypot(*result.sigma_deg or ()) for result in selected) / 3**0.5,
            )

    def _refine_labels(
        self, held_out: float, networks: Sequence[Network], settings: Settings
    ) -> None:
        """A label is replaced only by a fit with a consensus, within the error bound of `good`."""
        passes = select_local_passes(make_cascade(build_matchers(networks, settings)))
        options = AlignmentOptions(task="Refining the labels")
        for labelled, labels in zip(self.timed_recordings, self.poses, strict=True):
            views = labelled.split(held_out)[0].load_views(labels, settings.frames)
            starts = {name: labels[name] for name in views}
            for name, fit in align_cameras(
                views, starts, passes, settings, self.progress, options
            ).items():
                change = measure_distance(fit.camera_from_lidar, labels[name])
                if fit.has_consensus(settings.adjustment) and compute_error_ratio(change) <= 1:
                    labels[name] = fit.camera_from_lidar
