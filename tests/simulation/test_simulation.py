import numpy as np
import pytest
import torch

from calibnet import Pinhole
from calibnet.geometry import poses
from calibnet.motion.deskewing import SweepModel, make_straight_motion
from calibnet.recordings.recording import Scan
from calibnet.simulation.recordings import mounted, simulate_random_recording
from calibnet.simulation.scene import Lidar, Scene
from calibnet.simulation.shapes import Material, Shapes
from calibnet.simulation.textures import Pattern


@pytest.fixture
def board():
    """A bright square of 2 m, 10 m ahead and centred on y = 1, z = 0.5, before a black wall."""
    shapes = Shapes(np.random.default_rng(0))
    shapes.add_prism(
        (10.0005, 1, -0.5), (0.001, 2, 2), Material(Pattern.GRAIN, 1, np.ones((2, 4)), 0)
    )
    shapes.add_prism((20, 0, -50), (1, 100, 100), Material(Pattern.GRAIN, 1, np.zeros((2, 4)), 0))
    return Scene(shapes, outdoors=False)


def test_the_image_shows_a_board_where_geometry_puts_it(board):
    camera = mounted(Pinhole(320, 240, 300.0, 300.0, 150.0, 130.0), (0, 0, 0))
    image = board.render_image(
        camera.lens, poses.inverse(camera.camera_from_lidar), np.random.default_rng(0)
    )
    rows, columns = np.nonzero(image[1].numpy() > 128)
    assert (columns.mean(), rows.mean()) == pytest.approx((150 - 30, 130 - 15), abs=0.51)


def test_the_scan_lies_on_the_board_in_the_given_beams(board):
    lidar = Lidar(beams=5, elevation_deg=(-2, 6), range_noise_m=0)
    points = board.render_scan(lidar, torch.eye(4), np.random.default_rng(0)).points
    np.testing.assert_allclose(points[:, 0], 10, atol=2e-3)
    assert [float(points[:, 1].min()), float(points[:, 1].max())] == pytest.approx([0, 2], abs=0.04)
    elevations = points[:, 2].atan2(points[:, :2].norm(dim=1)).rad2deg()
    assert elevations.round().unique().tolist() == [-2, 0, 2, 4, 6]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_seed_determines_the_recording_in_any_order_of_reading(seed):
    first, second = (simulate_random_recording(seed, frames=2, cameras=1) for _ in range(2))
    frame_zero_image = first.load_image(0, "camera_0")
    assert torch.equal(first.load_image(1, "camera_0"), second.load_image(1, "camera_0"))
    assert torch.equal(first.frames[1].scan().points, second.frames[1].scan().points)
    assert not torch.equal(frame_zero_image, second.load_image(1, "camera_0"))


def test_deskewing_moves_early_points_back_and_late_points_on():
    scan = Scan(torch.tensor([[0, 5.0, 0], [5, 0, 0], [0, -5, 0]]))
    deskewed = SweepModel().deskew_scan(scan, make_straight_motion(10))
    assert deskewed.points[:, 0].tolist() == pytest.approx([-0.25, 5, 0.25])
