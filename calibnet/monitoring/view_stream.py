"""Views from a live stream of frames, through the same motion pipeline as a calibration's."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from calibnet.geometry.ground import GroundFrame, estimate_ground_frame
from calibnet.geometry.motion import Motion
from calibnet.geometry.rig import Rig
from calibnet.matching.protocol import View
from calibnet.motion.ego_motion import EgoMotion, MotionSource, estimate_ego_motion
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.preprocessing.keyframes import has_same_viewpoint
from calibnet.preprocessing.view_builder import ViewBuilder
from calibnet.recordings.recording import Frame, Recording, Scan
from calibnet.recordings.sweeps import add_point_times

_VELOCITY_HISTORY_SIZE = 512
_MIN_TRAVEL_SPEED_M_S = 0.3
"""Slower frames do not count towards the direction of travel."""


@dataclass(frozen=True)
class StreamFrame:
    index: int
    scan: Scan
    images: Mapping[str, Tensor]
    stamp_s: float | None
    camera_stamps_s: Mapping[str, float]
    odometry: Motion | None

    def to_recording_frame(self) -> Frame:
        """Return it without image loaders, since the stream holds the images themselves."""
        return Frame(str(self.index), lambda: self.scan, {}, self.stamp_s, self.camera_stamps_s)


class ViewStream:
    """Buffers three frames, since a frame's motion needs the scans before and after it."""

    def __init__(self, rig: Rig, source: MotionSource, is_compensated: bool) -> None:
        self._rig, self._source, self._is_compensated = rig, source, is_compensated
        self._frames: deque[StreamFrame] = deque(maxlen=3)
        self._velocities: deque[Tensor] = deque(maxlen=_VELOCITY_HISTORY_SIZE)
        self.ground: GroundFrame | None = None
        self.ego_motion: EgoMotion | None = None
        """Of the last frame whose motion was estimated."""

    @property
    def current_frame(self) -> StreamFrame | None:
        """The frame before the newest."""
        return self._frames[-2] if len(self._frames) > 1 else None

    def add_frame(self, frame: StreamFrame) -> None:
        self._frames.append(frame)

    def build_views(self, camera_names: Collection[str]) -> dict[str, View] | None:
        """Return the views of `current_frame`, or None if its motion is needed and unknown."""
        frame, position = self._frames[-2], len(self._frames) - 2
        if self.ground is None:
            clouds = [item.scan.points - item.scan.origin for item in self._frames]
            self.ground = estimate_ground_frame(clouds)
        images = {name: frame.images[name] for name in camera_names}
        frames = [item.to_recording_frame() for item in self._frames]
        frames[position] = replace(frames[position], images={n: images[n].clone for n in images})
        recording = Recording(
            "stream", self._rig.select_cameras(images), frames, compensated=self._is_compensated
        )
        recording = add_point_times(recording)
        scan = recording.frames[position].scan()
        ego_motion = estimate_ego_motion(
            recording,
            {position: scan},
            self.ground,
            self._source,
            odometry={position: frame.odometry} if frame.odometry else {},
            scan_direction=self.ego_motion.sweep.direction if self.ego_motion else None,
            past_velocities=self._velocities,
        )
        builder = ViewBuilder(FrameLoader(recording), self.ground)
        if ego_motion:
            self.ego_motion, builder = ego_motion, builder.with_ego_motion(ego_motion)
            if ego_motion.motions[position].speed_m_s > _MIN_TRAVEL_SPEED_M_S:
                self._velocities.append(ego_motion.motions[position].velocity)
        elif self._is_stationary(frame):
            builder = replace(builder, motions={position: Motion()})
        else:
            return None
        views = builder.build_views(position, scan, images)
        return {name: replace(view, frame=frame.index) for name, view in views.items()}

    def set_scan_direction(self, direction: float) -> None:
        assert self.ego_motion
        sweep = replace(self.ego_motion.sweep, direction=direction)
        self.ego_motion = replace(self.ego_motion, sweep=sweep)

    def _is_stationary(self, frame: StreamFrame) -> bool:
        """Return whether a frame whose motion was not estimated may be taken as stationary."""
        if self._source == "off" or (frame.stamp_s is None and self._source != "odometry"):
            return True
        neighbours = [item for item in self._frames if item is not frame]
        return all(has_same_viewpoint(frame.scan, item.scan) for item in neighbours)
