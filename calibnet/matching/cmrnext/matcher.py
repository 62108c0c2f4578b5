"""A CMRNext network as a matcher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.errors import InputError
from calibnet.geometry import poses
from calibnet.geometry.lenses import Pinhole
from calibnet.geometry.matches import Matches
from calibnet.matching.cmrnext import inputs
from calibnet.matching.cmrnext.network import CmrNext, Flow
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.protocol import MatcherCapabilities, View, use_reduced_precision
from calibnet.matching.warps import make_rectified_lens, rectify_image

MAX_PIXEL_COUNT = 2_500_000
"""The correlation volume grows with the square of this, and takes 8 GB at the limit."""
_GPU_BATCH_PIXEL_COUNT = 2_000_000
_CPU_CACHE_BYTES, _GPU_CACHE_BYTES = 50_000_000, 500_000_000
"""The features of one image of KITTI's size take 8 MB."""


@dataclass(frozen=True)
class CmrNextMatcher:
    network: CmrNext
    half_resolution: bool = False
    occlusion: tuple[int, float] | None = None
    """Radius and threshold of the occlusion filter; None disables it."""
    reduced_precision: bool = False

    @property
    def capabilities(self) -> MatcherCapabilities:
        is_cpu = self._device.type == "cpu"
        return MatcherCapabilities(
            search_range="wide" if self.network.settings.wide else "local",
            max_batch_pixels=0 if is_cpu else _GPU_BATCH_PIXEL_COUNT,
            feature_cache_bytes=_CPU_CACHE_BYTES if is_cpu else _GPU_CACHE_BYTES,
            label_sigma=self.network.settings.label_sigma,
        )

    @torch.no_grad()
    def match_batch(
        self, views: Sequence[View], camera_from_lidar: Sequence[Tensor], cache: FeatureCache
    ) -> list[Matches]:
        lens = views[0].lens
        if not isinstance(lens, Pinhole):
            return self._match_rectified(views, camera_from_lidar, cache)
        depths = [
            inputs.render_depth_image(view.scan.points.to(self._device), lens, pose)
            for view, pose in zip(views, camera_from_lidar, strict=True)
        ]
        if self.occlusion:
            depths = [
                inputs.remove_occluded_points(depth, lens, *self.occlusion) for depth in depths
            ]
        output = self.predict_flow([view.image for view in views], depths, cache)
        confidence = output.compute_confidence()
        return [
            _convert_flow_to_matches(
                lens, pose, depths[index], output.flow[index], confidence[index]
            )
            for index, pose in enumerate(camera_from_lidar)
        ]

    def predict_flow(
        self, images: Sequence[Tensor], depths_m: Sequence[Tensor], cache: FeatureCache
    ) -> Flow:
        """Return the padded, full-resolution flow for (3, H, W) uint8 images and depth images."""
        network_inputs = list(map(self._prepare_inputs, images, depths_m, strict=True))
        image_batch = torch.stack([image for image, _ in network_inputs])
        lidar_batch = torch.stack([lidar for _, lidar in network_inputs])

        def encode_images(indices: list[int]) -> list[Tensor]:
            # A slice would keep the whole batch in memory, beyond the cache's accounting.
            return [row.clone() for row in self.network.fnet_img(image_batch[indices]).split(1)]

        with use_reduced_precision(self._device, self.reduced_precision):
            key = self.network, self.half_resolution
            features = torch.cat(cache.get_or_compute_batch(images, key, encode_images))
            output: Flow = self.network(image_batch, lidar_batch, image_features=features)[-1]
        flow = -output.flow if self.network.settings.negate_flow else output.flow
        if not self.half_resolution:
            return replace(output, flow=flow)
        other_maps = (output.uncertainty, output.confidence)
        return Flow(
            _upsample_bilinear(2 * flow),
            *(None if m is None else _upsample_bilinear(m) for m in other_maps),
        )

    @property
    def _device(self) -> torch.device:
        return next(self.network.parameters()).device

    def _match_rectified(
        self, views: Sequence[View], camera_from_lidar: Sequence[Tensor], cache: FeatureCache
    ) -> list[Matches]:
        """The network was trained on pinhole images only."""
        lens = views[0].lens
        pinhole = make_rectified_lens(lens)
        images = cache.get_or_compute_batch(
            [view.image for view in views],
            ("rectified", lens),
            lambda indices: [rectify_image(views[index].image, lens, pinhole) for index in indices],
        )
        rectified_views = [
            replace(view, image=image, lens=pinhole)
            for view, image in zip(views, images, strict=True)
        ]
        results = []
        for matches in self.match_batch(rectified_views, camera_from_lidar, cache):
            pixels, is_visible = lens.observe(pinhole.unproject(matches.pixels))
            results.append(replace(matches, pixels=pixels)[is_visible])
        return results

    def _prepare_inputs(self, image: Tensor, depth_m: Tensor) -> tuple[Tensor, Tensor]:
        settings = self.network.settings
        image, depth = image.to(depth_m.device) / 255, depth_m[None] / settings.max_depth_m
        if settings.normalise_images:
            image = inputs.normalise_image(image)
        if self.half_resolution:
            depth = inputs.halve_resolution(depth)
            image = image[:, : 2 * depth.shape[1] : 2, : 2 * depth.shape[2] : 2]
        if depth.numel() > MAX_PIXEL_COUNT:
            raise InputError(
                f"CMRNext takes at most {MAX_PIXEL_COUNT:,} pixels; "
                "use --half_resolution true, or scale the images down"
            )
        lidar = inputs.encode_fourier_features(inputs.pad_maps(depth)[0], settings.fourier_levels)
        return inputs.pad_maps(image), lidar


def _convert_flow_to_matches(
    lens: Pinhole, camera_from_lidar: Tensor, depth: Tensor, flow: Tensor, confidence: Tensor
) -> Matches:
    # The network predicts the flow of points behind integer pixels, not that of the returns.
    source_pixels, points = inputs.back_project_depth(depth, lens)
    # Halving drops an odd last row or column, which the padding may not restore.
    has_flow = (source_pixels < source_pixels.new_tensor(flow.shape[:0:-1])).all(1)
    source_pixels, points = source_pixels[has_flow], points[has_flow]
    u, v = source_pixels.T
    pixels = source_pixels + flow[:, v, u].T
    matches = Matches(
        points=poses.transform(poses.inverse(camera_from_lidar), points),
        pixels=pixels,
        confidence=confidence[0, v, u],
        frame=torch.zeros_like(u),
    )
    return matches[lens.contains(pixels)]


def _upsample_bilinear(maps: Tensor) -> Tensor:
    return F.interpolate(maps, scale_factor=2.0, mode="bilinear", align_corners=False)
