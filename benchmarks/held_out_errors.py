"""The pose errors that a set of weights leaves on test recordings, for comparing training methods.

Every set of weights runs its last pass from the same poses: those that the bundled weights' earlier
passes reach from ±0.3 m / ±10°. The matches under a head are cached, so heads share them.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from benchmarks.outcomes import perturb_guesses
from benchmarks.resuming import OUTPUT_DIRECTORY
from calibnet import MatcherCapabilities, Settings
from calibnet.estimation.coarse_to_fine import align_cameras
from calibnet.evaluation.cache import compute_digest, compute_source_digest, load_or_compute
from calibnet.geometry import poses
from calibnet.matching.cascade import make_cascade
from calibnet.matching.head.network import MatchHead
from calibnet.matching.weights import load_matchers, load_networks, resolve_weights_paths
from calibnet.training.frozen_matcher import FrozenMatcher

MATCH_CACHE = OUTPUT_DIRECTORY / "matches"
_SETTINGS = Settings(device="cpu")


@dataclass(frozen=True)
class CachedLastPass:
    matcher: FrozenMatcher
    head: MatchHead | None
    capabilities = MatcherCapabilities(output="likelihoods")

    def match_batch(self, views, camera_from_lidar, cache):
        results = map(self.matcher.match, views, camera_from_lidar, strict=True)
        return [self.head(*result) if self.head else result[0] for result in results]


def measure_errors(weights, sources):
    """Return the error of each source's cameras, in metres and degrees."""
    networks = load_networks(resolve_weights_paths(weights))
    head = networks.pop() if isinstance(networks[-1], MatchHead) else None
    cache_directory = str(MATCH_CACHE) if head or not weights else None
    matcher = FrozenMatcher(networks, torch.device("cpu"), cache_directory)
    cascade, errors = make_cascade([CachedLastPass(matcher, head)]), []
    for source in sources:
        views, starts, rig = run_earlier_passes(source)
        fits, truth = align_cameras(views, starts, cascade, _SETTINGS), rig.require_poses()
        errors.append([poses.measure_distance(fits[n].camera_from_lidar, truth[n]) for n in fits])
    return errors


@cache
def run_earlier_passes(source):
    """Return the source's views, its estimated poses, and its true rig."""
    labelled = source.open_recording(Path())
    views = labelled.load_views(labelled.frames, _SETTINGS.frames)
    guesses = perturb_guesses(labelled.recording, 0, 0.3, 10).rig.require_poses()

    def align_guesses():
        cascade = make_cascade(load_matchers(_SETTINGS)[:-1])
        fits = align_cameras(views, guesses, cascade, _SETTINGS)
        return {name: fit.camera_from_lidar for name, fit in fits.items()}

    version = compute_source_digest("matching", "estimation"), resolve_weights_paths(())
    starts = load_or_compute(MATCH_CACHE, compute_digest(version, views, guesses), align_guesses)
    return views, dict(sorted(starts.items())), labelled.recording.rig
