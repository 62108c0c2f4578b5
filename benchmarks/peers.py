"""Each solver on the problem that all share: unit weights, no priors, Cauchy on the 2D norm.

Each takes NumPy arrays and returns (C, 4, 4) poses, so its conversions and set-up are timed.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import poselib
import torch
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from benchmarks.problems import build_pose
from calibnet import AdjustmentSettings, BundleAdjustment, Matches

SCALE_PX = 4.0


def solve_with_calibnet(cameras, dtype=torch.float32):
    settings = AdjustmentSettings(SCALE_PX, gate_px=None, pose_prior=0, relative_prior=0)
    matches = [
        Matches(
            *(torch.from_numpy(c).to(dtype) for c in (cam.points, cam.pixels, cam.confidence)),
            torch.from_numpy(cam.frame),
        )
        for cam in cameras
    ]
    starts = torch.from_numpy(np.stack([camera.start for camera in cameras]))
    result = BundleAdjustment(settings)([camera.lens for camera in cameras], matches, starts)
    return result.camera_from_lidar.numpy()


def solve_with_scipy(cameras):
    """The paper's solver: one trust-region problem, finite differences, tolerance 1e-6."""

    def compute_residuals(x):
        parts = []
        for camera, (omega, translation) in zip(cameras, x.reshape(-1, 2, 3), strict=True):
            lens = camera.lens
            camera_points = (
                Rotation.from_rotvec(omega).as_matrix() @ camera.points.T + translation[:, None]
            )
            error = camera_points[:2] / camera_points[2] * [[lens.fx], [lens.fy]] + [
                [lens.cx],
                [lens.cy],
            ]
            error -= camera.pixels.T
            # SciPy's own Cauchy loss acts on u and v separately, which is a different objective.
            relative = (error[0] ** 2 + error[1] ** 2) / SCALE_PX**2 + 1e-30
            parts.append((error * np.sqrt(np.log1p(relative) / relative)).ravel())
        return np.concatenate(parts)

    start = [(Rotation.from_matrix(c.start[:3, :3]).as_rotvec(), c.start[:3, 3]) for c in cameras]
    tolerances = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-6)
    solution = least_squares(
        compute_residuals, np.ravel(start), method="trf", max_nfev=2000, **tolerances
    )
    return np.stack(
        [build_pose(Rotation.from_rotvec(w), t) for w, t in solution.x.reshape(-1, 2, 3)]
    )


def _solve_with_ceres(camera):
    import pycolmap

    lens = camera.lens
    model = pycolmap.Camera(
        model="PINHOLE", width=lens.width, height=lens.height, params=_get_intrinsics(lens)
    )
    options = pycolmap.AbsolutePoseRefinementOptions(loss_function_scale=SCALE_PX)
    start, inliers = pycolmap.Rigid3d(camera.start[:3]), np.ones(len(camera.points), bool)
    solution = pycolmap.refine_absolute_pose(
        start, camera.pixels, camera.points, inliers, model, options
    )
    return np.vstack([solution["cam_from_world"].matrix(), [0, 0, 0, 1]])


def _solve_with_poselib(camera, **options):
    lens, start = camera.lens, poselib.CameraPose()
    start.R, start.t = camera.start[:3, :3], camera.start[:3, 3]
    model = {
        "model": "PINHOLE",
        "width": lens.width,
        "height": lens.height,
        "params": _get_intrinsics(lens),
    }
    options |= {"loss_type": "CAUCHY", "loss_scale": SCALE_PX}
    solution, _ = poselib.refine_absolute_pose(camera.pixels, camera.points, start, model, options)
    return np.vstack([solution.Rt, [0, 0, 0, 1]])


def _get_intrinsics(lens):
    return [lens.fx, lens.fy, lens.cx, lens.cy]


def _solve_per_camera(solve, cameras):
    """Run the single-threaded `solve` for each camera, in parallel if torch has several threads."""
    if torch.get_num_threads() == 1:
        return np.stack([solve(camera) for camera in cameras])
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return np.stack(list(pool.map(solve, cameras)))


SOLVERS = {
    "calibnet": solve_with_calibnet,
    "calibnet float64": partial(solve_with_calibnet, dtype=torch.float64),
    "SciPy": solve_with_scipy,
    "Ceres": partial(_solve_per_camera, _solve_with_ceres),
    "PoseLib": partial(_solve_per_camera, _solve_with_poselib),
    # PoseLib's default tolerance is tighter than calibration needs; this one is near calibnet's.
    "PoseLib loose": partial(_solve_per_camera, partial(_solve_with_poselib, step_tol=1e-5)),
}
