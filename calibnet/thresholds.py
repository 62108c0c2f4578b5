"""The thresholds behind the verdicts and the monitor's alarms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VerdictThresholds:
    """They uphold the error bound that `good` promises, so they are not user settings.

    An error ratio is the larger of the translation and the rotation error, each over its bound.
    """

    min_viewpoint_count: int = 6
    """Fewer distinct viewpoints cannot show whether the result depends on the scene."""
    point_inlier_limits: tuple[float, float] = (0.05, 0.2)
    """Below the first inlier ratio, which can arise by chance, a camera is `failed`. Below the
    second it is searched for, and is `weak`."""
    likelihood_inlier_limits: tuple[float, float] = (0.15, 0.45)
    """The same for likelihoods, whose inlier ratio is near 1 at the true pose for any scanner."""
    doubtful_inlier_ratio: float = 0.85
    """For likelihoods: below this, another scan direction or pairing is tried."""
    max_half_error_ratio: float = 0.8
    """Both halves of the frames must end within this error ratio of the result."""
    failed_half_error_ratio: float = 3.0
    """If both halves end beyond this error ratio, or one without a consensus, it is `failed`."""
    sigma_multiplier: float = 2.0
    """This many sigmas of all three axes together, plus any known bias, must fit the bound."""
    significant_focal_error_ratio: float = 1 / 3
    """Where the lens is not estimated, as in the paper's procedure: the largest pose change from a
    fitted focal length that differs significantly from the stated one."""
    max_focal_error_ratio: float = 1 / 2
    """Largest pose change from any fitted focal length. Real sensors can mask as much again."""
    min_lens_effect_m: float = 0.035
    min_lens_effect_precisions: float = 0.17
    """A stated lens stays unless its correction moves the camera, or the pixels, by this much. The
    two ratios add in quadrature."""
    parameter_change_sigmas: float = 2.0
    """A parameter is changed if its posterior mean is this many sigmas from the stated value."""
    lens_effect_sigmas: float = 1.3
    """If no parameter is, the lens is changed if the camera's move is this many of its sigmas."""
    held_out_gain_sigmas: float = 1.5
    """The new lens must fit held-out viewpoints better by this many standard errors."""
    time_offset_contradiction_sigmas: float = 4.0
    min_time_offset_effect_m: float = 0.2
    """A stated offset is doubted if the matches differ by those sigmas, and by this travel."""
    shared_offset_doubt_sigmas: float = 2.0
    """Or if all cameras together differ by this many, and by a move beyond the error bound."""
    max_untested_move_m: float = 0.4
    """Largest move from the guess, along the direction of travel, under an untested offset."""
    max_shared_offset_chi2: float = 6.0
    """A camera whose time offset differs from the rig's by a larger χ² has its own."""
    max_uncompensated_lag_s: float = 0.005
    """Largest time between an image and its scan, or another image, if the motion is unknown."""
    scan_direction_change_sigmas: float = 2.0
    """Another scan direction is adopted if the estimate differs by this many sigmas."""
    scan_direction_exclusion_sigmas: float = 3.0
    """A scan direction is ruled out if it is this many sigmas from the estimate."""
    max_scan_direction_residual: float = 0.35
    """A larger significant residual means that no scan direction explains the distortion."""
    max_factor_chi2: float = 25.0
    """A pose graph factor with a larger leave-one-out χ² contradicts the others."""
    check_weak_sigmas: float = 4.0
    """For `check` to call a pose wrong, a `weak` result must exceed the bound by these sigmas."""


VERDICT_THRESHOLDS = VerdictThresholds()


@dataclass(frozen=True)
class MonitorThresholds:
    """When a `Monitor` raises an alarm."""

    frame_stride: int = 2
    """Consecutive frames are redundant, so only one in this many is matched."""
    window_size: int = 8
    """The number of matched frames in each camera's sliding window."""
    solve_interval: int = 2
    """The window is solved after this many new matched frames."""
    min_translation_change_m: float = 0.055
    """Smallest sudden change of a camera's position that raises an alarm."""
    min_rotation_change_deg: float = 0.28
    """Smallest sudden change of a camera's orientation that raises an alarm."""
    min_change_chi2: float = 25.0
    """That change must also be this significant against the noise."""
    change_solve_count: int = 2
    """And it must appear in this many consecutive solves."""
    max_translation_drift_m: float = 0.1
    """Largest gradual change of the position from the last reported pose."""
    max_rotation_drift_deg: float = 0.45
    """Largest gradual change of the orientation from the last reported pose."""
    initial_sigma: tuple[float, float] = (0.02, 0.06)
    """Metres and degrees per axis between the given calibration and the matcher's estimate."""
    process_sigma: tuple[float, float] = (0.003, 0.01)
    """Metres and degrees per axis that the prior's uncertainty gains with each window."""
    blind_solve_count: int = 3
    """A camera is `blind` after this many consecutive solves without a valid fit."""
    blind_retry_interval: int = 8
    """A blind camera is searched for, and reported again, once in this many solves."""
    timeout_frame_count: int = 8
    """A camera is `blind` after this many frames without a usable image, scan and motion."""
    timeout_image_intervals: int = 3
    """For a camera that is slower than the LiDAR, the timeout is this many of its intervals."""
