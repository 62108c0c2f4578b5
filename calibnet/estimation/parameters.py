"""The parameters of a camera's sensor model besides its pose, each defined by its Jacobian."""

import math
from collections.abc import Collection, Mapping
from enum import StrEnum, auto

import torch
from torch import Tensor

from calibnet.adjustment.sensor_model import compute_focal_scale_jacobian
from calibnet.geometry.distorted_lenses import add_distortion_model
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import Camera
from calibnet.settings import Settings


class Parameter(StrEnum):
    """The names of the blocks that a camera's fit may solve for."""

    TIME_OFFSET = auto()
    """In seconds."""
    READOUT_TIME = auto()
    """In seconds, from the first row's exposure to the last's."""
    FOCAL_SCALE = auto()
    """The logarithm of a factor on both focal lengths."""
    K1 = auto()
    K2 = auto()
    """The first two coefficients of the radial distortion."""
    CX = auto()
    CY = auto()
    """The principal point, in units of the image's longer side."""


RADIAL_PARAMETERS = (Parameter.K1, Parameter.K2)
LENS_PARAMETERS = (Parameter.FOCAL_SCALE, *RADIAL_PARAMETERS, Parameter.CX, Parameter.CY)
COMMON_ERRORS = frozenset([Parameter.FOCAL_SCALE, Parameter.K1, Parameter.READOUT_TIME])
"""Those that are often wrong together. One of them can partly stand in for another."""


def list_estimable_parameters(camera: Camera, settings: Settings) -> tuple[Parameter, ...]:
    """Return those, besides the time offset, whose stated value a calibration may replace."""
    if camera.fixed:  # its pose holds only with the stated model
        return ()
    return (Parameter.READOUT_TIME, *(LENS_PARAMETERS if settings.intrinsics == "auto" else ()))


def extend_lens(lens: Lens, parameters: Collection[Parameter]) -> Lens:
    """Return an equal lens whose model has these parameters."""
    has_radial = any(parameter in parameters for parameter in RADIAL_PARAMETERS)
    return add_distortion_model(lens) if has_radial else lens


def compute_lens_jacobian(lens: Lens, parameter: Parameter) -> Tensor:
    """Return the (P, 1) derivative of `lens.parameters`. The lens must have the parameter."""
    if parameter is Parameter.FOCAL_SCALE:
        return compute_focal_scale_jacobian(lens)
    jacobian = torch.zeros(len(lens.parameters), 1, dtype=torch.float64)
    if parameter in RADIAL_PARAMETERS:
        jacobian[add_distortion_model(lens).k1_index + RADIAL_PARAMETERS.index(parameter)] = 1
    else:
        jacobian[2 if parameter is Parameter.CX else 3] = max(lens.width, lens.height)
    return jacobian


def change_lens(lens: Lens, changes: Mapping[Parameter, float]) -> Lens:
    """Apply changes of `LENS_PARAMETERS`, and ignore the others."""
    changes = {
        parameter: changes[parameter] for parameter in LENS_PARAMETERS if parameter in changes
    }
    if not changes:
        return lens
    lens = extend_lens(lens, changes)
    values = lens.parameters
    for parameter, change in changes.items():
        step = math.expm1(change) if parameter is Parameter.FOCAL_SCALE else change
        values = values + step * compute_lens_jacobian(lens, parameter)[:, 0]
    return lens.with_values(values.tolist())


def measure_lens_changes(stated: Lens, lens: Lens) -> dict[Parameter, float]:
    """The inverse of `change_lens`."""
    stated, lens = add_distortion_model(stated), add_distortion_model(lens)
    difference, changes = lens.parameters - stated.parameters, {}
    for parameter in LENS_PARAMETERS:
        direction = compute_lens_jacobian(stated, parameter)[:, 0]
        changes[parameter] = float(difference @ direction / (direction @ direction))
    return changes | {Parameter.FOCAL_SCALE: math.log(lens.fx / stated.fx)}
