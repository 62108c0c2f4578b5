"""File names, numbers and warnings, as all exports write them."""

import re
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from calibnet.geometry.rig import Rig
from calibnet.output.tables import label_lidar

Files = dict[str, str]
"""Text by file name."""


def list_unconfirmed_sensors(rig: Rig) -> dict[str, str]:
    """Return the verdicts that are stated and not `good`, by camera name or LiDAR label."""
    verdicts = {name: camera.verdict for name, camera in rig.cameras.items()}
    for name, lidar in rig.lidars.items():
        verdicts[label_lidar(name)] = lidar.verdict if lidar.calibrated else "failed"
    return {name: verdict for name, verdict in verdicts.items() if verdict and verdict != "good"}


def format_warning(rig: Rig, template: str) -> str:
    """Return comments on unconfirmed sensors and on new lenses. Names cannot end a comment."""
    verdicts = list_unconfirmed_sensors(rig).items()
    entries_by_title = {
        "NOT CONFIRMED by a calibration": [
            f"{make_identifier(name)} ({verdict})"
            for name, verdict in verdicts
            if verdict != "failed"
        ],
        "NOT CALIBRATED, and left as it was": [
            make_identifier(name) for name, verdict in verdicts if verdict == "failed"
        ],
        "NEW INTRINSICS, without which the pose is wrong": [
            make_identifier(name) for name, camera in rig.cameras.items() if camera.replaced_lens
        ],
    }
    return "".join(
        template.format(f"{title}: {', '.join(entries)}")
        for title, entries in entries_by_title.items()
        if entries
    )


def make_identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)[:100]


def make_file_stems(names: Collection[str]) -> dict[str, str]:
    """Return file names by sensor that stay in the directory, and differ on any file system."""
    stems = {name: re.sub(r"[^\w-]", "_", name)[:100] or "camera" for name in names}
    if len({stem.casefold() for stem in stems.values()}) == len(stems):
        return stems
    return {name: f"{index}_{stem}" for index, (name, stem) in enumerate(stems.items())}


def format_numbers(numbers: ArrayLike) -> str:
    return " ".join(f"{value + 0:.12g}" for value in np.asarray(numbers).round(12).ravel())
