"""Running a `Monitor` over a recording."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from calibnet.geometry.rig import PoseVerdict, Rig
from calibnet.monitoring.events import Event, EventKind
from calibnet.monitoring.monitor import Monitor
from calibnet.motion.ego_motion import sample_odometry
from calibnet.preprocessing.frame_loader import FrameLoader
from calibnet.progress import Progress, track_progress
from calibnet.recordings.prefetch import map_with_prefetch
from calibnet.recordings.recording import Recording, Scan


@dataclass(frozen=True)
class Monitoring:
    rig: Rig
    """With each camera that moved where it settled. One that did not settle is not `calibrated`."""
    alarms: list[Event]
    """All events except `steady` ones."""
    unmonitored: list[str]
    """The cameras that were neither steady nor settled at the end."""
    skipped: tuple[str, ...]
    """A message for each damaged image or scan."""

    @property
    def undisturbed(self) -> bool:
        return not self.unmonitored and all(event.kind == "blind" for event in self.alarms)


def monitor_recording(
    monitor: Monitor, recording: Recording, progress: Progress, on_event: Callable[[Event], None]
) -> Monitoring:
    loader = FrameLoader(recording)

    def load_frame(index: int) -> tuple[int, Scan, dict[str, Tensor]]:
        scan = loader.load_scan(index) or Scan(torch.zeros(0, 3))
        return index, scan, loader.load_images(index, recording.rig.cameras)

    alarms = []
    last_kinds: dict[str, EventKind] = {}
    is_settled = dict.fromkeys(recording.rig.cameras, True)
    indices = track_progress(range(len(recording.frames)), "Monitoring", progress)
    for index, scan, images in map_with_prefetch(load_frame, indices):
        frame, odometry = recording.frames[index], sample_odometry(recording, [index]).get(index)
        for event in monitor.update(
            scan, images, frame.lidar_stamp_s, frame.camera_stamps_s, odometry
        ):
            on_event(event)
            last_kinds[event.camera] = event.kind
            if event.kind != "steady":
                alarms.append(event)
            if event.kind != "blind":
                is_settled[event.camera] = event.kind != "moved"
    rig = monitor.rig
    unmonitored = [
        name for name in rig.cameras if last_kinds.get(name) not in ("steady", "settled")
    ]
    moved_names = [event.camera for event in alarms if event.kind != "blind"]
    # A verdict from before a camera moved, or went unobserved, no longer holds.
    verdicts: dict[str, PoseVerdict] = {
        name: "weak" if is_settled[name] else "failed"
        for name in [*moved_names, *unmonitored]
        if name in moved_names or rig.cameras[name].verdict != "guess"
    }
    return Monitoring(
        rig=rig.with_verdicts(verdicts),
        alarms=alarms,
        unmonitored=unmonitored,
        skipped=loader.damage_messages,
    )
