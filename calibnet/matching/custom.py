"""A user's matcher as a network of a cascade, so that it is trained and stored like the others."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from calibnet.errors import InputError
from calibnet.geometry.matches import Matches
from calibnet.matching.cascade import make_cascade
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.plugins import find_matcher_class, get_class_path
from calibnet.matching.protocol import BatchMatcher, Matcher, MatcherCapabilities, View
from calibnet.settings import MatcherArguments


@dataclass(frozen=True)
class CustomSettings:
    class_path: str
    arguments: MatcherArguments = field(default_factory=dict)
    """The keyword arguments of its constructor."""
    label_sigma: tuple[float, float] = (0.0, 0.0)
    """Set by self-training: the sigma of its labels for each axis, in metres and degrees."""


class CustomNetwork(nn.Module):
    """A `BatchMatcher` whose parameters are those of `matcher`, if that is an `nn.Module`."""

    kind = "custom"

    def __init__(
        self, settings: CustomSettings, matcher: Matcher | BatchMatcher | None = None
    ) -> None:
        """Without `matcher`, construct one from `settings`."""
        super().__init__()
        self.settings = settings
        self.matcher = _construct_matcher(settings) if matcher is None else matcher
        adapt_matcher(self.matcher)  # raises if a member is missing

    @classmethod
    def from_matcher(
        cls, matcher: Matcher | BatchMatcher, arguments: MatcherArguments | None = None
    ) -> CustomNetwork:
        """`arguments` are stored with the weights, and construct the matcher when they load."""
        return cls(CustomSettings(get_class_path(matcher), arguments or {}), matcher)

    @property
    def capabilities(self) -> MatcherCapabilities:
        return adapt_matcher(self.matcher).capabilities.with_label_sigma(self.settings.label_sigma)

    def match_batch(
        self, views: Sequence[View], camera_from_lidar: Sequence[Tensor], cache: FeatureCache
    ) -> list[Matches]:
        return adapt_matcher(self.matcher).match_batch(views, camera_from_lidar, cache)


def includes_custom_network(networks: Sequence[nn.Module]) -> bool:
    return any(isinstance(network, CustomNetwork) for network in networks)


def adapt_matcher(matcher: Matcher | BatchMatcher) -> BatchMatcher:
    """Return the matcher with the full interface. Its matches keep their gradients."""
    return make_cascade([matcher])[0].matcher


def _construct_matcher(settings: CustomSettings) -> Matcher | BatchMatcher:
    matcher_class = find_matcher_class(settings.class_path)
    try:
        inspect.signature(matcher_class).bind(**settings.arguments)
    except TypeError as error:
        raise InputError(
            f"cannot construct {settings.class_path} ({error}); check matcher_arguments"
        ) from error
    return matcher_class(**settings.arguments)
