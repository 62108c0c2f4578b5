"""What the pose graph and the result need from a vehicle's groups of cameras."""

from dataclasses import replace

from calibnet.calibration.camera_groups import CameraGroup
from calibnet.calibration.rig_solution import RigMeasurements
from calibnet.calibration.summaries import measure_median_lags_s
from calibnet.calibration.vehicle import Vehicle
from calibnet.matching.cascade import Cascade
from calibnet.preprocessing.image_exposure import describe_darkness
from calibnet.preprocessing.view_builder import ViewsByCamera
from calibnet.results import Calibration
from calibnet.validation.error_models import NETWORK_ERRORS


def collect_measurements(vehicle: Vehicle, cascade: Cascade) -> RigMeasurements:
    groups = vehicle.groups
    owners = {name: group for group in groups for name in group.evidence}
    lags_s: dict[str, float] = {}
    for group in groups:
        lags_s |= measure_median_lags_s(group.prepared.loader.recording)
    return RigMeasurements(
        evidence={name: owners[name].evidence[name] for name in vehicle.guess.cameras},
        error_model=NETWORK_ERRORS,
        label_sigma=cascade[-1].capabilities.label_sigma,
        lags_s=lags_s,
        stereo_constraints=[item for group in groups for item in group.stereo_constraints],
        ego_motion=groups[0].prepared.ego_motion,
        input_faults={name: text for group in groups for name, text in group.input_faults.items()},
        lidars=vehicle.lidars,
        camera_lidars={n: group.lidar for n, group in owners.items() if group.lidar is not None},
        lidar_motions={g.lidar: g.prepared.ego_motion for g in groups if g.lidar is not None},
    )


def collect_lens_notes(group: CameraGroup) -> dict[str, str]:
    notes = group.prepared.loader.recording.lens_notes
    return {name: notes[name] for name in group.evidence if name in notes}


def describe_dark_cameras(group: CameraGroup, calibration: Calibration) -> dict[str, str]:
    return {
        name: message
        for name, views in group.views.items()
        if calibration.cameras[name].verdict == "weak" and name not in group.input_faults
        if (message := describe_darkness([view.image for view in views]))
    }


def collect_preview_views(vehicle: Vehicle) -> tuple[ViewsByCamera, dict[str, ViewsByCamera]]:
    """Return the arguments of `add_previews`, whose lags exclude the estimated time offsets."""
    views = {
        n: v for group in vehicle.groups if group.lidar is None for n, v in group.views.items()
    }
    views_by_lidar: dict[str, ViewsByCamera] = {}
    for lidar, item in vehicle.lidars.items():
        lidar_views: ViewsByCamera = {n: [matches.preview] for n, matches in item.cameras.items()}
        for group in vehicle.groups:
            if group.lidar == lidar:
                lidar_views = {**lidar_views, **group.views}
        offset_s = item.alignment.time_offset_s if item.alignment else 0.0
        views_by_lidar[lidar] = {
            name: [replace(view, lag_s=view.lag_s + offset_s) for view in camera_views]
            for name, camera_views in lidar_views.items()
        }
    return views, views_by_lidar
