"""A small trainable matcher. It learns which edges of a scan look like which edges of an image.

docs/extending.md trains it through the bundle adjustment alone, and evaluates it.
"""

import torch
import torch.nn.functional as F
from kornia.filters import gaussian_blur2d, spatial_gradient
from torch import Tensor, nn

import calibnet


class EdgeMatcher(nn.Module):
    wide = False  # it searches only `radius_px` around each projection
    label_sigma = (0.0, 0.0)

    def __init__(self, radius_px: int = 7, block_px: int = 32, point_count: int = 600) -> None:
        super().__init__()
        self.block_px, self.point_count = block_px, point_count
        steps = torch.arange(-radius_px, radius_px + 1)
        self.offsets = nn.Buffer(torch.cartesian_prod(steps, steps))
        last_layer = nn.Linear(16, 4, bias=False)
        nn.init.zeros_(last_layer.weight)  # untrained, it finds every offset equally likely
        self.predict_image_edges = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), last_layer)

    def match(self, view: calibnet.View, camera_from_lidar: Tensor) -> calibnet.Matches:
        device, lens = self.offsets.device, view.lens
        points, pose = view.scan.points.to(device), camera_from_lidar.float().to(device)
        camera_points = points @ pose[:3, :3].T + pose[:3, 3]
        pixels, is_visible = lens.observe(camera_points)
        intensity = view.scan.intensity
        intensity = torch.ones(len(points)) if intensity is None else intensity
        values = torch.stack([camera_points.norm(dim=1), intensity.to(device).clamp_min(0.02)])
        points, pixels, values = points[is_visible], pixels[is_visible], values[:, is_visible].log()

        # Draw the scan's range and intensity as an image, and keep the points on its edges.
        u, v = (pixels + 0.5).long().T
        sums = pixels.new_zeros(3, lens.height * lens.width)
        sums.index_add_(1, v * lens.width + u, F.pad(values, (0, 0, 0, 1), value=1))
        sums = gaussian_blur2d(sums.view(1, 3, lens.height, lens.width), 7, (1.2, 1.2))[0]
        scan_edges = compute_edges(sums[:2] / sums[2].clamp_min(1e-3))[v, u]
        rows = scan_edges.norm(dim=1).topk(min(self.point_count, len(points))).indices
        points, pixels, queries = (
            points[rows],
            pixels[rows],
            self.predict_image_edges(scan_edges[rows]),
        )

        # Score each offset of each point, and let the points of one block share their scores.
        grey = (view.image.to(device).float().mean(0, keepdim=True) + 8).log()
        u = (u[rows, None] + self.offsets[:, 0]).clamp(0, lens.width - 1)
        v = (v[rows, None] + self.offsets[:, 1]).clamp(0, lens.height - 1)
        scores = (compute_edges(grey)[v, u] @ queries[..., None])[..., 0].float()
        block_u, block_v = (pixels / self.block_px).long().T
        blocks, block_index = (block_v * lens.width + block_u).unique(return_inverse=True)
        totals = scores.new_zeros(len(blocks), len(self.offsets)).index_add(0, block_index, scores)

        # The mean offset is the match, and the inverse of its covariance is the information.
        probabilities = totals.softmax(1)[..., None]
        means = (probabilities * self.offsets).sum(1)
        deviations = self.offsets - means[:, None]
        covariances = ((probabilities * deviations)[..., None] * deviations[:, :, None]).sum(1)
        return calibnet.Matches(
            points=points,
            pixels=pixels + means[block_index],
            confidence=pixels.new_ones(len(points)),
            frame=torch.zeros_like(rows),
            information=(covariances + torch.eye(2, device=device)).inverse()[block_index],
        )


def compute_edges(maps: Tensor) -> Tensor:
    """Return (H, W, 4·C) compressed gradients of (C, H, W) maps, and their magnitudes."""
    gradients = (8 * spatial_gradient(maps[None])[0]).flatten(0, 1).tanh()
    return torch.cat([gradients, gradients.abs()]).permute(1, 2, 0).contiguous()
