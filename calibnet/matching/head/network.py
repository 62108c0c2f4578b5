"""A small network that gives each match a weight, and an information along each image axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from calibnet.geometry.matches import Matches
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.head.features import FEATURE_COUNT, compute_match_features
from calibnet.matching.likelihood import Likelihoods
from calibnet.matching.protocol import BatchMatcher, MatcherCapabilities, View

_INITIAL_LOGITS = (-1.0, 2.0, 2.0)
"""A new head weights all matches equally, and keeps 88% of their information."""
_OUTPUT_GAIN = 3.0
_MIN_FACTOR = 1e-3
"""Bounds the factors from below, so that a pose stays constrained whatever the head has learnt."""


@dataclass(frozen=True)
class HeadSettings:
    width: int = 48
    """Channels of its two hidden layers."""
    label_sigma: tuple[float, float] = (0.0, 0.0)
    """Set by self-training: the sigma of its labels for each axis, in metres and degrees."""


class MatchHead(nn.Module):
    """It never moves a match, so it cannot learn an offset of its labels directly."""

    kind = "head"

    def __init__(self, settings: HeadSettings) -> None:
        super().__init__()
        self.settings = settings
        last = nn.Linear(settings.width, len(_INITIAL_LOGITS))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.layers = nn.Sequential(
            nn.Linear(FEATURE_COUNT, settings.width),
            nn.LayerNorm(settings.width, elementwise_affine=False),
            nn.Tanh(),
            nn.Linear(settings.width, settings.width),
            nn.LayerNorm(settings.width, elementwise_affine=False),
            nn.Tanh(),
            last,
        )

    def forward(self, matches: Matches, features: Tensor) -> Matches:
        """Return one view's matches with their learnt weight and information."""
        logits = self.layers(features).float() * _OUTPUT_GAIN / self.settings.width**0.5
        # No loss depends on the weights' common scale, which would drift until they saturate.
        mean_logits = logits.mean(0) * features.new_tensor([1, 0, 0])
        logits = logits - mean_logits + features.new_tensor(_INITIAL_LOGITS)
        factors = (_MIN_FACTOR + (1 - _MIN_FACTOR) * logits.sigmoid()).to(matches.confidence)
        weight, retained = factors[:, 0], factors[:, 1:]
        confidence = weight * matches.confidence
        if not isinstance(matches, Likelihoods):
            information = torch.diag_embed(retained)
            if matches.information is not None:
                roots = retained.sqrt()
                information = roots[:, :, None] * matches.information * roots[:, None, :]
            return replace(matches, confidence=confidence, information=information)
        # A distribution loses its information along an axis by mixing with its mean along it.
        ratios = matches.ratios
        for retained_fraction, dimension in zip(retained.T, (2, 1), strict=True):
            marginal = ratios.mean(dimension, keepdim=True)
            ratios = torch.addcmul(marginal, retained_fraction[:, None, None], ratios - marginal)
        weight = weight if matches.weight is None else weight * matches.weight
        return replace(matches, confidence=confidence, ratios=ratios, weight=weight)


@dataclass(frozen=True)
class WeightedMatcher:
    """A matcher whose matches pass through a head."""

    matcher: BatchMatcher
    head: MatchHead

    @property
    def capabilities(self) -> MatcherCapabilities:
        return self.matcher.capabilities.with_label_sigma(self.head.settings.label_sigma)

    @torch.no_grad()
    def match_batch(
        self, views: Sequence[View], camera_from_lidar: Sequence[Tensor], cache: FeatureCache
    ) -> list[Matches]:
        device = next(self.head.parameters()).device
        results = self.matcher.match_batch(views, camera_from_lidar, cache)
        return [
            self.head(matches.to(device), compute_match_features(view, pose, matches).to(device))
            for view, pose, matches in zip(views, camera_from_lidar, results, strict=True)
        ]
