"""A run's outputs: checkpoints, weights for `--weights`, and overlay images in W&B."""

from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import WandbLogger
from torch import Tensor

from calibnet.evaluation.json_text import format_strict_json
from calibnet.matching.registry import Network
from calibnet.output.tables import Table
from calibnet.storage import write_files
from calibnet.training.held_out import HeldOutSettings, measure_held_out_errors
from calibnet.training.lightning_module import MatcherTraining

_OVERLAY_COUNT, _LINE_COUNT, _MIN_OVERLAY_WIDTH_PX = 8, 60, 480


def build_checkpoint_callbacks() -> list[Callback]:
    # Lightning's own `save_last` only follows a new best, so the last has its own callback.
    return [
        Checkpoint(filename=name, monitor=monitor, save_on_train_epoch_end=False)
        for name, monitor in (("last", None), ("best", "validation/loss"))
    ]


class Checkpoint(ModelCheckpoint):
    """Saves at each validation, with the whole cascade as `.safetensors` beside the checkpoint."""

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        _export_weights(trainer, Path(filepath).with_suffix(".safetensors"))
        super()._save_checkpoint(trainer, filepath)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor is None and not self._should_skip_saving_checkpoint(trainer):
            self._save_topk_checkpoint(trainer, self._monitor_candidates(trainer))


class Export(Callback):
    """Writes the final cascade to the root directory, and to W&B as a model artifact."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weights_path = get_weights_path(trainer)
        _export_weights(trainer, weights_path)
        if trainer.is_global_zero and isinstance(trainer.logger, WandbLogger):
            import wandb

            artifact = wandb.Artifact("weights", type="model")
            artifact.add_file(str(weights_path))
            for callback in trainer.checkpoint_callbacks:
                if (
                    isinstance(callback, Checkpoint)
                    and callback.monitor
                    and callback.best_model_path
                ):
                    best_path = Path(callback.best_model_path).with_suffix(".safetensors")
                    artifact.add_file(str(best_path))
            trainer.logger.experiment.log_artifact(artifact)


class HeldOutReport(Callback):
    """Calibrates the validation recordings with the first and the last weights of a run."""

    def __init__(self, settings: HeldOutSettings) -> None:
        self.settings = settings
        self.table: Table | None = None
        """After the run, in the first process."""
        self._initial_networks: list[Network] = []
        self._initial_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and trainer.limit_val_batches and self.settings.camera_count:
            self._initial_networks = deepcopy(cast(MatcherTraining, pl_module).get_networks())
            self._initial_step = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._initial_networks:
            return
        data = cast(Any, trainer).datamodule
        errors = measure_held_out_errors(
            data.list_validation_recordings(),
            self._initial_networks,
            cast(MatcherTraining, pl_module).get_networks(),
            self.settings,
            trainer.strategy.root_device,
        )
        if errors is None:
            return
        reference = "the pseudo-labels" if data.labels and data.held_out else "the true calibration"
        steps = self._initial_step, trainer.global_step
        self.table = errors.build_table(f"{reference}, at steps {steps[0]} and {steps[1]}")
        document = {"version": 1, "reference": reference, "steps": steps} | asdict(errors)
        path = Path(trainer.default_root_dir, "held_out.json")
        write_files({path: format_strict_json(document).encode()})
        if isinstance(trainer.logger, WandbLogger):
            for key, change in (("et_m", errors.translation_m), ("er_deg", errors.rotation_deg)):
                values = {"before": change.baseline, "after": change.candidate}
                trainer.logger.log_metrics({f"held_out/{key}/{k}": v for k, v in values.items()})


def get_weights_path(trainer: Trainer) -> Path:
    return Path(trainer.default_root_dir, "weights.safetensors")


def _export_weights(trainer: Trainer, path: Path) -> None:
    if trainer.is_global_zero:
        cast(MatcherTraining, trainer.lightning_module).save_weights(path)


class Overlays(Callback):
    """Logs the first validation images to W&B, with a line from each true pixel to its match."""

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch_idx == 0 and isinstance(trainer.logger, WandbLogger):
            prediction = outputs["prediction"]
            images = prediction.images[:_OVERLAY_COUNT]
            overlays = list(
                map(_draw_overlay, images, prediction.targets, prediction.pixels, strict=False)
            )
            trainer.logger.log_image("validation/overlays", overlays, trainer.global_step)


def _draw_overlay(image: Tensor, targets: Tensor, matches: Tensor) -> NDArray[np.uint8]:
    image = (255 * image).byte() if image.is_floating_point() else image
    rgb = image.permute(1, 2, 0).contiguous().cpu().numpy()
    zoom = max(_MIN_OVERLAY_WIDTH_PX // rgb.shape[1], 1)
    overlay = np.asarray(cv2.resize(rgb, None, fx=zoom, fy=zoom), np.uint8)
    pairs = torch.stack([targets, matches], 1)[:: len(targets) // _LINE_COUNT + 1]
    lines = ((pairs.nan_to_num().clamp(-1e4, 1e4) + 0.5) * zoom).int().tolist()
    for target, match in lines:
        cv2.line(overlay, target, match, (255, 70, 40))
        cv2.circle(overlay, target, 2, (40, 255, 90), -1)
    return overlay
