"""The posterior of a camera's lens and readout time, from the quadratic model of its matches.

The matches' noise is the scatter between viewpoints, plus a systematic pixel error. That error is
estimated from deformations that no parameter can explain, so it is larger for a real rig than for
a simulated one. Each prior is a mixture of two Gaussians, and all combinations are averaged.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from calibnet.adjustment.blocks import POSE_DOF
from calibnet.adjustment.cluster_model import POSE_COLUMNS, ClusterModel
from calibnet.estimation.parameters import LENS_PARAMETERS, Parameter
from calibnet.geometry.motion import make_uniform_twist
from calibnet.validation.nuisance import UNMODELLED_DEFORMATIONS
from calibnet.validation.parameter_priors import MixturePrior

_MIN_SYSTEMATIC_ERROR, _MAX_SYSTEMATIC_ERROR = 0.02, 0.15
"""As fractions of the matches' precision."""
_TYPICAL_SYSTEMATIC_ERROR, _SYSTEMATIC_ERROR_SPREAD = 0.04, 2.0
"""The median of its log-normal prior, and the factor of one sigma."""
_MIN_BAYES_FACTOR = 3.0
_TRACK_POSE_SIGMAS = make_uniform_twist(0.04, 0.15)
"""Between the pose that fits the image tracks and the one that fits the matches."""
_TRACK_READOUT_SIGMA_S = 0.01
_TRACK_LENS_SIGMA = 0.001
"""The systematic error of tracks in each lens parameter, as the focal scale that moves the pixels
as far. An error in the odometry's scale has that effect."""
_TRACK_VARIANCE_FACTOR = 2.0
"""Neighbouring pairs of images show the same surfaces."""


@dataclass(frozen=True)
class ParameterPosterior:
    """Over P parameters, each as a change from its stated value."""

    parameters: Sequence[Parameter]
    priors: Mapping[Parameter, MixturePrior]
    values: Tensor
    """(P,) those of the fit."""
    mean: Tensor
    covariance: Tensor
    data_sigmas: Tensor
    """(P,) from the matches alone, for each parameter if the others were known."""
    derivative: Tensor
    """(6, P) of the optimal pose, with the time offset optimal too if that is free."""
    conditional_derivative: Tensor
    """(6, P) of the optimal pose for a given time offset."""
    time_offset_derivative: Tensor
    """(P,) of the optimal time offset; zero unless that is free."""
    pixel_metric: Tensor
    """(P, P) for the mean squared change of the projections that no pose can absorb, in
    units of the matches' precision."""
    systematic_error_px: float
    wrong_lens_probability: float
    """That any parameter of the lens is beyond the error of a stated value that is right."""

    @property
    def error_covariance(self) -> Tensor:
        """The (P, P) second moment of the true values about the fit's."""
        bias = self.mean - self.values
        return self.covariance + bias.outer(bias)

    @property
    def confirms_stated_lens(self) -> bool:
        """Whether the data clearly raise the odds that the stated lens is right."""
        priors = [self.priors[name] for name in self.parameters if name in LENS_PARAMETERS]
        prior, wrong = (
            math.prod(1 - p.wrong_probability for p in priors),
            self.wrong_lens_probability,
        )
        return (1 - wrong) * (1 - prior) > _MIN_BAYES_FACTOR * wrong * prior

    def get_sigma(self, parameter: Parameter) -> float:
        index = self.parameters.index(parameter)
        return math.sqrt(self.error_covariance[index, index])

    def predict_pose_change(self, values: Mapping[Parameter, float]) -> Tensor:
        """Return the twist of the optimal pose under these values, and 0 for the others."""
        targets = self.values.new_tensor([values.get(name, 0.0) for name in self.parameters])
        return self.derivative @ (targets - self.values)

    def measure_change(self, change: Tensor) -> float:
        return math.sqrt((change @ self.pixel_metric @ change).clamp_min(0))


def estimate_posterior(
    model: ClusterModel,
    priors: Mapping[Parameter, MixturePrior],
    values: Mapping[Parameter, float],
    is_time_offset_free: bool,
    precision_px: float,
    track_model: ClusterModel | None = None,
) -> ParameterPosterior:
    """`values` are the changes from the stated values at which the models were linearized."""
    parameters = list(priors)
    base = [Parameter.TIME_OFFSET] if is_time_offset_free else []
    reduced = model.eliminate(base, parameters)
    hessian = reduced.hessian if _is_positive_definite(reduced.hessian) else reduced.convex_hessian
    current = hessian.new_tensor([values[parameter] for parameter in parameters])
    systematic_px = _estimate_systematic_error_px(model, [*base, *parameters], precision_px)

    # The measurement is hessian·true_values, with the covariance of the gradient.
    measurement = hessian @ current - reduced.gradient
    systematic_covariance = systematic_px**2 * reduced.pixel_metric.pinverse()
    noise = reduced.gradient_covariance * (1 + 3 / len(model.gradients))
    noise = noise + hessian @ systematic_covariance @ hessian + reduced.convex_hessian
    information = hessian @ torch.linalg.solve(noise, hessian)
    potential = hessian @ torch.linalg.solve(noise, measurement)
    derivative = model.compute_derivative(base, parameters)
    if track_model is not None:
        sigmas = _list_track_sigmas(model, parameters)
        track_information, gradient = _reduce_tracks(
            track_model, base, parameters, derivative, sigmas
        )
        information = information + track_information
        potential = potential + track_information @ current - gradient
    mean, covariance, wrong_lens_probability = _average_hypotheses(information, potential, priors)
    return ParameterPosterior(
        parameters=parameters,
        priors=priors,
        values=current,
        mean=mean,
        covariance=covariance,
        data_sigmas=information.diagonal().rsqrt(),
        derivative=derivative[:POSE_DOF],
        conditional_derivative=model.compute_derivative([], parameters),
        time_offset_derivative=derivative[POSE_DOF:].sum(0),
        pixel_metric=reduced.pixel_metric / precision_px**2,
        systematic_error_px=systematic_px,
        wrong_lens_probability=wrong_lens_probability,
    )


def _list_track_sigmas(model: ClusterModel, parameters: Sequence[Parameter]) -> Tensor:
    shifts_px = model.pixel_metric.diagonal().sqrt()
    focal_shift_px = shifts_px[model.get_columns([Parameter.FOCAL_SCALE])]
    sigmas = _TRACK_LENS_SIGMA * focal_shift_px / shifts_px[model.get_columns(parameters)]
    is_readout = torch.tensor([name is Parameter.READOUT_TIME for name in parameters])
    return sigmas.masked_fill(is_readout, _TRACK_READOUT_SIGMA_S)


def _reduce_tracks(
    model: ClusterModel,
    base: Sequence[Parameter],
    parameters: Sequence[Parameter],
    derivative: Tensor,
    systematic_sigmas: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the tracks' information and gradient by the parameters.

    The pose and `base` follow the parameters by `derivative`, as the matches require.
    """
    columns = POSE_COLUMNS + model.get_columns([*base, *parameters])
    hessian = model.hessian[columns][:, columns]
    sigmas = torch.cat([_TRACK_POSE_SIGMAS, torch.zeros(len(base)), systematic_sigmas])
    noise = _TRACK_VARIANCE_FACTOR * model.gradient_covariance[columns][:, columns] + hessian
    noise = noise + hessian @ sigmas.square().diag() @ hessian
    design = hessian @ torch.cat([derivative, torch.eye(len(parameters))])
    weighted_design = design.T @ noise.pinverse()
    return weighted_design @ design, weighted_design @ model.gradient[columns]


def _estimate_systematic_error_px(
    model: ClusterModel, free_blocks: Sequence[str], precision_px: float
) -> float:
    """Return the RMS change of the projections per unmodelled deformation, less the noise's.

    It is the posterior's root mean square, so a deformation that is mostly noise counts little.
    """
    reduced = model.eliminate(free_blocks, UNMODELLED_DEFORMATIONS)
    hessian = reduced.hessian if _is_positive_definite(reduced.hessian) else reduced.convex_hessian
    eigenvalues, axes = torch.linalg.eigh(reduced.pixel_metric)
    to_pixels = (axes * eigenvalues.clamp_min(0).sqrt()).T @ hessian.pinverse() / precision_px
    noise = to_pixels @ reduced.gradient_covariance @ to_pixels.T * (1 + 3 / len(model.gradients))
    noise_variances, axes = torch.linalg.eigh(noise)
    estimates = axes.T @ to_pixels @ reduced.gradient
    errors = torch.from_numpy(np.geomspace(_MIN_SYSTEMATIC_ERROR, _MAX_SYSTEMATIC_ERROR, 32))
    variances = errors[:, None] ** 2 + noise_variances
    prior_sigmas = (errors / _TYPICAL_SYSTEMATIC_ERROR).log() / math.log(_SYSTEMATIC_ERROR_SPREAD)
    costs = (estimates**2 / variances + variances.log()).sum(1) + prior_sigmas**2
    return precision_px * math.sqrt((-costs / 2).softmax(0) @ errors**2)


def _average_hypotheses(
    information: Tensor, potential: Tensor, priors: Mapping[Parameter, MixturePrior]
) -> tuple[Tensor, Tensor, float]:
    """Return the mean, the covariance and the probability of a wrong lens, over all hypotheses.

    Each hypothesis is a choice of which values are wrong.
    """
    is_wrong = torch.tensor(list(product((False, True), repeat=len(priors))))
    narrow_sigmas, wide_sigmas, probabilities = information.new_tensor(
        [[p.narrow_sigma, p.wide_sigma, p.wrong_probability] for p in priors.values()]
    ).T
    sigmas = torch.where(is_wrong, wide_sigmas, narrow_sigmas)
    covariances = torch.linalg.inv(information + sigmas.pow(-2).diag_embed())
    means = covariances @ potential
    log_priors = (torch.where(is_wrong, probabilities, 1 - probabilities) / sigmas).log().sum(1)
    weights = (log_priors + (means @ potential + covariances.logdet()) / 2).softmax(0)
    mean = weights @ means
    deviations = means - mean
    spreads = covariances + deviations[:, :, None] * deviations[:, None]
    is_lens_wrong = is_wrong[:, [name in LENS_PARAMETERS for name in priors]].any(1)
    return mean, (weights[:, None, None] * spreads).sum(0), float(weights[is_lens_wrong].sum())


def _is_positive_definite(matrix: Tensor) -> bool:
    return not torch.linalg.cholesky_ex(matrix).info
