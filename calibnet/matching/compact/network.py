"""Two small U-Nets that map an image and a LiDAR image into one feature space."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from calibnet.matching.compact import inputs

STRIDE = 4
"""Pixels per feature cell. Cell i is centred on pixel 4·i + 1.5."""


@dataclass(frozen=True)
class Pass:
    """One use of a network in the cascade."""

    focal_px: float
    """Images are resampled to this focal length."""
    wide: bool = False
    """Search the whole image, rather than only around each point's projection."""
    radius_cells: int = 6
    """Half the side of the window in which a point's likelihood is kept."""
    points: int = 1000
    """Matches per frame."""


@dataclass(frozen=True)
class CompactSettings:
    widths: tuple[int, ...] = (16, 48, 64)
    """Channels at strides 2, 4, 8 and so on. Each further level doubles the field of view."""
    features: int = 32
    passes: tuple[Pass, ...] = ()
    """How calibration uses the network; by default once, at a focal length of 700 px."""
    confidence: bool = False
    """Whether it has a head that weights each match. Only the pose loss trains it."""
    label_sigma: tuple[float, float] = (0.0, 0.0)
    """Set by self-training: the sigma of its labels for each axis, in metres and degrees."""
    beam_gaps: bool = False
    """Whether the LiDAR input also describes the gaps between beams, which helps sparse scans."""

    def __post_init__(self) -> None:
        # Not the field's default, which Lightning could not write to a run's config.
        object.__setattr__(self, "passes", self.passes or (Pass(700.0),))


def to_cells(pixels: Tensor) -> Tensor:
    return (pixels + 0.5) / STRIDE - 0.5


def to_pixels(cells: Tensor) -> Tensor:
    return (cells + 0.5) * STRIDE - 0.5


class CompactNetwork(nn.Module):
    """The dot product of a point's query and a cell's key is the log odds that they match."""

    kind = "compact"

    def __init__(self, settings: CompactSettings) -> None:
        super().__init__()
        self.settings = settings
        first = settings.widths[0]
        self.image_encoder = _Encoder(_build_layer(inputs.IMAGE_CHANNELS, first, 2), settings)
        lidar_channels = inputs.LIDAR_CHANNELS + inputs.GAP_CHANNELS * settings.beam_gaps
        self.lidar_encoder = _Encoder(_build_layer(lidar_channels, first), settings)
        self.confidence_head = _build_confidence_head(settings) if settings.confidence else None
        self.to(memory_format=torch.channels_last)

    @property
    def device(self) -> torch.device:
        return self.image_encoder.head.weight.device

    @property
    def multiple_px(self) -> int:
        """Both sides of an input must be multiples of this."""
        return int(2 ** len(self.settings.widths))

    def fuse(self) -> None:
        """Fold each batch norm into its convolution. The network then serves only for inference."""
        for layer in list(self.modules()):
            if isinstance(layer, nn.Sequential):
                first, second = layer[0], layer[min(1, len(layer) - 1)]
                if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                    layer[0], layer[1] = fuse_conv_bn_eval(first, second), nn.Identity()

    def keys(self, images: Tensor) -> Tensor:
        """Return (B, H/4, W/4, D) from (B, 3, H, W) RGB in [0, 1]."""
        keys: Tensor = self.image_encoder(inputs.compute_image_input(images))
        return keys.permute(0, 2, 3, 1)

    def queries(self, splats: Tensor, pixels: Tensor) -> Tensor:
        """Return (B, N, D) for points at (B, N, 2) pixels of a (B, 3, H/2, W/2) batch of splats."""
        lidar_input = inputs.compute_lidar_input(splats)
        if self.settings.beam_gaps:
            lidar_input = torch.cat([lidar_input, inputs.compute_gap_input(splats)], 1)
        features = self.lidar_encoder(lidar_input)
        size = STRIDE * pixels.new_tensor([features.shape[3], features.shape[2]])
        grid = (2 * pixels[:, None] + 1) / size - 1
        sampled = F.grid_sample(features, grid, padding_mode="border", align_corners=False)
        queries: Tensor = sampled[:, :, 0].mT / self.settings.features**0.5
        return queries

    def weights(self, queries: Tensor, peak_mass: Tensor) -> Tensor | None:
        """Return the learnt confidence of (..., D) queries, given their peaks' probability mass."""
        if self.confidence_head is None:
            return None
        weights: Tensor = self.confidence_head(torch.cat([queries, peak_mass[..., None]], -1))
        return weights[..., 0].float().sigmoid()


def _build_confidence_head(settings: CompactSettings) -> nn.Sequential:
    last = nn.Linear(settings.features, 1)
    nn.init.zeros_(last.weight)  # so that a new head weights all matches equally
    nn.init.ones_(last.bias)
    return nn.Sequential(nn.Linear(settings.features + 1, settings.features), nn.ReLU(), last)


def _build_layer(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    # An even kernel keeps a halved grid centred, so that no level shifts the features.
    convolution = nn.Conv2d(in_channels, out_channels, 2 + stride, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if y.requires_grad else y.add_(x)


class _Encoder(nn.Module):
    def __init__(self, stem: nn.Module, settings: CompactSettings) -> None:
        super().__init__()
        widths = settings.widths
        self.stem = stem
        self.down = nn.ModuleList(
            nn.Sequential(_build_layer(a, b, 2), _Residual(_build_layer(b, b), _build_layer(b, b)))
            for a, b in pairwise(widths)
        )
        up_widths = list(pairwise(widths[:0:-1]))
        self.narrow = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in up_widths)
        self.up = nn.ModuleList(_Residual(_build_layer(b, b)) for _, b in up_widths)
        self.head = nn.Conv2d(widths[1], settings.features, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        skips = []
        for down in self.down:
            x = down(x)
            skips.append(x)
        for narrow, up, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            x = up(skip + F.interpolate(narrow(x), scale_factor=2.0, mode="bilinear"))
        features: Tensor = self.head(x)
        return features
