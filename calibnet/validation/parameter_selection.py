"""Which of a camera's stated parameters the data contradict, and the values that replace them."""

import math
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from calibnet.adjustment.cluster_model import ClusterModel
from calibnet.estimation.parameters import LENS_PARAMETERS, Parameter
from calibnet.geometry.rig import Camera
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import Evidence
from calibnet.validation.parameter_posterior import ParameterPosterior

_ALWAYS_ESTIMATED = frozenset([Parameter.FOCAL_SCALE, Parameter.CX, Parameter.CY])
"""For a camera without stated intrinsics."""
_LIKELY_CAUSES = (Parameter.FOCAL_SCALE, Parameter.K1)
_MAX_RESIDUAL_EFFECT = 0.5


def find_changed_parameters(evidence: Evidence, camera: Camera) -> frozenset[Parameter]:
    """Return those whose posterior differs from the stated value by enough to matter."""
    posterior, thresholds = evidence.posterior, VERDICT_THRESHOLDS
    assert posterior is not None
    sigma_counts = posterior.mean.abs() / posterior.covariance.diagonal().sqrt()
    counts = dict(zip(posterior.parameters, sigma_counts.tolist(), strict=True))
    changed = {name for name in counts if counts[name] > thresholds.parameter_change_sigmas}
    if not camera.has_intrinsics:
        return frozenset(changed | _ALWAYS_ESTIMATED)
    lens_change = posterior.mean * _make_mask(posterior, LENS_PARAMETERS)
    is_clear = not changed.isdisjoint(LENS_PARAMETERS) or _has_clear_effect(posterior, lens_change)
    if not is_clear or _measure_effect(posterior, lens_change) < 1:
        return frozenset(changed.difference(LENS_PARAMETERS))

    def measure_residual(parameters: Collection[Parameter]) -> float:
        return _measure_effect(posterior, posterior.mean - _fit_changes(posterior, parameters))

    # Add the likeliest causes until the rest of the posterior's mean has little effect.
    candidates = sorted(_LIKELY_CAUSES, key=counts.__getitem__, reverse=True)
    for parameter in candidates:
        if changed.isdisjoint(LENS_PARAMETERS) or measure_residual(changed) > _MAX_RESIDUAL_EFFECT:
            changed.add(parameter)
    return frozenset(changed)


def is_confirmed_on_held_out_frames(evidence: Evidence, changed: Collection[Parameter]) -> bool:
    """Return whether the changed lens predicts each viewpoint, left out of the fit, better."""
    posterior = evidence.posterior
    assert posterior is not None and evidence.sensitivity is not None
    if not evidence.has_enough_viewpoints:
        return False
    model = evidence.sensitivity.model
    timing = [Parameter.TIME_OFFSET] if evidence.fit.is_time_offset_free else []
    other_changed = [name for name in changed if name not in LENS_PARAMETERS]
    to_stated = _make_step(model, posterior, -posterior.values)
    stated_costs = model.compute_held_out_costs([*timing, *other_changed], to_stated)
    gains = stated_costs - model.compute_held_out_costs([*timing, *changed], to_stated)
    standard_error = gains.std() / math.sqrt(len(gains))
    return bool(gains.mean() > VERDICT_THRESHOLDS.held_out_gain_sigmas * standard_error)


def choose_values(
    posterior: ParameterPosterior, changed: Collection[Parameter]
) -> dict[Parameter, float]:
    """Return the changes of these alone whose effect is nearest to the posterior mean's.

    A readout time alone takes its mean, since it would otherwise stand in for the lens.
    """
    has_lens_change = any(parameter in LENS_PARAMETERS for parameter in changed)
    changes = _fit_changes(posterior, changed) if has_lens_change else posterior.mean
    values = zip(posterior.parameters, changes.tolist(), strict=True)
    return {parameter: value for parameter, value in values if parameter in changed}


def _has_clear_effect(posterior: ParameterPosterior, change: Tensor) -> bool:
    """A lens can be clearly wrong although the data do not show which of its parameters is."""
    by_position = posterior.derivative[3:]
    move = by_position @ change
    covariance, move_m = by_position @ posterior.covariance @ by_position.T, float(move.norm())
    sigma_m = math.sqrt(F.normalize(move, dim=0) @ covariance @ F.normalize(move, dim=0))
    is_move_clear = move_m > VERDICT_THRESHOLDS.lens_effect_sigmas * sigma_m
    # An imprecise correction of a lens that is probably right would mostly add noise.
    is_noise = sigma_m > VERDICT_THRESHOLDS.min_lens_effect_m and posterior.confirms_stated_lens
    is_large = posterior.measure_change(change) > 2 * VERDICT_THRESHOLDS.min_lens_effect_precisions
    return is_large or (is_move_clear and not is_noise)


def _fit_changes(posterior: ParameterPosterior, changed: Collection[Parameter]) -> Tensor:
    mask, changes = _make_mask(posterior, changed), torch.zeros_like(posterior.mean)
    rows = _make_effect_metric(posterior)[mask]
    changes[mask] = torch.linalg.solve(rows[:, mask], rows @ posterior.mean)
    return changes


def _make_effect_metric(posterior: ParameterPosterior) -> Tensor:
    """Combine a change's effects on the camera's position and on the pixels, each by its limit."""
    by_position = posterior.derivative[3:] / VERDICT_THRESHOLDS.min_lens_effect_m
    pixel_metric = posterior.pixel_metric / VERDICT_THRESHOLDS.min_lens_effect_precisions**2
    return by_position.T @ by_position + pixel_metric


def _measure_effect(posterior: ParameterPosterior, change: Tensor) -> float:
    return math.sqrt((change @ _make_effect_metric(posterior) @ change).clamp_min(0))


def _make_mask(posterior: ParameterPosterior, parameters: Collection[Parameter]) -> Tensor:
    return torch.tensor([name in parameters for name in posterior.parameters])


def _make_step(model: ClusterModel, posterior: ParameterPosterior, changes: Tensor) -> Tensor:
    step = torch.zeros_like(model.gradient)
    step[model.get_columns(posterior.parameters)] = changes
    return step
