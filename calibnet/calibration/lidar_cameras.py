"""Matching cameras to the further LiDARs that they see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.calibration.camera_groups import CameraGroup, StageContext, locate_group
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.coarse_to_fine import AlignmentOptions, realign_fits
from calibnet.estimation.parameters import Parameter
from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import Camera, Rig
from calibnet.matching.cascade import Cascade
from calibnet.motion.surfel_alignment import Alignment
from calibnet.preprocessing.further_lidar import FurtherLidar
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.recordings.recording import Scan, sample_evenly
from calibnet.validation.cross_validation import validate_cameras
from calibnet.validation.evidence import Evidence, measure_evidence
from calibnet.validation.lidar_verdicts import CameraMatches, LidarMeasurements

_MIN_COVERAGE = 0.15
"""The fraction of an image in which a LiDAR must have points, to be matched to it."""
_COVERAGE_GRID_SIZE, _COVERAGE_SCAN_COUNT = 12, 3
_DENSITY_GRID_SIZE = 64
_FEW_FRAME_COUNT = 6
_MAX_TRIED_LIDAR_COUNT = 3
"""For a camera that the reference does not locate."""


@dataclass(frozen=True)
class LocatedCamera:
    evidence: Evidence
    camera_from_reference: Tensor


def list_uncovered_cameras(
    reference: PreparedViews, lidars: Mapping[str, FurtherLidar], guess: Rig
) -> list[str]:
    """Return the cameras that, by the first guesses, only a further LiDAR covers."""
    lidar_poses = {n: pose for n, pose in guess.get_lidar_poses().items() if n in lidars}
    scans = sample_evenly(list(reference.raw_scans.values()), _COVERAGE_SCAN_COUNT)
    return [
        name
        for name, pose in guess.get_poses().items()
        if lidar_poses and _measure_coverage(scans, guess.cameras[name].lens, pose) < _MIN_COVERAGE
        if any(
            _measure_lidar_coverage(lidars[lidar], guess.cameras[name].lens, pose @ lidar_pose)
            > 2 * _MIN_COVERAGE
            for lidar, lidar_pose in lidar_poses.items()
        )
    ]


def match_cameras(
    lidar: FurtherLidar,
    measurements: LidarMeasurements,
    cameras: Mapping[str, LocatedCamera],
    guess: Rig,
    context: StageContext,
) -> LidarMeasurements:
    """Add the matches of calibrated cameras, under their solved lenses and time offsets.

    A registered LiDAR needs only the last pass on a few frames. Any other is first located by the
    whole cascade, and then matched and validated on all frames.
    """
    if (alignment := measurements.alignment) is None:
        return measurements
    matcher = _CameraMatcher(lidar, measurements.scan_directions, cameras, guess, context)
    if measurements.is_located:
        matches = matcher.match_views(alignment, context.cascade[-1:], _FEW_FRAME_COUNT)
    else:
        if not (matches := matcher.match_views(alignment, context.cascade, _FEW_FRAME_COUNT)):
            return measurements
        name = max(matches, key=lambda name: matches[name].evidence.inlier_ratio)
        source_from_camera = poses.inverse(matches[name].evidence.fit.camera_from_lidar)
        alignment = Alignment(source_from_camera @ cameras[name].camera_from_reference)
        matches = matcher.match_views(alignment, context.cascade, max_count=None)
    return replace(measurements, alignment=alignment, cameras={**measurements.cameras, **matches})


def rank_lidars(
    camera: Camera,
    lidars: Mapping[str, FurtherLidar],
    measurements: Mapping[str, LidarMeasurements],
) -> list[str]:
    """Return the located LiDARs that may cover the camera: registered and dense ones first."""
    ranks = {}
    for name, item in measurements.items():
        if item.alignment is None or not item.is_located:
            continue
        if camera.camera_from_lidar is None:
            ranks[name] = item.is_registered, 0.0
            continue
        pose = camera.camera_from_lidar @ poses.inverse(item.alignment.source_from_reference)
        scans = lidars[name].sample_scans(_COVERAGE_SCAN_COUNT)
        if _measure_coverage(scans, camera.lens, pose) > _MIN_COVERAGE:
            density = _measure_coverage(scans[:1], camera.lens, pose, _DENSITY_GRID_SIZE)
            ranks[name] = item.is_registered, density
    return sorted(ranks, key=lambda name: ranks[name], reverse=True)[:_MAX_TRIED_LIDAR_COUNT]


def locate_through_lidar(
    lidar: FurtherLidar, measurements: LidarMeasurements, guess: Rig, context: StageContext
) -> CameraGroup | None:
    """Calibrate the cameras of `guess` against a located LiDAR, and keep those that succeed."""
    assert measurements.alignment
    reference_from_lidar = poses.inverse(measurements.alignment.source_from_reference)
    rig = guess.with_poses(
        {n: pose @ reference_from_lidar for n, pose in guess.get_poses().items()}
    )
    prepared = lidar.prepare_views(rig, measurements.alignment, measurements.scan_directions)
    group = locate_group(prepared, prepared.loader.recording.rig, context)
    group = group.drop_cameras([n for n, item in group.evidence.items() if not item.is_valid])
    return group if group.evidence else None


@dataclass(frozen=True)
class _CameraMatcher:
    lidar: FurtherLidar
    scan_directions: tuple[float, ...]
    cameras: Mapping[str, LocatedCamera]
    guess: Rig
    context: StageContext

    def match_views(
        self, alignment: Alignment, passes: Cascade, max_count: int | None
    ) -> dict[str, CameraMatches]:
        """Return the valid matches. Without `max_count`, also solve for the time offset."""
        settings, progress = self.context.settings, self.context.progress
        if not (starts := self._make_starts(alignment)):
            return {}
        rig = self.guess.select_cameras(starts)
        prepared = self.lidar.prepare_views(rig, alignment, self.scan_directions, max_count)
        is_offset_free = max_count is None and prepared.is_time_offset_observable
        parameters = frozenset([Parameter.TIME_OFFSET] if is_offset_free else [])
        starts = {n: replace(starts[n], free_parameters=parameters) for n in prepared.views}
        options = AlignmentOptions("Matching a further LiDAR")
        fits = realign_fits(prepared.views, starts, passes, settings, progress, options)
        labels = prepared.position_labels if fits and max_count is None else None
        evidence = {
            name: measure_evidence(
                fit, prepared.views[name], prepared.ground, settings.adjustment, frozenset(), labels
            )
            for name, fit in fits.items()
        }
        if max_count is None:
            evidence = validate_cameras(evidence, prepared.select_views, passes, settings, progress)
        return {
            name: CameraMatches(
                replace(item, posterior=self.cameras[name].evidence.posterior),
                prepared.ego_motion,
                item.fit.adapt_view(sample_evenly(prepared.views[name], 1)[0]),
            )
            for name, item in evidence.items()
            if item.is_valid
        }

    def _make_starts(self, alignment: Alignment) -> dict[str, CameraFit]:
        starts = {}
        for name, camera in self.cameras.items():
            fit = camera.evidence.fit
            pose = camera.camera_from_reference @ poses.inverse(alignment.source_from_reference)
            if _measure_lidar_coverage(self.lidar, fit.lens, pose) > _MIN_COVERAGE:
                starts[name] = replace(fit, camera_from_lidar=pose, matches=fit.matches[:0])
        return starts


def _measure_lidar_coverage(lidar: FurtherLidar, lens: Lens, camera_from_lidar: Tensor) -> float:
    return _measure_coverage(lidar.sample_scans(_COVERAGE_SCAN_COUNT), lens, camera_from_lidar)


def _measure_coverage(
    scans: Sequence[Scan],
    lens: Lens,
    camera_from_lidar: Tensor,
    grid_size: int = _COVERAGE_GRID_SIZE,
) -> float:
    """Return the fraction of an image grid's cells into which any of the points project."""
    if not scans:
        return 0.0
    points = torch.cat([scan.points for scan in scans])
    pixels, is_visible = lens.observe(poses.transform(camera_from_lidar, points))
    fractions = (pixels[is_visible] + 0.5) / pixels.new_tensor([lens.width, lens.height])
    columns, rows = (fractions * grid_size).long().clamp(0, grid_size - 1).T
    return int((rows * grid_size + columns).bincount().count_nonzero()) / grid_size**2
