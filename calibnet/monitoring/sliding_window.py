"""One camera's sliding window, and the prior that summarizes the frames that have left it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.adjustment.blocks import ParameterBlock, Prior
from calibnet.adjustment.factor_graph import solve_factor_graph
from calibnet.adjustment.gaussian_factors import GaussianFactors
from calibnet.estimation.coarse_to_fine import align_cameras
from calibnet.estimation.refinement import WINDOW_SCHEDULE_CELLS, make_initial_fit, refine_fit
from calibnet.geometry import poses
from calibnet.geometry.ground import GroundFrame
from calibnet.geometry.matches import Matches, join_matches
from calibnet.geometry.motion import make_uniform_twist, measure_twist
from calibnet.matching.cascade import Cascade
from calibnet.matching.protocol import View
from calibnet.monitoring.events import EventKind
from calibnet.settings import Settings
from calibnet.thresholds import MonitorThresholds
from calibnet.validation.error_models import NETWORK_ERRORS
from calibnet.validation.evidence import Evidence, measure_evidence

Detection = tuple[EventKind, Tensor]
"""What happened, and the camera's pose."""


@dataclass(frozen=True)
class _PoseEstimate:
    pose: Tensor
    covariance: Tensor

    def fuse(self, other: _PoseEstimate) -> _PoseEstimate:
        block = ParameterBlock("pose", self.pose, prior=Prior(self.pose, self.covariance.inverse()))
        factor = GaussianFactors(
            [None], [["pose"]], other.covariance.inverse()[None], other.pose[None]
        )
        graph = solve_factor_graph([block], factor)
        return _PoseEstimate(graph.get_value("pose"), graph.covariance)


class SlidingWindow:
    def __init__(
        self, pose: Tensor, cascade: Cascade, settings: Settings, thresholds: MonitorThresholds
    ) -> None:
        self.reported_pose = pose
        """The given pose, or the last one at which the camera settled."""
        self.pose = pose
        """The current estimate, from which new frames are matched."""
        self._cascade, self._settings, self._thresholds = cascade, settings, thresholds
        initial_covariance = make_uniform_twist(*thresholds.initial_sigma).square().diag()
        self._prior: _PoseEstimate | None = _PoseEstimate(pose, initial_covariance)
        self._frames: deque[tuple[View, Matches]] = deque(maxlen=thresholds.window_size)
        self._overlapping_estimates: list[_PoseEstimate] = []
        """Of earlier windows that are not yet fused into the prior."""
        self._added_count = self._change_count = self._invalid_count = 0

    def add_view(self, view: View) -> bool:
        """Match a view, and return whether the window is ready to be solved."""
        self._frames.append((view, self._cascade[-1].match_view(view, self.pose)))
        self._added_count += 1
        is_full = self._added_count >= self._thresholds.window_size
        return is_full and self._added_count % self._thresholds.solve_interval == 0

    def rematch_views(self, rebuild_view: Callable[[View], View]) -> None:
        """Replace each view, as after a change of the sweep model, and match it again."""
        views = [rebuild_view(view) for view, _ in self._frames]
        self._frames.extend((view, self._cascade[-1].match_view(view, self.pose)) for view in views)
        self._overlapping_estimates.clear()
        self._change_count = 0

    def clear(self) -> None:
        """Discard the frames, and keep the prior."""
        self._frames.clear()
        self._overlapping_estimates.clear()
        self._added_count = self._change_count = 0

    def solve(self, ground: GroundFrame, test_scan_direction: bool) -> Evidence:
        views, parts = zip(*self._frames, strict=True)
        adjustment = self._settings.adjustment
        fit = make_initial_fit(views[0].lens, self.pose, join_matches(parts), self._settings)
        fit = refine_fit(fit, adjustment, WINDOW_SCHEDULE_CELLS[::2])
        return measure_evidence(fit, views if test_scan_direction else (), ground, adjustment)

    def detect_change(self, evidence: Evidence, ground: GroundFrame) -> Detection | None:
        """Update the prior with the result of `solve`. Return None while it is undecided."""
        thresholds = self._thresholds
        if not evidence.is_valid:
            return self._handle_invalid_fit(ground)
        self._invalid_count = 0
        current = self._make_estimate(evidence)
        if self._prior is None:
            self._prior, self.pose = current, current.pose
            return "settled", current.pose
        if self._is_sudden_change(self._prior, current):
            self._change_count += 1
            is_confirmed = self._change_count >= thresholds.change_solve_count
            return self._restart_at(current.pose) if is_confirmed else None
        self._change_count = 0

        self._overlapping_estimates.append(current)
        if len(self._overlapping_estimates) > thresholds.window_size // thresholds.solve_interval:
            # The oldest estimate now shares no frame with the current one.
            process_noise = make_uniform_twist(*thresholds.process_sigma).square().diag()
            predicted = _PoseEstimate(self._prior.pose, self._prior.covariance + process_noise)
            self._prior = predicted.fuse(self._overlapping_estimates[0])
            self._overlapping_estimates = [current]
        self.pose = self._prior.fuse(current).pose
        metres, degrees = poses.measure_distance(self._prior.pose, self.reported_pose)
        if (
            metres > thresholds.max_translation_drift_m
            or degrees > thresholds.max_rotation_drift_deg
        ):
            return self._restart_at(current.pose)
        return "steady", self.pose

    def _make_estimate(self, evidence: Evidence) -> _PoseEstimate:
        assert evidence.sensitivity
        precision_px = evidence.fit.estimate_precision_px(self._settings.adjustment)
        bias = NETWORK_ERRORS.compute_bias_covariance(evidence, precision_px)
        # Consecutive frames show the same objects, so their errors are correlated.
        inflation = 2 * (self._thresholds.window_size / evidence.viewpoint_count) ** 0.5
        covariance = inflation * (evidence.sensitivity.noise_covariance + bias)
        return _PoseEstimate(evidence.fit.camera_from_lidar, covariance)

    def _is_sudden_change(self, prior: _PoseEstimate, current: _PoseEstimate) -> bool:
        thresholds = self._thresholds
        change = poses.log(current.pose @ poses.inverse(prior.pose))
        chi2 = float(change @ torch.linalg.solve(current.covariance + prior.covariance, change))
        metres, degrees = measure_twist(change)
        return chi2 > thresholds.min_change_chi2 and (
            metres > thresholds.min_translation_change_m
            or degrees > thresholds.min_rotation_change_deg
        )

    def _restart_at(self, pose: Tensor) -> Detection:
        self._prior, self.pose = None, pose
        self.clear()
        return "moved", pose

    def _handle_invalid_fit(self, ground: GroundFrame) -> Detection | None:
        """A large change is outside the last pass's range, so the whole cascade is tried."""
        thresholds = self._thresholds
        self._invalid_count += 1
        blind_count = self._invalid_count - thresholds.blind_solve_count
        if blind_count < 0 or self._invalid_count % thresholds.blind_retry_interval == 0:
            views = {"camera": [view for view, _ in self._frames][thresholds.window_size // 2 :]}
            fit = align_cameras(views, {"camera": self.pose}, self._cascade, self._settings)[
                "camera"
            ]
            metres, degrees = poses.measure_distance(fit.camera_from_lidar, self.pose)
            is_far = (
                metres > 2 * thresholds.max_translation_drift_m
                or degrees > thresholds.max_rotation_drift_deg
            )
            if is_far and measure_evidence(fit, (), ground, self._settings.adjustment).is_valid:
                return self._restart_at(fit.camera_from_lidar)
        if blind_count >= 0 and blind_count % thresholds.blind_retry_interval == 0:
            return "blind", self.pose
        return None
