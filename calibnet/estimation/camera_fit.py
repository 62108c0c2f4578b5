"""One camera's estimated pose and sensor model, with the matches that support them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from calibnet.adjustment.sensor_model import CameraObservations
from calibnet.estimation.frame_rotations import FrameRotations
from calibnet.estimation.parameters import (
    LENS_PARAMETERS,
    Parameter,
    change_lens,
    compute_lens_jacobian,
    extend_lens,
)
from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches
from calibnet.matching.protocol import View
from calibnet.settings import AdjustmentSettings
from calibnet.thresholds import VERDICT_THRESHOLDS

_MIN_PRECISION_PX = 3.0
_MAX_SCALE_ERROR = 0.12
"""Up to this change of the focal length, images are matched at their original scale."""


@dataclass(frozen=True)
class CameraFit:
    lens: Lens
    camera_from_lidar: Tensor
    """(4, 4) float64, on the CPU."""
    matches: Matches
    """With the points in the LiDAR frame at their exposure, as this model times it."""
    is_converged: bool = False
    time_offset_s: float = 0.0
    """In addition to the offset that the rig states."""
    readout_time_s: float = 0.0
    free_parameters: frozenset[Parameter] = frozenset()
    """Those that are solved for, besides the pose."""
    frame_rotations: FrameRotations | None = None
    """If given, they are solved for too."""

    @property
    def is_time_offset_free(self) -> bool:
        return Parameter.TIME_OFFSET in self.free_parameters

    @classmethod
    def without_matches(cls, lens: Lens, camera_from_lidar: Tensor) -> CameraFit:
        frames = torch.zeros(0, dtype=torch.long)
        matches = Matches(torch.zeros(0, 3), torch.zeros(0, 2), torch.zeros(0), frames)
        return cls(lens, camera_from_lidar, matches)

    def with_model(self, other: CameraFit) -> CameraFit:
        """Return these matches under the pose, the lens and the timing of another fit."""
        matches = self.matches
        offset_change_s = other.time_offset_s - self.time_offset_s
        readout_change_s = other.readout_time_s - self.readout_time_s
        if matches.velocities is not None and (offset_change_s or readout_change_s):
            delays_s: Tensor | float = offset_change_s
            if readout_change_s:
                delays_s = offset_change_s + readout_change_s * self._row_fractions[:, None]
            matches = replace(matches, points=matches.points + delays_s * matches.velocities)
        return replace(other, matches=matches)

    def apply_changes(
        self, camera_from_lidar: Tensor, changes: Mapping[Parameter, float]
    ) -> CameraFit:
        """Return the fit at another pose, with these changes added to its parameters."""
        model = replace(
            self,
            lens=change_lens(self.lens, changes),
            camera_from_lidar=camera_from_lidar,
            time_offset_s=self.time_offset_s + changes.get(Parameter.TIME_OFFSET, 0.0),
            readout_time_s=self.readout_time_s + changes.get(Parameter.READOUT_TIME, 0.0),
        )
        return self.with_model(model)

    def rotate_frames(self, changes: Tensor) -> CameraFit:
        """Add (K, 3) changes to `frame_rotations`."""
        rotations, matches = self.frame_rotations, self.matches
        assert rotations is not None
        points = rotations.rotate_points(
            changes, matches.points, matches.frame, self.camera_from_lidar
        )
        return replace(
            self,
            matches=replace(matches, points=points),
            frame_rotations=replace(rotations, values=rotations.values + changes),
        )

    def adapt_view(self, view: View) -> View:
        """Return the view with this fit's lens and readout time."""
        if (self.lens, self.readout_time_s) == (view.lens, view.readout_time_s):
            return view
        stated_lens = view.stated_lens or view.lens
        if abs(math.log(self.lens.fx / stated_lens.fx)) > _MAX_SCALE_ERROR:
            stated_lens = self.lens
        return replace(
            view, lens=self.lens, stated_lens=stated_lens, readout_time_s=self.readout_time_s
        )

    def compute_camera_from_scan(self, view: View) -> Tensor:
        return self.camera_from_lidar @ view.compute_exposure_from_scan(self.time_offset_s)

    def make_observations(
        self, matches: Matches, parameters: Collection[Parameter], block_prefix: str = ""
    ) -> CameraObservations:
        """Return `matches`, which have this fit's points, with the parameters' Jacobians."""
        lens, velocities = extend_lens(self.lens, parameters), matches.velocities
        point_jacobians = {}
        if velocities is not None and Parameter.TIME_OFFSET in parameters:
            point_jacobians[block_prefix + Parameter.TIME_OFFSET] = velocities[..., None]
        if velocities is not None and Parameter.READOUT_TIME in parameters:
            jacobian = self._row_fractions[:, None] * velocities
            point_jacobians[block_prefix + Parameter.READOUT_TIME] = jacobian[..., None]
        lens_jacobians = {
            block_prefix + parameter: compute_lens_jacobian(lens, parameter)
            for parameter in LENS_PARAMETERS
            if parameter in parameters
        }
        pose_block = f"{block_prefix}pose"
        return CameraObservations(lens, matches, pose_block, point_jacobians, lens_jacobians)

    def select_frames(self, frame_indices: Collection[int]) -> CameraFit:
        frames = self.matches.frame
        is_selected = torch.isin(frames, frames.new_tensor(list(frame_indices)))
        return replace(self, matches=self.matches[is_selected])

    @cached_property
    def projections(self) -> Tensor:
        """(N, 2) pixels of the matches' points."""
        return self.lens.project(poses.transform(self.camera_from_lidar, self.matches.points))[0]

    @property
    def _row_fractions(self) -> Tensor:
        return self.lens.compute_row_fractions(self.projections)

    @property
    def errors_px(self) -> Tensor:
        """(N,) reprojection errors."""
        return (self.projections - self.matches.pixels).norm(dim=1)

    def get_inlier_threshold_px(self, settings: AdjustmentSettings) -> float:
        return self.matches.cell_size_px or settings.gate_px or settings.cauchy_scale_px

    def compute_inlier_ratio(self, settings: AdjustmentSettings) -> float:
        threshold_px = self.get_inlier_threshold_px(settings)
        return self.matches.estimate_inlier_ratio(self.projections, threshold_px)

    @property
    def inlier_limits(self) -> tuple[float, float]:
        """See `VerdictThresholds.point_inlier_limits`."""
        if self.matches.has_likelihoods:
            return VERDICT_THRESHOLDS.likelihood_inlier_limits
        return VERDICT_THRESHOLDS.point_inlier_limits

    def has_consensus(self, settings: AdjustmentSettings) -> bool:
        """Return whether it converged with enough inliers to be near the true pose."""
        return self.is_converged and self.compute_inlier_ratio(settings) >= self.inlier_limits[1]

    def estimate_precision_px(self, settings: AdjustmentSettings) -> float:
        """Return the scale of the matcher's errors, which a wide gate does not increase."""
        threshold_px = self.get_inlier_threshold_px(settings)
        if self.matches.has_likelihoods:
            return threshold_px
        return min(threshold_px, _MIN_PRECISION_PX * max(float(self.errors_px.median()), 1))

    def measure_shift_px(self, other: CameraFit) -> float:
        """Return the 90th percentile of how far another fit's model moves the projections."""
        if not len(self.matches):
            return 0.0
        other_projections = self.with_model(other).projections
        shifts_px = (other_projections - self.projections).norm(dim=1)
        return float(shifts_px.kthvalue(len(shifts_px) * 9 // 10 + 1).values)

    def compute_grid_cells(self, column_count: int, row_count: int) -> Tensor:
        """Return the (N,) row-major cell of an image grid into which each match projects."""
        u, v = self.projections.T
        columns = (u * column_count / self.lens.width).clamp(0, column_count - 1).long()
        rows = (v * row_count / self.lens.height).clamp(0, row_count - 1).long()
        return rows * column_count + columns
