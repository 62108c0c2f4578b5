"""Checks of the layer's input, so that a wrong shape is named and does not broadcast."""

from collections.abc import Sequence

from torch import Tensor

from calibnet.adjustment.blocks import ParameterBlock
from calibnet.adjustment.sensor_model import CameraObservations
from calibnet.errors import InputError
from calibnet.geometry.matches import Matches

_ROW_SHAPES = {
    "pixels": (2,),
    "confidence": (),
    "frame": (),
    "information": (2, 2),
    "velocities": (3,),
}


def validate_shapes(
    blocks: Sequence[ParameterBlock], cameras: Sequence[CameraObservations]
) -> None:
    if not cameras:
        raise InputError("give at least one camera")
    for block in blocks:
        name = f"the block {block.name}"
        if not (isinstance(block.value, Tensor) and block.value.ndim == 1):
            _validate_shape(block.value, (4, 4), f"{name}, unless it is a (D,) vector,")
        if block.prior:
            _validate_shape(block.prior.mean, block.value.shape, f"the prior mean of {name}")
            shape = block.dof, block.dof
            _validate_shape(block.prior.information, shape, f"the prior information of {name}")
    dofs = {block.name: block.dof for block in blocks}
    for index, camera in enumerate(cameras):
        owner = f"camera {index}"
        validate_matches(camera.matches, owner)
        if camera.matches.points.device != cameras[0].matches.points.device:
            raise InputError(f"the matches of {owner} are on another device than those of camera 0")
        for name in ("fx", "fy", "cx", "cy"):
            if isinstance(value := getattr(camera.lens, name), Tensor):
                _validate_shape(value, (), f"{owner}: lens.{name}")
        # A block that was not given is reported by the solver's layout.
        for name in camera.point_jacobians.keys() & dofs:
            expected = len(camera.matches), 3, dofs[name]
            label = f"{owner}: point_jacobians[{name!r}]"
            _validate_shape(camera.point_jacobians[name], expected, label)
        for name in camera.lens_jacobians.keys() & dofs:
            shape = len(camera.lens.parameters), dofs[name]
            _validate_shape(
                camera.lens_jacobians[name], shape, f"{owner}: lens_jacobians[{name!r}]"
            )


def validate_matches(matches: Matches, owner: str) -> None:
    """`owner` names their source in the error."""
    if not isinstance(matches, Matches):
        raise InputError(f"{owner}: give a calibnet.Matches, not a {type(matches).__name__}")
    points = matches.points
    if not (isinstance(points, Tensor) and points.ndim == 2 and points.shape[1] == 3):
        raise InputError(
            f"{owner}: points must be a tensor of shape (N, 3), not {_describe(points)}"
        )
    for name, row_shape in _ROW_SHAPES.items():
        column = getattr(matches, name)
        if column is not None or name not in ("information", "velocities"):
            _validate_shape(column, (len(points), *row_shape), f"{owner}: {name}")


def _validate_shape(value: object, expected: Sequence[int], name: str) -> None:
    if not (isinstance(value, Tensor) and value.shape == expected):
        raise InputError(
            f"{name} must be a tensor of shape {tuple(expected)}, not {_describe(value)}"
        )


def _describe(value: object) -> str:
    return str(tuple(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
