"""Running the trained network on a batch of rigs: of crops, or of whole frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from calibnet.geometry import poses
from calibnet.geometry.matches import Matches, join_matches
from calibnet.matching.protocol import View
from calibnet.matching.registry import Network
from calibnet.training import adapters
from calibnet.training.data.frames import FrameSample
from calibnet.training.data.samples import RigSample, join_crops
from calibnet.training.losses.matching import compute_match_nll


@dataclass(frozen=True)
class BatchPrediction:
    matching_loss: Tensor
    """The mean over rigs of the mean over their images."""
    images: Sequence[Tensor]
    """(3, H, W) each: RGB from 0 to 1 for crops, and uint8 for whole frames."""
    targets: Sequence[Tensor]
    pixels: Sequence[Tensor]
    """For each image, the (N, 2) true and predicted pixels."""
    matches: list[list[Matches]] | None
    """By rig and camera, in the LiDAR frame. `frame` is the image's position in its sample."""


def predict_crops(
    network: Network, batch: Sequence[RigSample], chunk: int, with_matches: bool
) -> BatchPrediction:
    crops = join_crops(batch)
    prediction = adapters.predict(network, crops, chunk, with_matches)
    crop_counts = [sum(camera.frame_count for camera in rig) for rig in batch]
    rig_losses = torch.stack([losses.mean() for losses in prediction.loss.split(crop_counts)])
    matches = None
    if with_matches and prediction.matches is not None:
        matches = _split_by_camera(batch, prediction.matches)
    images, targets, pixels = map(list, (crops.image, crops.targets, prediction.pixels))
    return BatchPrediction(rig_losses.mean(), images, targets, pixels, matches)


def predict_frames(
    match: Callable[[View, Tensor], Matches],
    batch: Sequence[Sequence[FrameSample]],
    chunk: int | None,
    with_matching_loss: bool,
) -> BatchPrediction:
    """Beyond `chunk` views, each view's activations are recomputed in the backward pass."""
    view_count = sum(camera.frame_count for rig in batch for camera in rig)
    is_recomputed = chunk is not None and view_count > chunk
    images, targets, pixels, rig_losses = [], [], [], []
    matches: list[list[Matches]] = []
    for rig in batch:
        losses = []
        matches.append([])
        for camera in rig:
            parts = []
            inputs = zip(camera.views, camera.matching_poses, strict=True)
            for position, (view, pose) in enumerate(inputs):
                part = (
                    checkpoint(match, view, pose, use_reentrant=False)
                    if is_recomputed
                    else match(view, pose)
                )
                parts.append(replace(part, frame=torch.full_like(part.frame, position)))
                with torch.autocast(part.points.device.type, enabled=False):
                    points = poses.transform(camera.camera_from_lidar, part.points.detach())
                    true_pixels, is_visible = camera.lens.observe(points)
                    with torch.set_grad_enabled(with_matching_loss and torch.is_grad_enabled()):
                        losses.append(compute_match_nll(part, true_pixels, is_visible))
                images.append(view.image)
                targets.append(true_pixels[is_visible])
                pixels.append(part.pixels.detach()[is_visible])
            matches[-1].append(join_matches(parts))
        rig_losses.append(torch.stack(losses).mean())
    return BatchPrediction(torch.stack(rig_losses).mean(), images, targets, pixels, matches)


def _split_by_camera(batch: Sequence[RigSample], matches: Matches) -> list[list[Matches]]:
    """`matches` holds the rows of all crops in order, with points in the true camera frames."""
    result: list[list[Matches]] = [[] for _ in batch]
    stop = 0
    for rig, rig_matches in zip(batch, result, strict=True):
        for camera in rig:
            crop_count, point_count = camera.crops.points.shape[:2]
            start, stop = stop, stop + crop_count * point_count
            part = matches[start:stop]
            with torch.autocast(part.points.device.type, enabled=False):
                points = poses.transform(poses.inverse(camera.camera_from_lidar), part.points)
            frame = torch.arange(len(part), device=points.device) // point_count
            rig_matches.append(replace(part, points=points, frame=frame))
    return result
