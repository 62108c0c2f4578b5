"""The demo's rig and scene."""

import numpy as np
import torch

from calibnet.geometry import poses
from calibnet.geometry.lenses import Pinhole
from calibnet.geometry.rig import Rig
from calibnet.recordings.recording import Recording
from calibnet.simulation.recordings import mounted, simulate

_FRAMES = 12


def simulate_demo_recording(seed: int = 0) -> tuple[Recording, Rig]:
    """A street recording whose rig is 20 to 50 cm and 7° to 17° off, and the true rig."""
    lens = Pinhole(768, 352, 560.0, 560.0, 380.0, 170.0)
    truth = Rig(
        {
            "front": mounted(lens, (0.45, 0.05, -0.25), yaw_deg=1, pitch_deg=2),
            "left": mounted(lens, (0.2, 0.4, -0.3), yaw_deg=55, pitch_deg=3, roll_deg=-1),
            "right": mounted(lens, (0.2, -0.4, -0.3), yaw_deg=-55, pitch_deg=3, roll_deg=1),
        }
    )
    rng = np.random.default_rng(seed)
    guesses = {}
    for name, pose in truth.require_poses().items():
        angles, offset = torch.from_numpy(rng.uniform(0.4, 1, (2, 3)) * rng.choice([-1, 1], (2, 3)))
        guesses[name] = poses.displaced(pose, 10 * angles, 0.3 * offset)
    return simulate(truth, frames=_FRAMES, seed=seed).with_rig(truth.with_poses(guesses)), truth
