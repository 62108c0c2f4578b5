"""The linear algebra behind the choice of parameters, against direct computations."""

import numpy as np
import pytest
import torch
from scipy import stats

from calibnet.adjustment.cluster_model import ClusterModel
from calibnet.estimation.parameters import Parameter
from calibnet.validation.parameter_posterior import _average_hypotheses
from calibnet.validation.parameter_priors import MixturePrior


@pytest.fixture
def regression():
    """A linear least-squares problem of 9 clusters, over a pose and the blocks a and b."""
    rng = np.random.default_rng(0)
    jacobians, residuals = rng.normal(size=(9, 12, 8)), rng.normal(size=(9, 12))
    hessians = torch.tensor(jacobians.mT @ jacobians)
    gradients = torch.tensor(np.einsum("knd,kn->kd", jacobians, residuals))
    total = hessians.sum(0)
    return (
        jacobians,
        residuals,
        ClusterModel({"a": [6], "b": [7]}, gradients, hessians, total, total),
    )


def test_held_out_costs_equal_those_of_separate_fits(regression):
    jacobians, residuals, model = regression
    costs = model.compute_held_out_costs(["a"], torch.tensor([0] * 7 + [0.3], dtype=torch.float64))
    shifted = residuals + 0.3 * jacobians[..., 7]
    for index, cost in enumerate(costs):
        rows = np.delete(jacobians, index, 0)[..., :7].reshape(-1, 7)
        step = np.linalg.lstsq(rows, -np.delete(shifted, index, 0).ravel())[0]
        errors = shifted[index] + jacobians[index, :, :7] @ step
        assert cost == pytest.approx((errors @ errors - residuals[index] @ residuals[index]) / 2)


def test_elimination_keeps_the_optimum(regression):
    jacobians, residuals, model = regression
    expected = np.linalg.lstsq(jacobians.reshape(-1, 8), -residuals.ravel())[0][7]
    reduced = model.eliminate(["a"], ["b"])
    assert float(-reduced.gradient / reduced.hessian) == pytest.approx(expected)


@pytest.mark.parametrize("measured", [0.5, 3.0, 9.0])
def test_the_posterior_equals_a_numerical_integral(measured):
    priors = [MixturePrior(1.0, 6.0, 0.1), MixturePrior(0.5, 4.0, 0.3)]
    noise, measurement = np.array([[1.0, 0.6], [0.6, 2.0]]), np.array([measured, -1.0])
    grid = np.stack(np.meshgrid(*[np.linspace(-20, 20, 401)] * 2), -1).reshape(-1, 2)
    density = stats.multivariate_normal(measurement, noise).pdf(grid)
    for values, prior in zip(grid.T, priors, strict=True):
        narrow, wide = (
            stats.norm(0, s).pdf(values) for s in (prior.narrow_sigma, prior.wide_sigma)
        )
        density *= narrow + prior.wrong_probability * (wide - narrow)
    information = torch.tensor(np.linalg.inv(noise))
    potential = information @ torch.tensor(measurement)
    named_priors = dict(zip((Parameter.FOCAL_SCALE, Parameter.READOUT_TIME), priors, strict=True))
    mean, covariance, wrong_probability = _average_hypotheses(information, potential, named_priors)
    narrow, wide = (0.9 * stats.norm(0, 1).pdf(grid[:, 0]), 0.1 * stats.norm(0, 6).pdf(grid[:, 0]))
    assert wrong_probability == pytest.approx(np.average(wide / (narrow + wide), 0, density))
    np.testing.assert_allclose(mean, np.average(grid, 0, density), atol=1e-6)
    np.testing.assert_allclose(covariance, np.cov(grid.T, aweights=density, ddof=0), atol=1e-6)
