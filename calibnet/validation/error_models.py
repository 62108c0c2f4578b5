"""Systematic errors of a matcher, which more frames do not average out."""

from dataclasses import dataclass

from torch import Tensor

from calibnet.geometry.motion import make_uniform_twist
from calibnet.validation.evidence import Evidence
from calibnet.validation.nuisance import Nuisance

_SHARED_BEAM_GAP_ERROR = 0.03
"""The elevation error that all viewpoints share, as a fraction of the gap between beams."""


@dataclass(frozen=True)
class ErrorModel:
    relative_pixel_bias: float = 0.0
    """The error that all matches share, as a fraction of their precision."""
    min_sigma: tuple[float, float] = (0.0, 0.0)
    """Metres and degrees per axis."""
    safety_margin: tuple[float, float] = (0.0, 0.0)
    """Likewise, for real sensors' own errors. Verdicts and weights include it; sigmas do not."""

    def compute_bias_covariance(self, evidence: Evidence, precision_px: float) -> Tensor:
        """Return the (6, 6) covariance of the pose's systematic error."""
        assert evidence.sensitivity
        bias_px = self.relative_pixel_bias * precision_px
        min_variances = make_uniform_twist(*self.min_sigma).square()
        return bias_px**2 * evidence.sensitivity.unit_bias_covariance + min_variances.diag()


def estimate_beam_gap_error(evidence: Evidence) -> Tensor:
    """Return the pose's (6,) change for one sigma of the elevation that sparse beams leave unknown.

    A horizontal edge lies anywhere between two beams, which is a uniform error for each viewpoint.
    The more viewpoints there are, the more of that their scatter already shows as noise. The part
    of a gap that the matcher cannot resolve is already in its own bias.
    """
    estimates = evidence.sensitivity.nuisance_estimates if evidence.sensitivity else {}
    if Nuisance.ELEVATION_OFFSET not in estimates:
        return make_uniform_twist(0, 0)
    cell_rad = (evidence.fit.matches.cell_size_px or 0) / evidence.fit.lens.focal_px
    squared_gap = max(evidence.beam_gap_rad**2 - cell_rad**2, 0)
    relative_variance = _SHARED_BEAM_GAP_ERROR**2 + 1 / (12 * evidence.viewpoint_count**2)
    sigma_rad = (squared_gap * relative_variance) ** 0.5
    return sigma_rad * estimates[Nuisance.ELEVATION_OFFSET].pose_derivative


NETWORK_ERRORS = ErrorModel(
    relative_pixel_bias=0.03, min_sigma=(0.003, 0.01), safety_margin=(0.014, 0.04)
)
STEREO_ERRORS = ErrorModel(
    relative_pixel_bias=0.03, min_sigma=(0.001, 0.003), safety_margin=(0.003, 0.01)
)
