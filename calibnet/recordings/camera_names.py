"""Matching the cameras of a rig file with those that the user or the recording names."""

from collections.abc import Sequence
from dataclasses import replace

from calibnet.errors import RecordingError
from calibnet.geometry.rig import Rig
from calibnet.recordings.recording import Frame


def select_camera_names(rig: Rig, requested_cameras: Sequence[str]) -> list[str]:
    """Return the cameras that `--cameras` gives by name or by topic; all if it gives none."""
    selected = []
    for requested in requested_cameras:
        matching = [
            name
            for name, camera in rig.cameras.items()
            if name == requested or (camera.topic or "").strip("/") == requested.strip("/")
        ]
        if not matching:
            raise RecordingError(
                f"there is no camera {requested}; choose --cameras from {', '.join(rig.cameras)}"
            )
        selected += matching
    return selected or list(rig.cameras)


def find_unassigned_lens(rig: Rig) -> str | None:
    """Return the name of the rig's only camera, unless a topic or a pose ties it to a sensor."""
    if len(rig.cameras) != 1:
        return None
    [(name, camera)] = rig.cameras.items()
    return name if camera.topic is None and camera.camera_from_lidar is None else None


def assign_only_lens(rig: Rig, frames: Sequence[Frame]) -> Rig:
    """Give an unassigned lens to the recording's camera, if it has only one."""
    camera_names = {name for frame in frames for name in frame.images}
    if len(camera_names) == 1 and (lens_name := find_unassigned_lens(rig)):
        return replace(rig, cameras={camera_names.pop(): rig.cameras[lens_name]})
    return rig
