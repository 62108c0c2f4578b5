"""The CMRNext network: a RAFT from the LiDAR image to the camera image."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calibnet.matching.cmrnext.layers import (
    HIDDEN_CHANNELS,
    Correlation,
    Encoder,
    Head,
    InstanceNorm,
    UpdateBlock,
    upsample_convex,
)

ITERATIONS = 12
UNCERTAINTY_CHANNELS = {"none": 0, "nll": 2, "der": 6}


@dataclass(frozen=True)
class CmrNextSettings:
    fourier_levels: int = 12
    """Octaves in the depth encoding; 0 for the depth alone."""
    context: Literal["lidar", "rgb"] = "lidar"
    """The input of the context encoder."""
    uncertainty: Literal["none", "nll", "der"] = "none"
    """A Gaussian or an evidential uncertainty head."""
    separate_uncertainty: bool = False
    """Whether the uncertainty has an update block of its own."""
    max_depth_m: float = 160.0
    """Depths are divided by this."""
    normalise_images: bool = True
    negate_flow: bool = False
    wide: bool = True
    """Whether it was trained on pose errors of many degrees."""
    confidence: bool = False
    """Whether it has a head that predicts a weight per match. Only the pose loss trains it."""
    label_sigma: tuple[float, float] = (0.0, 0.0)
    """Set by self-training: the per-axis sigma of its pseudo-labels, in metres and degrees."""


@dataclass(frozen=True)
class Flow:
    flow: Tensor
    """(B, 2, H, W): LiDAR pixel (u, v) matches the camera's (u, v) + flow."""
    uncertainty: Tensor | None = None
    """(B, 2, H, W) sigmas of u and v for `nll`; (B, 6, H, W), (ν, α, β) of each, for `der`."""
    confidence: Tensor | None = None
    """(B, 1, H, W) from the confidence head."""

    def compute_confidence(self) -> Tensor:
        """Return (B, 1, H, W) `confidence`, else the inverse mean sigma in pixels, else 1."""
        if self.confidence is not None:
            return self.confidence
        if (sigmas := self.uncertainty) is None:
            return torch.ones_like(self.flow[:, :1])
        if sigmas.shape[1] == UNCERTAINTY_CHANNELS["der"]:
            nu, alpha, beta = sigmas.unflatten(1, (2, 3)).unbind(2)
            sigmas = (beta / (nu * alpha).clamp_min(1e-12)).sqrt()
        return 1 / sigmas.mean(1, keepdim=True).clamp_min(1)


class CmrNext(nn.Module):
    kind = "cmrnext"

    def __init__(self, settings: CmrNextSettings) -> None:
        super().__init__()
        self.settings = settings
        channels, uncertainty_channels = (
            2 * settings.fourier_levels + 1,
            UNCERTAINTY_CHANNELS[settings.uncertainty],
        )
        self.fnet_img = Encoder(3, InstanceNorm, False)
        self.fnet_lidar = Encoder(channels, InstanceNorm, True)
        has_lidar_context = settings.context == "lidar"
        self.cnet = Encoder(channels if has_lidar_context else 3, nn.BatchNorm2d, has_lidar_context)
        self.update_block = UpdateBlock(
            2 if settings.separate_uncertainty else 2 + uncertainty_channels
        )
        self.update_block_unc = (
            UpdateBlock(uncertainty_channels) if settings.separate_uncertainty else None
        )
        self.confidence_head = Head(1) if settings.confidence else None
        if self.confidence_head is not None:  # initialise to uniform confidence
            nn.init.zeros_(self.confidence_head.conv2.weight)

    def forward(
        self,
        image: Tensor,
        lidar: Tensor,
        every_iteration: bool = False,
        image_features: Tensor | None = None,
    ) -> list[Flow]:
        """Return the last iteration's flow, or all flows with `every_iteration`.

        The height and width of `image` and `lidar` must be multiples of 8. `image_features` is the
        cached output of `fnet_img`, if any.
        """
        state = self.cnet(lidar if self.settings.context == "lidar" else image)
        hidden, context = state[:, :HIDDEN_CHANNELS].tanh(), state[:, HIDDEN_CHANNELS:].relu()
        blocks = filter(None, (self.update_block, self.update_block_unc))
        gates = [block.gru.precompute_gates(context) for block in blocks]
        if image_features is None:
            image_features = self.fnet_img(image)
        correlation = Correlation(self.fnet_lidar(lidar), image_features)
        # Under mixed precision the flow, being a position, keeps the input's precision.
        uncertainty_hidden, flow, flows = (
            hidden,
            torch.zeros_like(hidden[:, :2], dtype=image.dtype),
            [],
        )
        for iteration in range(1, ITERATIONS + 1):
            flow = flow.detach()
            lookup = correlation.sample_volume(flow)
            hidden, head = self.update_block(hidden, gates[0], lookup, flow)
            raw_uncertainty = head[:, 2:]
            if self.update_block_unc is not None:
                uncertainty_hidden, raw_uncertainty = self.update_block_unc(
                    uncertainty_hidden, gates[1], lookup, flow
                )
            flow = flow + head[:, :2]
            if every_iteration or iteration == ITERATIONS:
                mask = (self.update_block.mask(hidden) / 4).to(flow)
                flows.append(self._build_output(flow, raw_uncertainty.to(flow), mask))
        if self.confidence_head is not None:
            logits = upsample_convex(self.confidence_head(hidden).to(flow), mask)
            flows[-1] = replace(flows[-1], confidence=logits.sigmoid())
        return flows

    def _build_output(self, flow: Tensor, raw_uncertainty: Tensor, mask: Tensor) -> Flow:
        uncertainty = None
        if self.settings.uncertainty == "nll":
            uncertainty = upsample_convex(F.elu(raw_uncertainty) + 2, mask)
        elif self.settings.uncertainty == "der":
            uncertainty = F.softplus(upsample_convex(raw_uncertainty, mask))
        return Flow(upsample_convex(8 * flow, mask), uncertainty)
