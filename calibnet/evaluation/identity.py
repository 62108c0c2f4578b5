"""The name and the hash of the matcher that an evaluation measured."""

import hashlib
import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from calibnet import bundled
from calibnet.evaluation.cache import compute_digest
from calibnet.matching.custom import CustomNetwork
from calibnet.matching.protocol import BatchMatcher, Matcher
from calibnet.matching.weights import list_configured_weights, load_configured_networks
from calibnet.settings import Settings

_BUNDLED_NAMES = {bundled.WEIGHTS: "bundled", bundled.SIMULATION_WEIGHTS: "simulation"}
_RUN_FILE_STEMS = ("weights", "best", "last")
"""Every run writes these, so their directory is part of the name."""


@dataclass(frozen=True)
class MatcherIdentity:
    name: str
    sha256: str
    """For a single weights file, that of the file."""

    def format_text(self) -> str:
        return f"{self.name} ({self.sha256[:12]})"


def identify_matchers(
    settings: Settings, matchers: Sequence[Matcher | BatchMatcher] | None
) -> MatcherIdentity:
    """Identify these objects, or without any the matchers that `settings` name."""
    if matchers is not None:
        parts = list(map(_identify_object, matchers))
    else:
        networks = load_configured_networks(settings)  # reports a missing or damaged file
        parts = list(map(_identify_file, list_configured_weights(settings)))
        if settings.matcher:
            parts.append(_identify_object(networks[-1].matcher))
        elif isinstance(networks[-1], CustomNetwork):
            name = f"{type(networks[-1].matcher).__name__} in {parts[-1].name}"
            parts[-1] = MatcherIdentity(name, parts[-1].sha256)
    if len(parts) == 1:
        return parts[0]
    sha256 = hashlib.sha256("".join(part.sha256 for part in parts).encode()).hexdigest()
    return MatcherIdentity(" + ".join(part.name for part in parts), sha256)


def _identify_file(path: Path) -> MatcherIdentity:
    name = path.name
    if path.stem in _RUN_FILE_STEMS:
        name = f"{path.resolve().parent.name}/{name}"
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return MatcherIdentity(_BUNDLED_NAMES.get(path, name), sha256)


def _identify_object(matcher: object) -> MatcherIdentity:
    """Hash the source of its class, its parameters, and its attributes that are plain values."""
    name, source = type(matcher).__name__, ""
    with suppress(OSError, TypeError):  # a class from an interactive session has none
        source = inspect.getsource(type(matcher))
    state: dict[str, object] = {}
    for key, value in {"": matcher, **getattr(matcher, "__dict__", {})}.items():
        if isinstance(value, nn.Module):
            state[key] = {k: v.cpu() for k, v in value.state_dict().items() if type(v) is Tensor}
        elif isinstance(value, Tensor):
            state[key] = value.detach().cpu()
        elif isinstance(value, int | float | str) and key != "training":
            state[key] = value
    digest = compute_digest(name, source, state)
    return MatcherIdentity(name, hashlib.sha256(digest.encode()).hexdigest())
