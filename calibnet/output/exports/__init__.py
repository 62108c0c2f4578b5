"""A calibrated rig in other tools' formats, each with that format's own direction and axes."""

from collections.abc import Callable, Mapping

from calibnet.errors import RigError
from calibnet.geometry.rig import Rig
from calibnet.output.exports.autoware import attach_to_kit, export_autoware, list_autoware_notes
from calibnet.output.exports.cameras import export_kalibr, export_kitti, export_opencv
from calibnet.output.exports.fast_livo2 import export_fast_livo2
from calibnet.output.exports.ros import export_ros2, export_urdf
from calibnet.output.exports.ros_camera_info import fits_camera_info, list_camera_info_notes
from calibnet.output.exports.ros_links import SensorFrames, assign_frames
from calibnet.output.exports.text import Files
from calibnet.output.tables import label_lidar

EXPORTS: Mapping[str, Callable[[Rig], Files]] = {
    "ros2": export_ros2,
    "urdf": export_urdf,
    "autoware": export_autoware,
    "fast-livo2": export_fast_livo2,
    "kitti": export_kitti,
    "kalibr": export_kalibr,
    "opencv": export_opencv,
}


def select_exported_cameras(rig: Rig, skip_failed: bool) -> Rig:
    """Return the rig without its failed cameras if `skip_failed`, or else refuse any."""
    failed = [name for name, camera in rig.cameras.items() if not camera.calibrated]
    if failed and len(failed) == len(rig.cameras):
        raise RigError(f"camera {failed[0]} is marked as not calibrated; calibrate it first")
    if failed and not skip_failed:
        raise RigError(
            f"camera {failed[0]} is marked as not calibrated; add --skip_failed to export the "
            "others"
        )
    return rig.select_cameras(name for name in rig.cameras if name not in failed)


def list_export_notes(rig: Rig, export_format: str) -> list[str]:
    """Return what the user must do for the exported files to give the right projections."""
    notes = []
    if export_format == "autoware":
        notes, rig = list_autoware_notes(rig), attach_to_kit(rig)
    has_frames = export_format in ("ros2", "urdf", "autoware")
    frames = assign_frames(rig) if has_frames else SensorFrames({}, {}, {})
    lens_frames = frames.lenses
    for name, camera in rig.cameras.items():
        texts = []
        if camera.replaced_lens:
            texts.append(
                "its intrinsics changed, and its pose is right only with the exported ones"
            )
        if name in lens_frames and fits_camera_info(camera.lens):
            texts += list_camera_info_notes(camera)
        elif name in lens_frames:
            texts.append("ROS has no model for its lens, which is therefore in OpenCV's format")
        if camera.frame_id and lens_frames.get(name) not in (None, camera.frame_id):
            texts.append(f"its exported lens applies in the new frame {lens_frames[name]}")
        notes += [f"{name}: {text}" for text in texts]
    for name, frame in frames.lidars.items():
        if rig.lidars[name].frame_id not in (None, frame):
            notes.append(
                f"{label_lidar(name)}: another sensor has its frame, so its driver must publish in "
                f"the new frame {frame}"
            )
    return notes
