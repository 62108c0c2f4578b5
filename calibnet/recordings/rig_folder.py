"""The native recording: `rig.yaml`, `lidar/`, `cameras/<name>/`, `lidars/<name>/` and stamps."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from calibnet.errors import DamagedFrameError, InputError, RecordingError
from calibnet.formats.lidar_entries import MAX_LIDARS
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry.rig import Lidar, Rig, SweepStamp
from calibnet.recordings import sweeps
from calibnet.recordings.camera_names import assign_only_lens
from calibnet.recordings.clouds import write_scan
from calibnet.recordings.files import (
    MAX_TIMESTAMP_BYTES,
    list_frames,
    list_scan_frames,
    prefix_errors,
    read_rig,
    read_text,
)
from calibnet.recordings.images import write_image
from calibnet.recordings.recording import Frame, LidarScans, Recording
from calibnet.recordings.timestamps import (
    FrameStamps,
    format_timestamps,
    list_titles,
    normalize_frame_name,
    parse_timestamps,
)

_STAMPS_FILE = "timestamps.csv"


def is_rig_folder(path: Path) -> bool:
    return (path / "cameras").is_dir() and (path / "lidar").is_dir()


def read_rig_folder(path: Path, rig: Rig | None) -> Recording:
    if rig is None or rig.is_urdf_only:
        own_rig = add_unlisted_lidars(path, read_rig(path / "rig.yaml"))
        rig = own_rig if rig is None else own_rig.with_urdf(rig.urdf)
        frames = list_folder_frames(path, rig)
    else:
        rig = _inherit_scan_format(rig, path / "rig.yaml")
        frames = list_folder_frames(path, rig)
        rig = assign_only_lens(rig, frames)
    frames = add_stamps(path, frames, list(rig.cameras))
    if rig.lidar_stamp is None:
        rig = replace(rig, lidar_stamp=_detect_sweep(frames))
    lidars = {name: list_lidar_scans(path, rig, name, frames) for name in rig.lidars}
    for name, lidar in rig.lidars.items():
        if lidar.stamp is None and lidars[name].frames:
            rig = rig.with_lidars({name: replace(lidar, stamp=_detect_sweep(lidars[name].frames))})
    return Recording(str(path), rig, frames, lidars=lidars)


def add_unlisted_lidars(path: Path, rig: Rig) -> Rig:
    """A directory in `lidars/` needs no entry in the folder's own rig file."""
    names = [name for name in _list_lidar_directories(path) if name not in rig.lidars]
    if len(names) + len(rig.lidars) > MAX_LIDARS:
        raise RecordingError(f"{path} has over {MAX_LIDARS} further LiDARs; list some with --rig")
    return rig.with_lidars(dict.fromkeys(names, Lidar()))


def list_lidar_scans(path: Path, rig: Rig, name: str, reference: Sequence[Frame]) -> LidarScans:
    """Return a further LiDAR's scans in order. If there are stamps, those without are left out."""
    if (directory := _list_lidar_directories(path).get(name)) is None:
        raise RecordingError(
            f"{path} has no directory lidars/{name}; add it, or remove the LiDAR from the rig file"
        )
    frames = list_scan_frames(directory, rig.lidars[name].columns)
    stamps_s = _read_lidar_stamps(path, directory)
    if stamps_s is not None and all(frame.lidar_stamp_s is None for frame in reference):
        raise RecordingError(
            f"LiDAR {name} has stamps, but the reference has none; add {path / _STAMPS_FILE}"
        )
    has_own_stamps = stamps_s is not None
    if stamps_s is None:
        stamps_s = {normalize_frame_name(frame.name): frame.lidar_stamp_s for frame in reference}
    stamped_frames = [
        _stamp_frame(frame, FrameStamps(stamps_s.get(normalize_frame_name(frame.name)), {}), ())
        for frame in frames
    ]
    stamped_frames = [frame for frame in stamped_frames if frame.lidar_stamp_s is not None]
    if has_own_stamps and frames and not stamped_frames:
        raise RecordingError(
            f"no scan in {directory} has a stamp; add a row for each, such as {frames[0].name}"
        )
    return LidarScans(sorted(stamped_frames, key=lambda frame: frame.lidar_stamp_s or 0) or frames)


def _list_lidar_directories(path: Path) -> dict[str, Path]:
    return {directory.name: directory for directory in sorted(path.glob("lidars/[!.]*/"))}


def _find_stamps_file(directory: Path) -> Path | None:
    return min(directory.glob(_STAMPS_FILE, case_sensitive=False), default=None)


def _read_lidar_stamps(path: Path, directory: Path) -> dict[str, float | None] | None:
    """Return stamps by frame name from the LiDAR's own table, or its column in the folder's."""
    if table_path := _find_stamps_file(directory):
        text = read_text(table_path, MAX_TIMESTAMP_BYTES)
        with prefix_errors(table_path):
            return {frame: row.lidar_s for frame, row in parse_timestamps(text, ()).items()}
    if table_path := _find_stamps_file(path):
        text = read_text(table_path, MAX_TIMESTAMP_BYTES)
        candidates = [f"lidars/{directory.name}"]
        if directory.name not in ("frame", "lidar", *(d.name for d in path.glob("cameras/*"))):
            candidates.append(directory.name)
        with prefix_errors(table_path):
            titles = {title.lower() for title in list_titles(text)}
            if title := next(
                (candidate for candidate in candidates if candidate.lower() in titles), None
            ):
                rows = parse_timestamps(text, [title])
                return {frame: row.cameras_s.get(title) for frame, row in rows.items()}
    return None


def list_folder_frames(path: Path, rig: Rig | None) -> list[Frame]:
    directories = {directory.name: directory for directory in (path / "cameras").iterdir()}
    return list_frames(path / "lidar", directories, rig)


def add_stamps(path: Path, frames: list[Frame], camera_names: Sequence[str]) -> list[Frame]:
    """Return the frames with the stamps in `timestamps.csv`, if there is one."""
    if (table_path := _find_stamps_file(path)) is None:
        return frames
    text = read_text(table_path, MAX_TIMESTAMP_BYTES)
    with prefix_errors(table_path):
        stamps = parse_timestamps(text, camera_names)
        no_stamps = FrameStamps(None, {})
        return [
            _stamp_frame(
                frame, stamps.get(normalize_frame_name(frame.name), no_stamps), camera_names
            )
            for frame in frames
        ]


def write_rig_folder(recording: Recording, path: Path) -> None:
    """Save a recording's rig, scans and images as a new rig folder. Point times are not written.

    The directory appears atomically, and is left unchanged if another process created it first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        staging_path = Path(temporary_directory, "recording")
        _write_contents(recording, staging_path)
        if not path.exists():
            staging_path.rename(path)


def _write_contents(recording: Recording, path: Path) -> None:
    (path / "lidar").mkdir(parents=True)
    for index, frame in enumerate(recording.frames):
        write_scan(path / "lidar" / f"{frame.name}.bin", frame.scan())
        for camera in frame.images.keys() & recording.rig.cameras:
            directory = path / "cameras" / camera
            directory.mkdir(parents=True, exist_ok=True)
            write_image(directory / f"{frame.name}.jpg", recording.load_image(index, camera))
    _write_stamps(path, recording.frames, list(recording.rig.cameras))
    rig = replace(recording.rig, lidar_columns=None)  # the scans are now in the default layout
    for name, lidar in rig.lidars.items():
        (directory := path / "lidars" / name).mkdir(parents=True)
        for frame in recording.lidars[name].frames:
            write_scan(directory / f"{frame.name}.bin", frame.scan())
        _write_stamps(directory, recording.lidars[name].frames, ())
        rig = rig.with_lidars({name: replace(lidar, columns=None)})
    (path / "rig.yaml").write_text(format_rig(rig), "utf-8")


def _write_stamps(directory: Path, frames: Sequence[Frame], camera_names: Sequence[str]) -> None:
    if stamped_frames := [frame for frame in frames if frame.lidar_stamp_s is not None]:
        table = format_timestamps(stamped_frames, camera_names)
        (directory / _STAMPS_FILE).write_text(table, "utf-8", newline="")


def _inherit_scan_format(rig: Rig, own_rig_path: Path) -> Rig:
    """`--rig` replaces the calibration, but not what the folder states about its own scans."""
    with suppress(InputError):
        own_rig = read_rig(own_rig_path)
        rig = replace(rig, lidar_columns=rig.lidar_columns or own_rig.lidar_columns)
        if rig.lidar_stamp is None:
            rig = replace(
                rig, lidar_stamp=own_rig.lidar_stamp, lidar_start_deg=own_rig.lidar_start_deg
            )
        for name in rig.lidars.keys() & own_rig.lidars:
            lidar, own_lidar = rig.lidars[name], own_rig.lidars[name]
            if lidar.stamp is None:
                lidar = replace(lidar, stamp=own_lidar.stamp, start_deg=own_lidar.start_deg)
            rig = rig.with_lidars(
                {name: replace(lidar, columns=lidar.columns or own_lidar.columns)}
            )
    return rig


def _detect_sweep(frames: Sequence[Frame]) -> SweepStamp | None:
    frame = frames[len(frames) // 2]
    with suppress(DamagedFrameError):
        if frame.lidar_stamp_s is not None and (scan := frame.scan()).times_s is None:
            return sweeps.detect_stamp(scan.points - scan.origin)
    return None


def _stamp_frame(frame: Frame, stamps: FrameStamps, camera_names: Sequence[str]) -> Frame:
    """A frame without images need not have a stamp."""
    names = [name for name in camera_names if name in frame.images]
    if not names and stamps.lidar_s is None:
        return frame
    missing = ["lidar"] if stamps.lidar_s is None else []
    if missing := missing + [name for name in names if name not in stamps.cameras_s]:
        raise RecordingError(
            f"frame {frame.name} has no stamp for {missing[0]}; add it or remove the frame's files"
        )
    return replace(
        frame,
        scan=partial(frame.scan, stamp_s=stamps.lidar_s),  # type: ignore[call-arg]
        lidar_stamp_s=stamps.lidar_s,
        camera_stamps_s={name: stamps.cameras_s[name] for name in names},
    )
