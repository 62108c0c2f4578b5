"""Tables of text, for the terminal, Markdown and W&B alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from calibnet.formats.xyz_rpy import convert_to_body_pose, serialize_xyz_rpy
from calibnet.results import Calibration, CameraResult, LidarResult, Triple, compute_error_ratio


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def to_markdown(self) -> str:
        lines = [" | ".join(map(_escape_markdown, cells)) for cells in (self.header, *self.rows)]
        lines.insert(1, " | ".join(["---"] * len(self.header)))
        return f"**{_escape_markdown(self.title)}**\n\n" + "".join(
            f"| {line} |\n" for line in lines
        )


def label_lidar(name: str) -> str:
    """Return a further LiDAR's name as it is shown beside cameras, which may have the same."""
    return f"LiDAR {name}"


def list_sensor_results(calibration: Calibration) -> list[tuple[str, CameraResult | LidarResult]]:
    """Return the label and the result of each camera, and then of each further LiDAR."""
    lidars = [(label_lidar(name), result) for name, result in calibration.lidars.items()]
    return [*calibration.cameras.items(), *lidars]


def build_calibration_table(calibration: Calibration) -> Table:
    moves = [*map(calibration.moved, calibration.cameras)]
    moves += map(calibration.measure_lidar_move, calibration.lidars)
    header = ["camera", "verdict", "moved (cm / °)", "σ xyz (cm)", "σ xyz (°)", "frames"]
    if calibration.lidars:
        header[0] = "sensor"
    if calibration.motion:
        header.append("time offset (ms)")
    rows = []
    for (label, result), move in zip(list_sensor_results(calibration), moves, strict=True):
        move_text = format_error_cell(*move) if move else "no guess"
        row = [
            label,
            result.verdict,
            "not calibrated" if result.verdict == "failed" else move_text,
            _format_sigmas(result.sigma_m, 100, 1),
            _format_sigmas(result.sigma_deg, 1, 2),
            str(result.frames),
            _format_offset_ms(result.time_offset_s, result.time_offset_sigma_s),
        ]
        rows.append(row[: len(header)])
    return Table("Calibration", header, rows)


def build_pose_table(calibration: Calibration) -> Table:
    """List the sensors that did not fail, by `xyz_m` and `rpy_deg`."""
    rig, rows = calibration.rig, []
    body_poses = {name: convert_to_body_pose(pose) for name, pose in rig.get_poses().items()}
    body_poses |= {label_lidar(name): pose for name, pose in rig.get_lidar_poses().items()}
    for label, result in list_sensor_results(calibration):
        if result.verdict != "failed" and label in body_poses:
            xyz_m, rpy_deg = serialize_xyz_rpy(body_poses[label]).values()
            rows.append([label, *(f"{value:z.3f}" for value in (*xyz_m, *rpy_deg))])
    header = ["sensor", "x (m)", "y (m)", "z (m)", "roll (°)", "pitch (°)", "yaw (°)"]
    return Table("Poses in the LiDAR frame, with x forward, y left and z up", header, rows)


def build_recording_table(calibration: Calibration) -> Table:
    """List each recording with the sensor that is furthest from the joint result."""
    rows = []
    for recording in calibration.recordings:
        gaps = dict(recording.camera_gaps)
        gaps |= {label_lidar(name): gap for name, gap in recording.lidar_gaps.items()}
        cells = ["", ""]
        if gaps:
            label, gap = max(gaps.items(), key=lambda item: compute_error_ratio(item[1]))
            cells = [label, format_error_cell(*gap)]
        status = "consistent" if recording.is_consistent else "inconsistent"
        rows.append([recording.name, format_date(recording.date), status, *cells])
    header = ["recording", "date (UTC)", "status", "furthest sensor", "gap (cm / °)"]
    return Table("Recordings", header, rows)


def format_date(date: datetime | None) -> str:
    return f"{date:%Y-%m-%d %H:%M}" if date else "unknown"


def describe_motion(calibration: Calibration) -> str | None:
    if not (motion := calibration.motion):
        return None
    slowest, fastest = motion.speed_range_m_s
    shared_offset = ""
    if text := _format_offset_ms(motion.time_offset_s, motion.time_offset_sigma_s):
        shared_offset = f" The cameras share a time offset of {text} ms."
    return (
        f"The rig moved at {motion.speed_m_s:.1f} m/s ({slowest:.1f} to {fastest:.1f}), by its "
        f"{motion.source}. The scans were "
        + ("deskewed." if motion.sweep else "already compensated for that.")
        + shared_offset
    )


def _format_offset_ms(offset_s: float | None, sigma_s: float | None) -> str:
    if offset_s is None or sigma_s is None:
        return ""
    return f"{1e3 * offset_s:.1f} ± {1e3 * sigma_s:.1f}"


def _format_sigmas(values: Triple | None, scale: float, digits: int) -> str:
    return " ".join(f"{scale * value:.{digits}f}" for value in values) if values else "unknown"


def format_error_cell(metres: float, degrees: float) -> str:
    return f"{100 * metres:.2f} / {degrees:.3f}"


def _escape_markdown(text: str) -> str:
    """Users' names stay text. An underscore inside a word means nothing to Markdown."""
    return re.sub(r"[\\`*|<>\[\]!&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
