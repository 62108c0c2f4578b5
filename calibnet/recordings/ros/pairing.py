"""Pairing images with scans by their header stamps."""

import numpy as np
from numpy.typing import NDArray

from calibnet.errors import RecordingError
from calibnet.recordings.nearest_stamps import find_nearest, pair_stamps
from calibnet.recordings.ros.indexing import TopicIndex

_MAX_LATENCY_DIFFERENCE_S = 2.0
"""No sensor's messages take this much longer than another's to reach the recorder."""


def pair_images(scans: TopicIndex, images: TopicIndex, time_offset_s: float) -> NDArray[np.intp]:
    """Return for each scan the index of the image that is its mutual nearest neighbour, or -1."""
    for index in (scans, images):
        if len(index.stamps_s) > 1 and index.stamps_s[0] == index.stamps_s[-1]:
            raise RecordingError(
                f"all messages on {index.topic} have the stamp {index.stamps_s[0]:g}; "
                "have the driver fill in header.stamp"
            )
    exposures_s = images.stamps_s + time_offset_s
    image_indices = pair_stamps(scans.stamps_s, exposures_s)

    clock_gap_s = measure_latency_s(scans) - measure_latency_s(images) + time_offset_s
    if abs(clock_gap_s) <= _MAX_LATENCY_DIFFERENCE_S:
        if (image_indices >= 0).any():
            return image_indices
        lags_s = exposures_s[find_nearest(exposures_s, scans.stamps_s)] - scans.stamps_s
        clock_gap_s = float(np.median(lags_s))
    raise RecordingError(
        f"the stamps on {images.topic} are {clock_gap_s:+.3f} s from those on {scans.topic}, so "
        "their clocks are unrelated; synchronise the sensors, or give the camera's time_offset_s "
        f"(about {time_offset_s - clock_gap_s:.3f}) in a rig file"
    )


def measure_latency_s(index: TopicIndex) -> float:
    """Return the median time from a message's stamp to its arrival at the recorder."""
    return float(np.median(index.log_times_s - index.stamps_s))
