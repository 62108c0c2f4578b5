"""The `calibnet` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from calibnet.cli import calibration, experiments, files, verification
from calibnet.cli.display import print_text
from calibnet.config import SettingsParser
from calibnet.errors import InputError

_COMMANDS = {
    command.__name__: command
    for command in (
        calibration.demo,
        calibration.calibrate,
        files.inspect,
        verification.check,
        verification.monitor,
        files.export,
        calibration.refine,
        experiments.evaluate,
        experiments.search,
        experiments.finetune,
        experiments.train,
        experiments.pack,
    )
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="calibnet",
        description="Targetless multi-camera LiDAR calibration.",
        epilog="Exit status: 0 done and trusted; 1 ran, but a camera is not good; 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=version("calibnet"))
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        choices.add_parser(name, help=command.__doc__)
    name = parser.parse_args(arguments[:1]).command
    command = _COMMANDS[name]
    try:
        command_parser = SettingsParser(prog=f"calibnet {name}", description=command.__doc__)
        sys.exit(command(command_parser, arguments[1:]))
    except InputError as error:
        print_text(f"error: {error}", to_stderr=True)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
