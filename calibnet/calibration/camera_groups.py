"""The cameras that are calibrated against one LiDAR: locating them, and then validating them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from calibnet.calibration.scan_direction import locate_rig
from calibnet.calibration.sensor_models import SensorModelEstimator
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.lens_selection import select_lenses
from calibnet.estimation.stereo_constraints import StereoPair, list_stereo_pairs
from calibnet.geometry.rig import Rig
from calibnet.matching.cascade import Cascade
from calibnet.parallel import map_in_threads
from calibnet.preprocessing.joint_views import select_images
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.preprocessing.view_builder import ViewsByCamera
from calibnet.progress import Progress, track_progress
from calibnet.recordings.joining import list_frame_ranges
from calibnet.settings import Settings
from calibnet.validation.cross_validation import (
    StereoConstraint,
    validate_cameras,
    validate_stereo_pair,
)
from calibnet.validation.evidence import Evidence
from calibnet.validation.input_diagnosis import diagnose_inputs, diagnose_pairing
from calibnet.validation.recording_consistency import (
    Consistency,
    RecordingEstimate,
    estimate_camera_by_recording,
    find_outliers,
    measure_gaps,
)


@dataclass(frozen=True)
class StageContext:
    """What every stage works with."""

    cascade: Cascade
    settings: Settings
    progress: Progress


@dataclass(frozen=True)
class CameraGroup:
    prepared: PreparedViews
    """Without the images of recordings that disagree."""
    guess: Rig
    """With the lens that fits each camera, and with poses in this LiDAR's frame."""
    evidence: Mapping[str, Evidence]
    consistency: Mapping[str, Consistency] = field(default_factory=dict)
    """Empty for a single recording."""
    lidar: str | None = None
    """None for the reference."""
    input_faults: Mapping[str, str] = field(default_factory=dict)
    stereo_constraints: Sequence[StereoConstraint] = ()

    @cached_property
    def views(self) -> ViewsByCamera:
        """With each camera's estimated sensor model."""
        views = self.prepared.views
        return {n: list(map(item.fit.adapt_view, views[n])) for n, item in self.evidence.items()}

    def drop_cameras(self, names: Collection[str]) -> CameraGroup:
        evidence = {name: item for name, item in self.evidence.items() if name not in names}
        consistency = {name: item for name, item in self.consistency.items() if name in evidence}
        return replace(self, evidence=evidence, consistency=consistency)


def locate_group(prepared: PreparedViews, guess: Rig, context: StageContext) -> CameraGroup:
    """Estimate each camera's pose and sensor model, and validate the pose on each half."""
    cascade, settings, progress = context.cascade, context.settings, context.progress
    selection = select_lenses(prepared, guess, cascade, settings, progress)
    starts = selection.guess.with_poses(selection.initial_poses).get_poses()
    group = _estimate_cameras(selection.prepared, selection.guess, starts, context)
    if len(list_frame_ranges(prepared.loader.recording)) > 1:
        group = _exclude_inconsistent_recordings(group, context)
    get_views = group.prepared.select_views
    evidence = validate_cameras(group.evidence, get_views, cascade, settings, progress)
    return replace(group, evidence=evidence)


def complete_group(group: CameraGroup, context: StageContext) -> CameraGroup:
    """Add the faults of the cameras' inputs, and the stereo constraints between them."""
    prepared, fits = group.prepared, {name: item.fit for name, item in group.evidence.items()}
    input_faults = diagnose_inputs(
        prepared, fits, context.cascade, context.settings, context.progress
    )
    input_faults |= diagnose_pairing(prepared, fits, context.cascade, context.settings)
    context.cascade[0].cache.clear()  # the stereo constraints have a cache of their own
    constraints = _find_stereo_constraints(group, context) if context.settings.pairs else []
    return replace(group, input_faults=input_faults, stereo_constraints=constraints)


def _estimate_cameras(
    prepared: PreparedViews, guess: Rig, starts: Mapping[str, Tensor], context: StageContext
) -> CameraGroup:
    estimator = SensorModelEstimator(
        prepared, guess.cameras, context.cascade, context.settings, context.progress
    )
    located = locate_rig(estimator, starts)
    evidence = located.estimator.fix_parameters(located.evidence)
    return CameraGroup(located.estimator.prepared, guess, evidence)


def _exclude_inconsistent_recordings(group: CameraGroup, context: StageContext) -> CameraGroup:
    """If a recording disagrees with the others, estimate the cameras again without it."""
    prepared, guesses = group.prepared, group.guess.get_poses()
    frame_ranges = list_frame_ranges(prepared.loader.recording)

    def estimate_recordings(joint: CameraGroup) -> dict[str, dict[int, RecordingEstimate]]:
        return {
            name: estimate_camera_by_recording(
                joint.evidence[name],
                frame_ranges,
                context.settings,
                prepared.views[name],
                context.cascade,
                guesses.get(name),
            )
            for name in track_progress(
                list(joint.evidence), "Comparing recordings", context.progress
            )
        }

    estimates = estimate_recordings(group)
    findings = {name: find_outliers(items) for name, items in estimates.items()}
    if all_outliers := set[int]().union(*(outliers for outliers, _ in findings.values())):
        starts, names_by_frame = dict(guesses), dict[int, list[str]]()
        for name, items in estimates.items():
            # Whatever moved one camera may have moved the others by less than the test detects.
            inlier_indices = items.keys() - all_outliers or items.keys() - findings[name][0]
            own_poses = (items[index].pose for index in sorted(inlier_indices))
            if (pose := next((pose for pose in own_poses if pose is not None), None)) is not None:
                starts[name] = pose
            for view in prepared.views[name]:
                if any(view.frame in frame_ranges[index] for index in inlier_indices):
                    names_by_frame.setdefault(view.frame, []).append(name)
        subset = select_images(prepared, dict(sorted(names_by_frame.items())))
        group = _estimate_cameras(subset, group.guess, starts, context)
        estimates = estimate_recordings(group)
    consistency = {
        name: Consistency(
            measure_gaps(estimates[name], item.fit.camera_from_lidar), *findings[name]
        )
        for name, item in group.evidence.items()
    }
    return replace(group, consistency=consistency)


def _find_stereo_constraints(group: CameraGroup, context: StageContext) -> list[StereoConstraint]:
    cameras, evidence = group.guess.cameras, group.evidence
    views = {
        name: camera_views
        for name, camera_views in group.views.items()
        if cameras[name].has_intrinsics or evidence[name].is_valid
        if name not in group.prepared.blank_cameras
    }
    located_fits = {name: item.fit for name, item in evidence.items() if item.is_valid}
    for name in views:
        if cameras[name].fixed and name not in located_fits:
            pose = group.guess.get_poses()[name]
            located_fits[name] = CameraFit.without_matches(cameras[name].lens, pose)
    is_offset_free = group.prepared.is_time_offset_observable

    def align_pair(pair: StereoPair) -> StereoConstraint | None:
        second_fit = located_fits.get(pair.second)
        fit = pair.align_from_fit(second_fit, is_offset_free, context.settings.seed)
        return validate_stereo_pair(pair, fit) if fit else None

    pairs = list_stereo_pairs(views, located_fits)
    constraints = map_in_threads(align_pair, pairs, "Matching camera pairs", context.progress)
    return [constraint for constraint in constraints if constraint]
