"""Testing whether a camera reaches a consensus once its images are mirrored or paired anew."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.coarse_to_fine import align_cameras
from calibnet.estimation.global_search import list_level_starts, score_start
from calibnet.geometry import poses
from calibnet.matching.cascade import Cascade
from calibnet.matching.protocol import View
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.recordings.recording import sample_evenly
from calibnet.settings import Settings

_FRAME_COUNT = 3
_MIN_SCORE, _MIN_SCORE_GAIN = 0.3, 1.25
"""An alignment is slow, so it needs this score in the first pass, and this gain over the recorded
inputs. On so few frames, unrelated images of a street score up to 0.25."""
_MIN_INLIER_GAIN = 1.5
"""A hypothesis is accepted only if it multiplies the inlier ratio by this much."""
_TIED_INLIER_GAP = 0.07
"""So few frames do not separate inlier ratios that differ by less."""
_FRAME_SHIFTS = (-2, -1, 1, 2)
_MAX_FRAME_SHIFT = 5
_TIED_SCORE_RATIO = 0.8
"""The first pass does not separate shifts that have this fraction of the best score."""


@dataclass(frozen=True)
class _Candidate:
    """Altered views, with the result of the first pass on them."""

    views: Sequence[View]
    score: float
    camera_from_lidar: Tensor


@dataclass(frozen=True)
class Hypothesis:
    """One that the data support."""

    inlier_ratio: float
    recorded_inlier_ratio: float
    """With the inputs as they were recorded."""


@dataclass(frozen=True, eq=False)
class HypothesisTester:
    """Matches a few frames of one camera under a hypothesis, to compare with its fit."""

    prepared: PreparedViews
    name: str
    fit: CameraFit
    cascade: Cascade
    settings: Settings

    @property
    def guess(self) -> Tensor | None:
        return self.prepared.loader.recording.rig.cameras[self.name].camera_from_lidar

    @cached_property
    def starts(self) -> list[Tensor]:
        """The first guess, or else the fit's pose and every heading of a level camera."""
        if self.guess is not None:
            return [self.guess]
        return [
            self.fit.camera_from_lidar,
            *list_level_starts(self._views[0], self.prepared.ground),
        ]

    def test_mirroring(self) -> Hypothesis | None:
        """Flip the images. That also undoes mirrored points, at another pose."""
        views = [replace(view, image=view.image.flip(2)) for view in self._views]
        starts = self.starts if self.guess is None else _list_mirrored_starts(self.guess)
        candidate = self._screen(views, starts)
        # The stated principal point may be that of the flipped images, or of the recorded ones.
        lens = replace(views[0].lens, cx=views[0].lens.width - 1 - views[0].lens.cx)
        other_views = [replace(view, lens=lens) for view in views]
        return self._verify(candidate) or self._verify(replace(candidate, views=other_views))

    def test_pairing(self) -> tuple[int, Hypothesis] | None:
        """Return the shift k for which image i + k goes with scan i, if there is one."""
        candidates = {k: self._screen(self._shift_images(k), self.starts) for k in _FRAME_SHIFTS}
        min_score = _TIED_SCORE_RATIO * max(candidate.score for candidate in candidates.values())
        supported = {
            shift: hypothesis
            for shift, candidate in candidates.items()
            if candidate.score >= min_score and (hypothesis := self._verify(candidate))
        }
        if not supported:
            return None
        shift, best = max(supported.items(), key=lambda item: item[1].inlier_ratio)
        # A translation absorbs part of a shift, so the true one may lie beyond those tested.
        while max(_FRAME_SHIFTS) <= abs(shift) < _MAX_FRAME_SHIFT:
            next_shift = shift + shift // abs(shift)
            hypothesis = self._verify(self._screen(self._shift_images(next_shift), self.starts))
            if hypothesis is None or hypothesis.inlier_ratio <= best.inlier_ratio:
                break
            shift, best = next_shift, hypothesis
        return shift, best

    def test_rival_pairing(self) -> tuple[int, Hypothesis] | None:
        """For a fit with a consensus: find a shift that fits better, or as well nearer the guess.

        At a steady speed, pairing with a neighbouring scan only translates the camera.
        """
        pose, adjustment = self.fit.camera_from_lidar, self.settings.adjustment
        recorded_ratio = self.fit.compute_inlier_ratio(adjustment)
        for shift in (-1, 1):
            candidate = self._screen(self._shift_images(shift), [pose])
            if candidate.score < _MIN_SCORE or not (fit := self._align(candidate)):
                continue
            ratio, is_nearer = fit.compute_inlier_ratio(adjustment), False
            if self.guess is not None:
                distance_m = poses.measure_distance(fit.camera_from_lidar, self.guess)[0]
                is_nearer = distance_m < poses.measure_distance(pose, self.guess)[0] / 2
            if ratio > recorded_ratio + (-_TIED_INLIER_GAP if is_nearer else 2 * _TIED_INLIER_GAP):
                return shift, Hypothesis(ratio, recorded_ratio)
        return None

    @cached_property
    def _views(self) -> list[View]:
        return sample_evenly(self.prepared.views[self.name], _FRAME_COUNT)

    @cached_property
    def _recorded_score(self) -> float:
        return self._screen(self._views, self.starts[:1]).score

    def _shift_images(self, shift: int) -> list[View]:
        """Return a few views with the images of the frames that are `shift` later."""
        recording = self.prepared.loader.recording
        loader = FrameLoader(recording)  # its own, since these frames are not part of the result
        candidates = [
            view
            for view in self.prepared.views[self.name]
            if 0 <= view.frame + shift < len(recording.frames)
            and self.name in recording.frames[view.frame + shift].images
        ]
        return [
            replace(view, image=image)
            for view in sample_evenly(candidates, _FRAME_COUNT)
            for image in loader.load_images(view.frame + shift, [self.name]).values()
        ]

    def _screen(self, views: Sequence[View], starts: Sequence[Tensor]) -> _Candidate:
        """Run the first pass. One frame chooses among several starts."""
        start, first_pass = starts[0], self.cascade[0]
        if not views:
            return _Candidate(views, 0.0, start)
        if len(starts) > 1:
            one_view = sample_evenly(views, 1)
            scored = (score_start(one_view, pose, first_pass, self.settings) for pose in starts)
            start = max(scored, key=lambda item: item[0])[1]
        return _Candidate(views, *score_start(views, start, first_pass, self.settings))

    def _verify(self, candidate: _Candidate) -> Hypothesis | None:
        """Run the whole cascade, if the candidate's score justifies that."""
        if candidate.score < _MIN_SCORE or candidate.score < _MIN_SCORE_GAIN * self._recorded_score:
            return None
        if (fit := self._align(candidate)) is None:
            return None
        adjustment = self.settings.adjustment
        ratio, recorded_ratio = (item.compute_inlier_ratio(adjustment) for item in (fit, self.fit))
        is_better = ratio >= _MIN_INLIER_GAIN * recorded_ratio
        return Hypothesis(ratio, recorded_ratio) if is_better else None

    def _align(self, candidate: _Candidate) -> CameraFit | None:
        """Return the candidate's fit, if that has a consensus."""
        views, starts = {self.name: candidate.views}, {self.name: candidate.camera_from_lidar}
        fit = align_cameras(views, starts, self.cascade, self.settings)[self.name]
        return fit if fit.has_consensus(self.settings.adjustment) else None


def _list_mirrored_starts(guess: Tensor) -> list[Tensor]:
    """Return the pose of the horizontally flipped images under each common mistake."""
    identity = torch.eye(4, dtype=torch.float64)
    negate_x, negate_y, negate_z = ((1 - 2 * row).diag() for row in identity[:3])
    swap_xy = identity[[1, 0, 2, 3]]
    image_mirrors = [guess, negate_x @ negate_y @ guess]
    point_mirrors = [
        negate_x @ guess @ mirror for mirror in (negate_y, negate_x, negate_z, swap_xy)
    ]
    return image_mirrors + point_mirrors
