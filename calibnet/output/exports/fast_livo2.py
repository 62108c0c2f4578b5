"""FAST-LIVO2's ROS parameters: the extrinsic, and the lens as vikit's camera loader reads it."""

from typing import Any

from calibnet.errors import RigError
from calibnet.formats.entries import serialize_tensor
from calibnet.formats.rig_writing import dump_yaml, serialize_lens
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import Rig
from calibnet.output.exports.cameras import export_lidar_poses
from calibnet.output.exports.text import Files, format_warning, make_file_stems

_MIN_K1 = 2e-7
"""With a smaller k1, vikit projects as an ideal pinhole, even for a fisheye."""
_EXTRINSIC_HEADER = (
    "# Load this after the main config. p_camera = Rcl * p_lidar + Pcl, with Rcl by rows.\n"
    "# extrinsic_R and extrinsic_T, from the LiDAR to the IMU, are not calibrated here.\n"
)
_LENS_HEADER = "# Load this inside the node, in place of camera_pinhole.yaml.\n"


def export_fast_livo2(rig: Rig) -> Files:
    """Return two files for each camera, since FAST-LIVO2 runs with one."""
    files, stems = {}, make_file_stems(rig.cameras)
    for name, pose in rig.require_calibrated_poses().items():
        camera = rig.cameras[name]
        extrinsic = {"Rcl": pose[:3, :3].flatten(), "Pcl": pose[:3, 3]}
        document: dict[str, Any] = {
            "extrin_calib": {key: serialize_tensor(value) for key, value in extrinsic.items()}
        }
        if camera.time_offset_s is not None:
            # FAST-LIVO2 adds both to the stamp, and `time_offset_s` reaches the exposure.
            offsets_s = {"img_time_offset": float(camera.time_offset_s), "exposure_time_init": 0.0}
            document["time_offset"] = offsets_s
        warning = format_warning(rig.select_cameras([name]).select_lidars(()), "# {}\n")
        lens_text = dump_yaml(_serialize_vikit_lens(name, camera.lens), use_flow_style=False)
        files[f"{stems[name]}.extrinsics.yaml"] = _EXTRINSIC_HEADER + warning + dump_yaml(document)
        files[f"{stems[name]}.camera.yaml"] = _LENS_HEADER + warning + lens_text
    return files | export_lidar_poses(rig)


def _serialize_vikit_lens(name: str, lens: Lens) -> dict[str, Any]:
    fields = serialize_lens(lens)
    coefficients = fields.get("distortion", [0.0] * 4)
    if fields["model"] == "mei" or any(coefficients[4:]):
        lacking = "Mei model" if fields["model"] == "mei" else "k3 and beyond for a pinhole"
        raise RigError(
            f"FAST-LIVO2 has no {lacking}, which {name} has; rectify its images, or calibrate a "
            "lens with four distortion coefficients"
        )
    is_fisheye = fields["model"] == "fisheye"
    if abs(coefficients[0]) < _MIN_K1 and (is_fisheye or any(coefficients)):
        coefficients[0] = _MIN_K1
    keys = [f"k{index + 1}" if is_fisheye else f"cam_d{index}" for index in range(4)]
    return {
        "cam_model": "EquidistantCamera" if is_fisheye else "Pinhole",
        "cam_width": lens.width,
        "cam_height": lens.height,
        "scale": 1.0,
        **dict(zip(("cam_fx", "cam_fy", "cam_cx", "cam_cy"), fields["intrinsics"], strict=True)),
        **dict(zip(keys, coefficients[:4], strict=True)),
    }
