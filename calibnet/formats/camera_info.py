"""ROS's CameraInfo: which lens applies to raw, rectified, binned and cropped images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.errors import RigError
from calibnet.formats.checks import (
    MAX_OFFSET_M,
    build_lens,
    build_pose,
    validate_scale,
)
from calibnet.geometry.lenses import Lens
from calibnet.geometry.sensor_window import SensorWindow

_MODELS = {
    "": "pinhole",
    "none": "pinhole",
    "plumb_bob": "pinhole",
    "rational_polynomial": "pinhole",
    "radtan": "pinhole",
    "equidistant": "fisheye",
    "equi": "fisheye",
    "fisheye": "fisheye",
    "kannala_brandt": "fisheye",
}
_MAX_SKEW_PX = 1.0
_MAX_EQUIVALENT_SHIFT_PX = 0.25
"""Two lenses whose pixels differ by less than this are the same for a calibration."""


def parse_model_name(name: str) -> str:
    """Return the rig file's name for a distortion model of ROS, Foxglove or Kalibr."""
    if name.lower() not in _MODELS:
        raise RigError(
            f"the lens model {name} is not supported; calibrate the camera as plumb_bob, "
            "rational_polynomial or equidistant"
        )
    return _MODELS[name.lower()]


def parse_camera_matrix(matrix: Sequence[float]) -> list[float]:
    """Return fx, fy, cx, cy from a row-major K."""
    fx, skew, cx, lower_left, fy, cy, *last_row = map(float, matrix)
    if lower_left or last_row != [0, 0, 1]:
        raise RigError("the camera matrix must end in 0, 0, 1; is it transposed, or not filled in?")
    if abs(skew * cy) > _MAX_SKEW_PX * abs(fy):
        raise RigError(f"a skew of {skew:g} is not supported; calibrate the camera without skew")
    return [fx, fy, cx, cy]


def describe_lens_option(is_rectified: bool) -> str:
    return "the rectified lens (P)" if is_rectified else "the raw lens (K and D)"


def are_lenses_equivalent(first: Lens, second: Lens) -> bool:
    """Return whether both lenses put each ray at the same pixel."""
    if (first.width, first.height) != (second.width, second.height):
        return False
    fractions = torch.linspace(0.05, 0.95, 7, dtype=torch.float64)
    pixels = torch.cartesian_prod(fractions * first.width, fractions * first.height)
    rays = first.unproject(pixels)
    is_valid = rays.isfinite().all(1)
    shifts_px = (second.project(rays[is_valid])[0] - pixels[is_valid]).norm(dim=1)
    return bool((shifts_px < _MAX_EQUIVALENT_SHIFT_PX).all())


def drop_identity(pose: Tensor) -> Tensor | None:
    """Return None in place of the identity, which the rig file omits."""
    return None if torch.allclose(pose, torch.eye(4, dtype=pose.dtype), atol=1e-9) else pose


@dataclass(frozen=True)
class CameraInfo:
    """The matrices are row-major, and empty or all zeros where they are not given."""

    width: int
    height: int
    distortion_model: str = ""
    distortion: tuple[float, ...] = ()
    camera_matrix: tuple[float, ...] = ()
    rectification: tuple[float, ...] = ()
    projection: tuple[float, ...] = ()
    window: SensorWindow | None = None
    """None if the driver delivers the whole unbinned sensor."""
    frame_id: str = ""

    @property
    def model(self) -> str:
        return parse_model_name(self.distortion_model)

    def has_lens(self, rectified: bool) -> bool:
        """ROS marks an uncalibrated camera by a focal length of 0."""
        return any((self.projection if rectified else self.camera_matrix)[:1])

    def build_lens(self, rectified: bool) -> Lens:
        """Return the lens of the delivered images: from P if `rectified`, else from K and D."""
        if not self.has_lens(rectified):
            raise RigError("its fx is 0, so the camera is uncalibrated; calibrate its lens")
        if rectified:
            matrix = self._get_projection()[:, :3].flatten().tolist()
            model, distortion = "pinhole", tuple[float, ...]()
        else:
            matrix, model, distortion = list(self.camera_matrix), self.model, self.distortion
            if len(matrix) != 9:
                raise RigError(f"its K has {len(matrix)} numbers; give all 9")
            if model == "fisheye" and not any(distortion[4:]):
                distortion = distortion[:4]
        try:
            intrinsics = parse_camera_matrix(matrix)
            lens = build_lens(self.width, self.height, intrinsics, model, distortion)
            validate_scale(lens)
        except RigError as error:
            if self.window:
                raise RigError(
                    f"it states {self.window.describe()}, so its matrices must be for the whole "
                    f"unbinned sensor, but {error}"
                ) from error
            raise
        return self.window.apply(lens) if self.window else lens

    def compute_rectifying_rotation(self) -> Tensor:
        """Return R, as a (4, 4) transform from the raw camera's axes to the rectified camera's."""
        pose = torch.eye(4, dtype=torch.float64)
        if len(self.rectification) == 9 and any(self.rectification):
            pose[:3, :3] = pose.new_tensor(self.rectification).view(3, 3)
        return build_pose(pose)

    def compute_baseline(self) -> Tensor:
        """Return the (4, 4) shift in P's last column, from a stereo pair's first camera to this.

        It is the identity if P is not valid, which raw images do not need.
        """
        pose = torch.eye(4, dtype=torch.float64)
        if len(self.projection) == 12 and any(self.projection[3::4]):
            projection = self._get_projection()
            shift_m = torch.linalg.solve_ex(projection[:, :3], projection[:, 3]).result
            if shift_m.norm() < MAX_OFFSET_M:
                pose[:3, 3] = shift_m
        return pose

    def _get_projection(self) -> Tensor:
        if len(self.projection) != 12:
            raise RigError(f"its P has {len(self.projection)} numbers; give all 12")
        return torch.tensor(self.projection, dtype=torch.float64).view(3, 4)
