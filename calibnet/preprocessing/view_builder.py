"""The one path from a recording's frames to the views that matchers get."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from calibnet.geometry.ground import GroundFrame
from calibnet.geometry.motion import Motion
from calibnet.matching.protocol import View
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.ego_motion import EgoMotion
from calibnet.motion.local_map import build_local_map
from calibnet.motion.moving_points import find_moving_points
from calibnet.motion.odometry import load_neighbours
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.progress import Progress, ignore_progress, track_progress
from calibnet.recordings.prefetch import map_with_prefetch
from calibnet.recordings.recording import Scan

ViewsByCamera = Mapping[str, Sequence[View]]


@dataclass(frozen=True, eq=False)
class ViewBuilder:
    """Adds to each image its lens, its lag, the vertical, and its scan compensated for motion.

    With the defaults it gives the frames as they were recorded, as the paper's procedure needs.
    """

    loader: FrameLoader
    ground: GroundFrame | None = None
    sweep: SweepModel = field(default_factory=SweepModel)
    motions: Mapping[int, Motion] | None = None
    """By frame index. If given, a frame without a motion has no views."""
    use_neighbours: bool = False
    """Whether neighbouring scans fill a sparse scan and reveal moving objects. It needs `ground`
    and `motions`."""

    def with_ego_motion(self, ego_motion: EgoMotion | None) -> ViewBuilder:
        if ego_motion is None:
            return replace(self, motions=None)
        return replace(self, sweep=ego_motion.sweep, motions=ego_motion.motions)

    def build_views(
        self, frame_index: int, raw_scan: Scan, images: Mapping[str, Tensor]
    ) -> dict[str, View]:
        """Return one frame's views by camera name. They share one scan."""
        recording, scan = self.loader.recording, raw_scan
        motion = moving_points = None
        if self.motions is not None:
            if (motion := self.motions.get(frame_index)) is None:
                return {}
            scan = self.sweep.deskew_scan(raw_scan, motion)
            if self.use_neighbours and self.ground:
                neighbours = load_neighbours(recording, frame_index)
                moving_points = find_moving_points(scan, neighbours, motion, self.sweep)
                scan = build_local_map(
                    recording, frame_index, raw_scan, motion, self.sweep, self.ground
                )
        return {
            name: View(
                frame=frame_index,
                image=image,
                scan=scan,
                lens=recording.rig.cameras[name].lens,
                up=self.ground.up if self.ground else None,
                motion=motion,
                lag_s=self._get_lag_s(frame_index, name),
                name=recording.frames[frame_index].name,
                moving_points=moving_points,
                readout_time_s=recording.rig.cameras[name].readout_time_s or 0.0,
            )
            for name, image in images.items()
        }

    def load_frame_views(self, frame_index: int, camera_names: Iterable[str]) -> dict[str, View]:
        if (scan := self.loader.load_scan(frame_index)) is None:
            return {}
        return self.build_views(
            frame_index, scan, self.loader.load_images(frame_index, camera_names)
        )

    def stream_views(
        self, indices_by_camera: Mapping[str, Sequence[int]], task: str, progress: Progress
    ) -> Iterator[tuple[str, View]]:
        """Yield camera names with views in frame order, loading one frame ahead."""
        names_by_frame = group_cameras_by_frame(indices_by_camera)
        for views in map_with_prefetch(
            lambda index: self.load_frame_views(index, names_by_frame[index]),
            track_progress(list(names_by_frame), task, progress),
        ):
            yield from views.items()

    def load_views(
        self, indices_by_camera: Mapping[str, Sequence[int]], progress: Progress = ignore_progress
    ) -> ViewsByCamera:
        views: dict[str, list[View]] = {name: [] for name in indices_by_camera}
        for name, view in self.stream_views(indices_by_camera, "Reading frames", progress):
            views[name].append(view)
        return views

    def _get_lag_s(self, frame_index: int, name: str) -> float:
        """Without a stated offset, the middle of the sweep is the nearest to every convention."""
        recording = self.loader.recording
        is_stated = recording.rig.cameras[name].time_offset_s is not None
        return recording.get_lag_s(frame_index, name) + is_stated * self.sweep.forward_time_s


def group_cameras_by_frame(indices_by_camera: Mapping[str, Sequence[int]]) -> dict[int, list[str]]:
    """Return the camera names for each frame index, in increasing order."""
    names_by_frame: dict[int, list[str]] = defaultdict(list)
    for name, indices in indices_by_camera.items():
        for index in indices:
            names_by_frame[index].append(name)
    return dict(sorted(names_by_frame.items()))
