"""CMRNext's crops, made as its authors make them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import kornia
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.errors import InputError
from calibnet.evaluation.perturbations import sample_starts
from calibnet.geometry import poses
from calibnet.geometry.lenses import Pinhole
from calibnet.matching.cmrnext import inputs
from calibnet.training.data.augmentation import jitter_colors
from calibnet.training.data.examples import Example
from calibnet.training.data.samples import Crops

_MIN_FLOW_PX, _MAX_FLOW_PX = 0.5, 1000.0
_MIN_POINT_COUNT = 32
_BORDER = 10.0


@dataclass(frozen=True)
class FlowCropSettings:
    width: int = 960
    height: int = 320
    translation_m: float = 0.05
    """Largest error of the LiDAR view along each axis."""
    rotation_deg: float = 0.2
    """Largest error of the LiDAR view about each axis."""
    colour: float = 0.2
    """Largest relative change of brightness, contrast and saturation."""
    roll_deg: float = 5.0
    """Largest rotation of the image about the principal point. Half are also mirrored."""
    halved_from_px: int = 1920
    """Images of this width or more are halved."""
    points: int = 1024
    """Matches that each crop gives to the pose loss."""

    @property
    def example_limits(self) -> tuple[float, float]:
        return math.inf, _BORDER

    def sample_crops(self, examples: Sequence[Example], rng: np.random.Generator) -> Crops | None:
        crops = [crop for example in examples if (crop := self._extract_crop(example, rng))]
        return Crops.join(list(islice(cycle(crops), len(examples)))) if crops else None

    def _extract_crop(self, example: Example, rng: np.random.Generator) -> Crops | None:
        if not isinstance(example.lens, Pinhole):
            raise InputError("CMRNext trains only on undistorted images; rectify them first")
        image = jitter_colors(example.image[None] / 255, self.colour, rng)[0]
        roll_rad = math.radians(rng.uniform(-self.roll_deg, self.roll_deg))
        image, lens, warped_from_true, unwarp = _warp_image(image, example.lens, roll_rad, rng)

        seed = (1, int(rng.integers(2**32)))
        identity = torch.eye(4, dtype=torch.float64)
        [guess] = sample_starts(identity, 1, self.translation_m, self.rotation_deg, seed)
        depth = inputs.render_depth_image(_rotate(warped_from_true, example.points), lens, guess)
        flow, is_valid = inputs.compute_target_flow(depth, lens, poses.inverse(guess))
        sources, points = inputs.back_project_depth(depth, lens)
        u, v = sources.T
        targets, is_usable = sources + flow[:, v, u].T, is_valid[v, u]

        factor = 2 if lens.width >= self.halved_from_px else 1
        maps = _stack_maps(image, depth, flow, is_valid, halve=factor == 2)
        height, width = maps.shape[1:]
        left = int(rng.integers(max(width - self.width, 0) + 1))
        top = int(rng.integers(max(height - self.height, 0) + 1))
        maps = F.pad(maps, (-left, left + self.width - width, -top, top + self.height - height))
        origin = factor * torch.tensor([left, top]) + (factor - 1) / 2
        sources, targets = (sources - origin) / factor, (targets - origin) / factor
        crop_lens = replace(lens, width=self.width, height=self.height)
        is_usable &= crop_lens.contains(sources) & crop_lens.contains(targets)
        if is_usable.sum() < _MIN_POINT_COUNT:
            return None

        rows = torch.from_numpy(rng.choice(is_usable.nonzero()[:, 0].numpy(), self.points))
        points = _rotate(warped_from_true.T, poses.transform(poses.inverse(guess), points[rows]))
        warped_from_crop = torch.tensor([[factor, 0, origin[0]], [0, factor, origin[1]], [0, 0, 1]])
        return Crops(
            image=maps[None, :3],
            lidar=maps[None, 3:4],
            sources=sources[None, rows],
            targets=targets[None, rows],
            points=points[None],
            uncrop=(unwarp[:2] @ warped_from_crop.double()).float()[None],
            flow=maps[None, 4:],
        )


def _rotate(rotation: Tensor, points: Tensor) -> Tensor:
    return (points.double() @ rotation.T).float()


def _stack_maps(
    image: Tensor, depth: Tensor, flow: Tensor, is_valid: Tensor, halve: bool
) -> Tensor:
    """Return (7, H, W): the image, the depth, the target flow, and where that is valid."""
    flow = torch.where(flow.abs() < _MIN_FLOW_PX, 0, flow)
    mask = (is_valid & (flow.norm(dim=0) < _MAX_FLOW_PX))[None].float()
    depth = depth[None]
    if halve:
        depth, flow, mask = (
            inputs.halve_resolution(depth),
            inputs.halve_resolution(flow) / 2,
            inputs.halve_resolution(mask),
        )
        image = image[:, : 2 * depth.shape[1] : 2, : 2 * depth.shape[2] : 2]
    return torch.cat([image, depth, flow, mask])


def _warp_image(
    image: Tensor, lens: Pinhole, roll_rad: float, rng: np.random.Generator
) -> tuple[Tensor, Pinhole, Tensor, Tensor]:
    """Rotate the image, and mirror it with probability 0.5.

    Returns the image, its lens, the 3 × 3 map of points into its frame, and that of its pixels
    back to the original's. Both maps are float64.
    """
    sign = -1.0 if rng.random() < 0.5 else 1.0
    rotation = poses.rotation_from_vector(torch.tensor([0, 0, roll_rad], dtype=torch.float64))
    warped_from_true = rotation * torch.tensor([sign, 1, 1])
    warped_lens = replace(lens, cx=lens.width - 1 - lens.cx) if sign < 0 else lens
    warp = (
        _build_camera_matrix(warped_lens) @ warped_from_true @ _build_camera_matrix(lens).inverse()
    )
    size = lens.height, lens.width
    image = kornia.geometry.warp_affine(image[None], warp[None, :2].float(), size)[0]
    return image, warped_lens, warped_from_true, warp.inverse()


def _build_camera_matrix(lens: Pinhole) -> Tensor:
    rows = [[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]]
    return torch.tensor(rows, dtype=torch.float64)
