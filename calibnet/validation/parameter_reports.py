"""A camera's lens and readout time in a user's units, and the messages about them."""

import math
from collections.abc import Iterator

from torch import Tensor

from calibnet.estimation.parameters import (
    LENS_PARAMETERS,
    Parameter,
    change_lens,
    compute_lens_jacobian,
    extend_lens,
)
from calibnet.geometry.lenses import Lens
from calibnet.geometry.motion import measure_twist
from calibnet.geometry.rig import Camera
from calibnet.results import PROMISE_M, ParameterResult
from calibnet.thresholds import VERDICT_THRESHOLDS
from calibnet.validation.evidence import Evidence

RESULT_NAMES = {
    Parameter.FOCAL_SCALE: "focal_length_px",
    Parameter.K1: "k1",
    Parameter.K2: "k2",
    Parameter.CX: "cx_px",
    Parameter.CY: "cy_px",
    Parameter.READOUT_TIME: "readout_time_s",
}
_DESCRIPTIONS = {
    Parameter.FOCAL_SCALE: "a focal length of {:.1f} px",
    Parameter.K1: "a radial distortion with k1 = {:.3f}",
    Parameter.K2: "a radial distortion with k2 = {:.3f}",
    Parameter.CX: "a principal point with cx = {:.1f} px",
    Parameter.CY: "a principal point with cy = {:.1f} px",
    Parameter.READOUT_TIME: "a rolling shutter with a readout time of {:.3f} s",
}


def summarize_parameters(evidence: Evidence, camera: Camera) -> dict[str, ParameterResult]:
    """`camera` has the stated values."""
    posterior, fit, results = evidence.posterior, evidence.fit, {}
    for parameter, name in RESULT_NAMES.items():
        if posterior is None or parameter not in posterior.parameters:
            continue
        stated, value, unit = camera.readout_time_s, fit.readout_time_s, 1.0
        if parameter in LENS_PARAMETERS:
            value, unit = _get_lens_value(fit.lens, parameter)
            stated = _get_lens_value(camera.lens, parameter)[0] if camera.has_intrinsics else None
        is_estimated = parameter in evidence.estimated_parameters
        sigma = unit * posterior.get_sigma(parameter)
        results[name] = ParameterResult(stated, value, sigma, is_estimated)
    return results


def describe_held_contradiction(evidence: Evidence, camera: Camera) -> Iterator[str]:
    """Yield a message if the fit holds a parameter at a value that the matches contradict."""
    if (posterior := evidence.posterior) is None:
        return
    change = posterior.mean - posterior.values
    move_m = measure_twist(posterior.conditional_derivative @ change)[0]
    max_change = 2 * VERDICT_THRESHOLDS.min_lens_effect_precisions
    if move_m < PROMISE_M / 2 and posterior.measure_change(change) < max_change:
        return
    moves = posterior.conditional_derivative[3:].norm(dim=0) / (PROMISE_M / 2)
    shifts = posterior.pixel_metric.diagonal().sqrt() / max_change
    index = int((change.abs() * moves.hypot(shifts)).argmax())
    parameter = posterior.parameters[index]
    held, fitted = evidence.fit.readout_time_s, evidence.fit.readout_time_s + float(change[index])
    remedy = "state readout_time_s, or record more frames"
    if parameter in LENS_PARAMETERS:
        held = _get_lens_value(evidence.fit.lens, parameter)[0]
        fitted_lens = change_lens(evidence.fit.lens, {parameter: float(change[index])})
        fitted = _get_lens_value(fitted_lens, parameter)[0]
        remedy = "correct the intrinsics, or let --intrinsics auto estimate them from more frames"
    if camera.fixed:
        remedy = "correct that, or remove `fixed`"
    yield (
        f"the images fit {_DESCRIPTIONS[parameter].format(fitted)} better than {held:.4g}, which "
        f"would move the camera by {100 * move_m:.0f} cm; {remedy}"
    )


def find_dominant_parameter(evidence: Evidence) -> Parameter | None:
    """Return the one whose uncertainty moves the camera's position most."""
    if (posterior := evidence.posterior) is None:
        return None
    effects: Tensor = posterior.derivative[3:].square().sum(0) * posterior.error_covariance.diag()
    return posterior.parameters[int(effects.argmax())]


def list_parameter_assumptions(evidence: Evidence, camera: Camera) -> Iterator[str]:
    """Yield the held values that the matches constrain less tightly than their priors do."""
    if (posterior := evidence.posterior) is None:
        if camera.has_intrinsics:
            yield "the stated distortion and principal point are exact"
        yield "the shutter is global" if not camera.readout_time_s else "the stated readout time"
        return
    sigmas = dict(zip(posterior.parameters, posterior.data_sigmas.tolist(), strict=True))
    results = summarize_parameters(evidence, camera)
    for parameter, prior in posterior.priors.items():
        resolution = math.sqrt(prior.narrow_sigma * prior.wide_sigma) / 2
        if parameter not in evidence.estimated_parameters and sigmas[parameter] > resolution:
            value = results[RESULT_NAMES[parameter]].value
            is_global = parameter is Parameter.READOUT_TIME and not value
            description = "a global shutter" if is_global else _DESCRIPTIONS[parameter]
            yield f"the camera has {description.format(value)}"


def _get_lens_value(lens: Lens, parameter: Parameter) -> tuple[float, float]:
    """Return the parameter's entry of `lens.parameters`, and that entry's change per unit."""
    lens = extend_lens(lens, [parameter])
    jacobian = compute_lens_jacobian(lens, parameter)[:, 0]
    index = int(jacobian.nonzero()[0])
    return float(lens.parameters[index]), float(jacobian[index])
