"""The input of the default procedure: the views of the rig's keyframes, held in memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from calibnet.geometry.ground import GroundFrame, estimate_ground_frame
from calibnet.matching.protocol import View
from calibnet.motion.ego_motion import EgoMotion, estimate_ego_motion, require_motion_source
from calibnet.motion.local_map import accumulate_stationary_scans
from calibnet.parallel import map_in_threads
from calibnet.preprocessing.frame_loader import FrameLoader, cache_scans
from calibnet.preprocessing.image_exposure import describe_blank_images
from calibnet.preprocessing.keyframes import label_rig_positions, select_rig_keyframes
from calibnet.preprocessing.view_builder import ViewBuilder, ViewsByCamera, group_cameras_by_frame
from calibnet.progress import Progress
from calibnet.recordings.recording import Recording, Scan
from calibnet.settings import Settings

_MIN_MOVING_SPEED_M_S = 0.5
_MIN_VELOCITY_VARIATION_M_S = 1.0
"""With less variation, errors of the odometry would be mistaken for a time offset."""


@dataclass(frozen=True)
class PreparedViews:
    loader: FrameLoader
    ground: GroundFrame
    raw_scans: Mapping[int, Scan]
    """By frame index, before motion compensation."""
    images: Mapping[int, Mapping[str, Tensor]]
    """By frame index and camera name."""
    ego_motion: EgoMotion | None = None

    @cached_property
    def views(self) -> ViewsByCamera:
        builder = ViewBuilder(self.loader, self.ground, use_neighbours=True)
        builder = builder.with_ego_motion(self.ego_motion)
        views: dict[str, list[View]] = {name: [] for name in self.loader.recording.rig.cameras}
        for frame_views in map_in_threads(
            lambda index: builder.build_views(index, self.raw_scans[index], self.images[index]),
            list(self.raw_scans),
        ):
            for name, view in frame_views.items():
                views[name].append(view)
        return views

    @cached_property
    def position_labels(self) -> dict[int, int]:
        """By frame index: equal for the frames at which the rig had the same pose."""
        motions = self.ego_motion.motions if self.ego_motion else {}
        if motions and all(motion.speed_m_s > _MIN_MOVING_SPEED_M_S for motion in motions.values()):
            return {index: index for index in self.raw_scans}
        labels = label_rig_positions(list(self.raw_scans.values()))
        return dict(zip(self.raw_scans, labels, strict=True))

    @cached_property
    def blank_cameras(self) -> dict[str, str]:
        """By name: the message for each camera whose images hold nothing to match."""
        messages = {name: describe_blank_images(self.list_images(name)) for name in self.views}
        return {name: message for name, message in messages.items() if message}

    def list_images(self, name: str) -> list[Tensor]:
        return [view.image for view in self.views[name]]

    def select_views(self, indices_by_camera: Mapping[str, Sequence[int]]) -> ViewsByCamera:
        return {
            name: [view for view in self.views[name] if view.frame in indices]
            for name, indices in indices_by_camera.items()
        }

    @property
    def is_time_offset_observable(self) -> bool:
        ego_motion = self.ego_motion
        return bool(ego_motion and ego_motion.velocity_variation_m_s > _MIN_VELOCITY_VARIATION_M_S)

    def with_ego_motion(self, ego_motion: EgoMotion) -> PreparedViews:
        """Return the compensated views, unless that leaves a camera without any."""
        compensated = replace(self, ego_motion=ego_motion)
        return compensated if all(compensated.views.values()) else self


def prepare_views(
    recording: Recording, settings: Settings, progress: Progress, max_focal_px: float = math.inf
) -> PreparedViews:
    """Select the keyframes, estimate the vertical and the motion, and load the images."""
    recording = cache_scans(recording)
    loader = FrameLoader(recording, max_focal_px=max_focal_px)
    progress("Selecting keyframes", 0, 1)
    keyframes = select_rig_keyframes(recording, settings.frames, loader.load_scan)
    progress("Selecting keyframes", 1, 1)
    loader.require_frames(keyframes.indices_by_camera)

    scans = keyframes.scans
    ground = estimate_ground_frame([scan.points - scan.origin for scan in scans.values()])
    names_by_frame = group_cameras_by_frame(keyframes.indices_by_camera)
    frame_images = map_in_threads(
        lambda index: loader.load_images(index, names_by_frame.get(index, ())),
        list(scans),
        "Reading images",
        progress,
    )
    images = dict(zip(scans, frame_images, strict=True))
    prepared = PreparedViews(loader, ground, scans, images)
    loader.require_frames(prepared.views)
    if not recording.rig.lidars and len(prepared.blank_cameras) == len(prepared.views):
        require_motion_source(recording, settings.motion)
        return prepared
    ego_motion = estimate_ego_motion(recording, scans, ground, settings.motion, progress)
    if recording.non_repetitive:
        scans = {i: accumulate_stationary_scans(recording, i, s, ground) for i, s in scans.items()}
        prepared = replace(prepared, raw_scans=scans)
    return prepared.with_ego_motion(ego_motion) if ego_motion else prepared
