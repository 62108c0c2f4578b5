"""Printing a calibration."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from calibnet.cli.display import print_table, print_text

if TYPE_CHECKING:
    from calibnet.results import Calibration, CameraResult, LidarResult

_MAX_PRINTED_SKIP_COUNT = 5


def print_skipped(messages: Sequence[str]) -> None:
    if messages:
        print_text(f"Damaged images or scans skipped: {len(messages)}")
    for message in messages[:_MAX_PRINTED_SKIP_COUNT]:
        print_text(f"  {message}")


def print_sensor_notes(calibration: Calibration, name: str) -> None:
    from calibnet.output.sensor_model import describe_lens_change

    if text := describe_lens_change(calibration, name):
        print_text(f"{name}: {text}.")
    _print_assumptions(name, calibration.cameras[name])


def report_calibration(calibration: Calibration, out: str) -> int:
    from calibnet.output import tables
    from calibnet.output.sensor_model import PROMISE_TEXT, build_parameter_table

    for table in (
        tables.build_calibration_table(calibration),
        tables.build_pose_table(calibration),
        build_parameter_table(calibration, include_held=False),
        tables.build_recording_table(calibration),
    ):
        if table.rows:
            print_table(table)
    if text := tables.describe_motion(calibration):
        print_text(text)
    print_skipped(calibration.skipped)
    for recording in calibration.recordings:
        for reason in recording.reasons:
            print_text(f"{recording.name}: {reason}.")
    for name, camera in calibration.cameras.items():
        _print_reasons(name, camera)
        print_sensor_notes(calibration, name)
    for name, lidar in calibration.lidars.items():
        _print_reasons(tables.label_lidar(name), lidar)
        _print_assumptions(tables.label_lidar(name), lidar)
    if any(result.verdict == "good" for result in calibration.cameras.values()):
        print_text(f"`good` promises that, {PROMISE_TEXT}.")
    print_text(f"Wrote {Path(out, 'rig.yaml')}, result.json and report.html")
    return 0 if calibration.trusted else 1


def _print_reasons(label: str, result: CameraResult | LidarResult) -> None:
    """A good sensor's first reason is its evidence, and any other is a remark."""
    separator = ", but" if result.verdict == "good" else ":"
    for reason in result.reasons[result.verdict == "good" :]:
        ending = "" if reason.endswith("?") else "."
        print_text(f"{label} is {result.verdict}{separator} {reason}{ending}")


def _print_assumptions(label: str, result: CameraResult | LidarResult) -> None:
    if result.assumptions:
        print_text(f"{label}, assumed but not tested: {'; '.join(result.assumptions)}.")
