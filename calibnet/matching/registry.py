"""The kinds of network that a weights file can hold, and the matchers that each provides."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from calibnet.errors import InputError
from calibnet.matching.cmrnext.matcher import CmrNextMatcher
from calibnet.matching.cmrnext.network import CmrNext, CmrNextSettings
from calibnet.matching.compact.matcher import CompactMatcher
from calibnet.matching.compact.network import CompactNetwork, CompactSettings
from calibnet.matching.custom import CustomNetwork, CustomSettings
from calibnet.matching.head.network import HeadSettings, MatchHead, WeightedMatcher
from calibnet.matching.protocol import BatchMatcher
from calibnet.settings import Settings

Network = CompactNetwork | CmrNext | MatchHead | CustomNetwork
Matchers = list[BatchMatcher]


@dataclass(frozen=True)
class NetworkKind:
    settings_type: type
    """A dataclass, which the weights file stores as JSON."""
    build_network: Callable[[Any], Network]
    extend_cascade: Callable[[Matchers, Any, Settings, bool], Matchers]
    """From the preceding matchers, a network that it may modify, the settings, and whether to
    use bfloat16."""
    builds_on_meta_device: bool = True
    """Whether its `state_dict` holds all of its tensors."""


def _append_compact_matchers(
    matchers: Matchers, network: CompactNetwork, settings: Settings, reduced_precision: bool
) -> Matchers:
    network.fuse()
    passes = network.settings.passes
    return [*matchers, *(CompactMatcher(network, item, reduced_precision) for item in passes)]


def _append_cmrnext_matcher(
    matchers: Matchers, network: CmrNext, settings: Settings, reduced_precision: bool
) -> Matchers:
    radius_px = settings.occlusion_radius_px
    occlusion = (radius_px, settings.occlusion_threshold) if radius_px else None
    matcher = CmrNextMatcher(network, settings.half_resolution, occlusion, reduced_precision)
    return [*matchers, matcher]


def _append_custom_matcher(matchers: Matchers, network: CustomNetwork, *_: object) -> Matchers:
    return [*matchers, network]


def _attach_head(matchers: Matchers, head: MatchHead, *_: object) -> Matchers:
    if not matchers:
        raise InputError("a match head weights another matcher; give that one's weights before it")
    return [*matchers[:-1], WeightedMatcher(matchers[-1], head)]


NETWORK_KINDS = {
    CompactNetwork.kind: NetworkKind(CompactSettings, CompactNetwork, _append_compact_matchers),
    CmrNext.kind: NetworkKind(CmrNextSettings, CmrNext, _append_cmrnext_matcher),
    MatchHead.kind: NetworkKind(HeadSettings, MatchHead, _attach_head),
    CustomNetwork.kind: NetworkKind(
        CustomSettings, CustomNetwork, _append_custom_matcher, builds_on_meta_device=False
    ),
}


def build_matchers(networks: Sequence[Network], settings: Settings) -> list[BatchMatcher]:
    """Return the matchers of copies of these networks, on `settings.device`."""
    device = find_device(settings.device)
    reduced_precision = settings.reduced_precision and has_bfloat16(device)
    matchers: list[BatchMatcher] = []
    for network in map(deepcopy, networks):
        network.to(device).eval()
        extend_cascade = NETWORK_KINDS[network.kind].extend_cascade
        matchers = extend_cascade(matchers, network, settings, reduced_precision)
    return matchers


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware supports it; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", "cuda", *gpu_names] if gpu_names else ["cpu"]
    if name not in choices:
        raise InputError(f"there is no device {name}; choose --device from {', '.join(choices)}")
    return torch.device(name)
