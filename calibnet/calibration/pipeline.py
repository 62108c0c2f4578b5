"""From a recording, or from matches, to a calibration with verdicts: the stages in order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from calibnet.calibration import summaries, vehicle_summaries
from calibnet.calibration.camera_groups import StageContext
from calibnet.calibration.lidar_results import (
    add_lidar_results,
    assess_lidars,
    collect_lidar_inputs,
)
from calibnet.calibration.previews import add_loaded_previews, add_previews
from calibnet.calibration.recording_results import add_recording_results
from calibnet.calibration.result_builder import add_remarks, build_result
from calibnet.calibration.rig_solution import RigMeasurements, solve_rig
from calibnet.calibration.sweep_convention import state_sweep
from calibnet.calibration.vehicle import Vehicle, measure_cameras, measure_vehicle
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.lens_selection import select_lenses
from calibnet.estimation.refinement import make_initial_fit, refine_fits
from calibnet.estimation.two_stage import run_two_stage_procedure
from calibnet.geometry.ground import Z_UP
from calibnet.geometry.matches import Matches
from calibnet.geometry.rig import Rig
from calibnet.matching.cascade import Cascade, get_max_focal_px, make_cascade
from calibnet.matching.protocol import BatchMatcher, Matcher
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.joint_views import prepare_joint_views
from calibnet.preprocessing.prepared_views import PreparedViews, prepare_views
from calibnet.preprocessing.view_builder import ViewBuilder
from calibnet.progress import Progress, ignore_progress
from calibnet.recordings.joining import JoinedRecordings, join_recordings, list_frame_ranges
from calibnet.recordings.recording import Recording
from calibnet.results import Calibration
from calibnet.settings import Settings
from calibnet.validation.cross_validation import (
    validate_cameras,
    validate_halves,
)
from calibnet.validation.error_models import NETWORK_ERRORS
from calibnet.validation.evidence import Evidence, measure_evidence
from calibnet.validation.recording_consistency import compare_recordings
from calibnet.validation.verdicts import assess_cameras
from calibnet.validation.verification import Check, verify_calibration


def calibrate_vehicle(
    recordings: Sequence[Recording],
    matchers: Sequence[Matcher | BatchMatcher],
    settings: Settings,
    progress: Progress = ignore_progress,
) -> Calibration:
    """Calibrate every sensor, from one or more recordings of the rig."""
    joined, cascade = join_recordings(recordings), make_cascade(matchers)
    if settings.procedure == "paper":
        return _calibrate_in_two_stages(joined, cascade, settings, progress)
    views = prepare_joint_views(joined, settings, progress, get_max_focal_px(cascade))
    context = StageContext(cascade, settings, progress)
    with cascade[0].cache.allow_approximations():
        vehicle = measure_vehicle(views.prepared, joined.recording.rig, context)
    return add_recording_results(
        _solve_vehicle(vehicle, context),
        joined.parts,
        cameras={
            name: item for group in vehicle.groups for name, item in group.consistency.items()
        },
        lidars={
            name: item.consistency for name, item in vehicle.lidars.items() if item.consistency
        },
        remarks=views.remarks,
        unusable_indices=views.unusable_indices,
    )


def calibrate_recording(
    recording: Recording,
    cascade: Sequence[Matcher | BatchMatcher],
    settings: Settings,
    progress: Progress = ignore_progress,
) -> Calibration:
    """Calibrate the cameras against the reference LiDAR alone; `cascade` is coarse to fine."""
    passes = make_cascade(cascade)
    if settings.procedure == "paper":
        return _calibrate_in_two_stages(join_recordings([recording]), passes, settings, progress)
    prepared = prepare_views(recording, settings, progress, get_max_focal_px(passes))
    return calibrate_views(prepared, recording.rig, passes, settings, progress)


def calibrate_views(
    prepared: PreparedViews, guess: Rig, cascade: Cascade, settings: Settings, progress: Progress
) -> Calibration:
    """Run the default procedure. `guess` is the rig of `prepared`, with any first guesses."""
    context = StageContext(cascade, settings, progress)
    with cascade[0].cache.allow_approximations():
        vehicle = measure_cameras(prepared, guess, context)
    return _solve_vehicle(vehicle, context)


def _solve_vehicle(vehicle: Vehicle, context: StageContext) -> Calibration:
    reference = vehicle.groups[0].prepared
    calibration = _solve_and_assess(
        vehicle.guess,
        vehicle_summaries.collect_measurements(vehicle, context.cascade),
        context.settings,
    )
    for group in vehicle.groups:
        calibration = add_remarks(calibration, vehicle_summaries.collect_lens_notes(group))
        calibration = add_remarks(
            calibration, vehicle_summaries.describe_dark_cameras(group, calibration)
        )
    preview_views = vehicle_summaries.collect_preview_views(vehicle)
    calibration = add_previews(calibration, *preview_views, reference.loader.recording)
    calibration = state_sweep(calibration, reference.ego_motion)
    return replace(
        calibration, skipped=(*reference.loader.damage_messages, *vehicle.damage_messages)
    )


def resolve_lenses(
    recording: Recording,
    matchers: Sequence[Matcher | BatchMatcher],
    settings: Settings,
    progress: Progress,
) -> Recording:
    """Return the recording with the lens that fits each camera, and without alternatives."""
    if not any(camera.alternative for camera in recording.rig.cameras.values()):
        return recording
    prepared, cascade = prepare_views(recording, settings, progress), make_cascade(matchers)
    selection = select_lenses(prepared, recording.rig, cascade, settings, progress)
    rig = selection.guess
    cameras = {name: replace(camera, alternative=None) for name, camera in rig.cameras.items()}
    return selection.prepared.loader.recording.with_rig(replace(rig, cameras=cameras))


def check_recording(
    recording: Recording,
    matchers: Sequence[Matcher | BatchMatcher],
    settings: Settings,
    progress: Progress,
) -> Check:
    """Calibrate again, with the existing poses as first guesses only, and compare."""
    recording.rig.require_poses()  # raises if a camera has no pose to check
    unconstrained = recording.with_rig(recording.rig.without_priors())
    calibration = calibrate_vehicle([unconstrained], matchers, settings, progress)
    return verify_calibration(recording.rig, calibration)


def refine_matches(matches: Mapping[str, Matches], first: Rig, settings: Settings) -> Calibration:
    """Run Stage 2 alone. Each half of the frames, solved from `first`, must confirm it."""
    initial_fits = {
        name: make_initial_fit(first.cameras[name].lens, pose, matches[name], settings)
        for name, pose in first.require_poses().items()
    }

    def solve_half(frames: Mapping[str, set[int]], half_index: int) -> Mapping[str, CameraFit]:
        halves = {name: initial_fits[name].select_frames(frames[name]) for name in frames}
        return refine_fits(halves, settings.adjustment)

    evidence = _measure_without_views(refine_fits(initial_fits, settings.adjustment), settings)
    evidence = validate_halves(evidence, solve_half)
    return _solve_and_assess(first, RigMeasurements(evidence), settings)


def _calibrate_in_two_stages(
    joined: JoinedRecordings, cascade: Cascade, settings: Settings, progress: Progress
) -> Calibration:
    recording = joined.recording
    builder = ViewBuilder(FrameLoader(recording))
    fits = run_two_stage_procedure(builder, cascade, settings, progress)
    evidence = _measure_without_views(fits, settings)
    evidence = validate_cameras(evidence, builder.load_views, cascade, settings, progress)
    lags_s, label_sigma = (
        summaries.measure_median_lags_s(recording),
        cascade[-1].capabilities.label_sigma,
    )
    measurements = RigMeasurements(evidence, NETWORK_ERRORS, label_sigma, lags_s)
    calibration = _solve_and_assess(recording.rig, measurements, settings)
    calibration = add_loaded_previews(calibration, builder)
    consistency = compare_recordings(evidence, list_frame_ranges(recording), settings)
    calibration = add_recording_results(calibration, joined.parts, consistency, {}, {})
    return replace(calibration, skipped=builder.loader.damage_messages)


def _measure_without_views(
    fits: Mapping[str, CameraFit], settings: Settings
) -> dict[str, Evidence]:
    return {
        name: measure_evidence(fit, (), Z_UP, settings.adjustment) for name, fit in fits.items()
    }


def _solve_and_assess(guess: Rig, measurements: RigMeasurements, settings: Settings) -> Calibration:
    solution = solve_rig(guess, measurements, settings.adjustment)
    cameras = assess_cameras(solution.verdict_inputs, solution.stereo_constraints)
    lidar_inputs = collect_lidar_inputs(guess.lidars, measurements, solution)
    lidars, cameras = assess_lidars(lidar_inputs, cameras, measurements.camera_lidars)
    calibration = build_result(guess, solution, cameras, measurements.ego_motion, settings)
    return add_lidar_results(calibration, lidar_inputs, lidars, solution)
