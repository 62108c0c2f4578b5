"""Examples on the training device, to which loader processes add simulated rigs during training."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader

from calibnet.errors import InputError
from calibnet.training.data.crops import CropSettings
from calibnet.training.data.examples import Example, load_example
from calibnet.training.data.recordings import LabelledRecording
from calibnet.training.data.samples import MAX_SAMPLING_ATTEMPTS, TOO_FEW_POINTS, Crops
from calibnet.training.data.simulated import SimulatedRigs


@dataclass(frozen=True)
class StoreSettings:
    initial_rigs: int = 32
    """Training starts once this many simulated rigs are loaded; the rest follow as they render.

    A run repeats exactly only if this is at least `data.simulated_rigs`.
    """

    def __post_init__(self) -> None:
        if self.initial_rigs < 1:
            raise InputError(f"data.store.initial_rigs must be 1 or more, not {self.initial_rigs}")


class ExampleStore:
    """Holds each example at about 1.3 MB, and cuts batches of crops from random ones."""

    def __init__(self, crop_settings: CropSettings, device: torch.device) -> None:
        self.crop_settings, self.device = crop_settings, device
        self.real: list[Example] = []
        self.simulated: list[Example] = []
        self._real_weights: list[float] = []
        self._stop_event = threading.Event()
        self._executor = ThreadPoolExecutor(1)
        self._background_load: Future[None] | None = None

    def load(
        self,
        recordings: Sequence[LabelledRecording],
        simulator: SimulatedRigs,
        rig_indices: Sequence[int],
        initial_rig_count: int,
        worker_count: int,
    ) -> None:
        """Load `recordings` and the first simulated rigs now, and the others in the background."""
        limits = self.crop_settings.example_limits
        real_jobs, job_weights = [], []
        for recording in recordings:
            keys = _list_images(recording)
            real_jobs += [partial(_load_examples, recording, [key], limits) for key in keys]
            job_weights += [recording.share / len(keys)] * len(keys)
        simulated_jobs = [partial(_load_rig, simulator, index, limits) for index in rig_indices]
        jobs: Any = real_jobs + simulated_jobs
        loader = DataLoader(
            jobs, None, num_workers=worker_count, collate_fn=_run_job, worker_init_fn=_set_up_worker
        )
        results = iter(loader)
        for weight, examples in zip(job_weights, results, strict=False):
            self.real += [example.copy_to(self.device) for example in examples]
            self._real_weights += [weight] * len(examples)
        self._add_simulated(itertools.islice(results, initial_rig_count))
        if not (self.real or self.simulated):
            raise InputError(TOO_FEW_POINTS)
        self._background_load = self._executor.submit(self._add_simulated, results)

    def sample_crops(
        self, crop_count: int, simulated_share: float, rng: np.random.Generator
    ) -> Crops:
        """Return augmented crops. `simulated_share` applies if there are examples of both kinds."""
        if self._background_load and self._background_load.done():
            self._background_load.result()  # raises a loader's exception
        if not (self.real and self.simulated):
            simulated_share = float(bool(self.simulated))
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            simulated_count = rng.binomial(crop_count, simulated_share)
            indices = rng.integers(len(self.simulated), size=simulated_count)
            examples = [self.simulated[index] for index in indices]
            if real_count := crop_count - simulated_count:
                probabilities = np.array(self._real_weights) / sum(self._real_weights)
                indices = rng.choice(len(self.real), real_count, p=probabilities)
                examples += [self.real[index] for index in indices]
            if crops := self.crop_settings.sample_crops(examples, rng):
                return crops
        raise InputError(TOO_FEW_POINTS)

    def close(self) -> None:
        """Stop loading, after the rig that is in progress."""
        self._stop_event.set()
        self._executor.shutdown()

    def _add_simulated(self, rigs: Iterator[list[Example]]) -> None:
        for examples in rigs:
            self.simulated += [example.copy_to(self.device) for example in examples]
            if self._stop_event.is_set():
                break


def _list_images(recording: LabelledRecording) -> list[tuple[str, int]]:
    return [(name, index) for name, indices in recording.frames.items() for index in indices]


def _load_examples(
    recording: LabelledRecording, keys: Sequence[tuple[str, int]], limits: tuple[float, float]
) -> list[Example]:
    """Return the examples of (camera name, frame index) `keys` that are usable."""
    examples = [load_example(recording, name, index, *limits) for name, index in keys]
    return [example for example in examples if example]


def _load_rig(simulator: SimulatedRigs, index: int, limits: tuple[float, float]) -> list[Example]:
    recording = simulator.open(index)
    return _load_examples(recording, _list_images(recording), limits)


def _run_job(job: Any) -> list[Example]:
    return job()


def _set_up_worker(worker_index: int) -> None:
    """Keep the loaders from slowing the process that launches the training kernels."""
    cv2.setNumThreads(1)
    if hasattr(os, "nice"):
        os.nice(10)
