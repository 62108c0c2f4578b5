"""The matching loss of compact weights files, on the same crops of each real validation set.

    python -m benchmarks.validation_loss WEIGHTS [WEIGHTS ...]

It reads every set under `$CALIBNET_DATA/eval` and `hard`, and scores the first and the last network
of each file. The labels are the sets' reference extrinsics, and scans are not deskewed, so losses
compare between files and not between sets. The status is 1 if the last file's fine network is not
the best on more than one set.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.outcomes import print_table
from calibnet.matching.weights import load_networks
from calibnet.recordings.recording import sample_evenly
from calibnet.training.adapters import predict
from calibnet.training.data.crops import CropSettings, extract_crops
from calibnet.training.data.examples import load_example
from calibnet.training.data.recordings import Source

IMAGE_COUNT, CROP_COUNT, BATCH_SIZE = 24, 192, 8
STAGES = {
    "coarse": (
        0,
        CropSettings(256, 96, (170, 280), 24, 8, 5, 0.35, without_intensity=0, thinned=0),
    ),
    "fine": (-1, CropSettings(192, 128, without_intensity=0, thinned=0)),
}
"""The index of each network in a file, and its crops."""


def load_examples(directory, settings):
    labelled = Source(directory.name).open_recording(directory.parent)
    keys = [(name, index) for name, indices in labelled.frames.items() for index in indices]
    examples = [
        load_example(labelled, name, index, *settings.example_limits)
        for name, index in sample_evenly(keys, IMAGE_COUNT)
    ]
    return [example for example in examples if example]


@torch.no_grad()
def measure_losses(networks, examples, settings):
    """Return each network's mean cross entropy, in nats."""
    rng, losses = np.random.default_rng(0), []
    for indices in np.arange(CROP_COUNT).reshape(-1, BATCH_SIZE) % len(examples):
        if crops := extract_crops([examples[index] for index in indices], settings, rng):
            losses.append([predict(n, crops, BATCH_SIZE, False).loss.mean() for n in networks])
    return np.mean(losses, 0)


def main(paths):
    root = Path(os.environ["CALIBNET_DATA"])
    directories = sorted([*root.glob("eval/*/"), *root.glob("hard/*/")])
    cascades = [load_networks([path]) for path in paths]
    losses = {}
    for stage, (index, settings) in STAGES.items():
        networks = [cascade[index] for cascade in cascades]
        losses[stage] = np.array(
            [measure_losses(networks, load_examples(d, settings), settings) for d in directories]
        )
        rows = [
            [directory.relative_to(root).as_posix(), *(f"{loss:.3f}" for loss in row)]
            for directory, row in zip(directories, losses[stage], strict=True)
        ]
        print_table(f"Cross entropy of the {stage} network", ["set", *paths], rows)
    return int((losses["fine"].argmin(1) != len(paths) - 1).sum() > 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
