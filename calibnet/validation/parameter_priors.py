"""What is known of a camera's lens and readout time before any image is matched."""

import math
from dataclasses import dataclass

from calibnet.adjustment.cluster_model import ClusterModel
from calibnet.estimation.parameters import Parameter
from calibnet.geometry.rig import Camera


@dataclass(frozen=True)
class MixturePrior:
    """A stated value is either right, within the narrow sigma, or wrong, within the wide one."""

    narrow_sigma: float
    wide_sigma: float
    wrong_probability: float

    def scale(self, factor: float) -> MixturePrior:
        return MixturePrior(
            factor * self.narrow_sigma, factor * self.wide_sigma, self.wrong_probability
        )


_STATED_PRIORS = {
    Parameter.READOUT_TIME: MixturePrior(0.002, 0.03, 0.05),
    Parameter.FOCAL_SCALE: MixturePrior(0.003, 0.03, 0.1),
    Parameter.K1: MixturePrior(0.0015, 0.04, 0.1),
    Parameter.K2: MixturePrior(0.0005, 0.02, 0.02),
    Parameter.CX: MixturePrior(0.0012, 0.02, 0.01),
    Parameter.CY: MixturePrior(0.0012, 0.02, 0.01),
}
"""The sigmas of k1 and k2 are given as the focal scale that moves the pixels as far."""
_UNSTATED_READOUT_PRIOR = MixturePrior(0.0005, 0.025, 0.5)
"""A global shutter, or a rolling one."""
_UNSTATED_LENS_PRIORS = {
    Parameter.FOCAL_SCALE: MixturePrior(1.0, 1.0, 1.0),
    Parameter.K1: MixturePrior(0.0015, 0.15, 0.5),
    Parameter.K2: MixturePrior(0.0005, 0.05, 0.3),
    Parameter.CX: MixturePrior(0.012, 0.06, 0.2),
    Parameter.CY: MixturePrior(0.012, 0.06, 0.2),
}


def make_priors(camera: Camera, model: ClusterModel) -> dict[Parameter, MixturePrior]:
    """Return the priors of those parameters that `model` has, around the camera's values."""
    priors = dict(_STATED_PRIORS)
    if camera.readout_time_s is None:
        priors[Parameter.READOUT_TIME] = _UNSTATED_READOUT_PRIOR
    if not camera.has_intrinsics:
        priors |= _UNSTATED_LENS_PRIORS
    mean_squares_px = model.pixel_metric.diagonal()
    for parameter in (Parameter.K1, Parameter.K2):
        focal, radial = mean_squares_px[model.get_columns([Parameter.FOCAL_SCALE, parameter])]
        priors[parameter] = priors[parameter].scale(math.sqrt(focal / radial))
    return {name: prior for name, prior in priors.items() if name in model.block_columns}
