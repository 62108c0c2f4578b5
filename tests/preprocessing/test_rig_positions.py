import numpy as np
import pytest
import torch

from calibnet import Rig
from calibnet.geometry import poses
from calibnet.preprocessing.keyframes import label_rig_positions, select_keyframes
from calibnet.simulation.drives import Route, drive
from calibnet.simulation.scene import Lidar, Scene
from calibnet.simulation.shapes import Material, Shapes
from calibnet.simulation.textures import Pattern

SPARSE = Lidar(16, (-15, 15))
SECTOR = Lidar(40, (-12, 12), 400, pattern="solid_state")


def scan_corridor(lidar, x_m, seed, board_count, size_m=(40, 4)):
    """Scan a bare box from `x_m` along its axis, with boards of 0.8 × 2 m at random positions."""
    rng = np.random.default_rng(seed)
    shapes, material = Shapes(rng), Material(Pattern.GRAIN, 1, np.full((2, 4), 0.5), 0)
    shapes.add_prism((0, 0, -1.2), (*size_m, 3), material)
    for _ in range(board_count):
        base = (
            x_m + rng.choice([-1, 1]) * rng.uniform(1.5, 5),
            rng.uniform(-0.4, 0.4) * size_m[1],
            -1.2,
        )
        shapes.add_prism(base, (0.1, 0.8, 2), material, yaw=rng.normal(0, 0.4))
    world_from_lidar = poses.exp(torch.tensor([0, 0, 0, x_m, 0.0, 0]))
    return Scene(shapes, outdoors=False).render_scan(lidar, world_from_lidar, rng)


def test_a_stationary_rig_among_moving_boards_has_one_position_but_keeps_its_keyframes():
    scans = [scan_corridor(SPARSE, 0, seed, 14, size_m=(12, 10)) for seed in range(5)]
    assert label_rig_positions(scans) == [0] * 5
    assert len(select_keyframes(range(5), 5, scans.__getitem__)) == 5


@pytest.mark.parametrize("lidar", [SPARSE, SECTOR])
def test_positions_along_a_bare_corridor(lidar):
    scans = [scan_corridor(lidar, x_m, seed, 0) for seed, x_m in enumerate([0, 0.5, 1, 0.5])]
    assert label_rig_positions(scans) == [0, 1, 2, 1]


@pytest.mark.parametrize("lidar", [SPARSE, SECTOR])
@pytest.mark.parametrize(("speed_m_s", "expected"), [(0, [0, 0, 0]), (0.5, [0, 1, 2])])
def test_positions_on_a_straight_street_in_traffic(lidar, speed_m_s, expected):
    route = Route((speed_m_s, speed_m_s), 0)
    recording = drive(Rig({}), lidar, route, 3, seed=1, scan_interval_s=1.3, traffic_gap_m=10)
    assert label_rig_positions([frame.scan() for frame in recording.frames]) == expected
