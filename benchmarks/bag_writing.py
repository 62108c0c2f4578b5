"""Writing ROS bags, for the tests and the benchmarks."""

from contextlib import contextmanager
from fractions import Fraction

import cv2
import mcap.writer
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from calibnet import Fisheye

EPOCH_S = 1_700_000_000
_FIELD_TYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8, "b1": 11}
_SCAN_LATENCY_S, _IMAGE_LATENCY_S = 0.1, 0.18


def to_epoch_ns(time_s):
    return round(time_s * 1e9) + EPOCH_S * 10**9


class BagWriter:
    """Builds ROS messages and writes them. Times are in seconds since `EPOCH_S`."""

    def __init__(self, writer, is_ros1):
        self.writer, self.is_ros1, self.connections = writer, is_ros1, {}
        self.store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
        if is_ros1:
            self.define_type("tf2_msgs/TFMessage", "geometry_msgs/TransformStamped[] transforms")

    def define_type(self, type_name, definition):
        self.store.register(get_types_from_msg(definition, type_name.replace("/", "/msg/")))

    def write(self, topic, log_time_s, message):
        type_name = message.__msgtype__
        if topic not in self.connections:
            connection = self.writer.add_connection(topic, type_name, typestore=self.store)
            self.connections[topic] = connection
        serialize = self.store.serialize_ros1 if self.is_ros1 else self.store.serialize_cdr
        data = serialize(message, type_name)
        self.writer.write(self.connections[topic], to_epoch_ns(log_time_s), data)

    def make_message(self, type_name, *values):
        return self.store.types[type_name.replace("/", "/msg/")](*values)

    def make_time(self, time_s):
        return self.make_message("builtin_interfaces/Time", *divmod(to_epoch_ns(time_s), 10**9))

    def make_header(self, stamp_s, frame):
        sequence_number = [0] if self.is_ros1 else []
        return self.make_message(
            "std_msgs/Header", *sequence_number, self.make_time(stamp_s), frame
        )

    def make_cloud(self, stamp_s, rows, frame="lidar", padding=0):
        """Build a PointCloud2 from a structured array of shape (height, width)."""
        fields = [
            self.make_message(
                "sensor_msgs/PointField", name, offset, _FIELD_TYPES[dtype.str[1:]], 1
            )
            for name, (dtype, offset) in rows.dtype.fields.items()
        ]
        data = _pad_rows(rows, padding)
        layout = rows.dtype["x"].byteorder == ">", rows.itemsize, data.shape[1], data.ravel(), False
        header = self.make_header(stamp_s, frame)
        return self.make_message("sensor_msgs/PointCloud2", header, *rows.shape, fields, *layout)

    def make_scan(self, stamp_s, scan, frame="lidar"):
        columns = dict(zip("xyz", scan.points.T, strict=True))
        columns |= {"intensity": scan.intensity, "time": scan.times_s}
        arrays = {name: column.numpy() for name, column in columns.items() if column is not None}
        rows = np.rec.fromarrays(list(arrays.values()), names=list(arrays))
        return self.make_cloud(stamp_s, np.asarray(rows)[None], frame)

    def make_image(self, stamp_s, pixels, encoding, frame="camera", padding=0, height=None):
        data, is_bigendian = _pad_rows(pixels, padding), int(pixels.dtype.byteorder == ">")
        size = height or len(pixels), pixels.shape[1]
        layout = encoding, is_bigendian, data.shape[1], data.ravel()
        return self.make_message(
            "sensor_msgs/Image", self.make_header(stamp_s, frame), *size, *layout
        )

    def make_compressed_image(self, stamp_s, content, image_format, frame="camera"):
        """`content` is bytes, or pixels to encode as PNG or JPEG."""
        if not isinstance(content, bytes):
            content = cv2.imencode(".png" if "png" in image_format else ".jpg", content)[1]
        header, data = self.make_header(stamp_s, frame), np.frombuffer(content, np.uint8)
        return self.make_message("sensor_msgs/CompressedImage", header, image_format, data)

    def make_camera_info(
        self, lens, frame="camera", rotation=None, projection=None, binning=0, roi=(0, 0, 0, 0)
    ):
        """`roi` is x offset, y offset, height and width."""
        matrix = make_camera_matrix(lens)
        distortion = np.array(getattr(lens, "distortion", [0.0] * 5))
        model = "rational_polynomial" if len(distortion) > 5 else "plumb_bob"
        return self.make_message(
            "sensor_msgs/CameraInfo",
            self.make_header(0, frame),
            lens.height,
            lens.width,
            "equidistant" if isinstance(lens, Fisheye) else model,
            distortion,
            matrix.ravel(),
            np.ravel(np.eye(3) if rotation is None else rotation),
            np.ravel(np.pad(matrix, ((0, 0), (0, 1))) if projection is None else projection),
            binning,
            binning,
            self.make_message("sensor_msgs/RegionOfInterest", *roi, False),
        )

    def make_tf(self, links):
        """Build a TFMessage from (parent, child, parent_from_child) tuples."""
        transforms = [
            self.make_message(
                "geometry_msgs/TransformStamped",
                self.make_header(0, parent),
                child,
                self._make_pose("Transform", "Vector3", pose),
            )
            for parent, child, pose in links
        ]
        return self.make_message("tf2_msgs/TFMessage", transforms)

    def make_odometry(self, stamp_s, child, pose):
        zero, covariance = self.make_message("geometry_msgs/Vector3", 0.0, 0.0, 0.0), np.zeros(36)
        twist = self.make_message("geometry_msgs/Twist", zero, zero)
        pose_message = self._make_pose("Pose", "Point", pose)
        return self.make_message(
            "nav_msgs/Odometry",
            self.make_header(stamp_s, "odom"),
            child,
            self.make_message("geometry_msgs/PoseWithCovariance", pose_message, covariance),
            self.make_message("geometry_msgs/TwistWithCovariance", twist, covariance),
        )

    def write_rig(self, rig):
        links = [("lidar", f"{n}_optical", pose.inverse()) for n, pose in rig.get_poses().items()]
        links += [("lidar", f"{n}_lidar", pose) for n, pose in rig.get_lidar_poses().items()]
        self.write("/tf_static", 0, self.make_tf(links))
        for name, camera in rig.cameras.items():
            info = self.make_camera_info(camera.lens, f"{name}_optical")
            self.write(f"/{name}/camera_info", 0, info)

    def write_frames(self, recording, indices, start_s=0.0, video_encoder=None):
        """Write these frames. Those without stamps get them one second apart from `start_s`."""
        frames = [recording.frames[index] for index in indices]
        stamps_s = [
            start_s + number if frame.lidar_stamp_s is None else frame.lidar_stamp_s
            for number, frame in enumerate(frames)
        ]
        image_streams = {
            name: self._iter_images(recording, indices, name, stamps_s, video_encoder)
            for name in recording.rig.cameras
        }
        for frame, stamp_s in zip(frames, stamps_s, strict=True):
            self.write("/points", stamp_s + _SCAN_LATENCY_S, self.make_scan(stamp_s, frame.scan()))
            for name, messages in image_streams.items():
                self.write(f"/{name}/image_raw", stamp_s + _IMAGE_LATENCY_S, next(messages))

    def write_further_lidars(self, recording):
        """Write `/<name>/points` for each. The reference, `/points`, must then be named."""
        for name, scans in recording.lidars.items():
            for number, frame in enumerate(scans.frames):
                stamp_s = number if frame.lidar_stamp_s is None else frame.lidar_stamp_s
                message = self.make_scan(stamp_s, frame.scan(), f"{name}_lidar")
                self.write(f"/{name}/points", stamp_s + _SCAN_LATENCY_S, message)

    def _iter_images(self, recording, indices, name, scan_stamps_s, video_encoder):
        frame_id = f"{name}_optical"
        images = (recording.load_image(index, name).permute(1, 2, 0).numpy() for index in indices)
        stamps_s = [
            recording.frames[index].camera_stamps_s.get(name, scan_stamp_s)
            for index, scan_stamp_s in zip(indices, scan_stamps_s, strict=True)
        ]
        if video_encoder:
            for number, packet in encode_video(images, video_encoder):
                yield self.make_compressed_image(stamps_s[number], packet, video_encoder, frame_id)
        else:
            for stamp_s, pixels in zip(stamps_s, images, strict=True):
                yield self.make_image(stamp_s, pixels, "rgb8", frame_id)

    def _make_pose(self, type_name, vector_type_name, pose):
        pose = np.asarray(pose)
        xyzw = Rotation.from_matrix(pose[:3, :3]).as_quat()
        return self.make_message(
            f"geometry_msgs/{type_name}",
            self.make_message(f"geometry_msgs/{vector_type_name}", *pose[:3, 3]),
            self.make_message("geometry_msgs/Quaternion", *xyzw),
        )


class McapFileWriter:
    """The reference MCAP writer, behind the interface of rosbags' writers."""

    def __init__(self, file, is_ros1, with_schemas, **options):
        self.mcap = mcap.writer.Writer(file, **options)
        self._is_ros1, self._with_schemas = is_ros1, with_schemas

    def add_connection(self, topic, type_name, typestore):
        ros_version = 1 if self._is_ros1 else 2
        definition, _ = typestore.generate_msgdef(type_name, ros_version=ros_version)
        schema_id = self.mcap.register_schema(
            type_name.replace("/msg/", "/") if self._is_ros1 else type_name,
            f"ros{ros_version}msg" if self._with_schemas else "",
            definition.encode() if self._with_schemas else b"",
        )
        return self.mcap.register_channel(topic, "ros1" if self._is_ros1 else "cdr", schema_id)

    def write(self, channel_id, log_time_ns, data):
        self.mcap.add_message(channel_id, log_time_ns, bytes(data), log_time_ns)


@contextmanager
def open_bag_writer(path, compression=None):
    """`x.bag` is a ROS 1 bag, and any other path a ROS 2 directory: MCAP if its name says so."""
    if path.suffix == ".bag":
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin["MCAP" if "mcap" in path.name else "SQLITE3"]
        writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
        if compression:
            mode = rosbag2.CompressionMode[compression]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    with writer:
        yield BagWriter(writer, path.suffix == ".bag")


@contextmanager
def open_mcap_writer(path, profile="ros2", with_schemas=True, **options):
    """Write a single MCAP file. `options` are those of `mcap.writer.Writer`."""
    with path.open("wb") as file:
        writer = McapFileWriter(file, profile == "ros1", with_schemas, **options)
        writer.mcap.start(profile)
        yield BagWriter(writer, profile == "ros1")
        writer.mcap.finish()


def write_bag(recording, path, compression=None, repeat_count=1, video_encoder=None):
    indices = np.repeat(range(len(recording.frames)), repeat_count).tolist()
    with open_bag_writer(path, compression) as bag:
        bag.write_rig(recording.rig)
        bag.write_frames(recording, indices, video_encoder=video_encoder)
        bag.write_further_lidars(recording)
    return path


def encode_video(images, encoder, **options):
    """Yield (image index, Annex B packet) in decoding order, from RGB images.

    This needs PyAV, which is not a dependency because its wheels bundle GPL encoders.
    """
    import av

    context = av.CodecContext.create(encoder, "w")
    context.options = options or {"g": "10", "bf": "0"}
    context.time_base, context.thread_count = Fraction(1, 10), 1
    for index, pixels in enumerate(images):
        if index == 0:
            context.height, context.width = pixels.shape[:2]
            has_odd_side = context.height % 2 or context.width % 2  # which 4:2:0 cannot have
            context.pix_fmt = "yuv444p" if has_odd_side else "yuv420p"
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        frame.pts = index
        yield from ((packet.pts, bytes(packet)) for packet in context.encode(frame))
    yield from ((packet.pts, bytes(packet)) for packet in context.encode(None))


def make_camera_matrix(lens):
    return np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]])


def _pad_rows(array, padding):
    """Return (rows, bytes) with `padding` bytes after each row."""
    row_bytes = np.ascontiguousarray(array).view(np.uint8).reshape(len(array), -1)
    return np.pad(row_bytes, ((0, 0), (0, padding)))
