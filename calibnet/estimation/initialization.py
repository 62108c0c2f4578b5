"""Locating each camera on its own: from its first guess, or else by a global search."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import islice

from torch import Tensor

from calibnet.errors import RigError
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.coarse_to_fine import AlignmentOptions, align_cameras, realign_fits
from calibnet.estimation.global_search import generate_candidates
from calibnet.estimation.parameters import (
    COMMON_ERRORS,
    Parameter,
    change_lens,
    list_estimable_parameters,
)
from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.matching.cascade import Cascade
from calibnet.matching.protocol import View
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.progress import Progress, track_progress
from calibnet.settings import Settings

_MAX_CANDIDATE_COUNT = 3
_MIN_RETRY_INLIER_RATIO = 0.5
"""As a fraction of the ratio below which a camera is `failed`."""
_FOCAL_FACTORS = (1.0, 0.6, 1.7, 3.0)
"""Without intrinsics: the factors on the placeholder's focal length that are tried, in order."""


def locate_cameras(
    prepared: PreparedViews,
    guesses: Mapping[str, Tensor],
    cascade: Cascade,
    settings: Settings,
    progress: Progress,
) -> dict[str, CameraFit]:
    """Return a fit for every camera; one that was not found has no matches.

    A fit has free lens parameters if it reached a consensus only with them.
    """
    views, cameras = prepared.views, prepared.loader.recording.rig.cameras
    can_search = cascade[0].capabilities.supports_global_search
    if not can_search and (missing_names := [name for name in views if name not in guesses]):
        raise RigError(
            f"camera {missing_names[0]} has no camera_from_lidar, and this matcher cannot search "
            "for one; give a rough guess, such as the result of the bundled weights"
        )
    locator = _CameraLocator(prepared, cascade, settings, progress)
    blank_names = prepared.blank_cameras
    names = [name for name in views if name not in blank_names and cameras[name].has_intrinsics]
    fits = locator.align_from({name: guesses[name] for name in guesses if name in names})
    for name in views:
        if name in blank_names:
            fits[name] = locator.make_empty_fit(name)
        elif name not in names:
            fits[name] = locator.locate_without_intrinsics(name, guesses.get(name))
    lost_names = [
        name
        for name in names
        if not (name in fits and fits[name].has_consensus(settings.adjustment))
    ]
    if can_search and lost_names:
        for name in track_progress(lost_names, "Searching", progress):
            fits[name] = locator.search_camera(name, guesses.get(name), fits.get(name))
    return {name: fits[name] for name in views}


@dataclass(frozen=True)
class _CameraLocator:
    prepared: PreparedViews
    cascade: Cascade
    settings: Settings
    progress: Progress

    def align_from(self, starts: Mapping[str, Tensor]) -> dict[str, CameraFit]:
        options = AlignmentOptions(free_parameters=self._timing_parameters)
        fits = align_cameras(
            self.prepared.views, starts, self.cascade, self.settings, self.progress, options
        )
        return {name: self._retry_with_free_lens(name, fit) for name, fit in fits.items()}

    def search_camera(self, name: str, guess: Tensor | None, fit: CameraFit | None) -> CameraFit:
        """Without a consensus, return the guess's `fit`, or else the best candidate."""
        starts = self._generate_starts(self.prepared.views[name], guess)
        candidate = self._select_fit(name, (self.align_from({name: s})[name] for s in starts))
        return candidate if fit is None or self._has_consensus(candidate) else fit

    def locate_without_intrinsics(self, name: str, guess: Tensor | None) -> CameraFit:
        """Try focal lengths from the guess, and then with a search for the pose."""
        views = self.prepared.views[name]
        lenses = [
            change_lens(views[0].lens, {Parameter.FOCAL_SCALE: math.log(factor)})
            for factor in _FOCAL_FACTORS
        ]

        def generate_fits() -> Iterator[CameraFit]:
            if guess is not None:
                yield from (self._estimate_lens(name, lens, guess) for lens in lenses)
            for lens in lenses if self.cascade[0].capabilities.supports_global_search else ():
                scaled_views = [replace(view, lens=lens) for view in views]
                for start in islice(self._generate_starts(scaled_views, guess), 1):
                    yield self._estimate_lens(name, lens, start)

        return self._select_fit(name, generate_fits())

    def make_empty_fit(self, name: str) -> CameraFit:
        forward_pose = poses.inverse(poses.BODY_FROM_OPTICAL)
        return CameraFit.without_matches(self.prepared.views[name][0].lens, forward_pose)

    @property
    def _timing_parameters(self) -> frozenset[Parameter]:
        return frozenset([Parameter.TIME_OFFSET] if self.prepared.is_time_offset_observable else [])

    def _has_consensus(self, fit: CameraFit) -> bool:
        return fit.has_consensus(self.settings.adjustment)

    def _generate_starts(self, views: Sequence[View], guess: Tensor | None) -> Iterator[Tensor]:
        ground, wide_pass = self.prepared.ground, self.cascade[0]
        starts = generate_candidates(views, guess, ground, wide_pass, self.settings)
        return islice(starts, _MAX_CANDIDATE_COUNT)

    def _select_fit(self, name: str, fits: Iterable[CameraFit]) -> CameraFit:
        """Return the first with a consensus, or else the one with most inliers."""
        rejected_fits = []
        for fit in fits:
            if self._has_consensus(fit):
                return fit
            rejected_fits.append(fit)
        return max(
            rejected_fits,
            key=lambda fit: fit.compute_inlier_ratio(self.settings.adjustment),
            default=self.make_empty_fit(name),
        )

    def _retry_with_free_lens(self, name: str, fit: CameraFit) -> CameraFit:
        camera = self.prepared.loader.recording.rig.cameras[name]
        parameters = COMMON_ERRORS.intersection(list_estimable_parameters(camera, self.settings))
        min_ratio = _MIN_RETRY_INLIER_RATIO * fit.inlier_limits[0]
        is_hopeless = fit.compute_inlier_ratio(self.settings.adjustment) < min_ratio
        if self._has_consensus(fit) or is_hopeless or Parameter.FOCAL_SCALE not in parameters:
            return fit
        retried_fit = self._realign_fit(name, fit, parameters, self.cascade)
        return retried_fit if self._has_consensus(retried_fit) else fit

    def _estimate_lens(self, name: str, lens: Lens, start: Tensor) -> CameraFit:
        """Free the focal length in the first pass, and then the rest of the lens."""
        readout_time_s = self.prepared.views[name][0].readout_time_s
        fit = replace(CameraFit.without_matches(lens, start), readout_time_s=readout_time_s)
        fit = self._realign_fit(name, fit, {Parameter.FOCAL_SCALE}, self.cascade[:1])
        parameters = {Parameter.FOCAL_SCALE, Parameter.K1, Parameter.CX, Parameter.CY}
        return self._realign_fit(name, fit, parameters, self.cascade)

    def _realign_fit(
        self, name: str, fit: CameraFit, parameters: Set[Parameter], passes: Cascade
    ) -> CameraFit:
        starts = {name: replace(fit, free_parameters=self._timing_parameters | parameters)}
        options = AlignmentOptions("Estimating the lens")
        views = self.prepared.views
        return realign_fits(views, starts, passes, self.settings, self.progress, options)[name]
