"""The Lightning module that trains one network of a cascade."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric

from calibnet import bundled
from calibnet.adjustment.shapes import validate_matches
from calibnet.adjustment.solver import GradientFault
from calibnet.errors import InputError
from calibnet.evaluation.metrics import PoseError
from calibnet.geometry.matches import Matches
from calibnet.matching.cmrnext.network import CmrNext, CmrNextSettings
from calibnet.matching.compact.network import CompactNetwork, CompactSettings
from calibnet.matching.custom import CustomNetwork, CustomSettings
from calibnet.matching.feature_cache import FeatureCache
from calibnet.matching.head.network import HeadSettings, MatchHead
from calibnet.matching.protocol import BatchMatcher, Matcher, View
from calibnet.matching.registry import Network
from calibnet.matching.weights import load_networks, save_networks
from calibnet.settings import AdjustmentSettings, MatcherArguments
from calibnet.training.adapters import add_confidence_head, get_adapter, predict
from calibnet.training.data.frames import FrameSample
from calibnet.training.data.samples import Crops, RigSample
from calibnet.training.frozen_matcher import FrozenMatcher
from calibnet.training.losses.pose import PoseLoss, compute_consistency_loss, compute_pose_loss
from calibnet.training.optimizers import build_adam, build_muon
from calibnet.training.prediction import BatchPrediction, predict_crops, predict_frames

_INLIER_THRESHOLD_PX = 8
_DEFAULT_FRAME_CHUNK = 16

Batch = list[RigSample] | list[list[FrameSample]]


class MatcherTraining(LightningModule):
    """Trains with the matching loss, and the pose and consistency losses after the adjustment.

    Args:
        weights: Files to start from, coarse to fine, or `bundled` or `simulation`. Without any,
            a new network is trained.
        stage: Index of the network to train, from 0; -1 is the last.
        network: The architecture of a new compact network.
        cmrnext: The architecture of a new CMRNext, which is then trained instead.
        matching_weight: Weight of the matching loss.
        pose_weight: Weight of the pose loss. It adds a confidence head to a network without one.
        adjustment: The solver's settings. The gate is wide, so that outliers train the confidence.
        optimiser: muon, with a linear decay, or CMRNext's adam, with one cycle.
        learning_rate: The peak of the schedule, which ends at `trainer.max_steps`, or with muon
            at `trainer.max_time` if that is sooner.
        weight_decay: With muon, it applies only to the convolution kernels.
        freeze: Submodules that are not trained, such as `image_encoder` or `fnet_img`.
        freeze_statistics: Keep the batch norms' running statistics, as small batches require.
        chunk: The most images whose activations are held at once: by default 16, or 2 for CMRNext.
        compile: Use `torch.compile` for the batches of `data.store`.
        matcher: Your own `nn.Module` matcher as module.Class, from --plugin FILE.py. It follows
            the networks of `weights`, and trains on whole frames.
        matcher_arguments: The keyword arguments of that class.
        head: Append a match head, which learns the weight and information of each match of the
            last network. It trains on whole frames, and that network stays as it is.
        consistency_weight: Weight of the loss on the difference between the poses from two halves
            of the frames. It uses the labels only as first guesses.
        match_cache: For a head: the directory that keeps the matches under it between runs.
    """

    def __init__(
        self,
        weights: tuple[str, ...] | str = (),
        stage: int = -1,
        network: CompactSettings | None = None,
        cmrnext: CmrNextSettings | None = None,
        matching_weight: float = 1.0,
        pose_weight: float = 0.0,
        adjustment: AdjustmentSettings = AdjustmentSettings(gate_px=16),
        optimiser: Literal["muon", "adam"] = "muon",
        learning_rate: float = 4e-3,
        weight_decay: float = 0.05,
        freeze: tuple[str, ...] = (),
        freeze_statistics: bool = False,
        chunk: int | None = None,
        compile: bool = False,
        matcher: str | None = None,
        matcher_arguments: MatcherArguments | None = None,
        head: HeadSettings | None = None,
        consistency_weight: float = 0.0,
        match_cache: str | None = None,
        _networks: Sequence[Network] = (),
    ) -> None:
        super().__init__()
        loss_weights = matching_weight, pose_weight, consistency_weight
        if min(loss_weights) < 0 or not sum(loss_weights) > 0:
            raise InputError(
                "give model.matching_weight, pose_weight or consistency_weight a value above 0, "
                "and none a negative one"
            )
        if chunk is not None and chunk < 1:
            raise InputError(f"model.chunk must be 1 or more, not {chunk}")
        networks = list(_networks) or _load_initial_networks(weights)
        if not (networks or matcher):
            networks = [
                CmrNext(cmrnext) if cmrnext else CompactNetwork(network or CompactSettings())
            ]
        # A resumed run's weights already end with its matcher and its head.
        class_paths = [n.settings.class_path for n in networks if isinstance(n, CustomNetwork)]
        if matcher and matcher not in class_paths:
            networks.append(CustomNetwork(CustomSettings(matcher, matcher_arguments or {})))
        if head and not isinstance(networks[-1], MatchHead):
            networks.append(MatchHead(head))
        if not -len(networks) <= stage < len(networks):
            raise InputError(f"model.stage must be from 0 to {len(networks) - 1}, not {stage}")
        self.network: Network = networks[stage]
        self._networks, self._stage = networks, stage
        self.consistency_weight = consistency_weight
        self._match_cache = match_cache
        self._frozen_matcher: FrozenMatcher | None = None
        if not self.uses_whole_frames:
            chunk = chunk or get_adapter(self.network).default_chunk
            if pose_weight or consistency_weight:
                self.network = add_confidence_head(self.network)
        self.matching_weight, self.pose_weight = matching_weight, pose_weight
        self.adjustment, self.freeze_statistics = adjustment, freeze_statistics
        self.chunk = chunk or _DEFAULT_FRAME_CHUNK
        self._optimizer_name = optimiser
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        self._predict_stored = torch.compile(predict, dynamic=False) if compile else predict
        self._freeze_submodules(freeze)
        self.inlier_ratio, self.pose_error = MeanMetric(), PoseError()
        self.skipped: Counter[str] = Counter()
        """By cause: cameras that gave no pose loss, and steps whose gradient was not finite."""
        self.train()

    @classmethod
    def from_matcher(cls, matcher: Matcher | BatchMatcher, **options: Any) -> MatcherTraining:
        """Train an `nn.Module` matcher in place. `options` are those of the constructor."""
        networks = _load_initial_networks(options.pop("weights", ()))
        network = CustomNetwork.from_matcher(matcher, options.pop("matcher_arguments", None))
        return cls(_networks=[*networks, network], **options)

    @property
    def uses_whole_frames(self) -> bool:
        return isinstance(self.network, MatchHead | CustomNetwork)

    def get_networks(self) -> list[Network]:
        """Return the whole cascade, including the network that is being trained."""
        networks = list(self._networks)
        networks[self._stage] = self.network
        return networks

    def save_weights(self, path: Path | str) -> None:
        """Write the whole cascade as a `.safetensors` file for `--weights`."""
        save_networks(self.get_networks(), Path(path))

    def train(self, mode: bool = True) -> MatcherTraining:
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                is_trained = all(p.requires_grad for p in layer.parameters())
                layer.train(mode and is_trained and not self.freeze_statistics)
        return self

    def on_train_start(self) -> None:
        """Record in the network's settings the uncertainty of the pseudo-labels that train it."""
        datamodule: Any = getattr(self.trainer, "datamodule", None)
        if datamodule and datamodule.labels:
            network: Any = self.network
            network.settings = replace(network.settings, label_sigma=datamodule.labels.sigma)

    def compute_losses(
        self, batch: Batch, with_pose: bool
    ) -> tuple[Tensor, BatchPrediction, PoseLoss | None]:
        """Return the matching loss, the prediction, and with `with_pose` the pose loss."""
        prediction = self._predict(batch, with_pose or self.consistency_weight > 0)
        solution = None
        if with_pose and prediction.matches is not None:
            solution = compute_pose_loss(batch, prediction.matches, self.adjustment)
        return prediction.matching_loss, prediction, solution

    def training_step(self, batch: Batch | Crops) -> Tensor:
        solutions: dict[str, PoseLoss] = {}
        if isinstance(batch, Crops):
            matching_loss = self._predict_stored(self.network, batch, self.chunk, False).loss.mean()
        else:
            prediction, solutions = self._run_batch(batch, self.pose_weight > 0)
            matching_loss = prediction.matching_loss
        for solution in solutions.values():
            faults, causes = solution.adjustments.skipped, get_args(GradientFault)
            counts = matching_loss.new_tensor([faults[cause] for cause in causes])
            counts = self.trainer.strategy.reduce(counts, reduce_op="sum")
            self.skipped.update(dict(zip(causes, map(int, counts), strict=True)))
        loss = self._combine_and_log("train", matching_loss, solutions, len(batch))
        if not loss.requires_grad:
            raise InputError(
                "the matches have no gradient; compute their pixels, confidence or information "
                "from the matcher's parameters, without torch.no_grad or detach"
            )
        skipped = {f"skipped/{cause}": float(count) for cause, count in self.skipped.items()}
        self.log_dict(skipped, batch_size=1)
        if self.trainer.world_size == 1:
            return loss
        # DDP waits for a gradient of every parameter, also of a head that no loss has used.
        return loss + sum(p.flatten()[:0].sum() for p in self.parameters() if p.requires_grad)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Skip a step that is not finite. The gradients are reduced, so all processes agree."""
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            self.skipped["not_finite"] += 1
            self.zero_grad()

    def validation_step(self, batch: Batch) -> dict[str, Any]:
        # The processes must log the same names, so whole frames do not depend on the sample.
        with_pose = self.uses_whole_frames or batch[0][0].frame_count > 1
        prediction, solutions = self._run_batch(batch, with_pose)
        errors_px = (torch.cat([*prediction.pixels]) - torch.cat([*prediction.targets])).norm(dim=1)
        self.inlier_ratio.update((errors_px < _INLIER_THRESHOLD_PX).float())
        metric_name = f"validation/within_{_INLIER_THRESHOLD_PX}_px"
        self.log(metric_name, self.inlier_ratio, batch_size=len(batch))
        if solution := solutions.get("pose"):
            self.pose_error.update(solution.estimates, solution.labels)
        self._combine_and_log("validation", prediction.matching_loss, solutions, len(batch))
        return {"prediction": prediction}

    def on_validation_epoch_end(self) -> None:
        if self.pose_error.update_called:
            errors = self.pose_error.compute()
            medians = {f"validation/{key}": errors[key] for key in ("et_m", "er_deg")}
            self.log_dict(medians, sync_dist=True)
            self.pose_error.reset()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["skipped"] = dict(self.skipped)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.skipped = Counter(checkpoint.get("skipped", {}))

    def transfer_batch_to_device(
        self, batch: Batch | Crops, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, Crops):
            return batch.to(device)
        return [[camera.to(device) for camera in rig] for rig in batch]

    def configure_optimizers(self) -> OptimizerLRScheduler:
        step_count = int(self.trainer.estimated_stepping_batches)
        arguments = self.network, self._learning_rate, self._weight_decay, step_count
        if self._optimizer_name == "muon":
            scheduler = build_muon(*arguments, self._get_time_fraction)
        else:
            scheduler = build_adam(*arguments)
        return {
            "optimizer": scheduler.optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _get_time_fraction(self) -> float:
        """Return the elapsed fraction of `trainer.max_time`, or 0 without that limit."""
        callbacks: list[Callback] = getattr(self.trainer, "callbacks", [])
        for timer in callbacks:
            if isinstance(timer, Timer) and (remaining_s := timer.time_remaining()) is not None:
                elapsed_s = timer.time_elapsed()
                limit_s = max(elapsed_s + remaining_s, 1e-6)
                return self.trainer.strategy.broadcast(elapsed_s / limit_s)
        return 0.0

    def _run_batch(
        self, batch: Batch, with_pose: bool
    ) -> tuple[BatchPrediction, dict[str, PoseLoss]]:
        """Return the prediction, and the losses through the adjustment by name."""
        _, prediction, solution = self.compute_losses(batch, with_pose)
        solutions = {"pose": solution} if solution else {}
        if self.consistency_weight and prediction.matches is not None:
            solutions["consistency"] = compute_consistency_loss(
                batch, prediction.matches, self.adjustment
            )
        return prediction, solutions

    def _predict(self, batch: Any, with_matches: bool) -> BatchPrediction:
        if not self.uses_whole_frames:
            return predict_crops(self.network, batch, self.chunk, with_matches)
        chunk = None if isinstance(self.network, MatchHead) else self.chunk
        return predict_frames(self._match_frame, batch, chunk, self.matching_weight > 0)

    def _match_frame(self, view: View, camera_from_lidar: Tensor) -> Matches:
        network = self.network
        if isinstance(network, CustomNetwork):
            [matches] = network.match_batch([view], [camera_from_lidar], FeatureCache(0))
            validate_matches(matches, network.settings.class_path)
            return (
                matches if network.capabilities.output != "points" else matches.drop_likelihoods()
            )
        if self._frozen_matcher is None:
            preceding_networks = self._networks[: self._stage]
            self._frozen_matcher = FrozenMatcher(preceding_networks, self.device, self._match_cache)
        return network(*self._frozen_matcher.match(view, camera_from_lidar))

    def _combine_and_log(
        self, phase: str, matching_loss: Tensor, solutions: dict[str, PoseLoss], batch_size: int
    ) -> Tensor:
        """Return the weighted sum of the losses, after logging it and its terms."""
        weights = {"pose": self.pose_weight, "consistency": self.consistency_weight}
        losses = {"loss": self.matching_weight * matching_loss, "matching_loss": matching_loss}
        for name, solution in solutions.items():
            losses["loss"] = losses["loss"] + weights[name] * solution.loss
            losses[f"{name}_loss"] = solution.loss
        for name, value in losses.items():
            self.log(
                f"{phase}/{name}", value, name == "loss", batch_size=batch_size, sync_dist=True
            )
        return losses["loss"]

    def _freeze_submodules(self, names: tuple[str, ...]) -> None:
        root: Any = (
            self.network.matcher if isinstance(self.network, CustomNetwork) else self.network
        )
        if not list(self.network.parameters()):
            raise InputError(
                "the matcher has no parameters to train; make it an nn.Module with some"
            )
        for name in names:
            try:
                root.get_submodule(name).requires_grad_(False)
            except AttributeError as error:
                choices = ", ".join(child for child, _ in root.named_children())
                raise InputError(
                    f"model.freeze: there is no submodule {name}; choose from {choices}"
                ) from error
        if not any(p.requires_grad for p in self.parameters()):
            raise InputError("model.freeze leaves nothing to train; remove a submodule from it")


def _load_initial_networks(weights: Sequence[str] | str) -> list[Network]:
    names = [weights] if isinstance(weights, str) else weights
    return load_networks([bundled.find_weights(name) for name in names])
