"""Sub-pixel matches between two cameras whose poses are known to within a few pixels."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.matches import Matches, Rows
from calibnet.matching.compact import inputs
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.protocol import View
from calibnet.matching.stereo import surfaces
from calibnet.matching.stereo.surfaces import GreyImage, Surface

_MAX_FOCAL_PX = 750.0
_WINDOW_PX = 15
_PATCH_SPACING_PX = 12
_MAX_PATCH_COUNT = 400
_OVERLAP_SAMPLE_SIZE = 8000
_MIN_VIEWING_COSINE = 0.9
"""Between a point's two viewing directions. Beyond 25° its appearance differs too much."""
_MAX_RESIDUAL_PARALLAX_PX = 0.6
"""A patch whose deviation from a plane causes more parallax spans a depth discontinuity."""
_MIN_STRUCTURE_EIGENVALUE = 12.0
"""In squared grey levels per pixel of the normalized image."""
_MAX_TRACKING_ERROR = 14.0
"""Mean absolute difference of a tracked patch, in grey levels."""
_TRACKING_SIGMA_PX = 0.25


@dataclass(frozen=True)
class _Patches(Rows):
    """Trackable image patches centred on LiDAR points, in order of decreasing texture."""

    point_index: Tensor
    """Into `Surface.visible_points`."""
    pixels: Tensor
    surface_residual: Tensor
    structure: Tensor
    """(N, 2, 2) the structure tensor, scaled to a trace of 1."""


@dataclass(frozen=True, kw_only=True)
class TrackedPatches(Matches):
    """`pixels` are in the second image."""

    first_pixels: Tensor
    """(N, 2) the patches' centres in the first image."""
    warp_jacobians: Tensor
    """(N, 2, 2) of the second image's pixel by the first's, along the scan's surface."""


def measure_overlap(
    first: View, second: View, first_from_scan: Tensor, second_from_scan: Tensor
) -> float:
    """Return the fraction of the smaller view's points that both see from similar directions."""
    points = first.scan.points[:: len(first.scan.points) // _OVERLAP_SAMPLE_SIZE + 1]
    is_in_first = first.lens.observe(poses.transform(first_from_scan, points))[1]
    is_in_second = second.lens.observe(poses.transform(second_from_scan, points))[1]
    is_shared = is_in_first & is_in_second
    is_shared &= _has_similar_directions(points, first_from_scan, second_from_scan)
    return float(is_shared.sum() / is_in_first.sum().minimum(is_in_second.sum()).clamp_min(100))


def match_patches(
    first: View,
    second: View,
    first_from_scan: Tensor,
    second_from_scan: Tensor,
    cache: FeatureCache,
) -> tuple[TrackedPatches, int]:
    """Return the matches, and the number of patches that were tried.

    The second image is warped onto the first through the scan's surfaces, and the remaining shift
    of each patch is tracked. Points that either camera cannot see are excluded. `cache` must not
    outlive a change of the views' scans.
    """
    focal_px = min(first.lens.focal_px, second.lens.focal_px, _MAX_FOCAL_PX)
    first_image, first_lens = _normalize_contrast(first, focal_px, cache)
    second_image, second_lens = _normalize_contrast(second, focal_px, cache)
    surface, patches = cache.get_or_compute(
        first.image,
        ("patches", first_lens, *first_from_scan.flatten().tolist()),
        lambda: _detect_patches(first, first_image, first_lens, first_from_scan),
    )
    second_from_first = second_from_scan @ poses.inverse(first_from_scan)
    points = surface.visible_points
    is_visible = inputs.find_visible_points(poses.transform(second_from_scan, points), second_lens)
    parallax_scale_px = first_lens.focal_px * float(second_from_first[:3, 3].norm())
    is_planar = patches.surface_residual * parallax_scale_px < _MAX_RESIDUAL_PARALLAX_PX
    patches = patches[is_visible[patches.point_index] & is_planar]
    patch_points = points[patches.point_index]
    patches = patches[_has_similar_directions(patch_points, first_from_scan, second_from_scan)]

    warp = _compute_warp(surface, second_lens, second_from_first)
    map_u, map_v = warp[:, : first_lens.height, : first_lens.width].nan_to_num(-9).contiguous()
    warped_image = cv2.remap(second_image, map_u.numpy(), map_v.numpy(), cv2.INTER_LINEAR)
    patches = _select_patches(patches, map_u >= 0)
    attempt_count = len(patches)
    tracked_pixels, is_tracked = _track_patches(
        first_image, np.asarray(warped_image, np.uint8), patches.pixels
    )
    patches, tracked_pixels = patches[is_tracked], tracked_pixels[is_tracked]

    def warp_pixels(offset_u: int, offset_v: int) -> Tensor:
        pixels = surfaces.sample_bilinear(warp, tracked_pixels + torch.tensor([offset_u, offset_v]))
        return surfaces.rescale_pixels(pixels, second_lens, second.lens)

    differences = warp_pixels(2, 0) - warp_pixels(-2, 0), warp_pixels(0, 2) - warp_pixels(0, -2)
    jacobians = torch.stack(differences, 2) / 4
    inverse_jacobians = torch.linalg.inv_ex(jacobians)[0]
    information = inverse_jacobians.mT @ patches.structure @ inverse_jacobians
    first_scale = torch.tensor([first_lens.fx / first.lens.fx, first_lens.fy / first.lens.fy])
    matches = TrackedPatches(
        points=points[patches.point_index],
        pixels=(pixels := warp_pixels(0, 0)),
        confidence=torch.ones(len(patches)),
        frame=torch.full((len(patches),), first.frame),
        information=information / _TRACKING_SIGMA_PX**2,
        first_pixels=surfaces.rescale_pixels(patches.pixels, first_lens, first.lens),
        warp_jacobians=jacobians * first_scale,
    )
    return matches[(pixels.sum(1) + information.sum((1, 2))).isfinite()], attempt_count


def _compute_warp(surface: Surface, second_lens: Lens, second_from_first: Tensor) -> Tensor:
    """Return the (2, H, W) pixel of the second image for each of the first, or NaN."""
    cell_points = poses.transform(second_from_first, surface.compute_cell_points())
    pixels, is_visible = second_lens.observe(cell_points)
    cell_warp = torch.where(is_visible[..., None], pixels, torch.nan).permute(2, 0, 1)
    return F.interpolate(cell_warp[None], scale_factor=surfaces.CELL_PX, mode="bilinear")[0]


def _select_patches(patches: _Patches, is_warped: Tensor) -> _Patches:
    """Keep the best patch of each grid square, among those whose whole window was warped."""
    height, width = is_warped.shape
    kernel = np.ones((_WINDOW_PX + 6,) * 2, np.uint8)
    is_interior = cv2.erode(is_warped.numpy().astype(np.uint8), kernel, borderValue=0)
    u, v = surfaces.convert_to_indices(patches.pixels + 0.5, width, height)
    rows = torch.from_numpy(is_interior)[v, u].nonzero()[:, 0]
    squares = v[rows] // _PATCH_SPACING_PX * width + u[rows] // _PATCH_SPACING_PX
    first_of_square = np.sort(np.unique(squares.numpy(), return_index=True)[1])
    return patches[rows[torch.from_numpy(first_of_square[:_MAX_PATCH_COUNT])]]


def _detect_patches(
    view: View, image: GreyImage, lens: Lens, camera_from_scan: Tensor
) -> tuple[Surface, _Patches]:
    surface = surfaces.fit_surface(view, lens, camera_from_scan)
    pixels = lens.project(poses.transform(camera_from_scan, surface.visible_points))[0]
    u, v = surfaces.convert_to_indices(pixels + 0.5, lens.width, lens.height)
    structure = _compute_structure_tensors(image, u, v)
    uu, uv, _, vv = structure.flatten(1).T
    min_eigenvalues = (uu + vv) / 2 - uv.hypot((uu - vv) / 2)
    rows = (min_eigenvalues > _MIN_STRUCTURE_EIGENVALUE).nonzero()[:, 0]
    rows = rows[min_eigenvalues[rows].argsort(descending=True, stable=True)]
    residuals = surface.sample_maps(pixels[rows])[:, 1]
    unit_structure = structure[rows] / (uu + vv)[rows, None, None]
    return surface, _Patches(rows, pixels[rows], residuals, unit_structure)


def _has_similar_directions(
    points: Tensor, first_from_scan: Tensor, second_from_scan: Tensor
) -> Tensor:
    first_centre = poses.inverse(first_from_scan)[:3, 3].float()
    second_centre = poses.inverse(second_from_scan)[:3, 3].float()
    return F.cosine_similarity(points - first_centre, points - second_centre) > _MIN_VIEWING_COSINE


def _normalize_contrast(view: View, focal_px: float, cache: FeatureCache) -> tuple[GreyImage, Lens]:
    """Return a grey image with uniform local mean and contrast, whatever the exposure."""

    def filter_image() -> tuple[GreyImage, Lens]:
        grey, lens = surfaces.resample_to_grey(view, focal_px)
        smoothed = cv2.GaussianBlur(grey.astype(np.float32), (5, 5), 0.8)
        detail = smoothed - cv2.GaussianBlur(smoothed, (25, 25), 4)
        contrast = np.sqrt(cv2.GaussianBlur(detail * detail, (25, 25), 4) + 9)
        return (128 + 45 * detail / contrast).clip(0, 255).astype(np.uint8), lens

    return cache.get_or_compute(view.image, ("normalized", view.lens, focal_px), filter_image)


def _compute_structure_tensors(image: GreyImage, u: Tensor, v: Tensor) -> Tensor:
    """Return (N, 2, 2) means of the gradient's outer product over a window around each pixel."""
    dx = cv2.Sobel(image, cv2.CV_32F, 1, 0, scale=1 / 8)
    dy = cv2.Sobel(image, cv2.CV_32F, 0, 1, scale=1 / 8)
    uu, uv, vv = (
        torch.from_numpy(cv2.blur(product, (_WINDOW_PX, _WINDOW_PX)))[v, u]
        for product in (dx * dx, dx * dy, dy * dy)
    )
    return torch.stack([uu, uv, uv, vv], 1).view(-1, 2, 2)


def _track_patches(source: GreyImage, target: GreyImage, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each patch's pixel in `target`, and whether its appearance there is similar."""
    if not len(pixels):
        return pixels, torch.zeros(0, dtype=torch.bool)
    start = pixels.contiguous().numpy()
    tracked_pixels, status, errors = cv2.calcOpticalFlowPyrLK(
        source, target, start, start.copy(), winSize=(_WINDOW_PX, _WINDOW_PX), maxLevel=2
    )
    is_tracked = (status[:, 0] == 1) & (errors[:, 0] < _MAX_TRACKING_ERROR)
    return torch.from_numpy(tracked_pixels), torch.from_numpy(is_tracked)
