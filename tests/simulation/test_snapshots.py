import numpy as np
import pytest
import torch

from calibnet import Pinhole, Rig
from calibnet.simulation.effects import Effects
from calibnet.simulation.recordings import mounted
from calibnet.simulation.scene import Lidar, Scene
from calibnet.simulation.shapes import Shapes
from calibnet.simulation.snapshots import Dynamics, record_snapshots


@pytest.mark.parametrize(("glass_fraction", "sees_wall"), [(0.0, True), (1.0, False)])
def test_beams_pass_through_upright_glass_which_the_camera_sees(glass_fraction, sees_wall):
    shapes = Shapes(np.random.default_rng(0))
    material = shapes.sample_material(lightness=(0.5, 0.6))
    shapes.add_prism((0, 0, -3), (200, 200, 1), material)
    shapes.add_prism((5.5, 0, -2), (1, 200, 50), material)
    scene = Scene(shapes, True, effects=Effects(glass_fraction=glass_fraction))
    lidar = Lidar(8, (-12, -8), 20, 0, pattern="solid_state", field_of_view_deg=20)
    rng, identity = np.random.default_rng(0), torch.eye(4).double()
    points = scene.render_scan(lidar, identity, rng).points
    assert len(points) > 100
    surface = points[:, 0] - 5 if sees_wall else points[:, 2] + 2
    assert surface.abs().max() < 1e-3
    camera = mounted(Pinhole(32, 32, 30.0, 30.0, 15.5, 15.5), (0, 0, 0))
    image = scene.render_image(camera.lens, camera.camera_from_lidar.inverse(), rng)
    assert image[:, :12].float().std((1, 2)).min() > 2, "the sky has no texture"


def test_only_the_middle_row_is_exposed_at_the_scans_time():
    rig = Rig({"side": mounted(Pinhole(96, 65, 80.0, 80.0, 47.5, 32.0), (0, 0, 0), 90)})
    lidar, effects = Lidar(8, columns=90), Effects(noise_sigma=0)
    recordings = [
        record_snapshots(rig, lidar, Dynamics(readout_s=readout_s), 1, 3, effects)
        for readout_s in (0.0, 0.06)
    ]
    scans = [recording.frames[0].scan() for recording in recordings]
    assert torch.equal(scans[0].points, scans[1].points)
    assert (scans[0].times_s, recordings[0].frames[0].lidar_stamp_s) == (None, None)
    first, second = (recording.load_image(0, "side").float() for recording in recordings)
    differences = (first - second).abs().mean((0, 2))
    assert differences[32] < differences.mean() / 3
