"""Headerless `.bin` scans, whose layout is stated, evident from the numbers, or refused."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from calibnet.formats.scan_columns import parse_columns
from calibnet.recordings.points import Columns

_WIDTHS = range(3, 17)
_SAMPLE_SIZE = 6000
_MIN_CONTRAST_SIGMAS = 4.0
_MIN_RELATIVE_CONTRAST = 0.6
"""A multiple of the true width can score higher, since neighbouring beams alternate."""
_MAX_RING_COUNT = 1024


class UnknownLayoutError(ValueError):
    """The scan's columns cannot be told from its numbers."""


def read_bin(path: Path, stated_columns: Sequence[str] | None) -> Columns:
    if stated_columns:
        record_type = parse_columns(stated_columns)
        if path.stat().st_size % record_type.itemsize:
            raise UnknownLayoutError(f"its size is no multiple of {record_type.itemsize} bytes")
        records = np.fromfile(path, record_type)
        return {name: records[name] for name in record_type.names or ()}
    if path.stat().st_size % 4:
        raise UnknownLayoutError("it is cut short, or does not hold float32 values")
    values = np.fromfile(path, "<f4")
    with np.errstate(invalid="ignore"):  # other types, read as float32, include signalling NaNs
        columns = values.reshape(-1, _detect_width(values)).T
    return dict(zip(("x", "y", "z", "intensity"), columns, strict=False))


def _detect_width(values: NDArray[np.float32]) -> int:
    """Return 3 for x, y, z; 4 with an intensity (KITTI); or 5 with a ring index too (nuScenes)."""
    if not values[:_SAMPLE_SIZE].any() and not values.any() and len(values) % 4 == 0:
        return 4
    width = _estimate_period(values)
    if width in (5, None) and len(values) % 5 == 0:
        rings = values[4::5]
        if ((rings == rings.round()) & (rings >= 0) & (rings < _MAX_RING_COUNT)).all():
            return 5
    # Columns of any wider layout differ visibly. Only x, y and z alone can all look alike.
    if width is None and len(values) % 3:
        width = 4
    if width is None:
        raise UnknownLayoutError("its values show no columns")
    if len(values) % width:
        raise UnknownLayoutError(f"it is cut short, or does not have {width} float32 a point")
    if width == 4 and min(np.mean(values[3::4] < 0), np.mean(values[3::4] > 0)) > 0.05:
        raise UnknownLayoutError("its fourth column has both signs, so it is not an intensity")
    if width > 4:
        raise UnknownLayoutError(f"it seems to have {width} float32 a point")
    return width


def _estimate_period(values: NDArray[np.float32]) -> int | None:
    """Return the shortest lag at which values are clearly most alike, or None if there is none.

    Values of one column are closer to each other than to those of other columns, whatever the
    order of the points. Ranks make the test independent of units.
    """
    # Centre the sample on real returns, since missing ones are zeros or NaN.
    stride = len(values) // _SAMPLE_SIZE | 1
    probes = values[::stride]
    present = stride * np.flatnonzero(np.isfinite(probes) & (probes != 0))
    if len(present) < 4 * _WIDTHS[-1]:
        return None
    start = max(int(present[len(present) // 2]) - _SAMPLE_SIZE // 2, 0)
    sample = values[start : start + _SAMPLE_SIZE]
    _, inverse, counts = np.unique(sample, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[inverse] / len(sample)
    distances = np.array([np.abs(ranks[lag:] - ranks[:-lag]).mean() for lag in _WIDTHS])
    contrasts = np.median(distances) - distances
    noise = ranks.std() / np.sqrt(len(sample))
    if contrasts.max() < _MIN_CONTRAST_SIGMAS * noise:
        return None
    best_lag = _WIDTHS[contrasts.argmax()]
    is_clear = contrasts >= _MIN_RELATIVE_CONTRAST * contrasts.max()
    return next(
        lag for lag, clear in zip(_WIDTHS, is_clear, strict=True) if clear and best_lag % lag == 0
    )
