"""Locating the further LiDARs by registration, with the cheapest target that suffices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from calibnet.calibration.registration_targets import (
    RegistrationTargets,
    RigStates,
    build_lidar_states,
)
from calibnet.errors import RecordingError
from calibnet.estimation.lidar_registration import (
    LidarFit,
    is_same_minimum,
    register_lidar,
    search_poses,
)
from calibnet.geometry import poses
from calibnet.geometry.motion import measure_twist
from calibnet.geometry.rig import Rig
from calibnet.motion.surfel_alignment import Alignment
from calibnet.preprocessing.further_lidar import FurtherLidar, open_further_lidar
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.progress import Progress, track_progress
from calibnet.recordings.joining import list_frame_ranges
from calibnet.results import compute_error_ratio
from calibnet.validation.lidar_verdicts import LidarMeasurements
from calibnet.validation.recording_consistency import (
    Consistency,
    estimate_lidar_by_recording,
    find_outliers,
    measure_gaps,
)
from calibnet.validation.registration_evidence import RegistrationEvidence, validate_registration

_MAX_SUFFICIENT_SIGMA_RATIO = 0.25
"""Relative to the promise. A less precise registration is also tried with the next target."""
_MAX_MOVE_M, _MAX_MOVE_DEG = 2.0, 30.0
"""A registration that ends further from its guess has no support from that guess."""
_MIN_SEARCH_INLIER_RATIO = 0.55
_MIN_RIVAL_SCORE_RATIO = 0.7
"""The search is ambiguous if another pose has this fraction of the best one's inliers."""
_MAX_TARGET_LIDAR_COUNT = 3
"""Of the further LiDARs that are tried as targets, the nearest first."""


@dataclass(frozen=True)
class _Attempt:
    fit: LidarFit
    evidence: RegistrationEvidence
    target: str | None = None
    doubt: str | None = None

    @property
    def sigma_ratio(self) -> float:
        sigmas = self.evidence.compute_pose_covariance().diagonal().sqrt()
        return compute_error_ratio(measure_twist(sigmas))

    @property
    def is_confirmed(self) -> bool:
        return self.evidence.is_confirmed and self.sigma_ratio < 1

    @property
    def rank(self) -> tuple[bool, bool, float]:
        return self.evidence.is_valid, self.is_confirmed, -self.sigma_ratio


def open_lidars(
    prepared: PreparedViews, names: Sequence[str]
) -> tuple[dict[str, FurtherLidar], dict[str, str]]:
    """Return the LiDARs whose scans can be used, and for each of the others the cause."""
    lidars, faults = {}, {}
    for name in names:
        try:
            lidars[name] = open_further_lidar(prepared, name)
        except RecordingError as error:
            faults[name] = str(error)
    return lidars, faults


def register_lidars(
    lidars: Mapping[str, FurtherLidar], reference: PreparedViews, guess: Rig, progress: Progress
) -> dict[str, LidarMeasurements]:
    """Try the reference's keyframes, its maps, the other LiDARs, and at last a search."""
    targets = RegistrationTargets(reference, list_frame_ranges(reference.loader.recording))
    guesses = {name: poses.inverse(pose) for name, pose in guess.get_lidar_poses().items()}
    locator = _LidarLocator(lidars, guesses, targets)
    for name in track_progress(list(lidars), "Registering LiDARs", progress):
        if name in guesses:
            locator.register_to_reference(name)
    for name in lidars:
        if name in guesses and not locator.is_confirmed(name):
            locator.register_to_lidars(name)
    for name in lidars:
        attempt = locator.attempts.get(name)
        if not (attempt and attempt.is_confirmed and attempt.evidence.has_enough_viewpoints):
            progress("Searching for a LiDAR", 0, 1)
            locator.search_lidar(name)
            progress("Searching for a LiDAR", 1, 1)
    return {name: locator.summarize_lidar(name) for name in lidars}


@dataclass(frozen=True)
class _LidarLocator:
    lidars: Mapping[str, FurtherLidar]
    guesses: Mapping[str, Tensor]
    """`source_from_reference`."""
    targets: RegistrationTargets
    attempts: dict[str, _Attempt] = field(default_factory=dict)
    """The best one of each LiDAR so far."""

    def is_confirmed(self, name: str) -> bool:
        return name in self.attempts and self.attempts[name].is_confirmed

    def register_to_reference(self, name: str) -> None:
        self._try_guess(name, self.targets.keyframe_states)
        if (
            not self.is_confirmed(name)
            or self.attempts[name].sigma_ratio > _MAX_SUFFICIENT_SIGMA_RATIO
        ):
            self._try_guess(name, self.targets.map_states)

    def register_to_lidars(self, name: str) -> None:
        def measure_distance_m(other: str) -> float:
            pose = self.attempts[other].fit.alignment.source_from_reference
            return poses.measure_distance(pose, self.guesses[name])[0]

        others = sorted(filter(self.is_confirmed, self.attempts), key=measure_distance_m)
        for other in others[:_MAX_TARGET_LIDAR_COUNT]:
            if not self.is_confirmed(name):
                states = build_lidar_states(self.attempts[other].fit, self.targets.keyframe_states)
                self._try_guess(name, states, other)

    def search_lidar(self, name: str) -> None:
        """Few viewpoints do not exclude a symmetry of the scene, so they leave a doubt."""
        lidar, previous = self.lidars[name], self.attempts.get(name)
        is_located = previous is not None and previous.is_confirmed
        if previous and is_located and previous.target is not None:
            return
        states = self.targets.map_states or self.targets.keyframe_states
        if not (samples := self.targets.sample_scans(lidar, states)):
            return
        starts = [previous.fit.alignment.source_from_reference] if previous and is_located else []
        ground, direction = self.targets.prepared.ground, lidar.scan_directions[0]
        if not (candidates := search_poses(samples, ground, direction, starts)):
            return
        (best_score, best_pose), *rivals = candidates
        if previous and is_located:
            score = max(
                (s for s, pose in candidates if is_same_minimum(pose, starts[0])), default=0
            )
            if score < _MIN_RIVAL_SCORE_RATIO * best_score:
                doubt = "its scans fit better at a pose far from the first guess; check that guess"
                self.attempts[name] = replace(previous, doubt=doubt)
            return
        attempt = self._register(name, states, best_pose)
        if attempt and self.targets.map_states:
            pose = attempt.fit.alignment.source_from_reference
            direct = self._register(name, self.targets.keyframe_states, pose)
            attempt = max(filter(None, [attempt, direct]), key=lambda item: item.rank)
        if (
            attempt
            and attempt.is_confirmed
            and attempt.evidence.inlier_ratio >= _MIN_SEARCH_INLIER_RATIO
            and all(score < _MIN_RIVAL_SCORE_RATIO * best_score for score, _ in rivals)
        ):
            if not attempt.evidence.has_enough_viewpoints:
                doubt = (
                    "it was found by a search, from too few positions to exclude a symmetry of the "
                    "scene; check the pose, and calibrate again with it as the first guess"
                )
                attempt = replace(attempt, doubt=doubt)
            self.attempts[name] = attempt

    def summarize_lidar(self, name: str) -> LidarMeasurements:
        lidar, attempt, guess = self.lidars[name], self.attempts.get(name), self.guesses.get(name)
        unregistered = LidarMeasurements(
            alignment=None if guess is None else Alignment(guess),
            scan_directions=lidar.scan_directions,
            lag_s=lidar.measure_median_lag_s(),
        )
        if attempt is None or not attempt.evidence.is_valid:
            return unregistered
        consistency = None
        if len(self.targets.frame_ranges) > 1:
            attempt, consistency = self._exclude_inconsistent_recordings(attempt)
        measurements = replace(
            unregistered,
            registration=attempt.evidence,
            doubt=attempt.doubt,
            consistency=consistency,
        )
        if attempt.target is not None:
            target_alignment = self.attempts[attempt.target].fit.alignment
            measurements = replace(measurements, target=(attempt.target, target_alignment))
        if not attempt.is_confirmed:
            return measurements
        return replace(
            measurements,
            alignment=attempt.fit.alignment,
            scan_directions=attempt.fit.scan_directions,
            is_registered=True,
        )

    def _exclude_inconsistent_recordings(self, attempt: _Attempt) -> tuple[_Attempt, Consistency]:
        fit, frame_ranges = attempt.fit, self.targets.frame_ranges
        estimates = estimate_lidar_by_recording(fit, frame_ranges)
        outliers, has_majority = find_outliers(estimates)
        if outliers:
            inlier_indices = sorted(estimates.keys() - outliers)
            samples = [
                s
                for s in fit.samples
                if any(s.frame_index in frame_ranges[i] for i in inlier_indices)
            ]
            start = next(
                pose for index in inlier_indices if (pose := estimates[index].pose) is not None
            )
            refit = register_lidar(samples, start, fit.scan_directions)
            attempt = replace(attempt, fit=refit, evidence=validate_registration(refit))
            estimates = estimate_lidar_by_recording(
                replace(fit, alignment=refit.alignment), frame_ranges
            )
        gaps = measure_gaps(estimates, attempt.fit.alignment.source_from_reference)
        return attempt, Consistency(gaps, outliers, has_majority)

    def _try_guess(self, name: str, states: RigStates, target: str | None = None) -> None:
        if (attempt := self._register(name, states, self.guesses[name])) is None:
            return
        pose = attempt.fit.alignment.source_from_reference
        metres, degrees = poses.measure_distance(pose, self.guesses[name])
        is_better = name not in self.attempts or attempt.rank > self.attempts[name].rank
        if is_better and metres < _MAX_MOVE_M and degrees < _MAX_MOVE_DEG:
            self.attempts[name] = replace(attempt, target=target)

    def _register(self, name: str, states: RigStates, start: Tensor) -> _Attempt | None:
        lidar = self.lidars[name]
        if not (samples := self.targets.sample_scans(lidar, states)):
            return None
        fit = register_lidar(samples, start, lidar.scan_directions)
        return _Attempt(fit, validate_registration(fit))
