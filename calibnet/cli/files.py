"""The commands that describe a recording and convert a result."""

from collections.abc import Sequence
from pathlib import Path

import calibnet
from calibnet.cli.display import print_table, print_text
from calibnet.cli.options import MATCHER_SETTINGS, RECORDING_HELP
from calibnet.config import (
    SettingsParser,
    build_settings,
)


def inspect(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """List a recording's sensors and what it lacks, and draft its rig.yaml."""
    parser.add_argument("recording", help=f"{RECORDING_HELP} Or one cloud or calibration file.")
    parser.add_argument("--rig", help="A rig file or a URDF to read it with.")
    parser.add_argument(
        "--out", help="A directory for the starter rig.yaml, which is else printed."
    )
    parser.add_settings(hidden=[*MATCHER_SETTINGS, "device", "seed", "selection", "adjustment"])
    parsed = parser.parse(arguments)
    inspection = calibnet.inspect(parsed.recording, parsed.rig, parsed.out, build_settings(parsed))
    from calibnet.output.tables import Table

    rows = [
        [
            sensor.name,
            sensor.detail,
            str(sensor.count),
            f"{sensor.rate_hz:.1f}" if sensor.rate_hz else "",
            "{1:.1f} ({0:.1f} to {2:.1f})".format(*(1e3 * s for s in sensor.lags_s))
            if sensor.lags_s
            else "",
        ]
        for sensor in inspection.sensors
    ]
    print_table(Table("Sensors", ["name", "what", "count", "Hz", "after its scan (ms)"], rows))
    for label, texts in (("Note", inspection.notes), ("Problem", inspection.problems)):
        for text in texts:
            print_text(f"{label}: {text}.")
    if inspection.starter:
        print_text(
            f"Wrote {Path(parsed.out, 'rig.yaml')}" if parsed.out else f"\n{inspection.starter}"
        )
    return int(bool(inspection.problems))


def export(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Write a calibration for ROS 2, URDF, Autoware, FAST-LIVO2, KITTI, Kalibr or OpenCV."""
    parser.add_argument("rig", help="A result's directory, or a rig.yaml.")
    parser.add_argument(
        "--format", required=True, help="ros2, urdf, autoware, fast-livo2, kitti, kalibr or opencv."
    )
    parser.add_argument("--out", default="export", help="The directory for the files.")
    parser.add_argument("--cameras", nargs="+", default=[], help="Only these cameras.")
    parser.add_argument("--skip_failed", action="store_true", help="Leave out failed cameras.")
    parsed = parser.parse(arguments)
    from calibnet.api.arguments import read_calibrated_rig
    from calibnet.output.exports import list_export_notes, select_exported_cameras
    from calibnet.output.exports.text import list_unconfirmed_sensors
    from calibnet.output.tables import label_lidar

    whole_rig = read_calibrated_rig(parsed.rig, parsed.cameras)
    rig = select_exported_cameras(whole_rig, parsed.skip_failed)
    for name in calibnet.export(rig, parsed.format, parsed.out):
        print_text(f"Wrote {Path(parsed.out, name)}")
    for note in list_export_notes(rig, parsed.format):
        print_text(f"{note}.")
    failed = [name for name in whole_rig.cameras if name not in rig.cameras]
    failed += [label_lidar(name) for name, lidar in rig.lidars.items() if not lidar.calibrated]
    if failed:
        print_text(f"Not calibrated, so left out: {', '.join(failed)}")
    verdicts = list_unconfirmed_sensors(rig).items()
    if unconfirmed := [f"{name} ({verdict})" for name, verdict in verdicts if name not in failed]:
        print_text(f"Not confirmed by a calibration, so check before use: {', '.join(unconfirmed)}")
    return int(bool(failed or unconfirmed))
