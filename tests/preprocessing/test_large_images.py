from dataclasses import replace

import torch.nn.functional as F

import calibnet
from calibnet.geometry import poses
from tests.helpers import replace_frames, select_camera

SCALE = 6


def test_large_images_are_kept_small_and_give_the_true_pose(street):
    front = select_camera(street, "front")
    camera = front.rig.cameras["front"]
    lens = camera.lens.resize(SCALE * camera.lens.width, SCALE * camera.lens.height)

    def load_large_image(index):
        image = front.load_image(index, "front")[None]
        return F.interpolate(image, scale_factor=SCALE, mode="bilinear")[0]

    large = replace_frames(front, lambda i: {"images": {"front": lambda: load_large_image(i)}})
    large = large.with_rig(calibnet.Rig({"front": replace(camera, lens=lens)}))
    result = calibnet.calibrate(large, settings=calibnet.Settings(frames=3))
    estimate = result.rig.cameras["front"]
    metres, degrees = poses.measure_distance(estimate.camera_from_lidar, camera.camera_from_lidar)
    assert estimate.lens == lens
    assert metres < 0.05 and degrees < 0.2
    assert result.previews["front"].image.shape[2] < 0.7 * lens.width
