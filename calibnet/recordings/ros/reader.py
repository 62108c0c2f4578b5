"""A bag as a recording."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from calibnet.errors import DamagedFrameError, RecordingError
from calibnet.formats import tf
from calibnet.formats.urdf import apply_urdf
from calibnet.geometry.rig import Camera, Lidar, Rig, SweepStamp
from calibnet.recordings import sweeps
from calibnet.recordings.files import probe_image_size
from calibnet.recordings.recording import LidarScans, Recording
from calibnet.recordings.ros import cloud_messages, lidars
from calibnet.recordings.ros.bag import Bag
from calibnet.recordings.ros.bag_files import find_storage_files
from calibnet.recordings.ros.cameras import CameraContext, build_camera
from calibnet.recordings.ros.indexing import TopicIndex, index_bag
from calibnet.recordings.ros.pairing import measure_latency_s, pair_images
from calibnet.recordings.ros.selection import select_lidar_topic, select_streams
from calibnet.recordings.ros.streams import Stream, list_streams, read_camera_infos


def is_bag(path: Path) -> bool:
    return bool(find_storage_files(path))


def read_bag(
    path: Path,
    rig: Rig | None,
    lidar_topic: str | None = None,
    cameras: Sequence[str] = (),
    parts: Sequence[Path] = (),
) -> Recording:
    reader = BagReader(path, rig, parts)
    lidar_topic = reader.select_lidar_topic(lidar_topic)
    reader.select_further_topics(lidar_topic)
    streams = reader.select_streams(cameras)
    reader.index_topics(lidar_topic, streams.values())
    for name, stream in streams.items():
        reader.add_camera(name, stream)
        reader.pair_camera(name, stream)
    return reader.build_recording()


class BagReader:
    """The steps of `read_bag`. `inspect` runs the same steps, and continues after errors."""

    def __init__(self, path: Path, rig: Rig | None, parts: Sequence[Path] = ()) -> None:
        self.bag = Bag(path, parts)
        self.further_topics: dict[str, str] = {}
        """By LiDAR name. Without a rig file, they are known after `index_topics`."""
        self._candidate_topics: list[str] = []
        self.indexes: Mapping[str, TopicIndex] = {}
        self.lens_notes: dict[str, str] = {}
        self._stated_rig = None if rig is None or rig.is_urdf_only else rig
        self._urdf = rig.urdf if rig else {}
        self._infos = read_camera_infos(self.bag)
        self._cameras: dict[str, Camera] = {}
        self._image_indices: dict[str, NDArray[np.intp]] = {}

    def select_lidar_topic(self, topic: str | None) -> str:
        stated_topic = self._stated_rig.lidar_topic if self._stated_rig else None
        return select_lidar_topic(self.bag, topic or stated_topic)

    def select_further_topics(self, lidar_topic: str) -> None:
        if self._stated_rig:
            stated_lidars = self._stated_rig.lidars
            self.further_topics = lidars.find_stated_topics(self.bag, stated_lidars, lidar_topic)
        else:
            self._candidate_topics = lidars.list_candidate_topics(self.bag, lidar_topic)

    def select_streams(self, cameras: Sequence[str]) -> dict[str, Stream]:
        streams = list_streams(self.bag, self._infos)
        return select_streams(self.bag, streams, self._stated_rig, cameras)

    def index_topics(self, lidar_topic: str | None, streams: Collection[Stream]) -> None:
        """Make the one pass over the bag. Without `lidar_topic`, index every cloud."""
        cloud_topics = [lidar_topic] if lidar_topic else self.bag.list_topics("cloud")
        cloud_topics += [*self.further_topics.values(), *self._candidate_topics]
        image_topics = {stream.topic for stream in streams}
        self.indexes, self._transforms = index_bag(self.bag, cloud_topics, image_topics)
        self._lidar_topic = lidar_topic
        lidar_frame = lidars.get_frame_id(self.bag, lidar_topic) if lidar_topic else ""
        self._context = CameraContext(
            self._transforms.build_tree(), lidar_frame, self._infos.values()
        )
        if lidar_topic and self._candidate_topics:
            candidates = [self.indexes[topic] for topic in self._candidate_topics]
            self.further_topics = lidars.name_scanner_topics(
                candidates, self.indexes[lidar_topic], self._context.tree
            )

    def measure_image_size(self, stream: Stream) -> tuple[int, int]:
        index = self.indexes[stream.topic]
        if not len(index.stamps_s):
            raise RecordingError(
                f"the video on {stream.topic} has no keyframe with its parameter sets; "
                "record Annex B packets, and have the encoder repeat both"
            )
        if stream.size:
            return stream.size
        return probe_image_size([partial(index.read_image, i) for i in range(len(index.stamps_s))])

    def add_camera(self, name: str, stream: Stream) -> Camera:
        stated = self._stated_rig.cameras[name] if self._stated_rig else None
        camera, note = build_camera(stream, stated, self.measure_image_size(stream), self._context)
        self._cameras[name] = camera
        if note:
            self.lens_notes[name] = note
        return camera

    def pair_camera(self, name: str, stream: Stream) -> NDArray[np.intp]:
        """Return for each scan the index of its image, or -1."""
        assert self._lidar_topic
        offset_s = self._stated_rig.cameras[name].time_offset_s if self._stated_rig else None
        scans, images = self.indexes[self._lidar_topic], self.indexes[stream.topic]
        self._image_indices[name] = pair_images(scans, images, offset_s or 0.0)
        return self._image_indices[name]

    def build_rig(self) -> Rig:
        """Return the cameras added so far, with the part of the tf tree that an export needs."""
        stated = self._stated_rig.select_cameras(self._cameras) if self._stated_rig else Rig({})
        tree, lidar_frame = self._context.tree, self._context.lidar_frame
        further_lidars = {
            name: self._build_lidar(stated.lidars.get(name, Lidar()), topic)
            for name, topic in self.further_topics.items()
        }
        frames = [lidar_frame, *(camera.frame_id or "" for camera in self._cameras.values())]
        frames += [lidar.frame_id or "" for lidar in further_lidars.values()]
        # An export may have to name a new frame, which must not be one that the bag has.
        new_frames = [*map(tf.make_optical_frame_name, self._cameras)]
        new_frames += map(tf.make_lidar_frame_name, further_lidars)
        frames += [frame for frame in new_frames if frame in tree]
        rig = replace(
            stated,
            cameras=dict(self._cameras),
            lidars=further_lidars,
            lidar_topic=self._lidar_topic,
            lidar_frame_id=lidar_frame or stated.lidar_frame_id,
            tf=tf.prune_tree(tree, frames) or stated.tf,
        )
        if self._urdf and rig.cameras:
            rig = self._apply_urdf(rig, stated)
        if self._lidar_topic and rig.lidar_stamp is None:
            return replace(rig, lidar_stamp=_detect_sweep(self.indexes[self._lidar_topic]))
        return rig

    def build_recording(self) -> Recording:
        assert self._lidar_topic
        scans = self.indexes[self._lidar_topic]
        frames = []
        for scan_index, frame in enumerate(scans.list_scan_frames()):
            loaders, stamps_s = {}, {}
            for name, camera in self._cameras.items():
                if (image_index := int(self._image_indices[name][scan_index])) >= 0:
                    images = self.indexes[str(camera.topic)]
                    loaders[name] = partial(images.read_image, image_index)
                    stamps_s[name] = float(images.stamps_s[image_index])
            frames.append(replace(frame, images=loaders, camera_stamps_s=stamps_s))
        context = self._context
        return Recording(
            name=str(self.bag.path),
            rig=self.build_rig(),
            frames=frames,
            trajectory=self._transforms.build_trajectory(context.tree, context.lidar_frame),
            non_repetitive=self._is_non_repetitive(scans.topic),
            lens_notes=self.lens_notes,
            lidars={
                name: LidarScans(
                    self.indexes[topic].list_scan_frames(),
                    non_repetitive=self._is_non_repetitive(topic),
                )
                for name, topic in self.further_topics.items()
            },
            start_time_s=float(scans.log_times_s[0]),
        )

    def _apply_urdf(self, rig: Rig, stated: Rig) -> Rig:
        """The URDF overrules the bag's tf, and the rig file overrules both."""
        cleared = rig.with_urdf(self._urdf)
        rig = replace(
            rig,
            cameras={**cleared.cameras, **{name: rig.cameras[name] for name in stated.get_poses()}},
            lidars={
                **cleared.lidars,
                **{n: rig.lidars[n] for n in stated.get_lidar_poses().keys() & rig.lidars},
            },
            lidar_frame_id=stated.lidar_frame_id or rig.lidar_frame_id,
            tf=self._context.tree,
            urdf=self._urdf,
        )
        return apply_urdf(rig)

    def _is_non_repetitive(self, topic: str) -> bool:
        return cloud_messages.is_livox(self.bag.read_first_message(topic))

    def _build_lidar(self, stated: Lidar, topic: str) -> Lidar:
        lidar = replace(
            stated, topic=topic, stamp=stated.stamp or _detect_sweep(self.indexes[topic])
        )
        frame_id = lidars.get_frame_id(self.bag, topic)
        return lidars.locate_lidar(lidar, frame_id, self._context.tree, self._context.lidar_frame)


def _detect_sweep(scans: TopicIndex) -> SweepStamp | None:
    """Use a scan from the middle, since a driver's first one is often part of a turn."""
    with suppress(DamagedFrameError):
        message = scans.read_message(len(scans.stamps_s) // 2)
        if cloud_messages.decode_scan(message, scans.topic).times_s is None:
            points = cloud_messages.read_points_in_firing_order(message)
            period_s = sweeps.estimate_period_s(scans.stamps_s.tolist())
            return sweeps.detect_stamp(points, measure_latency_s(scans), period_s)
    return None
