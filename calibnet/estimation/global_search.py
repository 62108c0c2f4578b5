"""Candidate poses for a camera that has no usable first guess."""

import heapq
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.pnp import solve_confident_pnp
from calibnet.geometry import poses
from calibnet.geometry.ground import GroundFrame
from calibnet.geometry.matches import join_matches
from calibnet.matching.cascade import MatchingPass
from calibnet.matching.protocol import View
from calibnet.recordings.recording import sample_evenly
from calibnet.settings import Settings

_FRAME_COUNT, _FINALIST_COUNT = 4, 2
"""Half of the frames screen a group of starts, and all of them score its finalists."""
_RANSAC_ITERATIONS = 1000
_MAX_HEADING_STEP_RAD = math.radians(30)
_MIN_SCORE = 0.1
"""The inlier ratio of a wide pass that justifies a full alignment."""
_MIN_MATCHES_PER_FRAME = 100
"""With fewer, the score is reduced in proportion, so that a small part of a scan cannot win."""
_VEHICLE_ORIGIN_HEIGHT_M = 0.4
"""An origin below this height over the ground may be a vehicle frame's, and not the scanner's."""
_VEHICLE_CAMERA_HEIGHT_M = 1.5
_ROLLS_AND_PITCHES_DEG = ((0, 0), (180, 0), (90, 0), (-90, 0), (0, 35))
"""The most common mounting first. A positive pitch looks down."""


def generate_candidates(
    views: Sequence[View],
    guess: Tensor | None,
    ground: GroundFrame,
    matching_pass: MatchingPass,
    settings: Settings,
) -> Iterator[Tensor]:
    """Lazily yield the best pose of each group of starts, if its score is high enough."""
    sampled_views, arguments = sample_evenly(views, _FRAME_COUNT), (matching_pass, settings)
    for starts in _generate_start_groups(guess, ground, sampled_views[0]):
        screened = [
            score_start(sampled_views[1::2] or sampled_views, s, *arguments)[0] for s in starts
        ]
        finalists = heapq.nlargest(_FINALIST_COUNT, range(len(starts)), screened.__getitem__)
        scored = [
            score_start(sampled_views, starts[index], *arguments)
            for index in finalists
            if screened[index] >= _MIN_SCORE
        ]
        if scored and (best := max(scored, key=lambda candidate: candidate[0]))[0] >= _MIN_SCORE:
            yield best[1]


def score_start(
    views: Sequence[View], start: Tensor, matching_pass: MatchingPass, settings: Settings
) -> tuple[float, Tensor]:
    """Match once from `start`, and return the score and the pose that RANSAC finds."""
    lens = views[0].lens
    matches = join_matches(list(matching_pass.match_views(views, [start] * len(views))))
    pose = solve_confident_pnp(matches, lens, start, settings.seed, _RANSAC_ITERATIONS)
    if pose is None:
        return 0.0, start
    # A wide pass centres each window on its mode, so only the modes are informative.
    fit = CameraFit(lens, pose, matches)
    threshold_px = fit.get_inlier_threshold_px(settings.adjustment)
    inlier_ratio = matches.count_inliers(fit.projections, threshold_px) / len(matches)
    coverage = min(len(matches) / (_MIN_MATCHES_PER_FRAME * len(views)), 1)
    return inlier_ratio * coverage, pose


def list_level_starts(view: View, ground: GroundFrame) -> Tensor:
    """Return the (N, 4, 4) poses of the most common mounting, at all headings."""
    return next(_generate_start_groups(None, ground, view))


def _generate_start_groups(
    guess: Tensor | None, ground: GroundFrame, view: View
) -> Iterator[Tensor]:
    """Yield the inverted guess, and then all headings for each mounting and position."""
    heading_step_rad = min(_MAX_HEADING_STEP_RAD, view.lens.width / view.lens.focal_px / 2)
    origin = view.scan.origin.double()
    positions = [origin]
    if ground.is_oriented and ground.ground_height_m > -_VEHICLE_ORIGIN_HEIGHT_M:
        height_m = ground.ground_height_m + _VEHICLE_CAMERA_HEIGHT_M
        positions.insert(0, origin + height_m * ground.up_axis)
    if guess is not None:
        yield poses.inverse(guess)[None]
        guessed_position = poses.inverse(guess)[:3, 3]
        if (guessed_position - positions[0]).norm() > _VEHICLE_CAMERA_HEIGHT_M:
            positions.append(guessed_position)
    heading_count = math.ceil(math.tau / heading_step_rad)
    angles = torch.zeros(heading_count, 3, dtype=torch.float64)
    angles[:, 2] = torch.arange(heading_count) * math.tau / heading_count
    for roll_and_pitch_deg in _ROLLS_AND_PITCHES_DEG:
        angles[:, :2] = angles.new_tensor(roll_and_pitch_deg).deg2rad()
        rotations = ground.compute_rotation().T @ poses.rotation_zyx(angles)
        for position in positions:
            lidar_from_body = poses.rigid(rotations, position.expand(heading_count, 3))
            yield poses.inverse(lidar_from_body @ poses.BODY_FROM_OPTICAL)
