"""Simulated training rigs, and the photos that texture them."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from calibnet.errors import InputError
from calibnet.recordings import open_recording, rig_folder
from calibnet.recordings.recording import Recording
from calibnet.simulation.effects import Photo
from calibnet.simulation.randomization import sample_recording
from calibnet.training.data.recordings import LabelledRecording

FIRST_TRAINING_SEED = 1_000_000
"""Simulated scenes with a smaller seed are never trained on."""
_FRAME_COUNT, _CAMERA_COUNT = 3, 3
_PHOTOS_PER_RIG = 8
_PHOTO_SUFFIXES = {".jpg", ".jpeg", ".png"}
_SCIKIT_IMAGE_PHOTOS = (
    "astronaut.png",
    "brick.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "grass.png",
    "gravel.png",
    "rocket.jpg",
    "text.png",
)
"""The package's documentation gives each as CC0 or as in the public domain."""


@dataclass(frozen=True)
class SimulatedRigs:
    """An endless, seeded sequence of simulated rigs, of nine images each."""

    photo_paths: tuple[Path, ...] = ()
    cache: Path | None = None
    """The directory in which rigs are rendered once, for all processes and runs."""

    def open(self, index: int) -> LabelledRecording:
        """Return the rig. Without a cache, its frames are rendered when they are first read."""
        if self.cache:
            return LabelledRecording(open_recording(self.render(index)))
        return LabelledRecording(_build_recording(index, self.photo_paths))

    def render(self, index: int) -> Path:
        """Return the rig's directory in the cache, after writing it if it is missing."""
        assert self.cache
        photo_names = " ".join(path.name for path in self.photo_paths)
        photos_key = hashlib.sha256(photo_names.encode()).hexdigest()[:8]
        directory = self.cache / f"{FIRST_TRAINING_SEED + index}-{photos_key}"
        if not directory.exists():
            # Concurrent runs wait for each other's rigs, and so share the rendering.
            with FileLock(self.cache / "locks" / directory.name):
                if not directory.exists():
                    rig_folder.write_rig_folder(
                        _build_recording(index, self.photo_paths), directory
                    )
        return directory


def find_photos(sources: Iterable[str]) -> tuple[Path, ...]:
    """Return the image files of each source: a file, a directory, or `scikit-image`."""
    paths: list[Path] = []
    for source in sources:
        if source == "scikit-image":
            paths += _find_scikit_image_photos()
            continue
        candidates = [Path(source)] if Path(source).is_file() else sorted(Path(source).rglob("*"))
        images = [path for path in candidates if path.suffix.lower() in _PHOTO_SUFFIXES]
        if not images:
            raise InputError(f"data.photos: {source} holds no JPEG or PNG image; check the path")
        paths += images
    return tuple(paths)


def _find_scikit_image_photos() -> list[Path]:
    package = find_spec("skimage")
    if not (package and package.origin):
        raise InputError(
            "data.photos names scikit-image; install it with: pip install scikit-image"
        )
    return [Path(package.origin).parent / "data" / name for name in _SCIKIT_IMAGE_PHOTOS]


@lru_cache(64)
def _read_photo(path: Path) -> Photo:
    photo = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    if photo is None:
        raise InputError(f"data.photos: cannot decode {path}; replace or remove it")
    return np.asarray(photo, np.uint8)


@dataclass(frozen=True)
class _SimulatedRecording(Recording):
    index: int = 0
    photo_paths: tuple[Path, ...] = ()

    def __reduce__(self) -> tuple[Callable[..., Recording], tuple[int, tuple[Path, ...]]]:
        """A scene cannot be pickled, so each loader process builds its own."""
        return _build_recording, (self.index, self.photo_paths)


def _build_recording(index: int, photo_paths: tuple[Path, ...]) -> Recording:
    seed = FIRST_TRAINING_SEED + index
    photo_indices = np.random.default_rng([seed, 3]).permutation(len(photo_paths))[:_PHOTOS_PER_RIG]
    photos = [_read_photo(photo_paths[photo_index]) for photo_index in photo_indices]
    recording = sample_recording(seed, _FRAME_COUNT, _CAMERA_COUNT, photos)
    return _SimulatedRecording(
        recording.name, recording.rig, recording.frames, index=index, photo_paths=photo_paths
    )
