"""The compact matcher's crops, cut in batches on the device that holds the examples.

The points of all examples are concatenated, and `crop_index` gives each point's crop. Positions
never pass through a matrix product, which TF32 would round.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor

from calibnet.geometry.lenses import Lens, Pinhole
from calibnet.matching.compact import inputs
from calibnet.training.data.augmentation import augment_images, flip_crops
from calibnet.training.data.examples import Example, compute_saliency
from calibnet.training.data.random_values import make_generator, upload
from calibnet.training.data.resampling import resample_windows
from calibnet.training.data.samples import Crops

_BORDER = 0.15
_MAX_ENLARGEMENT = 1.3


@dataclass(frozen=True)
class CropSettings:
    width: int = 160
    height: int = 96
    focal_px: tuple[float, float] = (330.0, 800.0)
    """The range of focal lengths that images are resampled to."""
    shift_px: float = 20.0
    """Largest offset between the image crop and the LiDAR crop, along each axis."""
    roll_deg: float = 1.0
    """Sigma of the LiDAR view's rotation about the optical axis."""
    turn_deg: float = 1.0
    """Sigma of its rotation about the other axes, which changes the perspective."""
    translation_m: float = 0.06
    """Sigma of its translation, along each axis."""
    upside_down: float = 0.5
    """Probability of a vertical flip. Half of all crops are also flipped horizontally."""
    without_intensity: float = 0.15
    """Probability that the intensities are removed."""
    thinned: float = 0.2
    """Probability that a dense scan loses most of its points, at random or by beams."""
    points: int = 256
    """Matches in each crop."""

    @property
    def example_limits(self) -> tuple[float, float]:
        return self.focal_px[1], _BORDER

    def sample_crops(self, examples: Sequence[Example], rng: np.random.Generator) -> Crops | None:
        crops = extract_crops(examples, self, rng)
        if crops is None:
            return None
        crops = replace(crops, image=augment_images(crops.image, rng))
        return flip_crops(flip_crops(crops, 0, 0.5, rng), 1, self.upside_down, rng)


@dataclass(frozen=True)
class _Windows:
    """Where the image crops lie: crop pixel = (image pixel - origin) · scale."""

    lenses: Sequence[Lens]
    origins: Tensor
    """(B, 2)."""
    scales: Tensor
    """(B, 1)."""

    def project(self, points: Tensor, crop_index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return crop pixels, the mask of the points that project, and their depths."""
        pixels, is_valid, depth_m = _project(self.lenses, points, crop_index)
        origins, scales = _gather(self.origins, crop_index), _gather(self.scales, crop_index)
        return (pixels - origins) * scales, is_valid, depth_m


def extract_crops(
    examples: Sequence[Example], settings: CropSettings, rng: np.random.Generator
) -> Crops | None:
    """Return an image crop, and a LiDAR crop from a perturbed pose, for each example.

    This is `CropSampler.sample_crops` without flips and without changes to the images.
    """
    count, device = len(examples), examples[0].cloud.device
    size, shape = (settings.width, settings.height), (count, settings.height, settings.width)
    crop_indices = torch.arange(count, device=device)
    anchor_indices = rng.integers([len(example.anchors) for example in examples])
    anchors = upload([e.anchors[i] for e, i in zip(examples, anchor_indices, strict=True)], device)
    lenses = [example.lens for example in examples]
    scales = _sample_scales(lenses, settings, rng)
    windows = _sample_windows(lenses, anchors, scales, size, rng)

    # The LiDAR crop follows the anchor, so that only `shift_px` offsets it from the image crop.
    perturbations = _sample_perturbations(count, settings, rng, device)
    perturbed_anchors = _transform(perturbations, anchors, crop_indices)
    shifts = upload(rng.uniform(-1, 1, (count, 2)) * settings.shift_px, device)
    shifts += windows.project(anchors, crop_indices)[0]
    shifts -= windows.project(perturbed_anchors, crop_indices)[0]

    cloud = torch.cat([example.cloud for example in examples])
    point_counts = upload([len(example.cloud) for example in examples], device)
    crop_index = crop_indices.repeat_interleave(point_counts, output_size=len(cloud))
    perturbed = _transform(perturbations, cloud[:, :3], crop_index)
    sources, is_valid, depth_m = windows.project(perturbed, crop_index)
    sources = sources + _gather(shifts, crop_index)
    rows = (is_valid & _is_inside(sources, size)).nonzero()[:, 0]
    rows = rows[_sample_thinning(examples, cloud[rows, 4], crop_index[rows], settings.thinned, rng)]

    focal_px = scales * [lens.focal_px for lens in lenses]
    grid_scales, radii = zip(*map(inputs.get_occlusion_grid, focal_px), strict=True)
    grid_pixels = (sources[rows] + 0.5) * upload(grid_scales, device)[crop_index[rows], None] - 0.5
    rows = rows[
        inputs.find_unoccluded_points(
            grid_pixels, depth_m[rows], crop_index[rows], shape, min(radii)
        )
    ]
    cloud, crop_index, sources, depth_m = (
        cloud[rows],
        crop_index[rows],
        sources[rows],
        depth_m[rows],
    )
    ranks = _augment_ranks(cloud[:, 3], crop_index, count, settings.without_intensity, rng)
    splats = inputs.splat_batch(sources, depth_m, ranks, crop_index, shape)

    # The weights come from the crop's own splat. Those of the unthinned scan would favour points
    # next to edges that the network cannot see, and it would learn to expect an edge at each beam.
    targets = windows.project(cloud[:, :3], crop_index)[0]
    weights = compute_saliency(splats, sources, crop_index) * _is_inside(targets, size)
    target_counts = weights.new_zeros(count).index_add_(0, crop_index, weights.sign())
    usable = (target_counts >= max(settings.points // 8, 1)).nonzero()[:, 0]
    if not len(usable):
        return None
    usable = usable[crop_indices % len(usable)]
    rows = _sample_rows(weights, crop_index, usable, settings.points, rng)
    zoom = torch.diag_embed(1 / windows.scales.expand(-1, 2))
    return Crops(
        image=resample_windows(examples, windows.origins, scales, size)[usable],
        lidar=splats[usable],
        sources=sources[rows],
        targets=targets[rows],
        points=cloud[rows, :3],
        uncrop=torch.cat([zoom, windows.origins[..., None]], 2)[usable],
        shift_px=sources.new_full((count,), settings.shift_px),
    )


def _gather(table: Tensor, crop_index: Tensor) -> Tensor:
    """Return `table[crop_index]` with contiguous columns, on which arithmetic vectorises."""
    return table.T.gather(1, crop_index.expand(table.shape[1], -1)).T


def _transform(transforms: Tensor, points: Tensor, crop_index: Tensor) -> Tensor:
    """Apply to each point its crop's transform, from (B, 3, 4) matrices."""
    result = _gather(transforms[..., 3], crop_index)
    for axis, coordinate in enumerate(points.T.contiguous()):
        result.addcmul_(_gather(transforms[..., axis], crop_index), coordinate[:, None])
    return result


def _project(
    lenses: Sequence[Lens], points: Tensor, crop_index: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return pixels, mask and depths through each point's own lens. `crop_index` is sorted."""
    if len(lenses) > 1 and all(type(lens) is Pinhole for lens in lenses):
        table = upload([(lens.fx, lens.fy, lens.cx, lens.cy) for lens in lenses], points.device)
        intrinsics: Any = _gather(table, crop_index).unbind(1)
        groups = [(Pinhole(0, 0, *intrinsics), points)]
    else:
        counts = crop_index.bincount(minlength=len(lenses)).tolist()
        groups = list(zip(lenses, points.split(counts), strict=True))  # type: ignore[arg-type]
    results = [(*lens.project(part), lens.compute_depth(part)) for lens, part in groups]
    if len(results) == 1:
        return results[0]
    pixels, is_valid, depth_m = (torch.cat(parts) for parts in zip(*results, strict=True))
    return pixels, is_valid, depth_m


def _is_inside(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    return Pinhole(*size, 1, 1, 0, 0).contains(pixels)


def _sample_scales(
    lenses: Sequence[Lens], settings: CropSettings, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return each crop's magnification, which is at least large enough for the image to fill it."""
    low, high = settings.focal_px
    focal_px = low * (high / low) ** rng.random(len(lenses))
    scales = np.minimum(focal_px / [lens.focal_px for lens in lenses], _MAX_ENLARGEMENT)
    min_scales = [
        max(settings.width / lens.width, settings.height / lens.height) for lens in lenses
    ]
    return np.maximum(scales, min_scales)


def _sample_windows(
    lenses: Sequence[Lens],
    anchors: Tensor,
    scales: NDArray[np.float64],
    size: tuple[int, int],
    rng: np.random.Generator,
) -> _Windows:
    """Return windows that contain their anchors and lie inside their images."""
    count, device = len(lenses), anchors.device
    window_sizes = np.array(size) / scales[:, None]
    max_corners = np.array([(lens.width, lens.height) for lens in lenses]) - window_sizes
    anchor_pixels = _project(lenses, anchors, torch.arange(count, device=device))[0]
    corners = anchor_pixels - upload(rng.uniform(0.05, 0.95, (count, 2)) * window_sizes, device)
    corners = corners.minimum(upload(max_corners, device)).clamp_min(0)
    device_scales = upload(scales[:, None], device)
    return _Windows(lenses, corners + 0.5 / device_scales - 0.5, device_scales)


def _sample_perturbations(
    count: int, settings: CropSettings, rng: np.random.Generator, device: torch.device
) -> Tensor:
    """Return the (B, 3, 4) rigid transforms from the true camera frames to the LiDAR views."""
    # Calibration meets errors of every size down to zero. These factors have a mean square of 1.
    factors = rng.uniform(0, 3**0.5, (count, 1))
    sigmas_rad = np.radians([settings.turn_deg, settings.turn_deg, settings.roll_deg])
    rotations = Rotation.from_rotvec(factors * rng.normal(0, sigmas_rad, (count, 3))).as_matrix()
    translations = factors * rng.normal(0, settings.translation_m, (count, 3))
    return upload(np.dstack([rotations, translations]), device)


def _sample_thinning(
    examples: Sequence[Example],
    elevation_deg: Tensor,
    crop_index: Tensor,
    probability: float,
    rng: np.random.Generator,
) -> Tensor:
    """Return the mask of the points that remain after some of the dense scans are thinned."""
    count, device = len(examples), crop_index.device
    is_thinned = (rng.random(count) < probability) & [example.is_dense for example in examples]
    by_beams = rng.random(count) < 0.7
    period_deg, phase_deg = rng.uniform(0.8, 2.2, count), rng.uniform(0, 2, count)
    band_deg = np.where(is_thinned & by_beams, 0.4, np.inf)
    kept_fraction = np.where(is_thinned & ~by_beams, rng.uniform(0.15, 0.6, count), 1)
    table = upload(np.column_stack([period_deg, phase_deg, band_deg, kept_fraction]), device)
    period, phase, band, fraction = table[crop_index].unbind(1)
    draws = torch.empty_like(period).uniform_(generator=make_generator(rng, device))
    return ((elevation_deg + phase) % period < band) & (draws < fraction)


def _augment_ranks(
    ranks: Tensor,
    crop_index: Tensor,
    count: int,
    without_intensity: float,
    rng: np.random.Generator,
) -> Tensor:
    has_intensity = rng.random(count) >= without_intensity
    gains = upload(has_intensity * rng.uniform(0.7, 1.3, count), ranks.device)
    offsets = upload(has_intensity * rng.normal(0, 0.05, count), ranks.device)
    return gains[crop_index] * ranks + offsets[crop_index]


def _sample_rows(
    weights: Tensor, crop_index: Tensor, crops: Tensor, row_count: int, rng: np.random.Generator
) -> Tensor:
    """Return `row_count` rows for each of `crops`, drawn with replacement from its own points."""
    totals = torch.nn.functional.pad(weights.double().cumsum(0), (1, 0))
    start = totals[torch.searchsorted(crop_index, crops)][:, None]
    stop = totals[torch.searchsorted(crop_index, crops, right=True)][:, None]
    fractions = upload(rng.uniform(1e-6, 1 - 1e-6, (len(crops), row_count)), weights.device)
    return torch.searchsorted(totals, start + fractions * (stop - start)) - 1
