"""CMRNext's building blocks. Attribute names are the keys of the authors' checkpoints."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calibnet.matching.cmrnext.convolutions import (
    Convolution,
    SparseConvolution,
    convolve_maps,
    to_channels_last,
)

HIDDEN_CHANNELS = 128
LEVELS = 4
RADIUS = 4
_CHUNK_ELEMENT_COUNT = 6_000_000
"""Elements per chunk of the correlation volume on a CPU; the allocator reuses blocks this small."""

Gates = list[tuple[Tensor, Tensor]]
"""Per GRU convolution: the weights of the non-context channels, and the constant context term."""


class InstanceNorm(nn.Module):
    """Instance normalisation that preserves the channels-last memory format."""

    def __init__(self, channels: int) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        # Torch's norms have too much rounding error in this format to match the authors' flow.
        mean = x.mean((2, 3), keepdim=True)
        # Bands of 24 rows fit in the CPU cache.
        squares = [(band - mean).square().sum((2, 3), keepdim=True) for band in x.split(24, 2)]
        scale = (torch.stack(squares).sum(0) / x.shape[2:].numel() + 1e-5).rsqrt().to(x)
        return torch.addcmul(-mean * scale, x, scale)


class _Block(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, norm: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        is_downsampling = in_channels != out_channels
        self.conv1 = Convolution(in_channels, out_channels, 3, 2 if is_downsampling else 1)
        self.conv2 = Convolution(out_channels, out_channels, 3)
        self.norm1, self.norm2 = norm(out_channels), norm(out_channels)
        self.downsample: nn.Module = nn.Identity()
        if is_downsampling:
            self.norm3 = norm(out_channels)  # checkpoints hold this norm under both names
            self.downsample = nn.Sequential(
                Convolution(in_channels, out_channels, 1, 2), self.norm3
            )

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu_(self.norm2(self.conv2(F.relu_(self.norm1(self.conv1(x))))))
        return F.relu_(self.downsample(x) + y)


class Encoder(nn.Module):
    """A residual encoder with 256 output channels at stride 8."""

    def __init__(self, channels: int, norm: Callable[[int], nn.Module], sparse: bool) -> None:
        super().__init__()
        self.conv1 = SparseConvolution(channels) if sparse else Convolution(channels, 64, 7, 2)
        self.norm1 = norm(64)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                _Block(in_channels, out_channels, norm), _Block(out_channels, out_channels, norm)
            )
            for in_channels, out_channels in ((64, 64), (64, 96), (96, 128))
        )
        self.conv2 = Convolution(128, 256, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = x if isinstance(self.conv1, SparseConvolution) else to_channels_last(x)
        x = F.relu_(self.norm1(self.conv1(x)))
        features: Tensor = self.conv2(self.layer3(self.layer2(self.layer1(x))))
        return features


class Correlation:
    """All pairs of LiDAR and image cells, with the image pooled to four levels."""

    def __init__(self, lidar_features: Tensor, image_features: Tensor) -> None:
        queries, keys = lidar_features.flatten(2).mT / 16, image_features
        rows = (
            max(_CHUNK_ELEMENT_COUNT // keys.shape[2:].numel(), 1)
            if keys.is_cpu
            else queries.shape[1]
        )
        self.levels: list[list[Tensor]] = []
        for level in range(LEVELS):
            if level:  # pooling the features equals pooling the volume, and is cheaper
                keys = F.avg_pool2d(keys, 2)
            pairs = zip(queries.contiguous(), keys, strict=True)
            self.levels.append(
                [
                    _compute_correlation(query_chunk, item_keys)
                    for item_queries, item_keys in pairs
                    for query_chunk in item_queries.split(rows)
                ]
            )

    def sample_volume(self, flow: Tensor) -> Tensor:
        """Return (B, 324, h, w) samples around the targets of a (B, 2, h, w) `flow` in cells."""
        batch, _, height, width = flow.shape
        columns, rows, steps = (
            torch.arange(*bounds).to(flow)
            for bounds in ((width,), (height,), (-RADIUS, RADIUS + 1))
        )
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        targets = (cells + flow.permute(0, 2, 3, 1)).reshape(-1, 1, 1, 2)
        # The weights expect the horizontal offset to be the slow index.
        offsets = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
        samples = []
        for level, chunks in enumerate(self.levels):
            size = flow.new_tensor(chunks[0].shape[:1:-1])
            # Repeated along a row, since broadcasting over a last dimension of 2 is much slower.
            grid = ((targets * 2 ** (1 - level) + 1) / size).repeat(1, 1, len(steps), 1)
            grids = (grid + (2 * offsets / size - 1)).split([len(chunk) for chunk in chunks])
            sampled = map(partial(F.grid_sample, align_corners=False), chunks, grids, strict=True)
            samples.append(torch.cat(list(sampled)).view(batch, height, width, -1))
        return to_channels_last(torch.cat(samples, 3).permute(0, 3, 1, 2))


def _compute_correlation(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the (N, 1, h, w) dot products of (N, D) `queries` and (D, h, w) `keys`."""
    # A convolution, because MKL's matrix product is slow on AMD CPUs.
    maps, kernel = queries[None, None].movedim(3, 1), keys.flatten(1).T[..., None, None]
    volume = F.conv2d(maps, kernel)[0, :, 0].T.contiguous().view(-1, 1, *keys.shape[1:])
    # Mixed precision samples in float32, and would convert the volume for every lookup.
    return volume.to(torch.promote_types(volume.dtype, torch.float32))


class _MotionEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convc1 = Convolution(LEVELS * (2 * RADIUS + 1) ** 2, 256, 1)
        self.convc2 = Convolution(256, 192, 3)
        self.convf1, self.convf2 = Convolution(2, 128, 7), Convolution(128, 64, 3)
        self.conv = Convolution(256, 126, 3)

    def forward(self, lookup: Tensor, flow: Tensor) -> Tensor:
        from_lookup = F.relu_(self.convc2(F.relu_(self.convc1(lookup))))
        from_flow = F.relu_(self.convf2(F.relu_(self.convf1(flow))))
        return torch.cat([F.relu_(self.conv(torch.cat([from_lookup, from_flow], 1))), flow], 1)


class _SeparableGru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convz1, self.convr1, self.convq1, self.convz2, self.convr2, self.convq2 = (
            Convolution(3 * HIDDEN_CHANNELS, HIDDEN_CHANNELS, kernel)
            for kernel in [(1, 5)] * 3 + [(5, 1)] * 3
        )

    def precompute_gates(self, context: Tensor) -> Gates:
        """Compute each convolution's `context` term, which is constant over the iterations."""
        gates = []
        for layers in (
            (self.convz1, self.convr1),
            (self.convq1,),
            (self.convz2, self.convr2),
            (self.convq2,),
        ):
            hidden_weight, context_weight, motion_weight = torch.cat(
                [c.weight for c in layers]
            ).chunk(3, 1)
            bias = torch.cat([c.bias for c in layers if c.bias is not None])
            constant = convolve_maps(context, context_weight, bias)
            gates.append((torch.cat([hidden_weight, motion_weight], 1), constant))
        return gates

    def forward(self, hidden: Tensor, gates: Gates, motion: Tensor) -> Tensor:
        def apply_gate(index: int, state: Tensor) -> Tensor:
            weight, constant = gates[index]
            return convolve_maps(torch.cat([state, motion], 1), weight).add_(constant)

        for index in (0, 2):
            update, reset = apply_gate(index, hidden).sigmoid_().chunk(2, 1)
            hidden = torch.lerp(hidden, apply_gate(index + 1, reset * hidden).tanh_(), update)
        return hidden


class Head(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = Convolution(HIDDEN_CHANNELS, 256, 3), Convolution(256, outputs, 3)

    def forward(self, hidden: Tensor) -> Tensor:
        outputs: Tensor = self.conv2(F.relu_(self.conv1(hidden)))
        return outputs


class UpdateBlock(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.encoder, self.gru, self.flow_head = _MotionEncoder(), _SeparableGru(), Head(outputs)
        self.mask = nn.Sequential(
            Convolution(HIDDEN_CHANNELS, 256, 3), nn.ReLU(), Convolution(256, 576, 1)
        )

    def forward(
        self, hidden: Tensor, gates: Gates, lookup: Tensor, flow: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next hidden state and the head's output."""
        hidden = self.gru(hidden, gates, self.encoder(lookup, flow))
        return hidden, self.flow_head(hidden)


def upsample_convex(coarse: Tensor, mask: Tensor) -> Tensor:
    """Upsample `coarse` by 8: each pixel is a convex combination of 3 × 3 cells, by `mask`."""
    batch, channels, height, width = coarse.shape
    weights = mask.reshape(batch, 9, 8, 8, height, width).softmax(1)
    neighbours = F.unfold(coarse, 3, padding=1).view(batch, channels, 9, height, width)
    with torch.autocast(coarse.device.type, enabled=False):  # bfloat16 would round to whole pixels
        fine = torch.einsum("bnijyx,bcnyx->bcyixj", weights, neighbours)
    return fine.reshape(batch, channels, 8 * height, 8 * width)
