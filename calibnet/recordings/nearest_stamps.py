"""Pairing two sensors' measurements by their stamps."""

import numpy as np
from numpy.typing import NDArray

MAX_LAG_S = 0.25


def pair_stamps(scans_s: NDArray[np.float64], exposures_s: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return for each scan the index of its mutual nearest exposure within `MAX_LAG_S`, or -1.

    Both arrays are ascending and not empty.
    """
    nearest_images = find_nearest(exposures_s, scans_s)
    nearest_scans = find_nearest(scans_s, exposures_s[nearest_images])
    is_mutual = nearest_scans == np.arange(len(scans_s))
    is_near = np.abs(exposures_s[nearest_images] - scans_s) <= MAX_LAG_S
    return np.where(is_mutual & is_near, nearest_images, -1)


def find_nearest(ascending: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.intp]:
    midpoints = ascending[:-1] + np.diff(ascending) / 2
    return np.searchsorted(midpoints, values)
