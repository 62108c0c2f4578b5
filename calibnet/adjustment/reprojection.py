"""The reprojection term: Σ δ²·log(1 + c·rᵀΛr/δ²) over the matches of all cameras."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibnet.adjustment.blocks import State
from calibnet.adjustment.objective import Contribution, HessianMode
from calibnet.adjustment.reprojection_chunks import ChunkedMatches


@dataclass(frozen=True)
class ReprojectionTerm:
    matches: ChunkedMatches
    cauchy_scale_px: float

    def linearize(self, state: State, mode: HessianMode) -> Contribution:
        """Each row is summed in the matches' own precision, and the rows in float64."""
        results = (c.linearize(state, self.cauchy_scale_px, mode) for c in self.matches.chunks)
        losses, systems = zip(*results, strict=True)
        cost = torch.cat(losses).sum(dtype=torch.float64) * (self.cauchy_scale_px**2 / 2)
        system = (systems[0] if len(systems) == 1 else torch.cat(systems)).double()
        return Contribution(cost, self.matches.columns, system[..., -1], system[..., :-1])

    def reject_outliers(self, state: State, gate_px: float | None) -> ReprojectionTerm:
        """Drop the matches that do not project, or whose unweighted error exceeds `gate_px`."""
        masks = []
        with torch.no_grad():
            for chunk in self.matches.chunks:
                lens, _, camera_points = chunk.apply_state(state)
                is_inlier = lens.can_project(camera_points.mT)
                if gate_px is not None:
                    residuals, _ = chunk.compute_residuals(lens, camera_points)
                    is_inlier &= residuals.square().sum(0) <= gate_px**2
                masks.append(is_inlier.view(torch.uint8))
        # On a CPU the test is cheaper than the masking; on a GPU it would synchronize.
        if all(mask.is_cpu and mask.min() for mask in masks):
            return self
        return self._mask_weights(masks)

    def select_inliers(self, camera_masks: Sequence[Tensor]) -> ReprojectionTerm:
        """Keep only the matches that each camera's mask marks."""
        weights = [chunk.weights for chunk in self.matches.chunks]
        sizes = [part.numel() for part in weights]
        flat_mask = weights[0].new_zeros(sum(sizes))
        for camera_slice, mask in zip(self.matches.camera_slices, camera_masks, strict=True):
            flat_mask[camera_slice] = mask
        parts = flat_mask.split(sizes)
        return self._mask_weights(list(map(Tensor.view_as, parts, weights, strict=True)))

    def get_inlier_masks(self) -> list[Tensor]:
        """Return, per camera, the mask of the matches with a positive weight."""
        flat_mask = torch.cat([chunk.weights.flatten().bool() for chunk in self.matches.chunks])
        return [flat_mask[camera_slice] for camera_slice in self.matches.camera_slices]

    def _mask_weights(self, masks: Sequence[Tensor]) -> ReprojectionTerm:
        chunks = [
            replace(chunk, weights=chunk.weights * mask)
            for chunk, mask in zip(self.matches.chunks, masks, strict=True)
        ]
        return replace(self, matches=replace(self.matches, chunks=chunks))
