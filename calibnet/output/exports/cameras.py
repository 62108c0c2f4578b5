"""The formats without a tf tree: KITTI's, Kalibr's and OpenCV's."""

import re
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from calibnet.errors import RigError
from calibnet.formats.entries import serialize_tensor
from calibnet.formats.rig_writing import dump_yaml, serialize_lens
from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import Rig
from calibnet.output.exports.text import (
    Files,
    format_numbers,
    format_warning,
    make_file_stems,
)

_OVERLAP_DEPTH_M = 10.0


def export_kitti(rig: Rig) -> Files:
    """Return a file for each camera, since the cameras in one KITTI file share an orientation."""
    files, stems = {}, make_file_stems(rig.cameras)
    for name, pose in rig.require_calibrated_poses().items():
        lens, replaced_lens = rig.cameras[name].lens, rig.cameras[name].replaced_lens
        if not _is_ideal_pinhole(lens):
            remedy = "use --format opencv"
            if replaced_lens and _is_ideal_pinhole(replaced_lens):
                remedy += ", or calibrate the stated lens with --intrinsics fixed"
            raise RigError(f"KITTI's format has no distortion, which {name} has; {remedy}")
        projection, extrinsic = (
            np.pad(_make_camera_matrix(lens), ((0, 0), (0, 1))),
            pose[:3].numpy(),
        )
        matrices = {f"P{index}": projection for index in range(4)}
        matrices |= {"R0_rect": np.eye(3), "Tr_velo_to_cam": extrinsic, "Tr": extrinsic}
        lines = [f"{key}: {format_numbers(matrix)}\n" for key, matrix in matrices.items()]
        files[f"{stems[name]}.calib.txt"] = "".join(lines)
    lidar_stems = make_file_stems(rig.lidars)
    for name, pose in rig.get_calibrated_lidar_poses().items():
        rotation, translation = (
            format_numbers(part.numpy()) for part in (pose[:3, :3], pose[:3, 3])
        )
        files[f"{lidar_stems[name]}.calib_velo_to_velo.txt"] = f"R: {rotation}\nT: {translation}\n"
    return files


def export_kalibr(rig: Rig) -> Files:
    chain: dict[str, Any] = {}
    previous_from_lidar = None
    for index, (name, pose) in enumerate(rig.require_calibrated_poses().items()):
        camera = rig.cameras[name]
        lens = serialize_lens(camera.lens)
        xi, coefficients = _split_distortion(lens, default_count=4)
        if any(coefficients[4:]):
            raise RigError(f"Kalibr has no k3 and beyond, which {name} has; use --format opencv")
        entry: dict[str, Any] = {
            "camera_model": "omni" if xi else "pinhole",
            "intrinsics": [*xi, *lens["intrinsics"]],
            "distortion_model": "equidistant" if lens["model"] == "fisheye" else "radtan",
            "distortion_coeffs": coefficients[:4],
            "resolution": [lens["width"], lens["height"]],
            "rostopic": camera.topic or name,
            "cam_overlaps": [
                other_index
                for other_index, other in enumerate(rig.cameras)
                if other != name
                and (_is_seen_by(rig, name, other) or _is_seen_by(rig, other, name))
            ],
            "T_cam_lidar": serialize_tensor(pose),
        }
        if previous_from_lidar is not None:
            entry["T_cn_cnm1"] = serialize_tensor(pose @ poses.inverse(previous_from_lidar))
        if camera.time_offset_s is not None:
            entry["timeshift_cam_lidar"] = camera.time_offset_s
        chain[f"cam{index}"], previous_from_lidar = entry, pose
    header = "# p_cam = T_cam_lidar @ p_lidar; t_lidar = t_cam + timeshift_cam_lidar.\n"
    text = header + format_warning(rig, "# {}\n") + dump_yaml(chain)
    return {"camchain.yaml": text} | export_lidar_poses(rig)


def export_lidar_poses(rig: Rig) -> Files:
    """Return a file of the further LiDARs, for a format whose own reader takes only one."""
    entries: dict[str, dict[str, Any]] = {}
    for name, pose in rig.get_calibrated_lidar_poses().items():
        entries[name] = {"T_reference_lidar": serialize_tensor(pose)}
        if (offset_s := rig.lidars[name].time_offset_s) is not None:
            entries[name]["timeshift_lidar_reference"] = offset_s
    header = (
        "# p_reference = T_reference_lidar @ p_lidar; "
        "t_reference = t_lidar + timeshift_lidar_reference.\n"
    )
    warning = format_warning(rig.select_cameras(()), "# {}\n")
    return {"lidars.yaml": header + warning + dump_yaml(entries)} if entries else {}


def export_opencv(rig: Rig) -> Files:
    files, stems = {}, make_file_stems(rig.cameras)
    for name, pose in rig.require_calibrated_poses().items():
        lens = rig.cameras[name].lens
        lens_fields = serialize_lens(lens)
        xi, coefficients = _split_distortion(lens_fields, default_count=5)
        comment = "p_camera = R * p_lidar + tvec, in metres, as projectPoints takes them"
        storage = _open_storage(comment, rig.select_cameras([name]).select_lidars(()))
        storage.write("image_width", lens.width)
        storage.write("image_height", lens.height)
        if xi:
            storage.write("xi", xi[0])
        else:
            storage.write("fisheye_model", 1 if lens_fields["model"] == "fisheye" else 0)
        storage.write("camera_matrix", _make_camera_matrix(lens))
        storage.write("distortion_coefficients", np.array([coefficients]))
        files[f"{stems[name]}.opencv.yaml"] = _close_storage(storage, pose)
    lidar_stems = make_file_stems(rig.lidars)
    for name, pose in rig.get_calibrated_lidar_poses().items():
        comment = "p_reference = R * p_lidar + tvec, in metres"
        storage = _open_storage(comment, rig.select_cameras(()).select_lidars([name]))
        files[f"{lidar_stems[name]}.lidar.opencv.yaml"] = _close_storage(storage, pose)
    return files


def _open_storage(comment: str, rig: Rig) -> cv2.FileStorage:
    storage = cv2.FileStorage(".yaml", cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    for line in [comment, *format_warning(rig, "{}\n").splitlines()]:
        storage.writeComment(line)
    return storage


def _close_storage(storage: cv2.FileStorage, pose: Tensor) -> str:
    """Append the pose, and return the file's text."""
    storage.write("R", pose.numpy()[:3, :3])
    storage.write("rvec", poses.rotation_vector(pose[:3, :3]).numpy()[:, None])
    storage.write("tvec", pose.numpy()[:3, 3:])
    # Older releases of OpenCV read only their own first line.
    return re.sub(r"\A%YAML.*", "%YAML:1.0", storage.releaseAndGetString())


def _is_ideal_pinhole(lens: Lens) -> bool:
    fields = serialize_lens(lens)
    return fields["model"] == "pinhole" and not any(fields.get("distortion", ()))


def _split_distortion(
    lens_fields: Mapping[str, Any], default_count: int
) -> tuple[list[float], list[float]]:
    """Return [xi] for a Mei lens and [] for any other, and the remaining coefficients."""
    coefficients = lens_fields.get("distortion", [0.0] * default_count)
    xi_count = 1 if lens_fields["model"] == "mei" else 0
    return coefficients[:xi_count], coefficients[xi_count:]


def _is_seen_by(rig: Rig, name: str, observer_name: str) -> bool:
    """Return whether a grid of one camera's rays reaches into another's image."""
    lens, extrinsics = rig.cameras[name].lens, rig.get_poses()
    fractions = torch.linspace(0.02, 0.98, 16, dtype=torch.float64)
    rays = lens.unproject(torch.cartesian_prod(fractions * lens.width, fractions * lens.height))
    observer_from_camera = extrinsics[observer_name] @ poses.inverse(extrinsics[name])
    points = poses.transform(observer_from_camera, _OVERLAP_DEPTH_M * rays[rays.isfinite().all(1)])
    return bool(rig.cameras[observer_name].lens.observe(points)[1].any())


def _make_camera_matrix(lens: Lens) -> NDArray[np.float64]:
    return np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]], np.float64)
