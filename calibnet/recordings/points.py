"""From a cloud's named columns, in any vendor's spelling, to a scan."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import DamagedFrameError, RecordingError
from calibnet.recordings.recording import Scan

MAX_RANGE_M = 10_000.0
_MAX_MEDIAN_RANGE_M = 1000.0
_INTENSITY_FIELDS = ("intensity", "reflectivity", "reflectance", "remission", "signal", "i")
_TIME_FIELDS = (
    "t",
    "time",
    "timestamp",
    "times",
    "timestamps",
    "offsettime",
    "timeoffset",
    "gpstime",
)
_MAX_SWEEP_S = 0.6
"""A scan's times are in the largest of s, ms, µs and ns in which they span less than this."""
_MIN_SWEEP_S = 0.005
"""Some drivers count from the start of each packet, which says nothing about the scan."""
_MAX_STAMP_DISTANCE_S = 1.0

Columns = Mapping[str, NDArray[Any]]


def build_scan(columns: Columns, name: str, stamp_s: float | None = None) -> Scan:
    """Return the scan without the NaN and zero points that mark missing returns."""
    columns = {_normalize_field_name(key): column for key, column in columns.items()}
    if not {"x", "y", "z"} <= columns.keys():
        raise DamagedFrameError(f"{name} has no x, y and z fields; save it with them")
    with np.errstate(all="ignore"):
        points = np.stack([columns[axis] for axis in "xyz"], 1, dtype=np.float32)
        l1_norms = np.abs(points) @ np.ones(3, np.float32)
    is_valid = np.isfinite(l1_norms) & (l1_norms > 0)
    if is_valid.any() and np.median(l1_norms[is_valid][::7]) > _MAX_MEDIAN_RANGE_M:
        raise RecordingError(
            f"most points of {name} are over {_MAX_MEDIAN_RANGE_M:g} away; "
            "give scans in metres and in the sensor's or the vehicle's frame"
        )
    is_valid &= l1_norms < MAX_RANGE_M

    intensities = [
        np.nan_to_num(columns[key][is_valid].astype(np.float32))
        for key in _INTENSITY_FIELDS
        if key in columns
    ]
    # Drivers fill fields that they do not have with a constant, so those go last.
    intensities.sort(key=lambda values: bool((values == values[:1]).all()))
    time_columns = (columns[key][is_valid] for key in _TIME_FIELDS if key in columns)
    candidate_times_s = (_convert_times(column, stamp_s) for column in time_columns)
    return Scan(
        points=torch.from_numpy(points[is_valid]),
        intensity=torch.from_numpy(intensities[0]) if intensities else None,
        times_s=next((times_s for times_s in candidate_times_s if times_s is not None), None),
    )


def _normalize_field_name(name: str) -> str:
    return name.lower().removeprefix("scalar_").replace("_", "")


def _convert_times(values: NDArray[Any], stamp_s: float | None) -> Tensor | None:
    """Return seconds relative to the stamp, or None if the column holds no usable times."""
    if not len(values) or not np.isfinite(values).all():
        return None
    start = values.min()
    if values.dtype.kind == "u":  # subtract first, since 64-bit counts exceed a float's precision
        elapsed = (values - start).astype(np.float64)
    else:
        elapsed = values.astype(np.float64) - float(start)
    span = elapsed.max()
    unit_s = next((unit for unit in (1, 1e-3, 1e-6, 1e-9) if unit * span < _MAX_SWEEP_S), None)
    is_too_coarse = values.dtype.kind == "f" and np.spacing(np.abs(start)) * 20 > span
    if unit_s is None or is_too_coarse or unit_s * span < _MIN_SWEEP_S:
        return None
    start_s = unit_s * float(start)
    if abs(start_s) > _MAX_STAMP_DISTANCE_S:  # absolute, on the stamp's clock or the sensor's own
        if stamp_s is not None and abs(start_s - stamp_s) < _MAX_STAMP_DISTANCE_S:
            start_s -= stamp_s
        else:
            start_s = 0.0
    return torch.from_numpy((start_s + unit_s * elapsed).astype(np.float32))
