"""LightningCLI, set up for the matchers."""

import argparse
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from jsonargparse import Namespace, set_parsing_settings
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.loggers import WandbLogger

from calibnet.config import PLUGIN_HELP
from calibnet.errors import InputError
from calibnet.matching.plugins import get_plugins
from calibnet.output.tables import Table
from calibnet.output.tracking import make_run_settings
from calibnet.training.callbacks import (
    Export,
    HeldOutReport,
    Overlays,
    build_checkpoint_callbacks,
    get_weights_path,
)
from calibnet.training.data.data_module import TrainingData
from calibnet.training.data.store import StoreSettings
from calibnet.training.held_out import HeldOutSettings
from calibnet.training.lightning_module import MatcherTraining

_LIGHTNING_PACKAGES = [
    f"{root}.{name}"
    for root in ("pytorch_lightning", "lightning_fabric")
    for name in ("accelerators", "callbacks", "loggers", "plugins", "profilers", "strategies")
]
_DENIED_PATHS = ["*", "pytorch_lightning.callbacks.lambda_function", "calibnet.matching.plugins"]
"""The most specific entry decides. `LambdaCallback` would call any function that is allowed."""
_DOTTED_NAME = re.compile(r"(?<![\w./-])(?!jsonargparse)[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+", re.ASCII)
_IGNORED_WARNINGS = (
    "LightningCLI's args parameter",
    ".*LeafSpec",
    "You have overridden `transfer_batch_to_device`",
    ".*does not have many workers",
    ".*in eval mode at the start of training",
    ".*resuming from a checkpoint that ended before the epoch",
    ".*`tensorboardX` has been removed",
)
"""Lightning's warnings about behaviour that is intended or handled here."""


@dataclass(frozen=True)
class TrainingResult:
    weights_path: Path
    held_out_table: Table | None


def run_lightning(arguments: Sequence[str]) -> TrainingResult | None:
    """Run a LightningCLI command line, such as `["fit", "--config", "configs/fine.yaml"]`.

    Only the first process of `fit` has a result.
    """
    _restrict_class_paths(arguments)
    with use_training_environment():
        cli = _Cli(
            MatcherTraining,
            TrainingData,
            args=list(arguments),
            parser_class=_Parser,
            auto_configure_optimizers=False,
            seed_everything_default=0,
            save_config_kwargs={"overwrite": True},
            # The data module gives each process its own part of the stream.
            trainer_defaults={"use_distributed_sampler": False, "max_steps": 10_000},
            parser_kwargs={"prog": "calibnet train", "epilog": PLUGIN_HELP},
        )
    if cli.subcommand != "fit" or not cli.trainer.is_global_zero:
        return None
    return TrainingResult(get_weights_path(cli.trainer), cli.report.table)


def _restrict_class_paths(arguments: Sequence[str]) -> None:
    """Let a config file name only Lightning's classes, a plugin's, and those typed in an option."""
    # A path or a file's name, such as `runs/last.ckpt`, may match too, and then imports nothing.
    typed_text = " ".join(word for word in arguments if not word.startswith("--config="))
    typed_paths = _DOTTED_NAME.findall(typed_text)
    plugin_names = [name for name in get_plugins() if all(map(str.isidentifier, name.split(".")))]
    # The parser also imports calibnet's own dataclasses by their paths.
    set_parsing_settings(
        import_path_denylist=_DENIED_PATHS,
        import_path_allowlist=[
            *_LIGHTNING_PACKAGES,
            "calibnet",
            *plugin_names,
            *typed_paths,
        ],
    )


@contextmanager
def use_training_environment() -> Iterator[None]:
    torch.set_flush_denormal(True)  # a sharp softmax is full of them, and they are slow on a CPU
    try:
        with warnings.catch_warnings():
            for message in _IGNORED_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        torch.set_flush_denormal(False)


def build_wandb_logger(project: str, directory: str) -> WandbLogger:
    # W&B's service writes the run, and keeps the working directory in which it was started.
    return WandbLogger(
        project=project,
        save_dir=Path(directory).absolute(),
        job_type="training",
        settings=make_run_settings(),
    )


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if self.exit_on_error and (
            denied := re.search(r"Importing '(.*?)' is not allowed", message)
        ):
            raise InputError(
                f"a config names {denied[1]:.100}; if you trust its code, add --plugin with its "
                ".py file or its module's name"
            ) from ex
        super().error(message, ex)


class _Cli(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--wandb", metavar="PROJECT", help="Log to this W&B project.")
        parser.add_class_arguments(HeldOutSettings, "report")
        parser.add_argument("--data.replay", type=dict[str, int] | None, help=argparse.SUPPRESS)

    def before_instantiate_classes(self) -> None:
        """Convert `data.replay`, which every config.yaml saved by version 0.2.0 holds."""
        data = self._get(self.config, "data")
        if replay := data.pop("replay", None):
            data.store = Namespace(**asdict(StoreSettings()))
            data.batch_size, data.frames = replay.get("crops", 512), 1

    def _parse_ckpt_path(self) -> None:
        """Check the checkpoint, and build the model from the weights file saved beside it.

        The configured `model.weights`, such as `bundled`, may have another architecture by now.
        """
        subcommand = self.config.get("subcommand")
        path = self.config[subcommand].get("ckpt_path") if subcommand else None
        if path and "://" not in str(path):
            try:
                torch.load(path, map_location="cpu", weights_only=True)["state_dict"]
            except Exception as error:  # the unpickler raises many kinds
                raise InputError(
                    f"{path} is not a checkpoint of tensors and plain values; give a run's "
                    "last.ckpt, or use --model.weights to start from weights"
                ) from error
            weights_path = Path(path).with_suffix(".safetensors")
            if weights_path.is_file():
                self.config[subcommand].model.weights = str(weights_path)

    def after_fit(self) -> None:
        if isinstance(self.trainer.logger, WandbLogger):
            self.trainer.logger.experiment.finish()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self._get(self.config_init, "trainer")
        configured = options.callbacks or []
        callbacks = [*configured] if isinstance(configured, list) else [configured]
        has_checkpoints = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
        self.report = HeldOutReport(self._get(self.config_init, "report"))
        options.callbacks = [*callbacks, Export(), Overlays(), self.report]
        if options.enable_checkpointing is not False and not has_checkpoints:
            options.callbacks += build_checkpoint_callbacks()
        if project := self._get(self.config, "wandb"):
            kwargs["logger"] = build_wandb_logger(project, options.default_root_dir or ".")
        return super().instantiate_trainer(**kwargs)

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        # Lightning would unpickle a checkpoint at a URL in full, which can run code.
        return super()._prepare_subcommand_kwargs(subcommand) | {"weights_only": True}
