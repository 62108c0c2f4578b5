"""The figures that the paper reports (arXiv 2605.31576). None was measured with calibnet."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Published:
    source: str
    cameras: tuple[str, ...]
    rows: Mapping[str, tuple[str, ...]]
    """By method, a cell for each of `cameras`."""


PUBLISHED = {
    "kitti": Published(
        "KITTI odometry 00, CMRNext, 100 frames",
        ("primary", "secondary"),
        {
            "per-frame matcher": ("1.89 / 0.08", "7.07 / 0.23"),
            "Stage 1": ("2.63 / 0.187", "6.23 / 0.137"),
            "all terms": ("0.89 / 0.038", "4.97 / 0.030"),
        },
    ),
    "walkley": Published(
        "Walkley, CMRNext, 100 frames, cm only",
        ("primary", "secondary", "between"),
        {
            "Stage 1": ("87.2", "108.6", "87.0"),
            "reprojection only": ("25.7", "3.57", "23.9"),
            "priors only": ("75.6", "93.2", "76.5"),
            "all terms": ("22.6", "3.14", "21.0"),
        },
    ),
}
