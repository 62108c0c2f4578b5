"""The matcher under a match head. It is not trained, so each of its results is computed once."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from calibnet.evaluation.cache import compute_digest, compute_source_digest, load_or_compute
from calibnet.geometry.matches import Matches
from calibnet.matching.custom import includes_custom_network
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.head.features import compute_match_features
from calibnet.matching.likelihood import Likelihoods
from calibnet.matching.protocol import View
from calibnet.matching.registry import Network, build_matchers
from calibnet.matching.weights import serialize_networks
from calibnet.settings import Settings


class FrozenMatcher:
    """The last pass of a cascade, whose matches and their features are cached on disk."""

    def __init__(
        self, networks: Sequence[Network], device: torch.device, cache_directory: str | None
    ) -> None:
        """Without `cache_directory`, the cache lasts as long as this object.

        So does that of a user's matcher, whose code may change between runs.
        """
        self._matcher = build_matchers(networks, Settings(device=str(device)))[-1]
        self._device = device
        if cache_directory is None or includes_custom_network(networks):
            self._temporary_directory = TemporaryDirectory()
            cache_directory = self._temporary_directory.name
        self._cache_directory = Path(cache_directory)
        source_digest = compute_source_digest("geometry", "matching")
        self._digest = compute_digest(serialize_networks(networks), device.type, source_digest)

    def match(self, view: View, camera_from_lidar: Tensor) -> tuple[Matches, Tensor]:
        """Return the matches, and the head's input for them."""

        @torch.no_grad()
        def compute_entry() -> dict[str, Tensor]:
            with torch.autocast(self._device.type, enabled=False):
                [matches] = self._matcher.match_batch([view], [camera_from_lidar], FeatureCache(0))
                if self._matcher.capabilities.output == "points":
                    matches = matches.drop_likelihoods()
                features = compute_match_features(view, camera_from_lidar, matches)
            return {k: v.clone() for k, v in matches.get_columns().items()} | {"features": features}

        key = compute_digest(self._digest, view, camera_from_lidar)
        entry = load_or_compute(self._cache_directory, key, compute_entry)
        features = entry.pop("features").to(self._device)
        matches = Likelihoods(**entry) if "ratios" in entry else Matches(**entry)
        return matches.to(self._device), features
