"""What further LiDARs are registered to. Each target is built once, when it is first needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from calibnet.estimation.lidar_registration import LidarFit, ScanSample
from calibnet.geometry import poses
from calibnet.geometry.motion import Motion
from calibnet.motion.odometry import choose_voxel_size_m
from calibnet.motion.registration import downsample_scan
from calibnet.motion.surfel_alignment import (
    POINT_SPACING_VOXELS,
    RigState,
    SurfelMap,
    extract_oriented_surfels,
)
from calibnet.motion.trajectory_map import build_trajectory_maps
from calibnet.preprocessing.further_lidar import FurtherLidar, list_usable_keyframes
from calibnet.preprocessing.prepared_views import PreparedViews
from calibnet.recordings.recording import sample_evenly

_SURFEL_COUNT = 20_000
_MIN_MAPPING_SPEED_M_S = 0.3
_STRETCH_COUNT = 3
"""Of the trajectory, over all recordings. Each recording has at least one."""
_SAMPLES_PER_STRETCH = 12

RigStates = Mapping[int, RigState]
"""By the reference's frame index."""


@dataclass(frozen=True, eq=False)
class RegistrationTargets:
    prepared: PreparedViews
    frame_ranges: Sequence[range]
    """Of each recording."""

    @cached_property
    def keyframe_states(self) -> RigStates:
        """The reference's keyframes, each with its own deskewed scan."""
        ego_motion, states = self.prepared.ego_motion, {}
        for index in list_usable_keyframes(self.prepared):
            scan, motion = self.prepared.raw_scans[index], Motion()
            if ego_motion:
                motion = ego_motion.motions[index]
                scan = ego_motion.sweep.deskew_scan(scan, motion)
            voxel_size_m = choose_voxel_size_m(scan)
            surfels = extract_oriented_surfels(scan, voxel_size_m, _SURFEL_COUNT)
            states[index] = RigState(SurfelMap(surfels, voxel_size_m), motion=motion)
        return states

    @cached_property
    def map_states(self) -> RigStates:
        """Frames in maps along the trajectory; none unless the rig is known to move."""
        if (ego_motion := self.prepared.ego_motion) is None:
            return {}
        stretch_count = max(_STRETCH_COUNT // len(self.frame_ranges), 1)
        states: dict[int, RigState] = {}
        for frame_range in self.frame_ranges:
            indices = [
                index
                for index, motion in sorted(ego_motion.motions.items())
                if index in frame_range and motion.speed_m_s > _MIN_MAPPING_SPEED_M_S
            ]
            starts = indices[:: len(indices) // stretch_count + 1]
            found_states = build_trajectory_maps(
                self.prepared.loader.recording,
                {index: ego_motion.motions[index] for index in starts},
                ego_motion.sweep,
            )
            states |= sample_evenly(
                list(found_states.items()), _SAMPLES_PER_STRETCH * stretch_count
            )
        return states

    def sample_scans(self, lidar: FurtherLidar, states: RigStates) -> list[ScanSample]:
        labels = self.prepared.position_labels
        return [
            ScanSample(
                frame_index=index,
                viewpoint=labels[index] if states[index].target.path_m is None else index,
                state=states[index],
                scan=downsample_scan(
                    item.scan, POINT_SPACING_VOXELS * states[index].target.voxel_size_m
                ),
                lag_s=item.lag_s,
            )
            for index, item in lidar.pair_scans(states).items()
        ]


def build_lidar_states(fit: LidarFit, keyframe_states: RigStates) -> RigStates:
    """Return the keyframes of a registered LiDAR, with its scans in place of the reference's."""
    states = {}
    for sample, pair in zip(fit.samples, fit.pairs, strict=True):
        if (state := keyframe_states.get(sample.frame_index)) is not None:
            time_s = pair.lag_s + fit.alignment.time_offset_s
            scan_from_source = state.motion.compute_pose(time_s) @ poses.inverse(
                fit.alignment.source_from_reference
            )
            target = SurfelMap(pair.source.transform(scan_from_source), state.target.voxel_size_m)
            states[sample.frame_index] = replace(state, target=target)
    return states
