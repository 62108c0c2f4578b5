"""How far the paper's priors move the optimum.

python -m benchmarks.priors
"""

import numpy as np
import torch

from benchmarks.problems import make_problem, measure_max_error
from calibnet import AdjustmentSettings, BundleAdjustment
from calibnet.output.tables import Table


def measure_shift_m(count, seed):
    cameras = make_problem([count] * 2, seed)
    problem = (
        [camera.lens for camera in cameras],
        [camera.build_matches() for camera in cameras],
        torch.tensor(np.stack([camera.start for camera in cameras])),
    )
    variants = (
        AdjustmentSettings(gate_px=None),
        AdjustmentSettings(gate_px=None, pose_prior=0, relative_prior=0),
    )
    return measure_max_error(
        *(BundleAdjustment(settings)(*problem).camera_from_lidar for settings in variants)
    )[0]


if __name__ == "__main__":
    rows = [
        [
            f"{count:,}",
            f"{1e6 * np.median([measure_shift_m(count, seed) for seed in range(10)]):.1f}",
        ]
        for count in (100, 1000, 10_000)
    ]
    print(
        Table(
            "Two cameras, median of ten seeds", ["matches a camera", "shift (µm)"], rows
        ).to_markdown()
    )
