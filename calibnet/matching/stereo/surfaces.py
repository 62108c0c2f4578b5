"""Dense depth for one camera, from local plane fits to a scan, and image helpers."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.matching.compact import inputs
from calibnet.matching.protocol import View

CELL_PX = 4
GreyImage = NDArray[np.uint8]


@dataclass(frozen=True)
class Surface:
    lens: Lens
    maps: Tensor
    """(2, h, w) per cell: the fitted inverse depth, and its RMS residual. NaN if no points."""
    visible_points: Tensor
    """(N, 3) the scan's points that the camera sees, in the scan's frame."""

    def sample_maps(self, pixels: Tensor) -> Tensor:
        """Return the (N, 2) values of `maps` at (N, 2) pixels."""
        return sample_bilinear(self.maps, (pixels + 0.5) / CELL_PX - 0.5)

    def compute_cell_points(self) -> Tensor:
        """Return the (h, w, 3) camera-frame point at the centre of each cell."""
        rays = _unproject_cells(self.lens, *self.maps.shape[1:])
        return rays / self.maps[0, ..., None].clamp_min(1e-3)


def fit_surface(view: View, lens: Lens, camera_from_scan: Tensor) -> Surface:
    """Fit a plane w = a·u + b·v + c to the inverse depths w around each cell."""
    points = poses.transform(camera_from_scan, view.scan.points)
    visible_rows = inputs.find_visible_points(points, lens).nonzero()[:, 0]
    pixels = lens.project(points[visible_rows])[0].double()
    u, v = pixels.T
    w = 1 / lens.compute_depth(points[visible_rows]).double()
    height, width = -(-lens.height // CELL_PX), -(-lens.width // CELL_PX)
    cell_x, cell_y = convert_to_indices((pixels + 0.5) / CELL_PX, width, height)
    terms = torch.stack([w**0, u, v, w, u * u, u * v, v * v, u * w, v * w, w * w], 1)
    sums = terms.new_zeros(height * width, 10).index_add_(0, cell_y * width + cell_x, terms)
    grid = sums.view(height, width, 10).numpy()
    # The wider kernel spans the gaps between the beams.
    blurred = cv2.GaussianBlur(grid, (9, 9), 1.5) + 0.02 * cv2.GaussianBlur(grid, (17, 17), 3.5)
    moments = torch.from_numpy(blurred).permute(2, 0, 1).contiguous()

    u, v, w, uu, uv, vv, uw, vw, ww = moments[1:] / moments[0]
    uu, uv, vv = uu - u * u + 0.3, uv - u * v, vv - v * v + 0.3
    uw, vw = uw - u * w, vw - v * w
    slope_u, slope_v = torch.stack([vv * uw - uv * vw, uu * vw - uv * uw]) / (uu * vv - uv * uv)
    centre_u, centre_v = _make_cell_centres(height, width).unbind(-1)
    inverse_depth = w + slope_u * (centre_u - u) + slope_v * (centre_v - v)
    residual = (ww - w * w - slope_u * uw - slope_v * vw).clamp_min(0).sqrt()
    maps = torch.stack([inverse_depth, residual]).float()
    return Surface(lens, maps, view.scan.points[visible_rows])


def convert_to_indices(positions: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
    """Truncate (N, 2) positions, and clamp those that rounding put just outside the grid."""
    return positions[:, 0].long().clamp(0, width - 1), positions[:, 1].long().clamp(0, height - 1)


def sample_bilinear(maps: Tensor, pixels: Tensor) -> Tensor:
    """Return (N, C) samples of (C, H, W) maps."""
    grid = (2 * pixels + 1) / pixels.new_tensor(maps.shape[:0:-1]) - 1
    return F.grid_sample(maps[None], grid[None, None], "bilinear", "border", False)[0, :, 0].T


def resample_to_grey(view: View, focal_px: float) -> tuple[GreyImage, Lens]:
    image, lens = inputs.resample_image(view.image, view.lens, focal_px)
    rgb = image.permute(1, 2, 0).contiguous().numpy()
    return np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8), lens


def rescale_pixels(pixels: Tensor, source: Lens, target: Lens) -> Tensor:
    """Convert (N, 2) pixels between two resamplings of one image."""
    scale = torch.tensor([target.width / source.width, target.height / source.height])
    return (pixels + 0.5) * scale - 0.5


@lru_cache(8)
def _unproject_cells(lens: Lens, height: int, width: int) -> Tensor:
    return lens.unproject(_make_cell_centres(height, width).float())


def _make_cell_centres(height: int, width: int) -> Tensor:
    cells = torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
    return (torch.stack(cells, -1).double() + 0.5) * CELL_PX - 0.5
