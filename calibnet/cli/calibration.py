"""The commands that calibrate a rig."""

from collections.abc import Sequence

import calibnet
from calibnet.cli.display import print_table, show_progress_bars
from calibnet.cli.options import MATCHER_SETTINGS, RECORDINGS_HELP, add_outputs
from calibnet.cli.summaries import report_calibration
from calibnet.config import (
    SettingsParser,
    build_settings,
)


def demo(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Calibrate a simulated three-camera rig from a wrong guess."""
    parser.add_argument("--out", default="calibnet-demo", help="The directory for the results.")
    parser.add_settings(hidden=["evaluation"])
    parsed = parser.parse(arguments)
    with show_progress_bars() as progress:
        result = calibnet.demo(parsed.out, build_settings(parsed), progress)
    from calibnet.output.tables import Table, format_error_cell

    rows = [
        [n, format_error_cell(*result.before[n]), format_error_cell(*result.after[n])]
        for n in result.after
    ]
    print_table(
        Table("Errors against the simulated truth (cm / °)", ["camera", "before", "after"], rows)
    )
    return report_calibration(result.calibration, parsed.out)


def calibrate(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Calibrate every camera and further LiDAR of a rig, from one or more recordings."""
    parser.add_argument("recording", nargs="+", help=RECORDINGS_HELP)
    parser.add_argument("--rig", help="Intrinsics and a first guess, in place of the recording's.")
    add_outputs(parser, "calibration")
    parser.add_settings(hidden=["evaluation"])
    parsed = parser.parse(arguments)
    with show_progress_bars() as progress:
        result = calibnet.calibrate(
            parsed.recording, parsed.rig, parsed.out, build_settings(parsed), parsed.wandb, progress
        )
    return report_calibration(result, parsed.out)


def refine(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Run the bundle adjustment alone, on anyone's matches."""
    parser.add_argument("matches", help="An .npz file with a row for each match.")
    parser.add_argument("--rig", required=True, help="Intrinsics and the first estimate.")
    add_outputs(parser, "calibration")
    parser.add_settings(hidden=[*MATCHER_SETTINGS, "lidar", "cameras"])
    parsed = parser.parse(arguments)
    result = calibnet.refine(
        parsed.matches, parsed.rig, parsed.out, build_settings(parsed), parsed.wandb
    )
    return report_calibration(result, parsed.out)
