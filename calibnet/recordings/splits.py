"""Many recordings from one argument: a glob, or a named split such as `splits.yaml:test`."""

import glob
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, RootModel

from calibnet.errors import RecordingError
from calibnet.formats.yaml_text import load_yaml, validate_document
from calibnet.geometry.rig import Rig
from calibnet.recordings.files import prefix_errors, read_text
from calibnet.recordings.recording import Recording
from calibnet.recordings.sources import MAX_RECORDINGS, RecordingSource, list_recordings

_MAX_FILE_BYTES = 2_000_000


@dataclass(frozen=True)
class RecordingPart:
    """A recording on disk, or some of its cameras and frames."""

    source: RecordingSource
    rig: Path | None = None
    """Replaces the recording's own."""
    cameras: tuple[str, ...] = ()
    frames: tuple[int, int] | None = None
    """The index of the first frame, and that after the last."""

    @property
    def label(self) -> str:
        """A name without the user's directories."""
        frames = f"[{self.frames[0]}:{self.frames[1]}]" if self.frames else ""
        return self.source.path.resolve().name + frames

    def resolve(self) -> RecordingPart:
        """Return the part with an absolute path, which is equal for every spelling of it."""
        return replace(self, source=replace(self.source, path=self.source.path.resolve()))

    def open(self, rig: Rig | Path | str | None = None, lidar: str | None = None) -> Recording:
        """`rig` takes precedence over the part's own."""
        recording = self.source.open(rig or self.rig, lidar, self.cameras)
        if self.frames is None:
            return recording
        start, stop = self.frames
        if not start < stop <= len(recording.frames):
            raise RecordingError(
                f"{self.source.name} has {len(recording.frames)} frames; give [start, stop] "
                f"with start < stop <= {len(recording.frames)}, not {list(self.frames)}"
            )
        return replace(recording, frames=recording.frames[start:stop])


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")
    path: str
    rig: str | None = None
    cameras: tuple[str, ...] = ()
    frames: tuple[NonNegativeInt, NonNegativeInt] | None = None


_EntryOrPath = Annotated[_Entry, BeforeValidator(lambda v: {"path": v} if type(v) is str else v)]
_Entries = Annotated[list[_EntryOrPath], BeforeValidator(lambda v: v if type(v) is list else [v])]


class _Splits(RootModel[dict[str, _Entries]]):
    pass


def expand_recordings(argument: Path | str, root: Path = Path()) -> list[RecordingPart]:
    """Return the recordings under `root` that a path, a glob or `FILE.yaml:SPLIT` names."""
    file_name, _, split_name = str(argument).rpartition(":")
    if not (root / argument).exists():
        if file_name.lower().endswith((".yaml", ".yml")):
            return _read_split(root / file_name, split_name)
    elif Path(argument).suffix.lower() in (".yaml", ".yml"):
        raise RecordingError(f"{argument} is no recording; name a split, as in {argument}:test")
    return list(map(RecordingPart, list_recordings(_expand_glob(str(argument), root))))


def _read_split(path: Path, name: str) -> list[RecordingPart]:
    text, parts = read_text(path, _MAX_FILE_BYTES), []
    with prefix_errors(path):
        document = load_yaml(text)
        if not isinstance(document, dict) or not document:
            raise RecordingError("give each split's name with a list, as in `test: [drive-1]`")
        if not document.get(name):
            names = ", ".join(str(key) for key, entries in document.items() if entries)
            raise RecordingError(f"there is no split {name}; choose from: {names:.200}")
        for entry in validate_document({name: document[name]}, _Splits).root[name]:
            rig = path.parent / entry.rig if entry.rig else None
            sources = list_recordings(_expand_glob(entry.path, path.parent))
            parts += [RecordingPart(item, rig, entry.cameras, entry.frames) for item in sources]
            _validate_count(len(parts), name)
    return list(dict.fromkeys(parts))


def _expand_glob(pattern: str, root: Path) -> list[Path]:
    """An existing path is never a pattern. A missing one is left to its reader to report."""
    if (root / pattern).exists() or not set(pattern) & set("*?["):
        return [root / pattern]
    matches = list(islice(glob.iglob(pattern, root_dir=root), MAX_RECORDINGS + 1))
    if not matches:
        raise RecordingError(f"nothing matches {root / pattern}; check the pattern")
    _validate_count(len(matches), pattern)
    return [root / match for match in sorted(matches)]


def _validate_count(count: int, name: str) -> None:
    if count > MAX_RECORDINGS:
        raise RecordingError(f"{name} has over {MAX_RECORDINGS:,} recordings; name fewer")
