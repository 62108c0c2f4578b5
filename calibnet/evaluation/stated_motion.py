"""The motion that a data set states, which moves its compensated scans to each image's time."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.motion import Motion
from calibnet.matching.protocol import View
from calibnet.motion.deskewing import SweepModel
from calibnet.motion.ego_motion import sample_odometry
from calibnet.preprocessing.view_builder import ViewBuilder
from calibnet.recordings.recording import Recording, Scan

COMPENSATED_SWEEP = SweepModel(direction=0.0)
_MIN_LAG_S = 0.005
"""Over a shorter time, the poses' noise would dominate the velocity."""


def list_stated_motions(recording: Recording) -> dict[int, Motion]:
    """Return the motions by frame index; none unless the scans are known to be compensated."""
    if not recording.compensated:
        return {}
    return sample_odometry(recording, range(len(recording.frames)))


class StatedMotionBuilder(ViewBuilder):
    """Gives each view a motion that passes through the trajectory's own pose at its exposure."""

    def build_views(
        self, frame_index: int, raw_scan: Scan, images: Mapping[str, Tensor]
    ) -> dict[str, View]:
        views = super().build_views(frame_index, raw_scan, images)
        return {name: self._fit_motion(view) for name, view in views.items()}

    def _fit_motion(self, view: View) -> View:
        recording = self.loader.recording
        stamp_s, trajectory = recording.frames[view.frame].lidar_stamp_s, recording.trajectory
        if trajectory is None or stamp_s is None or abs(view.lag_s) < _MIN_LAG_S:
            return view
        world_from_scan = trajectory.interpolate_pose(stamp_s)
        world_from_exposure = trajectory.interpolate_pose(stamp_s + view.lag_s)
        if world_from_scan is None or world_from_exposure is None:
            return view
        scan_from_exposure = poses.inverse(world_from_scan) @ world_from_exposure
        return replace(view, motion=Motion.from_poses([view.lag_s], scan_from_exposure[None]))
