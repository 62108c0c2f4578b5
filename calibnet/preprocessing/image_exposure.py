"""Messages about images that hold too little to match: blank, dark or overexposed ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from calibnet.recordings.recording import sample_evenly

_FRAME_COUNT = 7
_SAMPLE_COUNT_PER_SIDE = 96
_MIN_GREY_RANGE = 3.0
"""Between the 1st and the 99th percentile. An image with a smaller range is blank."""
_MIN_MEDIAN_GREY = 25.0
"""A tenth of full scale. Automatic exposure gives over twice as much in daylight."""
_SATURATED_GREY, _MAX_SATURATED_RATIO = 250.0, 0.8


def describe_blank_images(images: Sequence[Tensor]) -> str | None:
    """Return a message if most images have a single grey level."""
    grey = _sample_grey_levels(images, margin_ratio=0.0)
    if (grey.quantile(0.99, 1) - grey.quantile(0.01, 1)).median() >= _MIN_GREY_RANGE:
        return None
    return (
        f"its images are blank, at grey level {grey.median():.0f} of 255; "
        "check the lens cap, the exposure and the choice of the image topic"
    )


def describe_darkness(images: Sequence[Tensor]) -> str | None:
    """Return a message if most images are dark."""
    if (median := _sample_grey_levels(images).median(1).values.median()) >= _MIN_MEDIAN_GREY:
        return None
    return (
        f"its images are dark, with a median grey level of {median:.0f} of 255, below "
        f"{_MIN_MEDIAN_GREY:.0f}; record in daylight or a lit room, or raise the exposure"
    )


def describe_overexposure(images: Sequence[Tensor]) -> str | None:
    """Return a message if most images are nearly all saturated."""
    ratio = (_sample_grey_levels(images) >= _SATURATED_GREY).float().mean(1).median()
    if ratio <= _MAX_SATURATED_RATIO:
        return None
    return f"its images are overexposed, with {ratio:.0%} of the pixels white; lower the exposure"


def _sample_grey_levels(images: Sequence[Tensor], margin_ratio: float = 0.2) -> Tensor:
    """Return (frames, samples) from a grid. The margin excludes a fisheye's black corners."""
    fractions = torch.linspace(margin_ratio, 1 - margin_ratio, _SAMPLE_COUNT_PER_SIDE)
    samples = []
    for image in sample_evenly(images, _FRAME_COUNT):
        rows, columns = ((fractions * (side - 1)).long() for side in image.shape[1:])
        samples.append(image[:, rows[:, None], columns].float().mean(0).flatten())
    return torch.stack(samples)
