"""`MATCHES.npz`: anyone's matches, a row each."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from calibnet.errors import RecordingError
from calibnet.geometry.matches import Matches
from calibnet.geometry.rig import Rig
from calibnet.recordings.files import prefix_errors

MAX_UNPACKED_BYTES = 4_000_000_000
_SHAPES = {"frame": (), "points": (3,), "pixels": (2,), "confidence": (), "information": (2, 2)}


def read_matches(path: Path, rig: Rig) -> dict[str, Matches]:
    """Return float64 matches by camera. Rows that hold a NaN or an infinity are dropped."""
    with prefix_errors(path):
        arrays = _load_arrays(path)
        if missing := {"camera", *_SHAPES} - {"information", *arrays}:
            raise RecordingError(f"it lacks the array {min(missing)}; see docs/formats.md")
        names = arrays["camera"].astype(str)
        if names.ndim != 1:
            raise RecordingError("camera must hold one name a match")
        for key in _SHAPES.keys() & arrays:
            shape, array = (len(names), *_SHAPES[key]), arrays[key]
            if array.shape != shape or array.dtype.kind not in "biuf":
                raise RecordingError(
                    f"{key} must be numbers of shape {shape}, not {array.dtype} of {array.shape}"
                )
        if unknown := set(np.unique(names).tolist()) - set(rig.cameras):
            raise RecordingError(
                f"camera {min(unknown)!r} is not in the rig, which has {', '.join(rig.cameras)}"
            )
        matches, is_finite = _build_matches(arrays)
    return {name: matches[is_finite & torch.from_numpy(names == name)] for name in rig.cameras}


def _load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked_bytes = sum(member.file_size for member in archive.infolist())
        if unpacked_bytes > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes")
        with np.load(path, allow_pickle=False) as file:
            return {key: np.asarray(file[key]) for key in ("camera", *_SHAPES) if key in file}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise RecordingError(
            f"not a readable .npz file ({error}); write it with numpy.savez, "
            "with camera names as np.array(names, dtype=str)"
        ) from error


def _build_matches(arrays: dict[str, NDArray[Any]]) -> tuple[Matches, torch.Tensor]:
    columns = {k: torch.from_numpy(arrays[k].astype(np.float64)) for k in _SHAPES if k in arrays}
    finite_masks = [column[..., None].isfinite().flatten(1).all(1) for column in columns.values()]
    is_finite = torch.stack(finite_masks).all(0)
    frame, confidence = columns.pop("frame")[is_finite], columns["confidence"][is_finite]
    if (frame != frame.round()).any():
        raise RecordingError("frame must hold whole numbers")
    if ((confidence < 0) | (confidence > 1 + 1e-6)).any():
        raise RecordingError("confidence must be from 0 to 1; scale it")
    if "information" in columns:
        uu, uv, vu, vv = columns["information"][is_finite].flatten(1).T
        tolerance = 1e-5 * (uu + vv)
        is_asymmetric = (uv - vu).abs() > tolerance
        is_indefinite = (uu < 0) | (vv < 0) | (uu * vv - uv * vu < -tolerance * (uu + vv))
        if (is_asymmetric | is_indefinite).any():
            raise RecordingError("information must be symmetric inverse covariances, in px⁻²")
    frame_indices = np.unique(arrays["frame"], return_inverse=True)[1]
    return Matches(frame=torch.from_numpy(frame_indices), **columns), is_finite
