"""Several recordings of one rig as one sequence of frames, with no motion across them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import torch

from calibnet.errors import DamagedFrameError, RecordingError
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import Camera, Lidar, Rig
from calibnet.recordings.recording import Frame, LidarScans, Recording, Scan

MAX_JOINED_RECORDINGS = 100
_SEPARATOR_NAME, _SEPARATOR_COUNT = "/", 5
"""Frames without data lie between two recordings. No stage looks further for a neighbour."""
_GAP_S = 20.0
"""Between unrelated frames. No stage relates scans that are this far apart."""
_LENS_TOLERANCE = 1e-4


@dataclass(frozen=True)
class JoinedRecordings:
    recording: Recording
    """Its frames have unique names, and stamps that increase over all parts. It has no odometry."""
    parts: Sequence[Recording]
    """With unique names, and with the joint rig's entries for their own cameras."""


def join_recordings(recordings: Sequence[Recording]) -> JoinedRecordings:
    """The first recording that has a sensor gives its guess. Raise for different rigs."""
    if len(recordings) == 1:
        return JoinedRecordings(recordings[0], recordings)
    validate_recording_count(len(recordings))
    names = _make_unique([recording.name for recording in recordings])
    recordings = [replace(item, name=name) for item, name in zip(recordings, names, strict=True)]
    rig = _join_rigs(recordings)
    parts = [_adopt_rig(recording, rig) for recording in recordings]
    has_stamps = any(part.frames[0].lidar_stamp_s is not None for part in parts)
    frames: list[Frame] = []
    lidar_frames: dict[str, list[Frame]] = {name: [] for name in rig.lidars}
    labels = _make_unique([PurePath(part.name).stem for part in parts])
    for part, label in zip(parts, labels, strict=True):
        end_s = (frames[-1].lidar_stamp_s or 0.0) if frames else 0.0
        separators = [
            Frame(_SEPARATOR_NAME, _load_no_scan, {}, end_s + _GAP_S * step if has_stamps else None)
            for step in range(1, _SEPARATOR_COUNT + 1)
            if frames
        ]
        start_s = end_s + _GAP_S * (_SEPARATOR_COUNT + 1) if has_stamps else None
        own_frames = _restamp_frames(part.frames, start_s)
        frames += separators + _label_frames(own_frames, label)
        for name, sequence in lidar_frames.items():
            scans = _restamp_scans(part, name, own_frames)
            sequence += separators + _label_frames(scans, label)

    lidars = {}
    for name, sequence in lidar_frames.items():
        if sources := [part.lidars[name] for part in parts if name in part.lidars]:
            lidars[name] = replace(sources[0], frames=sequence)
    lens_notes = {name: note for part in parts for name, note in part.lens_notes.items()}
    joint = Recording(
        name=" + ".join(labels),
        rig=rig,
        frames=frames,
        compensated=parts[0].compensated,
        non_repetitive=parts[0].non_repetitive,
        lens_notes=lens_notes,
        lidars=lidars,
    )
    return JoinedRecordings(joint, parts)


def validate_recording_count(count: int) -> None:
    if count > MAX_JOINED_RECORDINGS:
        raise RecordingError(
            f"there are {count} recordings; give at most {MAX_JOINED_RECORDINGS} for one result"
        )


def list_frame_ranges(recording: Recording) -> list[range]:
    """Return the indices of each part's frames, also after `select_lidar`."""
    frames = recording.frames
    separators = [index for index, frame in enumerate(frames) if frame.name == _SEPARATOR_NAME]
    ends = separators[::_SEPARATOR_COUNT]
    starts = [0, *(end + _SEPARATOR_COUNT for end in ends)]
    return list(map(range, starts, [*ends, len(frames)], strict=True))


def _join_rigs(recordings: Sequence[Recording]) -> Rig:
    cameras: dict[str, Camera] = {}
    lidars: dict[str, Lidar] = {}
    owners: dict[str, str] = {}
    first = recordings[0]
    for recording in recordings:
        rig = recording.rig
        if difference := _describe_rig_difference(recording, first, cameras, owners):
            raise RecordingError(difference)
        owners = dict.fromkeys(rig.cameras, recording.name) | owners
        cameras |= {name: item for name, item in rig.cameras.items() if name not in cameras}
        lidars |= {name: item for name, item in rig.lidars.items() if name not in lidars}
    links = {name: link for item in reversed(recordings) for name, link in item.rig.tf.items()}
    return replace(first.rig, cameras=cameras, lidars=lidars, tf=links)


def _describe_rig_difference(
    recording: Recording, first: Recording, cameras: Mapping[str, Camera], owners: Mapping[str, str]
) -> str | None:
    """`cameras` are those of the earlier recordings, and `owners` names the first with each."""
    rig, name, remedy = recording.rig, recording.name, "calibrate them separately"
    if cameras and cameras.keys().isdisjoint(rig.cameras):
        return f"{name} has none of the cameras of {first.name}, so it is another rig; {remedy}"
    frame_ids = rig.lidar_frame_id, first.rig.lidar_frame_id
    if all(frame_ids) and frame_ids[0] != frame_ids[1]:
        return (
            f"the reference LiDAR is {frame_ids[0]} in {name}, but {frame_ids[1]} in "
            f"{first.name}; choose one with --lidar, or {remedy}"
        )
    if recording.compensated != first.compensated:
        return f"only one of {first.name} and {name} has motion-compensated scans; {remedy}"
    for camera in cameras.keys() & rig.cameras:
        lens, first_lens = rig.cameras[camera].lens, cameras[camera].lens
        if (lens.width, lens.height) != (first_lens.width, first_lens.height):
            return (
                f"camera {camera} is {lens.width} × {lens.height} in {name}, but "
                f"{first_lens.width} × {first_lens.height} in {owners[camera]}; {remedy}"
            )
        if not _is_same_lens(lens, first_lens):
            return (
                f"camera {camera} has other intrinsics in {name} than in {owners[camera]}; give "
                f"one rig file for all with --rig, or {remedy}"
            )
    return None


def _is_same_lens(first: Lens, second: Lens) -> bool:
    if type(first) is not type(second) or len(first.parameters) != len(second.parameters):
        return False
    return torch.allclose(first.parameters, second.parameters, _LENS_TOLERANCE, _LENS_TOLERANCE)


def _adopt_rig(recording: Recording, rig: Rig) -> Recording:
    """Where the recording states another time offset than `rig`, its stamps take the difference."""

    def measure_change_s(sensor: Camera | Lidar, joint: Camera | Lidar) -> float:
        if sensor.time_offset_s is None or joint.time_offset_s is None:
            return 0.0
        return sensor.time_offset_s - joint.time_offset_s

    own_rig = recording.rig
    changes_s = {n: measure_change_s(item, rig.cameras[n]) for n, item in own_rig.cameras.items()}
    frames = [
        replace(
            frame,
            images={name: frame.images[name] for name in frame.images if name in changes_s},
            camera_stamps_s={n: s + changes_s.get(n, 0) for n, s in frame.camera_stamps_s.items()},
        )
        for frame in recording.frames
    ]
    lidars = {}
    for name in own_rig.lidars.keys() & recording.lidars:
        scans, change_s = (
            recording.lidars[name],
            measure_change_s(own_rig.lidars[name], rig.lidars[name]),
        )
        lidars[name] = replace(scans, frames=[_shift_frame(f, change_s) for f in scans.frames])
    return replace(recording, rig=rig.select_cameras(own_rig.cameras), frames=frames, lidars=lidars)


def _restamp_frames(frames: Sequence[Frame], start_s: float | None) -> list[Frame]:
    """Frames without stamps get ones that are too far apart to relate."""
    if start_s is None:
        return list(frames)
    if (first_s := frames[0].lidar_stamp_s) is None:
        return [
            replace(frame, lidar_stamp_s=start_s + _GAP_S * index, camera_stamps_s={})
            for index, frame in enumerate(frames)
        ]
    return [_shift_frame(frame, start_s - first_s) for frame in frames]


def _restamp_scans(part: Recording, name: str, restamped_frames: Sequence[Frame]) -> list[Frame]:
    """Return those scans of a further LiDAR that lie within the part, on the joint clock."""
    scans = part.lidars.get(name, LidarScans([])).frames
    start_s, first_s = restamped_frames[0].lidar_stamp_s, part.frames[0].lidar_stamp_s
    if start_s is None or not scans:
        return [replace(scan, lidar_stamp_s=None) for scan in scans]
    offset_s = part.rig.lidars[name].time_offset_s or 0.0
    if first_s is None or scans[0].lidar_stamp_s is None:
        stamps_s = {frame.name: frame.lidar_stamp_s or 0.0 for frame in restamped_frames}
        named_scans = [scan for scan in scans if scan.name in stamps_s]
        return [replace(scan, lidar_stamp_s=stamps_s[scan.name] - offset_s) for scan in named_scans]
    end_s = restamped_frames[-1].lidar_stamp_s or start_s
    return [
        scan
        for scan in (_shift_frame(scan, start_s - first_s) for scan in scans)
        if start_s - 1 < (scan.lidar_stamp_s or math.inf) + offset_s < end_s + 1
    ]


def _shift_frame(frame: Frame, shift_s: float) -> Frame:
    if frame.lidar_stamp_s is None:
        return frame
    stamps_s = {name: stamp_s + shift_s for name, stamp_s in frame.camera_stamps_s.items()}
    return replace(frame, lidar_stamp_s=frame.lidar_stamp_s + shift_s, camera_stamps_s=stamps_s)


def _label_frames(frames: Sequence[Frame], label: str) -> list[Frame]:
    return [replace(frame, name=f"{label}/{frame.name}") for frame in frames]


def _make_unique(names: Sequence[str]) -> list[str]:
    unique_names: list[str] = []
    for name in names:
        candidates = (f"{name} ({number})" for number in range(2, len(names) + 2))
        unique_names.append(next(n for n in (name, *candidates) if n not in unique_names))
    return unique_names


def _load_no_scan() -> Scan:
    raise DamagedFrameError("this frame only separates two recordings")
