"""The views of several recordings. Keyframes and motion come from each recording alone."""

import math
import statistics
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from calibnet.errors import InputError, RecordingError
from calibnet.geometry.ground import estimate_ground_frame
from calibnet.geometry.motion import Motion
from calibnet.geometry.rig import Rig
from calibnet.motion.ego_motion import EgoMotion, estimate_ego_motion
from calibnet.preprocessing.frame_loader import FrameLoader, cache_scans
from calibnet.preprocessing.prepared_views import PreparedViews, prepare_views
from calibnet.progress import Progress, ignore_progress, track_progress
from calibnet.recordings.joining import JoinedRecordings, list_frame_ranges
from calibnet.recordings.recording import Recording, Scan
from calibnet.settings import Settings
from calibnet.thresholds import VERDICT_THRESHOLDS

_FULL_RECORDING_COUNT = 3
"""More recordings share the keyframes of this many, down to the minimum for a test of each."""


@dataclass(frozen=True)
class JointViews:
    prepared: PreparedViews
    remarks: Mapping[int, str] = field(default_factory=dict)
    """By the recording's index."""
    unusable_indices: Collection[int] = ()
    """Of the recordings that are left out, for the reason in `remarks`."""


def prepare_joint_views(
    joined: JoinedRecordings, settings: Settings, progress: Progress, max_focal_px: float = math.inf
) -> JointViews:
    if len(joined.parts) == 1:
        return JointViews(prepare_views(joined.recording, settings, progress, max_focal_px))
    shared_count = _FULL_RECORDING_COUNT * settings.frames // len(joined.parts)
    frame_count = min(max(shared_count, VERDICT_THRESHOLDS.min_viewpoint_count), settings.frames)
    loader, frame_ranges = (
        FrameLoader(cache_scans(joined.recording), max_focal_px=max_focal_px),
        list_frame_ranges(joined.recording),
    )
    scans: dict[int, Scan] = {}
    images: dict[int, Mapping[str, Tensor]] = {}
    ego_motions: dict[int, EgoMotion] = {}
    owners: dict[int, str] = {}
    remarks = {}
    for part_index in track_progress(range(len(joined.parts)), "Reading recordings", progress):
        part, start = joined.parts[part_index], frame_ranges[part_index].start
        prepared = _prepare_part(part, replace(settings, frames=frame_count), max_focal_px)
        for (index, sensor), message in prepared.loader.damage_log.items():
            loader.damage_log[start + index, sensor] = f"{part.name}: {message}"
        for index, scan in prepared.raw_scans.items():
            checksum = _compute_checksum(scan, prepared.images[index])
            if (owner := owners.setdefault(checksum, part.name)) == part.name:
                scans[start + index], images[start + index] = scan, prepared.images[index]
            else:
                remarks[part_index] = f"it repeats frames of {owner}, which are used only once"
        if prepared.ego_motion:
            ego_motions[part_index] = _shift_indices(prepared.ego_motion, start, joined.recording)

    ground = estimate_ground_frame([scan.points - scan.origin for scan in scans.values()])
    joint = PreparedViews(loader, ground, scans, images)
    if not ego_motions:
        return JointViews(joint, remarks)
    ego_motion, unusable_indices = _join_ego_motions(list(ego_motions.values())), []
    for part_index, frame_range in enumerate(frame_ranges):
        indices = [index for index in scans if index in frame_range]
        if part_index in ego_motions or not indices:
            continue
        lags_s = [abs(joined.recording.get_lag_s(i, name)) for i in indices for name in images[i]]
        if (lag_s := statistics.median(lags_s)) > VERDICT_THRESHOLDS.max_uncompensated_lag_s:
            unusable_indices.append(part_index)
            remarks[part_index] = (
                "it is left out, since its motion is unknown and its images are "
                f"{1000 * lag_s:.0f} ms from their scans; give consecutive scans"
            )
        else:
            remarks[part_index] = (
                "its motion is unknown, so the rig is taken to be stationary in it"
            )
            motions = {**ego_motion.motions, **dict.fromkeys(indices, Motion())}
            ego_motion = replace(ego_motion, motions=motions)
    compensated = joint.with_ego_motion(_select_motions(ego_motion, scans))
    if compensated.ego_motion is None:  # a camera is only in recordings without a motion
        return JointViews(joint)
    return JointViews(compensated, remarks, unusable_indices)


def select_images(prepared: PreparedViews, names: Mapping[int, Collection[str]]) -> PreparedViews:
    """Keep only these keyframes, each with the images of these cameras."""
    images = {
        index: {
            name: image for name, image in prepared.images[index].items() if name in names[index]
        }
        for index in names
    }
    return replace(
        prepared,
        raw_scans={index: prepared.raw_scans[index] for index in names},
        images=images,
        ego_motion=prepared.ego_motion and _select_motions(prepared.ego_motion, names),
    )


def select_cameras(prepared: PreparedViews, rig: Rig) -> PreparedViews:
    """Return the same keyframes for the cameras of `rig` alone."""
    loader = replace(prepared.loader, recording=prepared.loader.recording.with_rig(rig))
    names = dict.fromkeys(prepared.raw_scans, rig.cameras)
    return replace(select_images(prepared, names), loader=loader)


def _prepare_part(part: Recording, settings: Settings, max_focal_px: float) -> PreparedViews:
    """Estimate the motion separately, so that no local map is built before the parts are joined."""
    try:
        prepared = prepare_views(
            part, replace(settings, motion="off"), ignore_progress, max_focal_px
        )
        recording, scans = prepared.loader.recording, prepared.raw_scans
        ego_motion = estimate_ego_motion(recording, scans, prepared.ground, settings.motion)
    except InputError as error:
        raise RecordingError(f"{part.name}: {error}") from error
    return replace(prepared, ego_motion=ego_motion)


def _shift_indices(ego_motion: EgoMotion, start: int, joint: Recording) -> EgoMotion:
    ego_motion = _select_motions(ego_motion, ego_motion.motions)
    return replace(
        ego_motion,
        motions={start + index: item for index, item in ego_motion.motions.items()},
        registrations={start + index: item for index, item in ego_motion.registrations.items()},
        stamps_s={
            start + i: joint.frames[start + i].lidar_stamp_s or 0.0 for i in ego_motion.motions
        },
    )


def _join_ego_motions(parts: Sequence[EgoMotion]) -> EgoMotion:
    """The part with the most travel shows the scanner's sweep best."""
    best = max(parts, key=lambda part: sum(motion.speed_m_s for motion in part.motions.values()))
    registrations = {index: item for part in parts for index, item in part.registrations.items()}
    joint = replace(
        best,
        source="scans" if registrations else "odometry",
        motions={index: item for part in parts for index, item in part.motions.items()},
        registrations=registrations,
        stamps_s={index: item for part in parts for index, item in part.stamps_s.items()},
    )
    return joint.with_scan_direction(best.sweep.direction)


def _select_motions(ego_motion: EgoMotion, indices: Collection[int]) -> EgoMotion:
    return replace(
        ego_motion,
        motions={i: item for i, item in ego_motion.motions.items() if i in indices},
        registrations={i: item for i, item in ego_motion.registrations.items() if i in indices},
    )


def _compute_checksum(scan: Scan, images: Mapping[str, Tensor]) -> int:
    samples = [scan.points[::16], *(images[name][:, ::8, ::8] for name in sorted(images))]
    return hash(tuple(zlib.crc32(sample.numpy().tobytes()) for sample in samples))
