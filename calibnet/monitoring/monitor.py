"""Monitoring a calibration, one frame at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from calibnet.errors import InputError
from calibnet.geometry import poses
from calibnet.geometry.motion import Motion
from calibnet.geometry.rig import Rig
from calibnet.matching.cascade import is_thread_safe, make_cascade
from calibnet.matching.protocol import BatchMatcher, Matcher, View
from calibnet.matching.weights import load_matchers
from calibnet.monitoring.events import Event, EventKind
from calibnet.monitoring.sliding_window import SlidingWindow
from calibnet.monitoring.view_stream import StreamFrame, ViewStream
from calibnet.parallel import map_in_threads
from calibnet.recordings.recording import MIN_SCAN_POINT_COUNT, Scan
from calibnet.settings import Settings
from calibnet.thresholds import MonitorThresholds
from calibnet.validation.evidence import Evidence
from calibnet.validation.motion_distortion import propose_scan_direction

_SCAN_DIRECTION_TEST_COUNT = 6
"""The scan direction is tested until this many consecutive solves confirm it."""
_MIN_SCAN_DIRECTION_TEST_SPEED_M_S = 1.5
_NO_MATCHES = "its images do not match the scans"
_NO_IMAGES = "its images have stopped"
_NO_SCANS = "the scans are missing or empty"
_NO_MOTION = (
    "the rig's motion is unknown; give consecutive scans or odometry, or use --motion off if the "
    "rig is stationary for each frame"
)


@dataclass
class _CameraState:
    window: SlidingWindow
    last_matched_index: int | None = None
    last_image_index: int | None = None
    image_interval: int | None = None
    """The smallest number of frames between two of its images."""
    has_timed_out: bool = False

    def record_image(self, frame_index: int) -> None:
        if self.last_image_index is not None:
            interval = frame_index - self.last_image_index
            self.image_interval = min(interval, self.image_interval or interval)
        self.last_image_index = frame_index


class Monitor:
    """A sliding-window adjustment that reports when a camera moves. Its memory is bounded.

    `rig` is the calibration to monitor. `compensated` states that the scans are already
    deskewed, which is otherwise estimated. `matchers` replace `settings.weights`.
    """

    def __init__(
        self,
        rig: Rig,
        settings: Settings = Settings(),
        compensated: bool = False,
        *,
        matchers: Sequence[Matcher | BatchMatcher] | None = None,
        thresholds: MonitorThresholds = MonitorThresholds(),
    ) -> None:
        self._rig, self._thresholds = rig, thresholds
        cascade = make_cascade(load_matchers(settings) if matchers is None else matchers)
        self._cache, self._is_thread_safe = cascade[0].cache, is_thread_safe(cascade)
        self._cameras = {
            name: _CameraState(SlidingWindow(pose, cascade, settings, thresholds))
            for name, pose in rig.require_calibrated_poses().items()
        }
        self._stream = ViewStream(rig, settings.motion, compensated)
        self._frame_index = -1
        self._stamp_s: float | None = None
        self._scan_direction_test_count = 0
        self._shared_fault: str | None = None
        """Why the latest frame was unusable for all cameras, if it was."""

    @property
    def rig(self) -> Rig:
        """The given rig, with each camera that moved at the pose where it settled."""
        return self._rig.with_poses({n: c.window.reported_pose for n, c in self._cameras.items()})

    def update(
        self,
        scan: Scan,
        images: Mapping[str, Tensor],
        stamp_s: float | None = None,
        camera_stamps_s: Mapping[str, float] | None = None,
        motion: Motion | None = None,
    ) -> list[Event]:
        """Add the next scan, with (3, H, W) uint8 RGB images of any of the cameras.

        A moving rig needs the stamps. `motion` is external odometry; see `Settings.motion`.
        """
        self._validate_images(images)
        self._frame_index += 1
        self._stamp_s = stamp_s
        for name in images:
            self._cameras[name].record_image(self._frame_index)
        scan = scan[scan.points.isfinite().all(1) & scan.points.any(1)]
        if len(scan.points) < MIN_SCAN_POINT_COUNT:
            self._shared_fault = _NO_SCANS
            return self._detect_timeouts()
        default_stamps_s = {} if stamp_s is None else dict.fromkeys(images, stamp_s)
        frame = StreamFrame(
            index=self._frame_index,
            scan=_copy_scan_to_cpu(scan),
            # Copies, since a driver may write its next frame into the same memory.
            images={name: image.to("cpu", copy=True) for name, image in images.items()},
            stamp_s=stamp_s,
            camera_stamps_s=default_stamps_s | dict(camera_stamps_s or {}),
            odometry=motion and Motion(motion.velocity.cpu(), motion.acceleration.cpu()),
        )
        self._stream.add_frame(frame)
        with self._cache.allow_approximations():
            return self._process_current_frame() + self._detect_timeouts()

    def _validate_images(self, images: Mapping[str, Tensor]) -> None:
        for name, image in images.items():
            if name not in self._cameras:
                raise InputError(f"the rig has no camera {name}; use {', '.join(self._cameras)}")
            lens = self._rig.cameras[name].lens
            if image.shape != (3, lens.height, lens.width) or image.dtype != torch.uint8:
                raise InputError(
                    f"the image of {name} must be uint8 of shape (3, height, width) = "
                    f"(3, {lens.height}, {lens.width}), not {image.dtype} {tuple(image.shape)}"
                )

    def _process_current_frame(self) -> list[Event]:
        if (frame := self._stream.current_frame) is None:
            return []
        camera_names = [
            name
            for name in frame.images
            if (last_index := self._cameras[name].last_matched_index) is None
            or frame.index - last_index >= self._thresholds.frame_stride
        ]
        if not camera_names:
            return []
        views = self._stream.build_views(camera_names)
        self._shared_fault = _NO_MOTION if views is None else None

        def add_view(name: str) -> bool:
            assert views
            camera = self._cameras[name]
            camera.last_matched_index, camera.has_timed_out = frame.index, False
            return camera.window.add_view(views[name])

        names = list(views or {})
        is_ready = map_in_threads(add_view, names, is_thread_safe=self._is_thread_safe)
        ready_names = list(compress(names, is_ready))
        if not (views and ready_names):
            return []
        return self._solve_windows(ready_names, views[ready_names[0]].motion or Motion())

    def _solve_windows(self, camera_names: Sequence[str], motion: Motion) -> list[Event]:
        ground = self._stream.ground
        assert ground
        test_scan_direction = (
            self._scan_direction_test_count < _SCAN_DIRECTION_TEST_COUNT
            and motion.speed_m_s > _MIN_SCAN_DIRECTION_TEST_SPEED_M_S
        )
        windows = {name: self._cameras[name].window for name in camera_names}
        results = map_in_threads(
            lambda n: windows[n].solve(ground, test_scan_direction), camera_names
        )
        evidence = dict(zip(camera_names, results, strict=True))
        if test_scan_direction and self._update_scan_direction(list(evidence.values())):
            return []
        events = []
        for name, window in windows.items():
            if detection := window.detect_change(evidence[name], ground):
                kind, pose = detection
                events.append(self._make_event(kind, name, pose))
                if kind == "settled":
                    window.reported_pose = pose
        return events

    def _update_scan_direction(self, evidence: Sequence[Evidence]) -> bool:
        """Return whether the direction changed, in which case all windows are matched again."""
        ego_motion = self._stream.ego_motion
        assert ego_motion
        direction = propose_scan_direction(evidence, ego_motion)
        if direction is None:
            self._scan_direction_test_count += 1
            return False
        correction = replace(ego_motion.sweep, direction=direction - ego_motion.sweep.direction)

        def correct_view(view: View) -> View:
            return replace(view, scan=correction.deskew_scan(view.scan, view.motion or Motion()))

        for camera in self._cameras.values():
            camera.window.rematch_views(correct_view)
        self._stream.set_scan_direction(direction)
        self._scan_direction_test_count = 0
        return True

    def _detect_timeouts(self) -> list[Event]:
        """Report, once, each camera that has had no usable frame for too long."""
        thresholds, events = self._thresholds, []
        for name, camera in self._cameras.items():
            slow_timeout = thresholds.timeout_image_intervals * (camera.image_interval or 1)
            timeout = max(thresholds.timeout_frame_count, slow_timeout)
            if (
                camera.has_timed_out
                or self._frame_index - (camera.last_matched_index or 0) <= timeout
            ):
                continue
            camera.has_timed_out = True
            camera.window.clear()
            has_images = self._frame_index - (camera.last_image_index or 0) <= timeout // 2
            reason = self._shared_fault if has_images and self._shared_fault else _NO_IMAGES
            events.append(self._make_event("blind", name, camera.window.pose, reason))
        return events

    def _make_event(
        self, kind: EventKind, name: str, pose: Tensor, blind_reason: str = _NO_MATCHES
    ) -> Event:
        metres, degrees = poses.measure_distance(pose, self._cameras[name].window.reported_pose)
        reason = blind_reason if kind == "blind" else None
        return Event(kind, name, self._frame_index, self._stamp_s, metres, degrees, pose, reason)


def _copy_scan_to_cpu(scan: Scan) -> Scan:
    """Odometry and deskewing run on the CPU, in float32."""
    columns = {name: column for name, column in vars(scan).items() if isinstance(column, Tensor)}
    return replace(scan, **{n: c.detach().to("cpu", torch.float32) for n, c in columns.items()})
