"""The commands that test an existing calibration."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import calibnet
from calibnet.cli.display import print_table, print_text, show_progress_bars
from calibnet.cli.options import RECORDING_HELP, RECORDINGS_HELP, add_outputs
from calibnet.cli.summaries import print_sensor_notes, print_skipped
from calibnet.config import (
    SettingsParser,
    build_settings,
)

if TYPE_CHECKING:
    from calibnet.checks import Check, CheckSeries


def check(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Tell whether an existing calibration is still right."""
    parser.add_argument("recordings", nargs="+", help=RECORDINGS_HELP)
    parser.add_argument("--rig", help="The calibration to check, in place of the recording's.")
    parser.add_argument("--out", help="A directory for check.json and the new calibration.")
    parser.add_settings(hidden=["evaluation"])
    parsed = parser.parse(arguments)
    from calibnet.recordings.sources import list_recordings

    options = parsed.rig, parsed.out, build_settings(parsed)
    if len(parsed.recordings) == 1 and len(list_recordings(parsed.recordings)) == 1:
        with show_progress_bars() as progress:
            result = calibnet.check(str(parsed.recordings[0]), *options, progress)
        return _report_check(result)
    with show_progress_bars() as progress:
        series = calibnet.check(list(parsed.recordings), *options, progress)
    return _report_series(series, parsed.out)


def _report_check(result: Check) -> int:
    from calibnet.output.tables import label_lidar

    print_skipped(result.calibration.skipped)
    for name, camera in result.cameras.items():
        print_text(f"{name} is {camera.status}: {camera.reason}.")
        print_sensor_notes(result.calibration, name)
    for name, lidar in result.lidars.items():
        print_text(f"{label_lidar(name)} is {lidar.status}: {lidar.reason}.")
    return int(not result.passed)


def _report_series(series: CheckSeries, out: str | None) -> int:
    from calibnet.output.checks import build_series_table, list_sensor_checks

    print_table(build_series_table(series))
    for recording in series.recordings:
        if recording.error:
            print_text(f"{recording.name} was not checked: {recording.error}.")
        for label, sensor in list_sensor_checks(recording):
            if sensor.status != "right":
                print_text(f"{recording.name}: {label} is {sensor.status}: {sensor.reason}.")
    if out:
        print_text(f"Wrote {Path(out, 'check.json')}")
    return 2 if all(recording.error for recording in series.recordings) else int(not series.passed)


def monitor(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Follow a recording frame by frame, and report a camera that moves."""
    parser.add_argument("recording", help=RECORDING_HELP)
    parser.add_argument("--rig", help="The calibration to monitor, in place of the recording's.")
    add_outputs(parser, "monitoring")
    parser.add_settings(hidden=["evaluation", "procedure", "frames", "pairs", "intrinsics"])
    parsed = parser.parse(arguments)
    options = parsed.rig, parsed.out, build_settings(parsed), parsed.wandb
    with show_progress_bars() as progress:
        result = calibnet.monitor(
            parsed.recording, *options, progress, lambda event: print_text(event.text())
        )
    print_skipped(result.skipped)
    if result.unmonitored:
        print_text(f"Not confirmed at the end of the recording: {', '.join(result.unmonitored)}")
    elif result.undisturbed:
        print_text("No camera moved.")
    print_text(f"Wrote {Path(parsed.out, 'monitor.jsonl')} and rig.yaml")
    return int(not result.undisturbed)
