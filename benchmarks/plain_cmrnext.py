"""The baseline: a direct implementation of CMRNext's specification, without optimisations.

It shares only the weights with calibnet's network. This is the variant without uncertainty.
"""

import torch
import torch.nn.functional as F


class PlainCmrNext:
    def __init__(self, state):
        self.state = state

    def convolve_maps(self, name, x, stride=1):
        weight = self.state[f"{name}.weight"]
        padding = [side // 2 for side in weight.shape[2:]]
        return F.conv2d(x, weight, self.state[f"{name}.bias"], stride, padding)

    def normalise_maps(self, name, x):
        if not name.startswith("cnet"):
            return F.instance_norm(x)
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(self.state[f"{name}.{part}"] for part in parts))

    def apply_layer(self, name, number, x, stride=1):
        x = self.convolve_maps(f"{name}.conv{number}", x, stride)
        return self.normalise_maps(f"{name}.norm{number}", x).relu_()

    def encode_features(self, name, x):
        x = self.apply_layer(name, 1, x, 2)
        for level in (1, 2, 3):
            for index in (0, 1):
                block, is_downsampling = f"{name}.layer{level}.{index}", level > 1 and index == 0
                y = self.apply_layer(block, 2, self.apply_layer(block, 1, x, 1 + is_downsampling))
                if is_downsampling:
                    x = self.convolve_maps(f"{block}.downsample.0", x, 2)
                    x = self.normalise_maps(f"{block}.norm3", x)
                x = (x + y).relu_()
        return self.convolve_maps(f"{name}.conv2", x)

    def apply_convolutions(self, x, *names):
        for name in names:
            x = self.convolve_maps(f"update_block.{name}", x).relu_()
        return x

    def update_state(self, hidden, context, lookup, flow):
        correlation_features = self.apply_convolutions(lookup, "encoder.convc1", "encoder.convc2")
        flow_features = self.apply_convolutions(flow, "encoder.convf1", "encoder.convf2")
        motion = self.apply_convolutions(
            torch.cat([correlation_features, flow_features], 1), "encoder.conv"
        )
        x = torch.cat([context, motion, flow], 1)
        for number in (1, 2):
            joined = torch.cat([hidden, x], 1)
            z = self.convolve_maps(f"update_block.gru.convz{number}", joined).sigmoid()
            r = self.convolve_maps(f"update_block.gru.convr{number}", joined).sigmoid()
            q = self.convolve_maps(f"update_block.gru.convq{number}", torch.cat([r * hidden, x], 1))
            hidden = (1 - z) * hidden + z * q.tanh()
        step = self.convolve_maps(
            "update_block.flow_head.conv2", self.apply_convolutions(hidden, "flow_head.conv1")
        )
        return (
            hidden,
            step,
            self.convolve_maps("update_block.mask.2", self.apply_convolutions(hidden, "mask.0"))
            / 4,
        )

    @torch.no_grad()
    def __call__(self, image, lidar):
        """Return the (2, H, W) flow for a batch of one."""
        queries, keys = (
            self.encode_features("fnet_lidar", lidar),
            self.encode_features("fnet_img", image),
        )
        height, width = keys.shape[2:]
        volumes = [(queries.flatten(2).mT @ keys.flatten(2) / 16).view(-1, 1, height, width)]
        for _ in range(3):
            volumes.append(F.avg_pool2d(volumes[-1], 2))
        hidden, context = self.encode_features("cnet", lidar).chunk(2, 1)
        hidden, context = hidden.tanh(), context.relu()
        cells = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
        offsets = torch.cartesian_prod(*[torch.arange(-4, 5)] * 2).view(9, 9, 2)
        flow = torch.zeros(1, 2, height, width)
        for _ in range(12):
            targets, samples = (cells + flow[0].flatten(1).T)[:, None, None], []
            for level, volume in enumerate(volumes):
                last = torch.tensor([volume.shape[3], volume.shape[2]]) - 1
                grid = 2 * (targets / 2**level + offsets) / last - 1
                samples.append(F.grid_sample(volume, grid, align_corners=True).flatten(1))
            lookup = torch.cat(samples, 1).T.reshape(1, -1, height, width).contiguous()
            hidden, step, mask = self.update_state(hidden, context, lookup, flow)
            flow = flow + step
            weights = mask.view(1, 9, 8, 8, height, width).softmax(1)
            neighbours = F.unfold(8 * flow, 3, padding=1).view(2, 9, 1, 1, height, width)
            fine = (weights * neighbours).sum(1).permute(0, 3, 1, 4, 2).reshape(2, 8 * height, -1)
        return fine
