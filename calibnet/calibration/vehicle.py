"""Measuring every sensor of a vehicle: the order in which LiDARs and cameras locate each other."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from calibnet.calibration.camera_groups import (
    CameraGroup,
    StageContext,
    complete_group,
    locate_group,
)
from calibnet.calibration.lidar_cameras import (
    LocatedCamera,
    list_uncovered_cameras,
    locate_through_lidar,
    match_cameras,
    rank_lidars,
)
from calibnet.calibration.lidar_location import open_lidars, register_lidars
from calibnet.geometry.rig import Rig
from calibnet.preprocessing.further_lidar import FurtherLidar
from calibnet.preprocessing.joint_views import select_cameras, select_images
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.validation.lidar_verdicts import LidarMeasurements


@dataclass(frozen=True)
class Vehicle:
    guess: Rig
    """With the lens that fits each camera."""
    groups: Sequence[CameraGroup]
    """Each camera is in one. The first is the reference's."""
    lidars: Mapping[str, LidarMeasurements] = field(default_factory=dict)
    damage_messages: Sequence[str] = ()
    """Of the further LiDARs' scans."""


def measure_cameras(prepared: PreparedViews, guess: Rig, context: StageContext) -> Vehicle:
    """Use the reference LiDAR alone."""
    group = complete_group(locate_group(prepared, guess, context), context)
    return Vehicle(group.guess, [group])


def measure_vehicle(prepared: PreparedViews, guess: Rig, context: StageContext) -> Vehicle:
    """Locate the reference's cameras, then the further LiDARs, and then the remaining cameras."""
    if not guess.lidars:
        return measure_cameras(prepared, guess, context)
    lidars, faults = open_lidars(prepared, list(guess.lidars))
    uncovered_names = list_uncovered_cameras(prepared, lidars, guess)
    covered_names = [name for name in guess.cameras if name not in uncovered_names]
    main_group = _locate_with_reference(prepared, guess, covered_names, context)
    guess = _adopt_lenses(guess, main_group)
    prepared = _adopt_keyframes(prepared, main_group, uncovered_names)

    lidars = {name: replace(lidar, reference=prepared) for name, lidar in lidars.items()}
    measurements = register_lidars(lidars, prepared, guess, context.progress)
    measurements = _match_group(main_group, lidars, measurements, guess, context)

    groups = []
    for group in _locate_lost_cameras(main_group, lidars, measurements, guess, context):
        groups.append(group)
        guess = _adopt_lenses(guess, group)
        measurements = _match_group(group, lidars, measurements, guess, context)
    found_names = [name for group in groups for name in group.evidence]
    main_group = main_group.drop_cameras(found_names)
    if untried_names := [name for name in uncovered_names if name not in found_names]:
        groups.append(_locate_with_reference(prepared, guess, untried_names, context))
        guess = _adopt_lenses(guess, groups[-1])

    measurements |= {name: LidarMeasurements(input_fault=fault) for name, fault in faults.items()}
    return Vehicle(
        guess=guess,
        groups=[complete_group(group, context) for group in (main_group, *groups)],
        lidars={name: measurements[name] for name in guess.lidars},
        damage_messages=[m for lidar in lidars.values() for m in lidar.loader.damage_messages],
    )


def _locate_with_reference(
    prepared: PreparedViews, guess: Rig, names: Sequence[str], context: StageContext
) -> CameraGroup:
    if len(names) < len(guess.cameras):
        guess = guess.select_cameras(names)
        prepared = select_cameras(prepared, guess)
    return locate_group(prepared, guess, context)


def _locate_lost_cameras(
    main_group: CameraGroup,
    lidars: Mapping[str, FurtherLidar],
    measurements: Mapping[str, LidarMeasurements],
    guess: Rig,
    context: StageContext,
) -> Iterator[CameraGroup]:
    """Try each camera that the reference did not locate with one LiDAR after another."""
    queues = {
        name: rank_lidars(camera, lidars, measurements)
        for name, camera in guess.cameras.items()
        if not (name in main_group.evidence and main_group.evidence[name].is_valid)
    }
    while queues := {name: queue for name, queue in queues.items() if queue}:
        lidar = next(iter(queues.values()))[0]
        rig = guess.select_cameras(name for name in queues if queues[name][0] == lidar)
        group = locate_through_lidar(lidars[lidar], measurements[lidar], rig, context)
        for name in rig.cameras:
            queues[name] = [] if group and name in group.evidence else queues[name][1:]
        if group:
            yield replace(group, lidar=lidar)


def _adopt_lenses(guess: Rig, group: CameraGroup) -> Rig:
    """Swap the lens of each camera whose images chose its alternative."""
    cameras = dict(guess.cameras)
    for name in group.evidence:
        if group.guess.cameras[name].lens != cameras[name].lens:
            cameras[name] = cameras[name].swap_lens()
    return replace(guess, cameras=cameras)


def _adopt_keyframes(
    prepared: PreparedViews, group: CameraGroup, other_names: Collection[str]
) -> PreparedViews:
    """Return the group's scan direction and recordings, with the other cameras' images too."""
    images = group.prepared.images
    subset = select_images(prepared, {i: [*images[i], *other_names] for i in images})
    return replace(subset, ego_motion=group.prepared.ego_motion)


def _match_group(
    group: CameraGroup,
    lidars: Mapping[str, FurtherLidar],
    measurements: Mapping[str, LidarMeasurements],
    guess: Rig,
    context: StageContext,
) -> dict[str, LidarMeasurements]:
    """Match the group's cameras to each other LiDAR. Only the reference's can locate one."""
    alignment = measurements[group.lidar].alignment if group.lidar is not None else None
    cameras = {}
    for name, evidence in group.evidence.items():
        if evidence.is_valid:
            pose = evidence.fit.camera_from_lidar
            pose = pose @ alignment.source_from_reference if alignment else pose
            cameras[name] = LocatedCamera(evidence, pose)
    return {
        name: match_cameras(lidars[name], item, cameras, guess, context)
        if group.lidar is None or (name != group.lidar and item.is_located)
        else item
        for name, item in measurements.items()
    }
