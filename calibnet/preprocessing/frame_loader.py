"""Loading a recording's scans and images, and keeping account of the damaged ones."""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from calibnet.errors import DamagedFrameError, RecordingError
from calibnet.matching.compact.inputs import resample_image
from calibnet.recordings.recording import Recording, Scan

_MAX_CACHED_POINT_COUNT = 8_000_000
_UNKNOWN_FOCAL_MARGIN = 1.5
"""Without intrinsics an image is kept this much larger, since its lens may be wider."""
_MIN_SHRINK_FACTOR = 4 / 3


def cache_scans(recording: Recording) -> Recording:
    """Keep the first scans that are read, since a scan is also read as a neighbour."""
    scans: dict[int, Scan] = {}
    point_count = 0

    def load_scan(index: int) -> Scan:
        nonlocal point_count
        scan = scans.get(index) or recording.frames[index].scan()
        if index not in scans and point_count + len(scan.points) <= _MAX_CACHED_POINT_COUNT:
            scans[index], point_count = scan, point_count + len(scan.points)
        return scan

    frames = [replace(f, scan=partial(load_scan, i)) for i, f in enumerate(recording.frames)]
    return replace(recording, frames=frames)


@dataclass(frozen=True, eq=False)
class FrameLoader:
    recording: Recording
    skip_damaged: bool = True
    """Whether damaged files are logged and skipped; otherwise they raise `DamagedFrameError`."""
    max_focal_px: float = math.inf
    """The largest focal length at which the images are used. Larger ones are kept at that."""
    damage_log: dict[tuple[int, str | None], str] = field(default_factory=dict)
    """Messages by frame index and camera name; None stands for the scan."""

    @property
    def damage_messages(self) -> tuple[str, ...]:
        keys = sorted(self.damage_log, key=lambda key: (key[0], key[1] or ""))
        return tuple(self.damage_log[key] for key in keys)

    def load_scan(self, frame_index: int) -> Scan | None:
        return self._try_load(frame_index, None, self.recording.frames[frame_index].load_valid_scan)

    def load_images(self, frame_index: int, camera_names: Iterable[str]) -> dict[str, Tensor]:
        """Return the images of those cameras that have a readable one in this frame."""
        available_names = self.recording.frames[frame_index].images
        images = {n: self._load_image(frame_index, n) for n in camera_names if n in available_names}
        return {name: image for name, image in images.items() if image is not None}

    def require_frames(self, frames_by_camera: Mapping[str, Sized]) -> None:
        """Raise for a camera that is left without frames, naming the first cause."""
        for name, frames in frames_by_camera.items():
            if not frames:
                causes = (m for (_, sensor), m in self.damage_log.items() if sensor in (name, None))
                raise RecordingError(f"camera {name} has no usable frame: {next(causes)}")

    def _load_image(self, frame_index: int, name: str) -> Tensor | None:
        image = self._try_load(
            frame_index, name, lambda: self.recording.load_image(frame_index, name)
        )
        camera = self.recording.rig.cameras[name]
        focal_px = self.max_focal_px * (1 if camera.has_intrinsics else _UNKNOWN_FOCAL_MARGIN)
        if image is None or camera.lens.focal_px < _MIN_SHRINK_FACTOR * focal_px:
            return image
        return resample_image(image, camera.lens, focal_px)[0]

    def _try_load[Value](
        self, frame_index: int, camera_name: str | None, load: Callable[[], Value]
    ) -> Value | None:
        try:
            return load()
        except DamagedFrameError as error:
            if not self.skip_damaged:
                raise
            self.damage_log[frame_index, camera_name] = str(error)
            return None
