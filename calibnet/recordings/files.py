"""Finding and reading the small files of a recording."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from calibnet.errors import DamagedFrameError, InputError, RecordingError, RigError
from calibnet.formats import intrinsics_files
from calibnet.formats.rig_file import build_rig
from calibnet.formats.urdf import MAX_URDF_BYTES, parse_urdf
from calibnet.formats.yaml_text import load_yaml
from calibnet.geometry.rig import Link, Rig
from calibnet.recordings.clouds import CLOUD_SUFFIXES, read_scan
from calibnet.recordings.images import IMAGE_SUFFIXES, read_image
from calibnet.recordings.recording import Frame, sample_evenly

MAX_CALIBRATION_BYTES = 256_000
MAX_TIMESTAMP_BYTES = 256_000_000
URDF_SUFFIXES = (".urdf", ".xacro")
_SIZE_PROBE_COUNT = 5


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Prefix errors about a file's contents with its path."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except UnicodeError as error:
        raise RecordingError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path, max_bytes: int = MAX_CALIBRATION_BYTES) -> str:
    with prefix_errors(path):
        _validate_size(path, max_bytes)
        return path.read_text("utf-8-sig")


def read_rig(path: Path | str) -> Rig:
    """Read a `rig.yaml`, a URDF, or the lenses in a ROS, OpenCV or Kalibr file."""
    path = Path(path)
    if not path.is_file():
        raise RigError(f"there is no rig file {path}; write one, and name it with --rig FILE")
    if path.suffix.lower() in URDF_SUFFIXES:
        return Rig({}, urdf=_read_urdf(path))

    def load_intrinsics(file_name: str, camera_name: str) -> Mapping[str, Any]:
        source = path.parent / file_name
        source_document = _load_document(source)
        with prefix_errors(source):
            return intrinsics_files.select_camera(source_document, camera_name)

    document = _load_document(path)
    with prefix_errors(path):
        is_foreign = isinstance(document, dict) and "cameras" not in document
        if is_foreign and (cameras := intrinsics_files.parse_cameras(document)):
            # Equivalent to a rig file that names this file for each of its cameras.
            names = [name or path.stem for name in cameras]
            document = {"cameras": {name: {"intrinsics_file": path.name} for name in names}}
        return build_rig(document, load_intrinsics, lambda name: _read_urdf(path.parent / name))


def _read_urdf(path: Path) -> dict[str, Link]:
    """The XML parser takes bytes, since the file may declare its encoding."""
    with prefix_errors(path):
        _validate_size(path, MAX_URDF_BYTES)
        return parse_urdf(path.read_bytes())


def _validate_size(path: Path, max_bytes: int) -> None:
    if path.stat().st_size > max_bytes:
        raise RecordingError(f"over the limit of {max_bytes:,} bytes; is it the right file?")


def _load_document(path: Path) -> Any:
    text = read_text(path)
    with prefix_errors(path):
        return intrinsics_files.load_xml(text) if path.suffix.lower() == ".xml" else load_yaml(text)


def _index_files(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """Return a directory's files by stem, with numbers in numeric order."""
    files: dict[str, Path] = {}
    for path in sorted(directory.glob("[!.]*")):
        stem = path.stem.removesuffix(".pcd")  # as in nuScenes
        if path.suffix.lower() in suffixes and files.setdefault(stem, path) != path:
            raise RecordingError(f"{files[stem]} and {path.name} name one frame; keep one")
    return dict(sorted(files.items(), key=lambda item: (len(item[0]), item[0])))


def list_scan_frames(directory: Path, bin_columns: Sequence[str] | None) -> list[Frame]:
    """Return a frame without images for each scan."""
    return [
        Frame(stem, partial(read_scan, path, bin_columns=bin_columns), {})
        for stem, path in _index_files(directory, CLOUD_SUFFIXES).items()
    ]


def list_frames(
    scan_directory: Path, image_directories: Mapping[str, Path], rig: Rig | None
) -> list[Frame]:
    """Return a frame for each scan, with the images of the same name, which may be none."""
    scan_frames = list_scan_frames(scan_directory, rig.lidar_columns if rig else None)
    if not scan_frames:
        raise RecordingError(f"{scan_directory} has no scans ({', '.join(CLOUD_SUFFIXES)})")
    image_paths = {
        name: _index_files(directory, IMAGE_SUFFIXES)
        for name, directory in image_directories.items()
    }
    frames = []
    for frame in scan_frames:
        image_loaders: dict[str, Callable[[], Tensor]] = {
            name: partial(read_image, paths[frame.name])
            for name, paths in image_paths.items()
            if frame.name in paths
        }
        frames.append(replace(frame, images=image_loaders))
    if not any(frame.images for frame in frames):
        stem, scan_path = next(iter(_index_files(scan_directory, CLOUD_SUFFIXES).items()))
        raise RecordingError(
            f"no image has the name of a scan in {scan_directory}; "
            f"files pair by name, as {scan_path.name} and {stem}.png"
        )
    return frames


def measure_image_size(frames: Sequence[Frame], camera: str) -> tuple[int, int]:
    """Return the width and height of a camera's images, for formats that do not state them."""
    return probe_image_size([frame.images[camera] for frame in frames if camera in frame.images])


def probe_image_size(loaders: Sequence[Callable[[], Tensor]]) -> tuple[int, int]:
    """Return the width and height of the first image, or of another if that one is damaged."""
    errors = []
    for load_image in [loaders[0], *sample_evenly(loaders, _SIZE_PROBE_COUNT)]:
        try:
            _, height, width = load_image().shape
            return width, height
        except DamagedFrameError as error:
            errors.append(error)
    raise errors[0]
