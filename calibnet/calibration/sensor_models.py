"""Estimating each camera's lens and readout time, where the data contradict the stated ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.coarse_to_fine import AlignmentOptions, realign_fits
from calibnet.estimation.frame_rotations import make_frame_rotations
from calibnet.estimation.image_tracks import ImageTracks, track_images
from calibnet.estimation.parameters import (
    COMMON_ERRORS,
    LENS_PARAMETERS,
    Parameter,
    change_lens,
    list_estimable_parameters,
    measure_lens_changes,
)
from calibnet.estimation.refinement import WINDOW_SCHEDULE_CELLS, refine_fit
from calibnet.geometry import poses
from calibnet.geometry.rig import Camera
from calibnet.matching.cascade import Cascade, is_thread_safe
from calibnet.parallel import map_in_threads
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.progress import Progress, ignore_progress
from calibnet.settings import Settings
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import Evidence, measure_evidence
from calibnet.validation.nuisance import Nuisance
from calibnet.validation.parameter_posterior import estimate_posterior
from calibnet.validation.parameter_priors import make_priors
from calibnet.validation.parameter_selection import (
    choose_values,
    find_changed_parameters,
    is_confirmed_on_held_out_frames,
)
from calibnet.validation.patch_models import build_track_model

_MAX_ROUND_COUNT = 3
_RENDERED_READOUT_SIGMAS = 6.0
"""Below this change of the readout time, the bias of reused features is under one sigma."""
_MAX_LINEAR_CHANGE = 0.2
"""In units of the matches' precision. For a larger change the images are matched again."""


@dataclass(frozen=True)
class SensorModelEstimator:
    prepared: PreparedViews
    cameras: Mapping[str, Camera]
    """With the stated values."""
    cascade: Cascade
    settings: Settings
    progress: Progress

    def free_wrong_parameters(self, fits: Mapping[str, CameraFit]) -> dict[str, Evidence]:
        """Solve for each parameter that is too far from its stated value for a linear estimate."""
        _ = self.prepared.position_labels  # or each thread would compute them
        evidence = map_in_threads(
            lambda name: self._free_camera_parameters(name, fits[name]),
            list(fits),
            "Testing the sensor model",
            self.progress,
            is_thread_safe(self.cascade),
        )
        return dict(zip(fits, evidence, strict=True))

    def fix_parameters(self, evidence: Mapping[str, Evidence]) -> dict[str, Evidence]:
        """Hold each parameter at its posterior mean if it is contradicted, or else as stated."""
        results = map_in_threads(
            lambda name: self._fix_camera_parameters(name, evidence[name]),
            list(evidence),
            "Estimating the sensor model",
            self.progress,
        )
        return dict(zip(evidence, results, strict=True))

    def _free_camera_parameters(self, name: str, fit: CameraFit) -> Evidence:
        evidence = self._measure_evidence(name, fit)
        for _ in range(_MAX_ROUND_COUNT):
            if (posterior := evidence.posterior) is None:
                break
            changed, fit = self._find_estimable_changes(name, evidence), evidence.fit
            change = posterior.measure_change(posterior.mean - posterior.values)
            is_large = change >= _MAX_LINEAR_CHANGE and not changed <= fit.free_parameters
            # Far from the optimum, the linear model takes a wrong lens for systematic noise.
            has_outliers = (
                fit.matches.has_likelihoods
                and evidence.inlier_ratio < VERDICT_THRESHOLDS.doubtful_inlier_ratio
            )
            estimable = list_estimable_parameters(self.cameras[name], self.settings)
            parameters = fit.free_parameters | changed | COMMON_ERRORS.intersection(estimable)
            if not (is_large or has_outliers) or parameters == fit.free_parameters:
                break
            start = replace(fit, free_parameters=parameters)
            start = refine_fit(start, self.settings.adjustment, WINDOW_SCHEDULE_CELLS[:2])
            if (rematched := self._match_again(name, start)) is None:
                break
            evidence = rematched
        if self._has_new_readout_time(evidence):
            # Reused features lack the shear of a rolling shutter, and so underestimate it.
            self.cascade[-1].cache.discard_approximations(self.prepared.list_images(name))
            evidence = self._match_again(name, evidence.fit) or evidence
        return evidence

    def _match_again(self, name: str, start: CameraFit) -> Evidence | None:
        views, passes, options = self.prepared.views, self.cascade[-1:], AlignmentOptions()
        fits = realign_fits(views, {name: start}, passes, self.settings, ignore_progress, options)
        return self._measure_evidence(name, fits[name]) if fits[name].is_converged else None

    def _has_new_readout_time(self, evidence: Evidence) -> bool:
        posterior = evidence.posterior
        if posterior is None or Parameter.READOUT_TIME not in posterior.parameters:
            return False
        index = posterior.parameters.index(Parameter.READOUT_TIME)
        sigma_s = posterior.covariance[index, index].sqrt()
        return bool(posterior.values[index].abs() > _RENDERED_READOUT_SIGMAS * sigma_s)

    def _fix_camera_parameters(self, name: str, evidence: Evidence) -> Evidence:
        evidence = self._refine_frame_rotations(name, evidence)
        camera, fit = self.cameras[name], evidence.fit
        tracks: Sequence[ImageTracks] = ()
        if evidence.posterior:
            tracks = track_images(self.prepared.views[name], self.prepared.loader, name, fit)
            evidence = self._add_posterior(name, evidence, tracks)
        timing = fit.free_parameters & {Parameter.TIME_OFFSET}
        changed, values, pose = frozenset[Parameter](), {}, fit.camera_from_lidar
        if evidence.posterior:
            changed = self._find_estimable_changes(name, evidence)
            needs_test = camera.has_intrinsics and not changed.isdisjoint(LENS_PARAMETERS)
            if needs_test and not is_confirmed_on_held_out_frames(evidence, changed):
                changed = changed.difference(LENS_PARAMETERS)
            values = choose_values(evidence.posterior, changed)
            pose = poses.exp(evidence.posterior.predict_pose_change(values)) @ pose
        if not changed and fit.free_parameters == timing:
            return evidence
        readout_time_s = (camera.readout_time_s or 0.0) + values.get(Parameter.READOUT_TIME, 0.0)
        model = replace(
            fit,
            lens=change_lens(camera.lens, values),
            camera_from_lidar=pose,
            readout_time_s=readout_time_s,
            free_parameters=timing,
        )
        fit = refine_fit(fit.with_model(model), self.settings.adjustment, WINDOW_SCHEDULE_CELLS[1:])
        return self._measure_evidence(name, fit, changed, tracks)

    def _refine_frame_rotations(self, name: str, evidence: Evidence) -> Evidence:
        if not (evidence.is_valid and evidence.has_enough_viewpoints):
            return evidence
        fit, views = evidence.fit, self.prepared.views[name]
        rotations = make_frame_rotations(
            views, fit.matches.frame, fit.camera_from_lidar, fit.time_offset_s
        )
        if rotations is None:
            return evidence
        start = replace(fit, frame_rotations=rotations)
        fit = refine_fit(start, self.settings.adjustment, WINDOW_SCHEDULE_CELLS[1:])
        refined = self._measure_evidence(name, fit)
        return refined if refined.is_valid else evidence

    def _find_estimable_changes(self, name: str, evidence: Evidence) -> frozenset[Parameter]:
        camera = self.cameras[name]
        estimable = list_estimable_parameters(camera, self.settings)
        changed = find_changed_parameters(evidence, camera).intersection(estimable)
        # Uncompensated travel during the sweep looks like another principal point.
        has_travel = evidence.get_significant_shift(Nuisance.SWEEP_TRAVEL) is not None
        if has_travel and camera.has_intrinsics and self.prepared.ego_motion is None:
            return changed - {Parameter.CX, Parameter.CY}
        return changed

    def _measure_evidence(
        self,
        name: str,
        fit: CameraFit,
        estimated: frozenset[Parameter] = frozenset(),
        tracks: Sequence[ImageTracks] = (),
    ) -> Evidence:
        adjustment = self.settings.adjustment
        views, ground = self.prepared.views[name], self.prepared.ground
        evidence = measure_evidence(
            fit, views, ground, adjustment, estimated, self.prepared.position_labels
        )
        return self._add_posterior(name, evidence, tracks)

    def _add_posterior(
        self, name: str, evidence: Evidence, tracks: Sequence[ImageTracks]
    ) -> Evidence:
        camera, fit = self.cameras[name], evidence.fit
        if not (evidence.is_valid and evidence.sensitivity):
            return evidence
        model = evidence.sensitivity.model
        values = measure_lens_changes(camera.lens, fit.lens)
        values[Parameter.READOUT_TIME] = fit.readout_time_s - (camera.readout_time_s or 0.0)
        posterior = estimate_posterior(
            model,
            make_priors(camera, model),
            values,
            fit.is_time_offset_free,
            fit.estimate_precision_px(self.settings.adjustment),
            build_track_model(tracks, fit),
        )
        return replace(evidence, posterior=posterior)
