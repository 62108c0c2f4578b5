"""Tensors on disk, keyed by everything that they were computed from."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

import calibnet
from calibnet.recordings.recording import Frame, Recording
from calibnet.storage import write_files

ESTIMATOR_PACKAGES = (
    "geometry", "motion", "matching", "adjustment", "preprocessing", "estimation", "validation",
    "calibration", "thresholds.py",
)  # fmt: skip
"""The source that a calibration depends on, apart from the readers."""


def compute_digest(*values: object) -> str:
    """Hash tensors and files by content, containers and dataclasses by item, the rest by repr."""
    hasher = hashlib.sha256()
    _update_hash(hasher, values)
    return hasher.hexdigest()[:32]


def compute_source_digest(*packages: str) -> str:
    """Hash these packages and modules of calibnet, so that changed code invalidates the cache."""
    paths = [Path(calibnet.__file__).parent / name for name in packages]
    return compute_digest([sorted(path.rglob("*.py")) if path.is_dir() else path for path in paths])


def load_or_compute(
    directory: Path, key: str, compute: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Return a cache entry. A missing or damaged one is computed and stored."""
    path = directory / key[:2] / f"{key}.safetensors"
    try:
        return load(path.read_bytes())
    except OSError, SafetensorError:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in compute().items()}
        write_files({path: save(tensors)})
        return tensors


def log_reads(recording: Recording) -> tuple[Recording, dict[tuple[int, str], str]]:
    """Return an equal recording, and a log that receives the digest of each scan or image read."""
    log: dict[tuple[int, str], str] = {}

    def read_and_log(key: tuple[int, str], read: Callable[[], Any]) -> Any:
        value = read()
        log[key] = compute_digest(value)
        return value

    def wrap_frame(index: int, frame: Frame) -> Frame:
        images: dict[str, Callable[[], Tensor]] = {
            name: partial(read_and_log, (index, f"image {name}"), read)
            for name, read in frame.images.items()
        }
        return replace(
            frame, scan=partial(read_and_log, (index, "scan"), frame.scan), images=images
        )

    frames = [wrap_frame(index, frame) for index, frame in enumerate(recording.frames)]
    return replace(recording, frames=frames), log


def _update_hash(hasher: Any, value: object) -> None:
    if isinstance(value, Tensor):
        hasher.update(f"{value.shape}{value.dtype}".encode())
        if value.ndim == 3 and value.stride(0) == 1:  # an image, which is stored channels last
            value = value.permute(1, 2, 0)
            hasher.update(b"channels last")
        hasher.update(value.contiguous().numpy().tobytes())
    elif isinstance(value, bytes):
        hasher.update(hashlib.sha256(value).digest())
    elif isinstance(value, Path):
        with value.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    elif is_dataclass(value):
        items = [getattr(value, field.name) for field in fields(value)]
        _update_hash(hasher, [type(value).__name__, *items])
    elif isinstance(value, Mapping):
        _update_hash(hasher, list(value.items()))
    elif isinstance(value, list | tuple):
        hasher.update(f"{len(value)} items".encode())
        for item in value:
            _update_hash(hasher, item)
    else:
        hasher.update(repr(value).encode() + b"\0")
