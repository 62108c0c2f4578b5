"""What training needs from each kind of network: its loss, and differentiable matches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from calibnet.geometry.matches import Matches
from calibnet.matching.cmrnext import inputs
from calibnet.matching.cmrnext.network import CmrNext
from calibnet.matching.compact import windows
from calibnet.matching.compact.network import CompactNetwork, to_cells, to_pixels
from calibnet.matching.registry import Network
from calibnet.training.data.samples import Crops
from calibnet.training.losses.matching import (
    add_shift_prior,
    compute_cross_entropy,
    compute_flow_loss,
)


@dataclass(frozen=True)
class Prediction:
    loss: Tensor
    """(B,) the matching loss."""
    pixels: Tensor
    """(B, N, 2) each point's best match in the image crop."""
    matches: Matches | None
    """B·N rows, with the points in the true camera frame and the camera's own pixels."""


@dataclass(frozen=True)
class NetworkAdapter:
    predict: Callable[[Any, Crops, bool], Prediction]
    """From the network, the crops, and whether `Prediction.matches` is needed."""
    build_with_confidence: Callable[[Any], Network]
    """Builds an untrained network of the same architecture that can weight its matches."""
    default_chunk: int
    """The number of crops whose activations are held at once."""
    uses_flow_crops: bool


def get_adapter(network: Network) -> NetworkAdapter:
    return _ADAPTERS[network.kind]


def predict(network: Network, crops: Crops, chunk: int, with_matches: bool) -> Prediction:
    """Run the network. Beyond `chunk` crops, activations are recomputed in the backward pass."""
    predict_chunk = get_adapter(network).predict
    if len(crops) <= chunk:
        return predict_chunk(network, crops, with_matches)
    chunks = [crops[start : start + chunk] for start in range(0, len(crops), chunk)]
    predictions = [
        checkpoint(predict_chunk, network, part, with_matches, use_reentrant=False)
        for part in chunks
    ]
    matches = [prediction.matches for prediction in predictions if prediction.matches is not None]
    return Prediction(
        torch.cat([prediction.loss for prediction in predictions]),
        torch.cat([prediction.pixels for prediction in predictions]),
        matches[0].join(matches) if matches else None,
    )


def add_confidence_head(network: Network) -> Network:
    """Return a copy of the network that can weight its matches."""
    extended = get_adapter(network).build_with_confidence(network)
    extended.load_state_dict(network.state_dict(), strict=False)
    return extended


def _predict_compact(network: CompactNetwork, crops: Crops, with_matches: bool) -> Prediction:
    keys = network.keys(crops.image).to(crops.image)
    queries = network.queries(crops.lidar, crops.sources).to(crops.image)
    height, width = keys.shape[1:3]
    with torch.autocast(keys.device.type, enabled=False):
        logits = (queries @ keys.flatten(1, 2).mT).unflatten(2, (height, width))
        posterior = logits
        if crops.shift_px is not None and not any(item.wide for item in network.settings.passes):
            posterior = add_shift_prior(logits, crops.sources, crops.shift_px)
        loss = compute_cross_entropy(posterior, crops.targets)
        best_cell = posterior.flatten(2).argmax(-1)
        pixels = to_pixels(torch.stack([best_cell % width, best_cell // width], -1))
        matches = _build_likelihoods(network, crops, queries, logits) if with_matches else None
    return Prediction(loss, pixels, matches)


def _build_likelihoods(
    network: CompactNetwork, crops: Crops, queries: Tensor, logits: Tensor
) -> Matches:
    """Return windows around the true pixels, where calibration's last pass also has them."""
    centres = to_cells(crops.targets).round().long().flatten(0, 1)
    radius = network.settings.passes[-1].radius_cells
    cells, is_inside = windows.get_window_cells(centres, radius, logits.shape[2:])
    window_logits = logits.flatten(2).flatten(0, 1).gather(1, cells.flatten(1)).view_as(cells)
    uncrop = crops.uncrop.repeat_interleave(queries.shape[1], 0)
    scale, offset = uncrop.diagonal(dim1=1, dim2=2), uncrop[..., 2]
    points = crops.points.flatten(0, 1)
    matches = windows.build_likelihoods(points, window_logits, is_inside, centres, scale, offset)
    return replace(matches, weight=network.weights(queries.flatten(0, 1), matches.confidence))


def _predict_cmrnext(network: CmrNext, crops: Crops, with_matches: bool) -> Prediction:
    assert crops.flow is not None
    settings, image = network.settings, crops.image
    sign = -1 if settings.negate_flow else 1
    depths = crops.lidar[:, 0] / settings.max_depth_m
    lidar = torch.stack(
        [inputs.encode_fourier_features(d, settings.fourier_levels) for d in depths]
    )
    image = inputs.normalise_image(image) if settings.normalise_images else image
    iterations = network(image, lidar, every_iteration=True)
    with torch.autocast(image.device.type, enabled=False):
        target, is_valid = sign * crops.flow[:, :2], crops.flow[:, 2:]
        loss = compute_flow_loss(iterations, target, is_valid, settings.uncertainty == "nll")
        maps = torch.cat([sign * iterations[-1].flow, iterations[-1].compute_confidence()], 1)
        size = maps.new_tensor([maps.shape[3], maps.shape[2]])
        grid = (2 * crops.sources[:, None] + 1) / size - 1
        sampled = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)[:, :, 0].mT
        pixels, confidence = crops.sources + sampled[..., :2], sampled[..., 2].flatten()
        linear, offset = crops.uncrop[:, None, :, :2], crops.uncrop[:, None, :, 2]
        camera_pixels = (linear * pixels[:, :, None]).sum(-1) + offset
    frame = torch.zeros_like(confidence, dtype=torch.long)
    matches = Matches(crops.points.flatten(0, 1), camera_pixels.flatten(0, 1), confidence, frame)
    return Prediction(loss, pixels.detach(), matches)


def _build_compact_with_confidence(network: CompactNetwork) -> Network:
    return CompactNetwork(replace(network.settings, confidence=True))


def _build_cmrnext_with_confidence(network: CmrNext) -> Network:
    """An uncertainty head, if there is one, serves as the confidence."""
    return CmrNext(replace(network.settings, confidence=network.settings.uncertainty == "none"))


_ADAPTERS = {
    CompactNetwork.kind: NetworkAdapter(
        _predict_compact, _build_compact_with_confidence, default_chunk=16, uses_flow_crops=False
    ),
    CmrNext.kind: NetworkAdapter(
        _predict_cmrnext, _build_cmrnext_with_confidence, default_chunk=2, uses_flow_crops=True
    ),
}
