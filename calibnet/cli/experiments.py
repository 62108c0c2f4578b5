"""The commands that evaluate and train matchers."""

from collections.abc import Sequence
from pathlib import Path

import calibnet
from calibnet.cli.display import print_table, print_text, show_progress_bars
from calibnet.cli.options import RECORDING_HELP, RECORDINGS_HELP, add_outputs
from calibnet.cli.summaries import report_calibration
from calibnet.config import (
    SettingsParser,
    build_evaluation_settings,
    build_settings,
    import_plugins,
    move_configs_first,
)

_RECORDINGS_HELP = f"{RECORDINGS_HELP} Also a glob, or a split such as splits.yaml:test."


def evaluate(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Make the paper's tables, on recordings with known calibrations."""
    parser.add_argument("recordings", nargs="+", metavar="RECORDING", help=_RECORDINGS_HELP)
    parser.add_argument(
        "--baseline",
        type=str,
        nargs="+",
        default=[],
        metavar="FILE",
        help="Other weights, or `bundled`, for a paired comparison from the same starts.",
    )
    _add_experiment_options(parser, "runs/evaluation")
    parsed = parser.parse(arguments)
    options = parsed.rig, parsed.out, build_settings(parsed), build_evaluation_settings(parsed)
    with show_progress_bars() as progress:
        result = calibnet.evaluate(
            parsed.recordings, *options, parsed.wandb, progress, baseline=parsed.baseline
        )
    for table in result.tables().values():
        print_table(table)
    print_text(f"Wrote tables.md, tables.json and trials.csv to {parsed.out}")
    return 0


def search(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Search the bundle adjustment's settings at random, on cached matches."""
    parser.add_argument("--samples", type=int, default=30, help="How many settings to try.")
    parser.add_argument("recording", help=RECORDING_HELP)
    _add_experiment_options(parser, "runs/search")
    parsed = parser.parse(arguments)
    experiment = (
        parsed.recording,
        parsed.rig,
        parsed.out,
        build_settings(parsed),
        build_evaluation_settings(parsed),
    )
    with show_progress_bars() as progress:
        candidates = calibnet.search(*experiment, parsed.samples, parsed.wandb, progress)
    from calibnet.evaluation.search import build_search_table

    print_table(build_search_table(candidates))
    print_text(f"To use the best, add --config {Path(parsed.out, 'best.yaml')}")
    return 0


def finetune(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Adapt the matcher to your own recordings, with no ground truth."""
    parser.add_argument("recordings", nargs="+", metavar="RECORDING", help=_RECORDINGS_HELP)
    parser.add_argument("--rig", help="Intrinsics and a first guess, in place of each recording's.")
    parser.add_argument("--steps", type=int, help="Training steps, in place of the recipe's.")
    parser.add_argument("--recipe", default="self-train", help="A config of `calibnet train`.")
    add_outputs(parser, "finetuned")
    parser.add_settings(hidden=["evaluation"])
    parsed = parser.parse(arguments)
    options = (
        parsed.rig,
        parsed.out,
        parsed.steps,
        build_settings(parsed),
        parsed.recipe,
        parsed.wandb,
    )
    with show_progress_bars() as progress:
        result = calibnet.finetune(parsed.recordings, *options, progress)
    statuses = [
        report_calibration(c, str(Path(parsed.out, name)))
        for name, c in result.get_calibrations_by_directory().items()
    ]
    weights_label, file = (
        "new" if result.judgement.better else "old",
        Path(parsed.out, "weights.safetensors"),
    )
    print_text(f"\n{result.judgement.reason}\nWrote the {weights_label} weights to {file}")
    return max(statuses)


def train(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Train or fine-tune a matcher on known calibrations (LightningCLI)."""
    arguments = import_plugins(arguments)
    ordered = [*arguments[:1], *move_configs_first(arguments[1:])]
    from calibnet.training.cli import run_lightning

    if result := run_lightning(ordered):
        if result.held_out_table:
            print_table(result.held_out_table)
        print_text(f"Wrote the weights to {result.weights_path}")
    return 0


def pack(parser: SettingsParser, arguments: Sequence[str]) -> int:
    """Join weights files into one cascade."""
    parser.add_argument("weights", nargs="+", help="Files from coarse to fine.")
    parser.add_argument("--out", required=True, help="The .safetensors file to write.")
    parsed = parser.parse(arguments)
    calibnet.pack(parsed.weights, parsed.out)
    print_text(f"Wrote {parsed.out}")
    return 0


def _add_experiment_options(parser: SettingsParser, directory: str) -> None:
    parser.add_argument("--rig", help="The true calibration, in place of the recording's.")
    add_outputs(parser, directory)
    parser.add_settings(hidden=["procedure", "intrinsics"])
