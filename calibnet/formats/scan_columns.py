"""The rig file's `lidar_columns`: the record layout of headerless scans."""

from collections.abc import Sequence

import numpy as np

from calibnet.errors import RigError

_TYPES = (
    "float32",
    "float64",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def parse_columns(columns: Sequence[str]) -> np.dtype[np.void]:
    """Return the packed little-endian record for columns given as `name` or `name:type`."""
    fields = {}
    for index, column in enumerate(columns):
        name, _, type_name = (part.strip().lower() for part in column.partition(":"))
        if type_name and type_name not in _TYPES:
            raise RigError(f"lidar_columns: the type of {name} must be one of {', '.join(_TYPES)}")
        if name in ("", "_"):
            name = f"unused{index}"
        if name in fields:
            raise RigError(f"lidar_columns has {name} twice; name columns that do not matter `_`")
        fields[name] = np.dtype(type_name or "float32").newbyteorder("<")
    if not {"x", "y", "z"} <= fields.keys():
        raise RigError("lidar_columns must include x, y and z, as in [x, y, z, intensity, ring]")
    return np.dtype(list(fields.items()))
