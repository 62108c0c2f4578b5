"""Expanding paths into the recordings that they hold."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from calibnet.errors import RecordingError
from calibnet.geometry.rig import Rig
from calibnet.recordings import detect_format, kitti, open_recording
from calibnet.recordings.files import read_rig
from calibnet.recordings.recording import Recording
from calibnet.recordings.ros.bag_files import find_storage_files, group_parts, read_metadata
from calibnet.recordings.ros.reader import read_bag
from calibnet.recordings.sweeps import add_point_times

MAX_RECORDINGS = 1000
_MAX_DEPTH = 2


@dataclass(frozen=True)
class RecordingSource:
    """One recording, which is read only by `open`."""

    path: Path
    parts: tuple[Path, ...] = ()
    """The files of a split bag that has no `metadata.yaml`. `path` is the first."""
    recording: Recording | None = None
    """If the caller gave one that is open already."""

    @property
    def name(self) -> str:
        return self.recording.name if self.recording else str(self.path)

    def open(
        self,
        rig: Rig | Path | str | None = None,
        lidar: str | None = None,
        cameras: Sequence[str] = (),
    ) -> Recording:
        """Take the arguments of `open_recording`."""
        if not self.parts:
            return open_recording(self.recording or self.path, rig, lidar, cameras)
        rig = read_rig(rig) if isinstance(rig, Path | str) else rig
        return open_recording(add_point_times(read_bag(self.path, rig, lidar, cameras, self.parts)))


def list_recordings(items: Iterable[Recording | Path | str]) -> list[RecordingSource]:
    """Return each path's recordings in order, each once, without opening them.

    A path in which none is found is returned as it is, so that opening it names the cause.
    """
    sources: dict[Path | int, RecordingSource] = {}
    for item in items:
        if isinstance(item, Recording):
            sources[id(item)] = RecordingSource(Path(item.name), recording=item)
            continue
        for source in _search_path(Path(item), _MAX_DEPTH) or [RecordingSource(Path(item))]:
            sources.setdefault(_identify_path(source.path), source)
    if not 0 < len(sources) <= MAX_RECORDINGS:
        raise RecordingError(f"there are {len(sources)} recordings; give 1 to {MAX_RECORDINGS}")
    return list(sources.values())


def _search_path(path: Path, depth: int) -> list[RecordingSource]:
    has_bag_files = bool(find_storage_files(path))
    if not path.is_dir():
        return [RecordingSource(path)] if has_bag_files else []
    with suppress(RecordingError, OSError):  # it holds none or several
        detected_path, reader = detect_format(path)
        if detected_path == path and reader is not read_bag:
            return [RecordingSource(path)]
    if read_metadata(path)[0]:
        return [RecordingSource(path)]

    groups = group_parts(path)
    sources = [RecordingSource(parts[0], parts if len(parts) > 1 else ()) for parts in groups]
    for directory in sorted(path.glob("[!.]*/")) if depth else ():
        sources += _search_path(directory, depth - 1)
    return sorted(sources, key=lambda source: source.path)


def _identify_path(path: Path) -> Path:
    """KITTI-360 has each drive in two directories."""
    path = path.resolve()
    return path.parent.parent / path.name if kitti.is_360_drive(path) else path
