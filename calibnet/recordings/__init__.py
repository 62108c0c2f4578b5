"""One reader for each format, all returning the same frames."""

from collections.abc import Callable, Sequence
from pathlib import Path

from calibnet.errors import RecordingError, RigError
from calibnet.formats.checks import validate_scale
from calibnet.formats.rig_file import MAX_CAMERAS
from calibnet.geometry.rig import Rig
from calibnet.recordings import argoverse, cmrnext_folder, kitti, nuscenes, pandaset, rig_folder
from calibnet.recordings.camera_names import select_camera_names
from calibnet.recordings.files import read_rig
from calibnet.recordings.recording import Recording
from calibnet.recordings.ros.reader import is_bag, read_bag
from calibnet.recordings.sweeps import add_point_times

Reader = Callable[[Path, Rig | None], Recording]
_FORMATS: list[tuple[Callable[[Path], bool], Reader]] = [
    (rig_folder.is_rig_folder, rig_folder.read_rig_folder),
    (pandaset.is_sequence, pandaset.read_sequence),  # it also looks like a CMRNext folder
    (argoverse.is_log, argoverse.read_log),
    (cmrnext_folder.is_cmrnext_folder, cmrnext_folder.read_cmrnext_folder),
    (kitti.is_odometry_sequence, kitti.read_odometry_sequence),
    (kitti.is_raw_drive, kitti.read_raw_drive),
    (kitti.is_360_drive, kitti.read_360_drive),
    (nuscenes.is_scene, nuscenes.read_scene),
    (is_bag, read_bag),
]


def open_recording(
    source: Recording | Path | str,
    rig: Rig | Path | str | None = None,
    lidar: str | None = None,
    cameras: Sequence[str] = (),
) -> Recording:
    """Detect a recording's format and list its frames. `rig` replaces the recording's own.

    `lidar` chooses among a bag's point cloud topics, and `cameras` among the cameras.
    """
    if isinstance(rig, Path | str):
        rig = read_rig(rig)
    if isinstance(source, Recording):
        recording = source if rig is None else add_point_times(source.with_rig(rig))
    else:
        path, read_recording = detect_format(Path(source))
        if read_recording is read_bag:
            recording, cameras = read_bag(path, rig, lidar, cameras), ()
        else:
            recording = read_recording(path, rig)
        recording = add_point_times(recording)
    if cameras:
        names = select_camera_names(recording.rig, cameras)
        recording = recording.with_rig(recording.rig.select_cameras(names))
    validate_cameras(recording.rig)
    return recording


def validate_cameras(rig: Rig) -> None:
    """Refuse a rig that can be read, but not used with a recording."""
    if len(rig.cameras) > MAX_CAMERAS:
        raise RigError(f"there are over {MAX_CAMERAS} cameras; choose some with --cameras")
    for name, camera in rig.cameras.items():
        try:
            if not camera.cropped:
                validate_scale(camera.lens)
        except RigError as error:
            raise RigError(f"camera {name}: {error}") from error


def detect_format(path: Path) -> tuple[Path, Reader]:
    """Return the recording's path and reader. It may be up to two levels below `path`."""
    if not path.exists() and not nuscenes.is_scene(path):
        raise RecordingError(f"{path} does not exist; give a bag, or the directory of a recording")
    for candidates in ([path], path.glob("*/"), path.glob("*/*/")):
        matches = [
            (candidate, reader)
            for candidate in sorted(candidates)
            for is_format, reader in _FORMATS
            if is_format(candidate)
        ]
        # KITTI-360 has each drive in two directories.
        names = {
            match.name if reader is kitti.read_360_drive else match for match, reader in matches
        }
        if len(names) > 1:
            raise RecordingError(
                f"{path} holds {len(names)} recordings; name one, such as {matches[0][0]}"
            )
        if matches:
            return matches[0]
    raise RecordingError(
        f"{path} is no recording; give a ROS bag (.bag, .db3, .mcap or their directory), a rig "
        "folder (lidar/, cameras/), a drive of KITTI or KITTI-360, nuScenes' tables, an Argoverse "
        "2 log, a PandaSet sequence, or a CMRNext folder"
    )
