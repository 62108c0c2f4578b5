"""The network's features of a batch of images, over the rows in which points are matched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.geometry.lenses import Lens
from calibnet.matching.compact import inputs
from calibnet.matching.compact.network import STRIDE, CompactNetwork, Pass
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.protocol import use_reduced_precision

_MAX_UPSCALING = 1.25
_MAX_UPSCALED_PIXEL_COUNT = 850_000
"""Where approximations are allowed. A larger image has enough matches without upscaling."""
_MAX_PIXEL_COUNT = 1_500_000
_CONTEXT_PX = 20
"""Rows beyond the matches' windows. They also let the points move before the image is encoded
again."""


@dataclass(frozen=True)
class ImageFeatures:
    keys: Tensor
    """(h, w, D) int8 or float16: they are much of a run's memory, and logits need few digits."""
    channel_scales: Tensor
    """(D,) the value of one unit of `keys`."""
    first_cell_row: int
    """The row of the whole image's cells at which `keys` begins."""


@dataclass(frozen=True)
class ImageEncoder:
    network: CompactNetwork
    settings: Pass
    reduced_precision: bool
    size: tuple[int, int]
    """The width and height to which images are resampled."""
    cache: FeatureCache

    def encode_images(
        self, images: Sequence[Tensor], point_rows: Sequence[Tensor]
    ) -> list[ImageFeatures]:
        """`point_rows` holds, for each image, the v of the pixels around which it is searched."""
        spans = [range(self.size[1])] * len(images)
        # A GPU is faster on whole images, since they form one batch.
        is_cropped = self.cache.allows_approximations and self.network.device.type == "cpu"
        if is_cropped and not self.settings.wide:
            spans = list(map(self._choose_span, images, point_rows, strict=True))
        if len(set(spans)) == 1:
            return self._encode_span(images, spans[0])
        return [self._encode_span([i], span)[0] for i, span in zip(images, spans, strict=True)]

    def _choose_span(self, image: Tensor, point_rows: Tensor) -> range:
        """Return the pixel rows to encode: the same as before, if those hold every window."""
        radius_px, multiple = STRIDE * (self.settings.radius_cells + 1), self.network.multiple_px
        first, last = map(int, point_rows.aminmax()) if len(point_rows) else (0, 0)

        def pad_span(margin_px: int) -> range:
            top, bottom = max(first - margin_px, 0), max(last, 0) + margin_px
            return range(top - top % multiple, min(bottom + -bottom % multiple, self.size[1]))

        required = pad_span(radius_px)
        [span] = self.cache.get_or_update_batch(
            [image],
            ("span", self.network, self.settings, self.size),
            lambda _: [pad_span(radius_px + _CONTEXT_PX)],
            lambda _, span: span.start <= required.start and required.stop <= span.stop,
        )
        return span

    def _encode_span(self, images: Sequence[Tensor], span: range) -> list[ImageFeatures]:
        def compute_features(indices: list[int]) -> list[ImageFeatures]:
            (width, height), device = self.size, self.network.device
            resized = (inputs.resize_image(images[index], width, height) for index in indices)
            batch = torch.cat([image[None, :, span.start : span.stop] for image in resized])
            right, bottom = (-side % self.network.multiple_px for side in (width, len(span)))
            batch = F.pad(
                batch.contiguous().to(device) / 255, (0, right, 0, bottom), mode="replicate"
            )
            with use_reduced_precision(device, self.reduced_precision):
                keys = self.network.keys(batch)[:, : len(span) // STRIDE, : width // STRIDE]
            if not self.cache.allows_approximations:
                scales, keys = keys.new_ones(len(keys), keys.shape[3]), keys.half()
            else:
                scales = keys.amax((1, 2)).maximum(-keys.amin((1, 2))).clamp_min(1e-6) / 127
                keys = keys.div_(scales[:, None, None]).round_().clamp_(-127, 127).to(torch.int8)
            return [
                ImageFeatures(image_keys.contiguous(), image_scales.float(), span.start // STRIDE)
                for image_keys, image_scales in zip(keys, scales, strict=True)
            ]

        key = self.network, self.size, span, self.cache.allows_approximations
        return self.cache.get_or_compute_batch(images, key, compute_features)


def choose_image_size(lens: Lens, focal_px: float, allows_approximations: bool) -> tuple[int, int]:
    """Return the width and height at which a pass of this focal length sees the images."""
    pixel_count = lens.width * lens.height * lens.fx / lens.fy
    max_scale = min(_MAX_UPSCALING, math.sqrt(_MAX_PIXEL_COUNT / pixel_count))
    if allows_approximations:
        max_scale = min(max_scale, max(math.sqrt(_MAX_UPSCALED_PIXEL_COUNT / pixel_count), 1))
    return inputs.compute_resampled_size(lens, min(focal_px, max_scale * lens.focal_px))
