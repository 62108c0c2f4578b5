"""Image tracks against the simulator's exact lens. No matcher is involved."""

from dataclasses import replace

import pytest
import torch

from calibnet import Pinhole, Rig, Settings
from calibnet.estimation.camera_fit import CameraFit
from calibnet.estimation.image_tracks import track_images
from calibnet.estimation.parameters import Parameter, change_lens
from calibnet.preprocessing.prepared_views import prepare_views
from calibnet.progress import ignore_progress
from calibnet.simulation.drives import drive
from calibnet.simulation.lidar import Lidar
from calibnet.simulation.recordings import mounted
from calibnet.validation.patch_models import build_track_model

CAMERA = mounted(Pinhole(512, 224, 380.0, 380.0, 250.0, 105.0), (0.1, 0.3, -0.2), 70)
TRUE_FIT = CameraFit.without_matches(CAMERA.lens, CAMERA.camera_from_lidar)


@pytest.fixture(scope="module")
def prepared():
    recording = drive(Rig({"side": CAMERA}), Lidar(beams=48, columns=1024), seed=1)
    return prepare_views(recording, Settings(frames=12), ignore_progress)


@pytest.mark.parametrize(
    ("parameter", "error", "tolerance"),
    [(Parameter.FOCAL_SCALE, 0.01, 0.002), (Parameter.K1, -0.02, 0.004)],
)
def test_tracks_measure_the_error_of_the_lens(prepared, parameter, error, tolerance):
    fit = replace(TRUE_FIT, lens=change_lens(CAMERA.lens, {parameter: error}))
    tracks = track_images(prepared.views["side"], prepared.loader, "side", fit)
    model = build_track_model(tracks, fit)
    [column] = model.block_columns[parameter]
    correction = -model.gradient[column] / model.hessian[column, column]
    assert float(correction) == pytest.approx(-error, abs=tolerance)


def test_unrelated_images_give_no_model(prepared):
    generator = torch.Generator().manual_seed(0)
    views = [
        replace(view, image=torch.randint(256, view.image.shape, generator=generator).byte())
        for view in prepared.views["side"]
    ]
    tracks = track_images(views, prepared.loader, "side", TRUE_FIT)
    assert build_track_model(tracks, TRUE_FIT) is None
