import cv2
import numpy as np
import torch

from calibnet import Pinhole
from calibnet.matching.compact.inputs import resample_image

LENS = Pinhole(640, 480, 500.0, 520.0, 315.0, 245.0)
POINTS = torch.tensor(np.random.default_rng(0).uniform([-5, -5, 1], [5, 5, 30], (50, 3)))


def test_projection_and_jacobian_match_opencv():
    matrix = np.array([[500.0, 0, 315], [0, 520, 245], [0, 0, 1]])
    expected, jacobian = cv2.projectPoints(POINTS.numpy(), np.zeros(3), np.zeros(3), matrix, None)
    pixels, valid = LENS.project(POINTS)
    assert valid.all()
    np.testing.assert_allclose(pixels, expected.reshape(-1, 2), atol=1e-9)
    np.testing.assert_allclose(
        LENS.compute_point_jacobian(POINTS).flatten(0, 1), jacobian[:, 3:6], atol=1e-9
    )
    np.testing.assert_allclose(LENS.unproject(pixels) * POINTS[:, 2:], POINTS, atol=1e-12)


def test_points_behind_are_masked_and_finite():
    pixels, valid = LENS.project(torch.tensor([[0, 0, 0], [1, 1, -5.0]]))
    assert not valid.any()
    assert pixels.isfinite().all()


def test_a_resampled_image_keeps_its_geometry():
    rows, columns = np.mgrid[:480, :640]
    blob = 255 * np.exp(-((columns - 500.3) ** 2 + (rows - 100.6) ** 2) / 200)
    image, lens = resample_image(torch.tensor(blob).round().byte().expand(3, -1, -1), LENS, 183)
    moments = cv2.moments(image[0].float().contiguous().numpy())
    expected = lens.project(LENS.unproject(torch.tensor([500.3, 100.6])))[0]
    np.testing.assert_allclose(
        [moments[k] / moments["m00"] for k in ("m10", "m01")], expected, atol=0.02
    )
