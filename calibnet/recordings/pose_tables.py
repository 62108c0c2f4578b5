"""Poses that a data set stores as quaternions and translations."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import RecordingError
from calibnet.geometry import poses

_MAX_NORM_ERROR = 0.01


def build_quaternion_poses(rows: NDArray[np.floating]) -> Tensor:
    """Return (N, 4, 4) float64 from (N, 7) rows of qw, qx, qy, qz, x, y and z."""
    wxyz, translation = torch.tensor(rows, dtype=torch.float64).split([4, 3], 1)
    is_valid = ((wxyz.norm(dim=1) - 1).abs() < _MAX_NORM_ERROR) & translation.isfinite().all(1)
    if not is_valid.all():
        raise RecordingError(
            f"pose {int((~is_valid).nonzero()[0])} is not a unit quaternion with a finite "
            "translation; give the file as published"
        )
    return poses.rigid(poses.rotation_from_quaternion(wxyz), translation)
