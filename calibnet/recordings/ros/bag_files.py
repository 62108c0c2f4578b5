"""The files that make up a bag: split parts, `metadata.yaml`, and compressed files."""

import os
import re
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Mapping
from compression import zstd
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from calibnet.errors import InputError, RecordingError
from calibnet.formats.yaml_text import load_yaml
from calibnet.recordings.files import read_text
from calibnet.recordings.ros.storage import STORAGES

_MAX_METADATA_BYTES = 16_000_000
_MAX_PART_GAP_NS = 2 * 10**9
_PART_NAMES = (
    re.compile(r"(?P<index>\d+)_(?P<name>.*)_\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d"),
    re.compile(r"(?P<name>.*?)(_?[\d-]{19})?_(?P<index>\d+)"),
)
"""As in `0_drive_2026_11_02-10_00_00`, and `drive_0` or `drive_2026-11-02-10-00-00_0`."""


def find_storage_files(path: Path) -> list[Path]:
    """Return the file itself, or the directory's files, if they are a bag's."""
    candidates = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    return [file for file in candidates if get_storage_suffix(file) in STORAGES and file.is_file()]


def get_storage_suffix(file: Path) -> str:
    return Path(file.name.removesuffix(".zstd")).suffix


def read_metadata(path: Path) -> tuple[list[str], dict[str, str]]:
    """Return the file names and the topic types in `metadata.yaml`, which a bag does not need."""
    try:
        document: Mapping[str, Any] = load_yaml(
            read_text(path / "metadata.yaml", _MAX_METADATA_BYTES)
        )
        metadata = document["rosbag2_bagfile_information"]
        names = [PurePosixPath(name).name for name in metadata["relative_file_paths"]]
        topics = [entry["topic_metadata"] for entry in metadata["topics_with_message_count"]]
        return names, {topic["name"]: str(topic["type"]) for topic in topics}
    except InputError, KeyError, TypeError:
        return [], {}


def list_parts(path: Path, listed_names: list[str]) -> list[Path]:
    """Return the parts of one bag in order: those in its metadata, or else all in the directory."""
    files = find_storage_files(path)
    if listed_names and set(listed_names) <= {file.name for file in files}:
        return [path / name for name in dict.fromkeys(listed_names)]
    if len(files) < len(listed_names):
        missing = next(name for name in listed_names if not (path / name).is_file())
        raise RecordingError(
            f"{path} lacks its part {missing}; copy it too, or remove metadata.yaml"
        )
    parts = {_parse_part_name(file): file for file in files}
    if len(parts) < len(files) or len({name for name, _ in parts}) > 1:
        raise RecordingError(f"{path} holds several bags; name one, such as {files[0]}")
    return [parts[key] for key in sorted(parts)]


def group_parts(directory: Path) -> list[tuple[Path, ...]]:
    """Return the files of each bag in a directory that has no `metadata.yaml`, in order.

    A file continues another if it has the same name and the next index, and starts when
    the other ends. So `run_1.bag` and `run_2.bag` of two days are two bags.
    """
    files = find_storage_files(directory)
    groups: list[list[Path]] = []
    groups_by_end: dict[tuple[str, int], list[list[Path]]] = defaultdict(list)
    measure_span_ns = cache(_measure_span_ns)

    def is_continued(last_file: Path, file: Path) -> bool:
        if file.suffix == ".zstd":  # only rosbag2 writes these, with one bag in a directory
            return True
        last_span, span = measure_span_ns(last_file), measure_span_ns(file)
        return bool(last_span and span and abs(span[0] - last_span[1]) < _MAX_PART_GAP_NS)

    for file in sorted(files, key=_parse_part_name):
        name, index = _parse_part_name(file)
        candidates = groups_by_end[name, index - 1]
        if group := next(
            (candidate for candidate in candidates if is_continued(candidate[-1], file)), None
        ):
            candidates.remove(group)
            group.append(file)
        else:
            groups.append(group := [file])
        groups_by_end[name, index].append(group)
    return sorted(map(tuple, groups))


def _measure_span_ns(file: Path) -> tuple[int, int] | None:
    """Return None for a file that is damaged or empty."""
    try:
        return STORAGES[get_storage_suffix(file)](file).measure_span_ns()
    except Exception:  # each storage has its own exceptions
        return None


def _parse_part_name(file: Path) -> tuple[str, int]:
    """Return the name of the bag that a file belongs to, and the file's index in it."""
    suffix = get_storage_suffix(file)
    stem = file.name.removesuffix(".zstd").removesuffix(suffix)
    for pattern in _PART_NAMES:
        if match := pattern.fullmatch(stem):
            return match["name"] + suffix, int(match["index"])
    return file.name, 0


def decompress_part(file: Path, owner: object) -> Path:
    """Return a `.zstd` part as a temporary file that lasts as long as `owner`."""
    if file.suffix != ".zstd":
        return file
    directory = tempfile.mkdtemp(prefix="calibnet-")
    weakref.finalize(owner, _remove_directory, directory, os.getpid())
    target = Path(directory, file.stem)
    with zstd.open(file) as source, target.open("wb") as destination:
        shutil.copyfileobj(source, destination)
    return target


def _remove_directory(directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        shutil.rmtree(directory, ignore_errors=True)
