import torch

from calibnet import FeatureCache, Settings, View
from calibnet.geometry import poses
from calibnet.matching.weights import load_matchers


def test_point_features_are_reused_only_nearby_and_within_one_run(street):
    matcher, cache = load_matchers(Settings())[1], FeatureCache(10**8)
    camera, calls = street.rig.cameras["front"], []
    view = View(0, street.load_image(0, "front"), street.frames[0].scan(), camera.lens)
    hook = matcher.network.lidar_encoder.register_forward_hook(lambda *_: calls.append(1))

    def match_from(offset_m):
        twist = torch.tensor([0, 0, 0, offset_m, 0, 0], dtype=torch.float64)
        return matcher.match_batch([view], [poses.exp(twist) @ camera.camera_from_lidar], cache)[0]

    with hook:
        with cache.allow_approximations():
            first, near = match_from(0.0), match_from(0.03)
            assert len(calls) == 1
            match_from(0.5)
            assert len(calls) == 2
        match_from(0.5)
        assert len(calls) == 3
    assert torch.equal(near.points, first.points)
    assert (near.pixels - first.pixels).norm(dim=1).median() < 0.01


def test_discarding_reaches_the_rotations_of_an_image():
    cache, image, other = FeatureCache(10**6), torch.zeros(3, 2, 4), torch.zeros(1)
    rotated = cache.get_or_compute(image, "rotated", lambda: image.rot90(1, (1, 2)))

    def get_values(value):
        return cache.get_or_update_batch(
            [image, rotated, other], "key", lambda indices: [value] * len(indices), lambda *_: True
        )

    with cache.allow_approximations():
        assert get_values(1) == get_values(2) == [1, 1, 1]
        cache.discard_approximations([image])
        assert get_values(3) == [3, 3, 1]
