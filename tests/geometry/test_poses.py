import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
from scipy.spatial.transform import Rotation

from calibnet.geometry import poses


def sample_twists(angle, count=20):
    rng = np.random.default_rng(0)
    axes = Rotation.random(count, rng).apply([1, 0, 0])
    return torch.tensor(np.hstack([angle * axes, rng.normal(size=(count, 3))]))


@pytest.mark.parametrize("angle", [0, 1e-9, 1e-4, 0.0099, 0.0101, 0.0201, 1, 3, np.pi - 1e-7])
def test_log_inverts_exp_and_both_agree_with_scipy(angle):
    twist = sample_twists(angle)
    pose = poses.exp(twist)
    np.testing.assert_allclose(
        pose[:, :3, :3], Rotation.from_rotvec(twist[:, :3]).as_matrix(), atol=1e-12
    )
    np.testing.assert_allclose(pose, scipy.linalg.expm(poses.twist_matrix(twist)), atol=1e-12)
    np.testing.assert_allclose(poses.log(pose), twist, atol=1e-10)
    np.testing.assert_allclose(poses.inverse(pose), np.linalg.inv(pose), atol=1e-12)


@pytest.mark.parametrize("angle", [0, 0.01, 1])
def test_log_jacobian_and_adjoint(angle):
    twist = sample_twists(angle)[0]
    pose, step = poses.exp(twist), torch.zeros(6, dtype=torch.float64)
    by_autograd = torch.autograd.functional.jacobian(lambda s: poses.log(pose @ poses.exp(s)), step)
    np.testing.assert_allclose(poses.log_jacobian(twist), by_autograd, atol=1e-6)
    other = sample_twists(0.3)[1]
    conjugated = pose @ poses.exp(other) @ poses.inverse(pose)
    np.testing.assert_allclose(poses.exp(poses.adjoint(pose) @ other), conjugated, atol=1e-12)


def test_euler_angles_are_z_y_x():
    angles = [0.3, -0.5, 1.1]
    actual = poses.rotation_zyx(torch.tensor(angles, dtype=torch.float64))
    np.testing.assert_allclose(actual, Rotation.from_euler("xyz", angles).as_matrix(), atol=1e-12)


def test_distance_is_between_camera_centres():
    pose = poses.exp(sample_twists(2.0)[0])
    moved = poses.displaced(pose, pose.new_tensor([0, 7.0, 0]), pose.new_tensor([0.3, 0, 0.4]))
    assert [float(x) for x in poses.distance(moved, pose)] == pytest.approx([0.5, 7])


def test_median_minimises_the_sum_of_angles():
    rng = np.random.default_rng(1)
    spread = rng.normal(0, 0.02, (10, 6)) * np.r_[[1] * 7, [50] * 3][:, None]
    samples = poses.exp(torch.tensor(spread)) @ poses.exp(sample_twists(3.1)[0])
    rotations = Rotation.from_matrix(samples[:, :3, :3])

    def sum_angles(vector):
        return ((rotations[0] * Rotation.from_rotvec(vector)).inv() * rotations).magnitude().sum()

    best = scipy.optimize.minimize(sum_angles, [0.01] * 3, method="Nelder-Mead", tol=1e-10).x
    median = poses.median(samples)
    expected = (rotations[0] * Rotation.from_rotvec(best)).as_matrix()
    np.testing.assert_allclose(median[:3, :3], expected, atol=1e-6)
    np.testing.assert_array_equal(median[:3, 3], np.sort(samples[:, :3, 3], 0)[4])


def test_the_median_of_one_pose_repeated_is_that_pose():
    pose = poses.exp(sample_twists(1.0)[0])
    np.testing.assert_allclose(poses.median(pose.expand(25, 4, 4)), pose, atol=1e-12)


def test_applied_twists_are_rigid_and_agree_with_exp_to_the_second_order():
    generator = torch.Generator().manual_seed(0)
    twists, start_twists = torch.randn(2, 20, 6, dtype=torch.float64, generator=generator)
    starts = poses.exp(start_twists)
    transforms = poses.apply_twists(twists, starts)
    identities = torch.eye(4, dtype=torch.float64).expand(20, 4, 4)
    torch.testing.assert_close(transforms @ poses.inverse(transforms), identities)
    errors = poses.apply_twists(1e-3 * twists, starts) - poses.exp(1e-3 * twists) @ starts
    assert errors.abs().max() < 3e-8
