"""How far two calibrations of one camera differ, when each has its own lens."""

import math

import torch
from torch import Tensor

from calibnet.geometry import poses
from calibnet.geometry.lenses import Lens


def compute_pose_error(
    lens: Lens, camera_from_lidar: Tensor, reference_lens: Lens, reference_from_lidar: Tensor
) -> Tensor:
    """Return the (6,) twist from the reference, with the rotation about `lens`'s principal point.

    A shift of the principal point and a rotation that cancels it are not counted as an error.
    """
    ray = reference_lens.unproject(torch.tensor([lens.cx, lens.cy], dtype=torch.float64))
    axis = torch.linalg.cross(ray / ray.norm(), ray.new_tensor([0, 0, 1]))
    rotation = axis / (axis.norm().asin() / math.pi).sinc()
    centred_from_reference = poses.exp(torch.cat([rotation, torch.zeros_like(rotation)]))
    return poses.log(
        camera_from_lidar @ poses.inverse(centred_from_reference @ reference_from_lidar)
    )


def compute_projection_errors_deg(
    points: Tensor,
    lens: Lens,
    camera_from_lidar: Tensor,
    reference_lens: Lens,
    reference_from_lidar: Tensor,
    ranges_m: tuple[float, float],
) -> Tensor:
    """Return the angle between the two pixels of each LiDAR point in view and within `ranges_m`."""
    reference_points = poses.transform(reference_from_lidar, points.double())
    distances_m = reference_points.norm(dim=1)
    is_selected = (distances_m >= ranges_m[0]) & (distances_m <= ranges_m[1])
    is_selected &= reference_lens.observe(reference_points)[1]
    pixels, _ = lens.project(poses.transform(camera_from_lidar, points[is_selected].double()))
    cosines = torch.cosine_similarity(
        reference_lens.unproject(pixels), reference_points[is_selected]
    )
    return cosines.nan_to_num(-1).clamp(-1, 1).acos().rad2deg()
