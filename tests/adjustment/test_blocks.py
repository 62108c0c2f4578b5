"""Named parameter blocks: each test defines its parameter here, and the solver is unchanged."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares
from scipy.spatial.transform import RigidTransform

from benchmarks.problems import make_problem, measure_max_error
from calibnet import (
    AdjustmentSettings,
    BundleAdjustment,
    CameraObservations,
    InputError,
    Matches,
    ParameterBlock,
    Prior,
)
from calibnet.adjustment.factor_graph import solve_factor_graph
from calibnet.adjustment.gaussian_factors import GaussianFactors
from calibnet.adjustment.objective import HessianMode, linearize_terms
from calibnet.geometry import poses
from tests.helpers import LENSES

LAYER = BundleAdjustment(
    AdjustmentSettings(gate_px=None, pose_prior=0, relative_prior=0, tolerance_m=1e-11)
)
ZERO = torch.zeros(1, dtype=torch.float64)
FOCAL = ParameterBlock("focal_px", ZERO, metres_per_unit=0.01)
FOCAL_JACOBIAN = torch.tensor([[1.0], [1], [0], [0]], dtype=torch.float64)


def solve_shared_focal(cameras, focal_error_px, focal_block=FOCAL, matches=None):
    """Solve with one correction, in pixels, that is added to every camera's fx and fy."""
    blocks, observations = [focal_block], []
    for index, camera in enumerate(cameras):
        lens = camera.lens
        wrong_lens = replace(lens, fx=lens.fx + focal_error_px, fy=lens.fy + focal_error_px)
        blocks.append(ParameterBlock(f"pose/{index}", torch.tensor(camera.start)))
        observations.append(
            CameraObservations(
                wrong_lens,
                matches[index] if matches else camera.build_matches(),
                f"pose/{index}",
                lens_jacobians={"focal_px": FOCAL_JACOBIAN},
            )
        )
    return LAYER.solve_blocks(blocks, observations)


@pytest.mark.parametrize(("noise_px", "tolerance_px"), [(0, 1e-7), (1, 0.3)])
def test_a_shared_focal_length_is_recovered(noise_px, tolerance_px):
    cameras = make_problem([1500, 300], noise_px=noise_px, outliers=0.2 * noise_px)
    solution = solve_shared_focal(cameras, 20.0)
    assert solution.converged.all()
    assert float(solution.values["focal_px"]) == pytest.approx(-20, abs=tolerance_px)
    estimates = torch.stack([solution.values[f"pose/{index}"] for index in range(2)])
    assert measure_max_error(estimates, [camera.truth for camera in cameras])[0] < tolerance_px / 30


def test_the_focal_length_and_its_prior_agree_with_scipy():
    [camera] = make_problem([200], outliers=0)
    prior = Prior(ZERO + 1, torch.tensor([[4.0]]))

    def compute_residuals(x):
        points, lens = RigidTransform.from_exp_coords(x[:6]).apply(camera.points), camera.lens
        focal_px = np.array([lens.fx, lens.fy]) + 20 + x[6]
        errors = points[:, :2] / points[:, 2:] * focal_px + [lens.cx, lens.cy] - camera.pixels
        return [*(4 * np.sqrt(np.log1p((errors**2).sum(1) / 16))), 2 * (x[6] - 1)]

    start = [*RigidTransform.from_matrix(camera.truth).as_exp_coords(), -20]
    expected = least_squares(compute_residuals, start, ftol=1e-15, xtol=1e-15, x_scale="jac").x[6]
    solution = solve_shared_focal([camera], 20.0, replace(FOCAL, prior=prior))
    assert -19.5 < expected < -1, "the prior and the matches must both matter"
    assert float(solution.values["focal_px"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("variable", ["pixels", "stated_focal", "block_value", "prior_mean"])
def test_gradients_through_the_focal_length_agree_with_finite_differences(variable, is_fixed):
    cameras = make_problem([40, 25], noise_px=2)
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(40, 2, generator=generator).double()
    probe = torch.randn(4, 4, generator=generator).double()

    def compute_loss(change):
        def get_change(name):
            return change * (variable == name)

        matches = [camera.build_matches() for camera in cameras]
        matches[0] = replace(
            matches[0], pixels=matches[0].pixels + get_change("pixels") * direction
        )
        prior = Prior(ZERO + get_change("prior_mean"), torch.tensor([[0.5]]))
        block = replace(
            FOCAL, value=ZERO + get_change("block_value"), prior=prior, is_fixed=is_fixed
        )
        values = solve_shared_focal(cameras, 3 + get_change("stated_focal"), block, matches).values
        return values["focal_px"].sum() / 100 + (values["pose/0"] * probe).sum()

    change = torch.zeros((), dtype=torch.float64, requires_grad=True)
    [gradient] = torch.autograd.grad(compute_loss(change), change)
    expected = (compute_loss(0.01) - compute_loss(-0.01)) / 0.02
    has_effect = variable != ("prior_mean" if is_fixed else "block_value")
    assert (abs(expected) > 1e-4) == has_effect
    assert float(gradient) == pytest.approx(float(expected), rel=1e-4, abs=1e-7)


def test_cameras_of_every_model_with_different_blocks():
    """Each lens recovers its first distortion coefficient, and two share a point displacement."""
    rng, blocks, cameras = np.random.default_rng(0), [ParameterBlock("shift", ZERO)], []
    for index, (name, lens) in enumerate(LENSES.items()):
        pixels = torch.tensor(rng.uniform(0.15, 0.85, (200, 2)) * [lens.width, lens.height])
        points = lens.unproject(pixels) * torch.tensor(rng.uniform(3, 30, (200, 1)))
        point_jacobians, lens_jacobians = {}, {}
        if index in (0, 4):
            point_jacobians["shift"] = torch.tensor(rng.normal(size=(200, 3, 1)))
            points = points - 0.02 * point_jacobians["shift"][..., 0]
        if name != "pinhole":
            lens_jacobians[f"k/{name}"] = torch.eye(len(lens.parameters)).double()[:, 4:5]
            lens = replace(lens, distortion=(lens.distortion[0] + 0.01, *lens.distortion[1:]))
            blocks.append(ParameterBlock(f"k/{name}", ZERO))
        blocks.append(ParameterBlock(name, poses.exp(torch.tensor(rng.normal(0, 0.002, 6)))))
        matches = Matches(points, pixels, torch.ones(200).double(), torch.zeros(200).long())
        cameras.append(CameraObservations(lens, matches, name, point_jacobians, lens_jacobians))
    values = LAYER.solve_blocks(blocks, cameras).values
    assert float(values["shift"]) == pytest.approx(0.02, abs=1e-7)
    coefficients = [float(value) for name, value in values.items() if name.startswith("k/")]
    assert coefficients == pytest.approx([-0.01] * 5, abs=1e-6)
    assert max(poses.log(values[name]).norm() for name in LENSES) < 1e-6


def test_a_shared_pose_pools_its_matches():
    [camera] = make_problem([300])
    matches, block = camera.build_matches(), ParameterBlock("pose", torch.tensor(camera.start))
    unsplit, split = (
        LAYER.solve_blocks([block], [CameraObservations(camera.lens, m, "pose") for m in parts])
        for parts in ([matches], [matches[:3], matches[3:]])
    )
    assert split.converged.all()
    torch.testing.assert_close(split.values["pose"], unsplit.values["pose"])


@pytest.mark.parametrize(("names", "message"), [(["a", "a"], "same name"), (["b"], "not given")])
def test_wrong_block_names(names, message):
    [camera] = make_problem([30])
    blocks = [ParameterBlock(name, torch.tensor(camera.start)) for name in names]
    with pytest.raises(InputError, match=message):
        LAYER.solve_blocks(blocks, [CameraObservations(camera.lens, camera.build_matches(), "a")])


def test_a_linearization_does_not_depend_on_earlier_calls():
    block = ParameterBlock("v", ZERO)
    factor = GaussianFactors([None], [["v"]], torch.ones(1, 1, 1).double(), None, ZERO[None] + 3)
    graph = solve_factor_graph([block], factor)
    states = graph.layout.make_initial_state(), graph.state, graph.layout.make_initial_state()
    steps = [float(graph.problem.linearize(s, HessianMode.REWEIGHTED).step) for s in states]
    assert steps == pytest.approx([3, 0, 3], abs=1e-9)


def test_a_factor_graph_agrees_with_scipy():
    rng = np.random.default_rng(0)
    truth = torch.cat(
        [poses.exp(torch.tensor(rng.normal(size=(3, 6)))), torch.eye(4).double()[None]]
    )
    first, second = [-1, -1, 0, 1, 2], [0, 1, 1, 2, 0]
    roots = torch.tensor(rng.normal(0, 9, (5, 7, 7)))
    noise = poses.exp(torch.tensor(rng.normal(0, 0.02, (5, 6))))
    measured_poses = noise @ truth[second] @ truth[first].inverse()
    differences = torch.tensor(rng.normal(0, 0.01, (5, 1)))
    blocks = [ParameterBlock(f"pose/{i}", truth[i]) for i in range(3)]
    blocks += [ParameterBlock(f"offset/{i}", ZERO) for i in range(3)]

    def solve_first_factors(count):
        names = [[f"pose/{i}", f"offset/{i}"] for i in range(3)] + [None]
        ends = ([names[i] for i in indices[:count]] for indices in (first, second))
        information = (roots.mT @ roots)[:count]
        factors = GaussianFactors(*ends, information, measured_poses[:count], differences[:count])
        graph = solve_factor_graph(blocks, factors)
        return graph, float(linearize_terms(graph.problem.terms, graph.state, 21).cost)

    def apply_step(x):
        moved = poses.exp(torch.tensor(x[:18]).view(3, 6)) @ truth[:3]
        return torch.cat([moved, truth[3:]]), torch.tensor([*x[18:], 0])

    def compute_residuals(x):
        estimates, offsets = apply_step(x)
        twists = poses.log(estimates[second] @ (measured_poses @ estimates[first]).inverse())
        errors = torch.column_stack([twists, offsets[second] - offsets[first] - differences[:, 0]])
        return (roots @ errors[..., None]).flatten().numpy()

    reference = least_squares(compute_residuals, np.zeros(21), xtol=1e-14, ftol=1e-14)
    (graph, cost), (_, reduced_cost) = solve_first_factors(5), solve_first_factors(4)
    expected_poses, expected_offsets = apply_step(reference.x)
    torch.testing.assert_close(graph.state.poses, expected_poses[:3], atol=1e-6, rtol=0)
    torch.testing.assert_close(graph.state.vector, expected_offsets[:3], atol=1e-6, rtol=0)
    expected_variances = np.linalg.inv(reference.jac.T @ reference.jac).diagonal()
    np.testing.assert_allclose(graph.covariance.diagonal(), expected_variances, rtol=0.1)
    assert graph.compute_leave_one_out_chi2()[-1] == pytest.approx(
        2 * (cost - reduced_cost), rel=0.1
    )
