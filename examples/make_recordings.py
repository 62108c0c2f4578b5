"""Write twelve small simulated rooms, and their splits, for the examples in the docs."""

import argparse
from pathlib import Path

import numpy as np

import calibnet
from calibnet.recordings.rig_folder import write_rig_folder
from calibnet.simulation.recordings import mounted, simulate
from calibnet.simulation.scene import Lidar

SPLITS = """\
train: ["room-0[0-5]"]
test: ["room-0[6-9]", "room-1*"]
"""


def write_recordings(output_directory: Path, frame_count: int = 10) -> None:
    lens = calibnet.Pinhole(288, 160, 240.0, 240.0, 143.5, 79.5)
    lidar = Lidar(80, (-24, 24), columns=240, pattern="solid_state", field_of_view_deg=80)
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x, y, z = rng.uniform(-0.15, 0.15, 3)
        rig = calibnet.Rig({"front": mounted(lens, (x, y, z), *rng.normal(0, 3, 3))})
        recording = simulate(rig, lidar, "room", frame_count, seed)
        write_rig_folder(recording, output_directory / f"room-{seed:02d}")
    (output_directory / "splits.yaml").write_text(SPLITS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/example"))
    parser.add_argument("--frames", type=int, default=10)
    arguments = parser.parse_args()
    write_recordings(arguments.out, arguments.frames)
    print(f"Wrote {arguments.out / 'splits.yaml'}")
