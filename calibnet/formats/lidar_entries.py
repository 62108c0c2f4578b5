"""The entries under `lidars:` in `rig.yaml`."""

from typing import Any

from calibnet.errors import RigError
from calibnet.formats.entries import (
    Columns,
    Degrees,
    Matrix,
    Sigma,
    build_matrix,
    compute_checksum,
    serialize_fields,
)
from calibnet.formats.scan_columns import parse_columns
from calibnet.formats.xyz_rpy import PoseEntry, read_pose_entry, serialize_pose_entry
from calibnet.geometry.rig import Lidar, PoseVerdict, SweepStamp

MAX_LIDARS = 16


class LidarEntry(PoseEntry):
    reference_from_lidar: Matrix | None = None
    time_offset_s: float | None = None
    time_offset_sigma_s: Sigma | None = None
    verdict: PoseVerdict | None = None
    verdict_checksum: str | None = None
    topic: str | None = None
    frame_id: str | None = None
    columns: Columns | None = None
    stamp: SweepStamp | None = None
    start_deg: Degrees | None = None


def build_lidar(entry: LidarEntry) -> Lidar:
    validate_scan_format(entry.columns, entry.stamp, entry.start_deg, key_prefix="")
    matrix = build_matrix(entry.reference_from_lidar)
    pose = read_pose_entry(entry, matrix, "reference_from_lidar")
    verdict = entry.verdict
    checksum = compute_checksum((entry.reference_from_lidar or [])[:3])
    if verdict in ("good", "weak") and entry.verdict_checksum not in (None, checksum):
        verdict = "guess"
    fields = {key: getattr(entry, key) for key in vars(Lidar())}
    fields |= {"reference_from_lidar": matrix if pose is None else pose, "verdict": verdict}
    return Lidar(**fields)


def serialize_lidar(lidar: Lidar) -> dict[str, Any]:
    fields: dict[str, Any] = {"reference_from_lidar": lidar.reference_from_lidar}
    if lidar.verdict and lidar.reference_from_lidar is not None:
        fields |= serialize_pose_entry(lidar.reference_from_lidar)
    fields = serialize_fields(fields | vars(lidar))
    if lidar.verdict in ("good", "weak"):
        fields["verdict_checksum"] = compute_checksum(fields.get("reference_from_lidar", [])[:3])
    return fields


def validate_scan_format(
    columns: Columns | None, stamp: SweepStamp | None, start_deg: float | None, key_prefix: str
) -> None:
    """`key_prefix` is `lidar_` for the reference, whose keys are at the top level."""
    if columns is not None:
        parse_columns(columns)
    if start_deg is not None and stamp in (None, "forward"):
        raise RigError(
            f"{key_prefix}start_deg needs `{key_prefix}stamp: first_point` or `last_point`"
        )
