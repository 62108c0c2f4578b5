"""Writing the text of `rig.yaml`."""

from collections.abc import Mapping
from typing import Any

import yaml

from calibnet.formats.entries import (
    compute_checksum,
    serialize_fields,
)
from calibnet.formats.lidar_entries import (
    serialize_lidar,
)
from calibnet.formats.xyz_rpy import (
    convert_to_body_pose,
    serialize_pose_entry,
)
from calibnet.geometry.distorted_lenses import DistortedLens
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import (
    Camera,
    Rig,
)

VERSION = 1
HEADER = "# p_camera = camera_from_lidar @ p_lidar, in metres; camera x right, y down, z forward.\n"
_LIDAR_HEADER = "# p_reference = reference_from_lidar @ p_lidar, for each further LiDAR.\n"
_XYZ_RPY_HEADER = (
    "# xyz_m and rpy_deg: the same pose in the LiDAR frame, with x forward, y left and z up.\n"
)


def format_rig(rig: Rig) -> str:
    return format_header(rig) + dump_yaml(serialize_rig(rig))


def format_header(rig: Rig) -> str:
    header = HEADER + (_LIDAR_HEADER if rig.lidars else "")
    verdicts = [camera.verdict for camera in rig.cameras.values()]
    if any(verdicts) or any(lidar.verdict for lidar in rig.lidars.values()):
        header += _XYZ_RPY_HEADER
    return header


def serialize_rig(rig: Rig) -> dict[str, Any]:
    tree = {}
    for child, link in rig.tf.items():
        tree[child] = serialize_fields(vars(link))
        tree[child].setdefault("parent_from_child", "moving")
    fields = {"version": VERSION, "cameras": None, "lidars": None} | vars(rig)
    fields["lidars"] = {name: serialize_lidar(lidar) for name, lidar in rig.lidars.items()} or None
    fields["cameras"] = {name: _serialize_camera(camera) for name, camera in rig.cameras.items()}
    fields["pairs"] = [serialize_fields(vars(pair)) for pair in rig.pairs] or None
    fields |= {"tf": tree or None, "urdf": None}
    return serialize_fields(fields)


def serialize_lens(lens: Lens) -> dict[str, Any]:
    fields = {"model": "pinhole", "width": lens.width, "height": lens.height}
    fields["intrinsics"] = [float(value) for value in (lens.fx, lens.fy, lens.cx, lens.cy)]
    if isinstance(lens, DistortedLens):
        fields |= {"model": lens.model, "distortion": [float(value) for value in lens.distortion]}
    return fields


def dump_yaml(document: Any, use_flow_style: bool = True) -> str:
    """With `use_flow_style`, a collection of scalars takes one line."""
    return yaml.safe_dump(
        document,
        sort_keys=False,
        default_flow_style=None if use_flow_style else False,
        allow_unicode=True,
        width=120,
    )


def _serialize_camera(camera: Camera) -> dict[str, Any]:
    fields = serialize_lens(camera.lens) | {"camera_from_lidar": camera.camera_from_lidar}
    if camera.verdict and camera.camera_from_lidar is not None:
        fields |= serialize_pose_entry(convert_to_body_pose(camera.camera_from_lidar))
    fields |= vars(camera)
    del fields["lens"], fields["alternative"], fields["has_intrinsics"]
    if not camera.has_intrinsics:
        fields |= {"intrinsics": None, "distortion": None}
    if camera.replaced_lens:
        fields["replaced_lens"] = serialize_lens(camera.replaced_lens)
    if camera.sensor_window:
        fields["sensor_window"] = serialize_fields(vars(camera.sensor_window))
    verdict = fields.pop("verdict")
    if verdict and not camera.calibrated:
        verdict = "failed"
    fields["calibrated"] = None if camera.calibrated else False
    fields["fixed"] = (camera.fixed and camera.calibrated) or None
    fields["cropped"] = camera.cropped or None
    fields = serialize_fields(fields | {"verdict": verdict})
    if verdict in ("good", "weak"):
        fields["verdict_checksum"] = compute_verdict_checksum(fields)
    return fields


def compute_verdict_checksum(fields: Mapping[str, Any]) -> str:
    """Hash the numbers that a verdict refers to, so that an edit of them is noticed."""
    rows = [fields.get("intrinsics"), fields.get("distortion")]
    rows += (fields.get("camera_from_lidar") or [])[:3]
    if (readout_time_s := fields.get("readout_time_s")) is not None:
        rows.append([readout_time_s])
    return compute_checksum(rows)
