"""The data module: an endless, seeded stream of samples from real and simulated rigs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from calibnet.errors import InputError
from calibnet.matching.head.network import MatchHead
from calibnet.training.adapters import get_adapter
from calibnet.training.data.crops import CropSettings
from calibnet.training.data.flow_crops import FlowCropSettings
from calibnet.training.data.frames import FrameSamples, FrameSettings
from calibnet.training.data.recordings import LabelledRecording, Source
from calibnet.training.data.samples import Crops, CropSampler, RigSampler, RigSamples
from calibnet.training.data.simulated import SimulatedRigs, find_photos
from calibnet.training.data.store import ExampleStore, StoreSettings
from calibnet.training.finetuning.pseudo_labels import PseudoLabels
from calibnet.training.lightning_module import MatcherTraining

_MAX_SAMPLE_INDEX = 2**40
"""Never reached: training is counted in steps."""
_VALIDATION_SEED = (0, 1)
_DEFAULT_FRAME_SETTINGS = FrameSettings()


class TrainingData(LightningDataModule):
    """Each step has `batch_size` rigs a process, with `cameras` × `frames` images each.

    Args:
        root: The directory that the recordings' paths are relative to.
        real: Recordings with true calibrations, or with initial guesses if `self_labelled`.
        self_labelled: Label `real` by calibrating it with the current weights, in each epoch.
        held_out: Validate on this last fraction of each real recording, not on simulated rigs.
        simulated_rigs: The number of random rigs to render, with nine images each.
        simulated_share: The fraction of simulated samples, if there are real ones too.
        validation_rigs: Further simulated rigs, never trained on.
        validation_samples: Rigs drawn for each validation, over all processes.
        cache: The directory of rendered rigs; null renders them when they are needed.
        crops: Size and augmentation of the compact matcher's crops.
        flow_crops: The same for CMRNext.
        batch_size: Rigs a step and process.
        cameras: The most cameras of a rig in one sample.
        frames: Crops or whole frames a camera. The pose loss needs several crops.
        store: Keep all examples on the training device, and cut `batch_size` crops a step there.
        photos: Images, or directories of them, that texture the simulated scenes; `scikit-image`
            stands for the CC0 and public-domain photos in that package.
        kept_images: Decoded images that each loader process caches, at about 2 MB each.
        workers: Loader processes, which also render the simulated rigs.
        seed: Determines the samples.
        validation: Recordings with true calibrations to validate on, in place of `held_out`.
        whole_frames: The poses that your own matcher, or that under a head, matches from.
    """

    def __init__(
        self,
        root: str = ".",
        real: tuple[Source, ...] = (),
        self_labelled: bool = False,
        held_out: float = 0.0,
        simulated_rigs: int = 200,
        simulated_share: float = 0.4,
        validation_rigs: int = 8,
        validation_samples: int = 256,
        cache: str | None = "runs/simulated",
        crops: CropSettings = CropSettings(),
        flow_crops: FlowCropSettings = FlowCropSettings(),
        batch_size: int = 8,
        cameras: int = 1,
        frames: int = 1,
        store: StoreSettings | None = None,
        photos: tuple[str, ...] = (),
        kept_images: int = 3500,
        workers: int = 0,
        seed: int = 0,
        validation: tuple[Source, ...] = (),
        whole_frames: FrameSettings = _DEFAULT_FRAME_SETTINGS,
    ) -> None:
        super().__init__()
        if min(batch_size, cameras, frames) < 1:
            raise InputError("data.batch_size, data.cameras and data.frames must be 1 or more")
        if not (0 <= simulated_share < 1 and 0 <= held_out < 1):
            raise InputError("data.simulated_share and data.held_out must be from 0 to under 1")
        sides = crops.width, crops.height, flow_crops.width, flow_crops.height
        if any(side % 16 or side < 16 for side in sides):
            raise InputError("the crops' width and height must be multiples of 16")
        self.real, self.validation = _open_sources(real, root), _open_sources(validation, root)
        held_out, self.whole_frames = 0.0 if validation else held_out, whole_frames
        self.labels = PseudoLabels() if self_labelled else None
        self.held_out, self.simulated_share = held_out, simulated_share
        self.simulated_rigs, self.validation_rigs = simulated_rigs, validation_rigs
        self.validation_samples, self.store = validation_samples, store
        self.crops, self.flow_crops, self.kept_images = crops, flow_crops, kept_images
        self.batch_size, self.cameras, self.frames = batch_size, cameras, frames
        self.workers, self.seed = workers, seed
        self._simulator = SimulatedRigs(find_photos(photos), Path(cache) if cache else None)
        self._simulated: dict[int, LabelledRecording] = {}
        self._example_store: ExampleStore | None = None

    def prepare_data(self) -> None:
        self._check_options()
        if self._simulator.cache:
            indices: Any = self._preloaded_indices
            render: Any = self._simulator.render
            list(DataLoader(indices, None, num_workers=self.workers, collate_fn=render))

    def setup(self, stage: str) -> None:
        if not self._simulated:
            self._simulated = {i: self._simulator.open(i) for i in self._preloaded_indices}

    def teardown(self, stage: str) -> None:
        if self._example_store:
            self._example_store.close()
            self._example_store = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def train_dataloader(self) -> DataLoader[Any] | Iterator[Crops]:
        real = [training for training, _ in self._split_real()]
        if self.store:
            return self._start_store(self.store, real)
        simulated_total = 1.0
        if real:
            odds = self.simulated_share / (1 - self.simulated_share)
            simulated_total = odds * sum(recording.share for recording in real)
        simulated = [
            replace(self._simulated[index], share=simulated_total / self.simulated_rigs)
            for index in range(self.simulated_rigs)
        ]
        # The stream continues from the current step, so a resumed run sees the same samples.
        trainer = self._trainer
        samples_per_step = self.batch_size * trainer.world_size * trainer.accumulate_grad_batches
        start = trainer.global_step * samples_per_step
        return self._build_loader(real + simulated, (self.seed,), start, _MAX_SAMPLE_INDEX)

    def list_validation_recordings(self) -> list[LabelledRecording]:
        if self.validation:
            return self.validation
        if self.held_out:
            return [validation for _, validation in self._split_real()]
        return [rig for index, rig in self._simulated.items() if index >= self.simulated_rigs]

    def val_dataloader(self) -> DataLoader[Any]:
        recordings = self.list_validation_recordings()
        padding = -self.validation_samples % self._trainer.world_size
        return self._build_loader(
            recordings, _VALIDATION_SEED, 0, self.validation_samples + padding
        )

    def state_dict(self) -> dict[str, Any]:
        return self.labels.state_dict() if self.labels else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.labels:
            self.labels.load_state_dict(state_dict)

    @property
    def _trainer(self) -> Trainer:
        assert self.trainer
        return self.trainer

    @property
    def _module(self) -> MatcherTraining:
        return cast(MatcherTraining, self._trainer.lightning_module)

    @property
    def _crop_sampler(self) -> CropSampler:
        return self.flow_crops if get_adapter(self._module.network).uses_flow_crops else self.crops

    @property
    def _preloaded_indices(self) -> range:
        """The simulated rigs that are opened before training. The store loads its own."""
        stop = self.simulated_rigs + (
            0 if self.held_out or self.validation else self.validation_rigs
        )
        return range(self.simulated_rigs if self.store else 0, stop)

    def _check_options(self) -> None:
        """Raise `InputError` now, and not after minutes of rendering."""
        if not self.real and (self.held_out or self.labels or not self.simulated_rigs):
            raise InputError("name the recordings, as in --data.real '[{path: my-recording}]'")
        if not (self.held_out or self.validation or self.validation_rigs > 0):
            raise InputError("give data.validation, held_out or validation_rigs, to validate on")
        for labelled in [*self.validation, *([] if self.labels else self.real)]:
            labelled.recording.rig.require_calibrated_poses()
        module = self._module
        has_pose_loss = module.pose_weight > 0 or module.consistency_weight > 0
        uses_compact_crops = not module.uses_whole_frames and self._crop_sampler is self.crops
        if self.store and (has_pose_loss or self.labels or not uses_compact_crops):
            raise InputError(
                "data.store supports only the compact matcher's matching loss, with fixed labels; "
                "set data.store to null"
            )
        if module.consistency_weight and self.frames < 2:
            raise InputError("the consistency loss compares frames; set data.frames to 2 or more")
        if has_pose_loss and self.frames < 2 and not module.uses_whole_frames:
            raise InputError(
                "one crop does not constrain a pose; for the pose loss set data.frames to about 8"
            )

    def _split_real(self) -> list[tuple[LabelledRecording, LabelledRecording]]:
        """Return each real recording's training frames and validation frames."""
        recordings = self.real
        if self.labels:
            module = self._module
            networks, device = module.get_networks(), str(module.device)
            self.labels.update(self.real, self.held_out, networks, device, module.current_epoch)
            recordings = self.labels.get_recordings()
        return [recording.split(self.held_out) for recording in recordings]

    def _start_store(
        self, settings: StoreSettings, real: list[LabelledRecording]
    ) -> Iterator[Crops]:
        """Return the endless batches of a store that holds this process's simulated rigs."""
        self.teardown("fit")
        trainer = self._trainer
        store = self._example_store = ExampleStore(self.crops, trainer.strategy.root_device)
        rig_indices = range(trainer.global_rank, self.simulated_rigs, trainer.world_size)
        store.load(real, self._simulator, rig_indices, settings.initial_rigs, self.workers)
        first_batch = trainer.global_step * trainer.accumulate_grad_batches
        seeds = ([self.seed, trainer.global_rank, index] for index in itertools.count(first_batch))
        return (
            store.sample_crops(self.batch_size, self.simulated_share, np.random.default_rng(seed))
            for seed in seeds
        )

    def _build_loader(
        self, recordings: list[LabelledRecording], seed: tuple[int, ...], start: int, stop: int
    ) -> DataLoader[Any]:
        """Return a loader of this process's part of the samples from `start` to `stop`."""
        options = self.cameras, self.frames, seed, self.kept_images
        samples: RigSampler[Any]
        if self._module.uses_whole_frames:
            has_fixed_poses = isinstance(self._module.network, MatchHead)
            samples = FrameSamples(recordings, *options, self.whole_frames, has_fixed_poses)
        else:
            samples = RigSamples(recordings, self._crop_sampler, *options)
        indices = range(start + self._trainer.global_rank, stop, self._trainer.world_size)
        worker_count = 0 if self.store else self.workers  # the store's workers occupy the cores
        return DataLoader(
            samples, self.batch_size, sampler=indices, num_workers=worker_count, collate_fn=list
        )


def _open_sources(sources: Sequence[Source], root: str) -> list[LabelledRecording]:
    return [recording for source in sources for recording in source.open_recordings(Path(root))]
