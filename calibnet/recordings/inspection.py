"""What a recording holds and lacks, for the user who is about to calibrate it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from calibnet.errors import DamagedFrameError, InputError
from calibnet.formats.checks import build_placeholder_lens
from calibnet.formats.rig_writing import format_rig, serialize_lens
from calibnet.geometry.rig import Camera, Rig
from calibnet.recordings import detect_format, open_recording, rig_folder, validate_cameras
from calibnet.recordings.clouds import CLOUD_SUFFIXES, read_scan
from calibnet.recordings.files import measure_image_size, read_rig
from calibnet.recordings.recording import (
    Frame,
    Recording,
    Scan,
    measure_interval_s,
    sample_evenly,
    validate_image_size,
)
from calibnet.recordings.ros.indexing import TopicIndex
from calibnet.recordings.ros.reader import BagReader, read_bag
from calibnet.recordings.ros.streams import Stream

_MIN_FRAME_COUNT = 6
_CALIBRATION_SUFFIXES = (".yaml", ".yml", ".json", ".xml")


@dataclass(frozen=True)
class Sensor:
    name: str
    detail: str
    count: int = 1
    rate_hz: float | None = None
    lags_s: tuple[float, float, float] | None = None
    """Minimum, median and maximum of a camera's stamps minus those of their scans."""


@dataclass
class Inspection:
    sensors: list[Sensor] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What prevents a good calibration."""
    notes: list[str] = field(default_factory=list)
    starter: str | None = None
    """The text of a draft `rig.yaml`, which omits unknown intrinsics."""

    @contextmanager
    def collect_problems(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


def inspect_path(
    path: Path, rig_path: Path | None, lidar_topic: str | None, cameras: Sequence[str]
) -> Inspection:
    """Inspect a recording, or a single cloud or calibration file."""
    inspection = Inspection()
    rig = read_rig(rig_path) if rig_path else None
    if path.is_file() and path.suffix.lower() in CLOUD_SUFFIXES:
        scan = read_scan(path, bin_columns=rig.lidar_columns if rig else None)
        inspection.sensors.append(Sensor(path.name, _describe_scan(scan)))
    elif path.is_file() and path.suffix.lower() in _CALIBRATION_SUFFIXES:
        rig = read_rig(path)
        for name, camera in rig.cameras.items():
            inspection.sensors.append(Sensor(name, _describe_lens(camera)))
        with inspection.collect_problems():
            validate_cameras(rig)
        inspection.starter = _format_draft(rig)
    else:
        path, reader = detect_format(path)
        if reader is read_bag:
            _inspect_bag(inspection, BagReader(path, rig), lidar_topic, cameras)
        elif rig_folder.is_rig_folder(path) and rig is None and not (path / "rig.yaml").exists():
            _inspect_bare_folder(inspection, path)
        else:
            _inspect_recording(inspection, open_recording(path, rig, lidar_topic, cameras))
    return inspection


def _inspect_recording(inspection: Inspection, recording: Recording) -> None:
    frames = recording.frames
    _add_lidar(inspection, "lidar", frames)
    for name, scans in recording.lidars.items():
        _add_lidar(inspection, f"lidars/{name}", scans.frames)
    _probe_further_lidars(inspection, recording)
    for name, indices in recording.sample_frames(len(frames)).items():
        stamps_s = [frames[index].camera_stamps_s.get(name) for index in indices]
        lags_s = [recording.get_lag_s(index, name) for index in indices]
        lag_range_s = None if None in stamps_s else _summarize(lags_s)
        detail = _describe_lens(recording.rig.cameras[name])
        sensor = Sensor(name, detail, len(indices), _measure_rate_hz(stamps_s), lag_range_s)
        inspection.sensors.append(sensor)
        _probe(inspection, partial(recording.load_image, camera=name), indices)
    if all(frame.lidar_stamp_s is None for frame in frames):
        inspection.notes.append(
            "there are no stamps, so the rig must stand still or its scans be deskewed"
        )
    _finish(inspection, recording.rig)


def _inspect_bare_folder(inspection: Inspection, path: Path) -> None:
    frames = rig_folder.list_folder_frames(path, None)
    names = sorted({name for frame in frames for name in frame.images})
    with inspection.collect_problems():
        frames = rig_folder.add_stamps(path, frames, names)
    _add_lidar(inspection, "lidar", frames)
    rig = rig_folder.add_unlisted_lidars(path, Rig({}))
    for name in rig.lidars:
        with inspection.collect_problems():
            scans = rig_folder.list_lidar_scans(path, rig, name, frames)
            _add_lidar(inspection, f"lidars/{name}", scans.frames)
    cameras = {}
    for name in names:
        with inspection.collect_problems():
            width, height = measure_image_size(frames, name)
            cameras[name] = _make_unknown_camera(width, height)
            image_count = sum(name in frame.images for frame in frames)
            inspection.sensors.append(Sensor(name, f"{width} × {height}", image_count))
    inspection.problems.append(f"{path} has no rig.yaml; save the starter there")
    _finish(inspection, replace(rig, cameras=cameras))


def _inspect_bag(
    inspection: Inspection, reader: BagReader, requested_topic: str | None, cameras: Sequence[str]
) -> None:
    lidar_topic, streams = None, {}
    with inspection.collect_problems():
        lidar_topic = reader.select_lidar_topic(requested_topic)
        reader.select_further_topics(lidar_topic)
    with inspection.collect_problems():
        streams = reader.select_streams(cameras)
    reader.index_topics(lidar_topic, streams.values())
    cloud_topics = reader.bag.list_topics("cloud")
    if lidar_topic:
        cloud_topics = [lidar_topic, *reader.further_topics.values()]
    for topic in cloud_topics:
        _add_lidar(inspection, topic, reader.indexes[topic].list_scan_frames())
    replacements = {}
    for name, stream in streams.items():
        scans_or_none = reader.indexes[lidar_topic] if lidar_topic else None
        if replacement := _inspect_stream(inspection, reader, name, stream, scans_or_none):
            replacements[name] = replacement

    inspection.notes += [f"{name}: {note}" for name, note in reader.lens_notes.items()]
    for topic, cause in reader.bag.unreadable_topics.items():
        inspection.notes.append(f"{topic} cannot be read: {cause}")
    used_topics = {*cloud_topics, *(stream.topic for stream in streams.values())}
    if other_topics := sorted(reader.bag.types.keys() - used_topics):
        inspection.notes.append(f"other topics: {', '.join(other_topics)}")
    if reader.further_topics and not inspection.problems:
        _probe_further_lidars(inspection, reader.build_recording())
    rig = Rig({})
    with inspection.collect_problems():
        rig = reader.build_rig()
        validate_cameras(rig)
    _finish(inspection, replace(rig, cameras={**rig.cameras, **replacements}))


def _inspect_stream(
    inspection: Inspection, reader: BagReader, name: str, stream: Stream, scans: TopicIndex | None
) -> Camera | None:
    """Add the stream's sensor and problems. If its lens is not valid, return a camera without."""
    images = reader.indexes[stream.topic]
    detail, replacement, lag_range_s = "unreadable", None, None
    with inspection.collect_problems():
        width, height = reader.measure_image_size(stream)
        detail = f"{width} × {height}"
        replacement = replace(_make_unknown_camera(width, height), topic=stream.topic)
        camera = reader.add_camera(name, stream)
        lens = camera.lens
        if (lens.width, lens.height) != (width, height):
            raise InputError(
                f"{stream.topic} is {detail}, but its lens is {_describe_lens(camera)}; "
                "give the intrinsics of this size"
            )
        detail, replacement = _describe_lens(camera), None

        def load_image(index: int) -> None:
            validate_image_size(images.read_image(index), lens, f"image {index} on {stream.topic}")

        _probe(inspection, load_image, range(len(images.stamps_s)))
    with inspection.collect_problems():
        if scans and len(images.stamps_s):
            image_indices = reader.pair_camera(name, stream)
            lags_s = (images.stamps_s[image_indices] - scans.stamps_s)[image_indices >= 0]
            lag_range_s = _summarize(lags_s.tolist())
            if len(lags_s) < _MIN_FRAME_COUNT <= min(len(images.stamps_s), len(scans.stamps_s)):
                raise InputError(
                    f"only {len(lags_s)} images on {stream.topic} have a scan, of the "
                    f"{_MIN_FRAME_COUNT} needed; record both sensors at the same time"
                )
    rate_hz = _measure_rate_hz(images.stamps_s.tolist())
    inspection.sensors.append(
        Sensor(stream.topic, detail, len(images.stamps_s), rate_hz, lag_range_s)
    )
    return replacement


def _add_lidar(inspection: Inspection, name: str, frames: Sequence[Frame]) -> None:
    scan = _probe(inspection, lambda index: frames[index].load_valid_scan(), range(len(frames)))
    rate_hz = _measure_rate_hz([frame.lidar_stamp_s for frame in frames])
    detail = _describe_scan(scan) if scan else "unreadable"
    inspection.sensors.append(Sensor(name, detail, len(frames), rate_hz))


def _probe_further_lidars(inspection: Inspection, recording: Recording) -> None:
    for name in recording.rig.lidars:
        with inspection.collect_problems():
            recording.select_lidar(name)


def _probe[Item](
    inspection: Inspection, load: Callable[[int], Item], indices: Sequence[int]
) -> Item | None:
    """Load the middle item. Calibration skips damaged ones, so others are tried after that."""
    errors = []
    with inspection.collect_problems():
        for index in dict.fromkeys([*sample_evenly(indices, 1), *sample_evenly(indices, 6)]):
            try:
                item = load(index)
            except DamagedFrameError as error:
                errors.append(error)
            else:
                inspection.notes += [f"skipped: {error}" for error in errors]
                return item
        if errors:
            raise errors[0]
    return None


def _finish(inspection: Inspection, rig: Rig) -> None:
    """Add the findings that all formats share, and the draft."""
    for sensor in inspection.sensors:
        if sensor.count < _MIN_FRAME_COUNT:
            inspection.problems.append(
                f"{sensor.name} has {sensor.count} of the {_MIN_FRAME_COUNT} frames needed; "
                "record more"
            )
    if unknown := [name for name, camera in rig.cameras.items() if not camera.has_intrinsics]:
        inspection.notes.append(
            f"no intrinsics for {', '.join(unknown)}, so they will be estimated; state them in the "
            "rig file if you know them, and `model: fisheye` for a fisheye lens"
        )
    if without_guess := [name for name in rig.cameras if name not in rig.get_poses()]:
        inspection.notes.append(
            f"no first guess for {', '.join(without_guess)}, so it will be searched for"
        )
    if without_guess := [name for name in rig.lidars if name not in rig.get_lidar_poses()]:
        inspection.notes.append(
            f"no first guess for LiDAR {', '.join(without_guess)}; give its xyz_m and rpy_deg "
            "under `lidars:` if you know them"
        )
    if rig.lidar_stamp in ("first_point", "last_point"):
        inspection.notes.append(
            f"points without times get them from their azimuth, by lidar_stamp: {rig.lidar_stamp}"
        )
    if rig.cameras:
        inspection.starter = _format_draft(rig)


def _format_draft(rig: Rig) -> str:
    """A pose without a verdict is marked as a guess, so that it cannot pass for a calibration."""
    cameras = dict(rig.cameras)
    for name, camera in rig.cameras.items():
        if camera.camera_from_lidar is not None and not (camera.verdict or camera.fixed):
            cameras[name] = replace(camera, verdict="guess")
    return format_rig(replace(rig, cameras=cameras).with_lidar_guesses())


def _make_unknown_camera(width: int, height: int) -> Camera:
    return Camera(build_placeholder_lens(width, height), has_intrinsics=False)


def _describe_scan(scan: Scan) -> str:
    columns = {"intensity": scan.intensity, "times": scan.times_s}
    text = f"{len(scan.points):,} points"
    if present := [name for name, column in columns.items() if column is not None]:
        text += f" with {' and '.join(present)}"
    if scan.origin.any():
        text += ", scanner origin ({:g}, {:g}, {:g})".format(*scan.origin.tolist())
    return text


def _describe_lens(camera: Camera) -> str:
    lens = camera.lens
    fields = serialize_lens(lens)
    model = fields["model"]
    if model == "pinhole" and "distortion" in fields:
        model = "pinhole with distortion"
    focal_length = f"fx {lens.fx:.1f}" if camera.has_intrinsics else "no intrinsics"
    return f"{lens.width} × {lens.height} {model}, {focal_length}"


def _measure_rate_hz(stamps_s: Sequence[float | None]) -> float | None:
    interval_s = measure_interval_s(stamps_s)
    return 1 / interval_s if interval_s else None


def _summarize(values: Sequence[float]) -> tuple[float, float, float]:
    minimum, median, maximum = np.quantile(values, [0, 0.5, 1]).tolist()
    return minimum, median, maximum
