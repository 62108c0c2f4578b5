"""A result's intrinsics, timing and promise, as text for the terminal, the report and W&B."""

import math
from dataclasses import dataclass

from calibnet.geometry.rig import Camera, Lidar
from calibnet.output.tables import Table, label_lidar
from calibnet.results import (
    PROMISE_DEG,
    PROMISE_M,
    PROMISE_PROJECTION_DEG,
    PROMISE_RANGES_M,
    Calibration,
    CameraResult,
    LidarResult,
    ParameterResult,
)

PROMISE_TEXT = (
    "with the intrinsics written, points {:g} to {:g} m away".format(*PROMISE_RANGES_M)
    + f" project within {PROMISE_PROJECTION_DEG:g}° of their true pixels, and the pose is within "
    f"{100 * PROMISE_M:.0f} cm and {PROMISE_DEG:g}°, its rotation taken about the principal point"
)
_FOCAL_LENGTH, _READOUT_TIME, _TIME_OFFSET = "focal_length_px", "readout_time_s", "time_offset_s"


@dataclass(frozen=True)
class _Display:
    label: str
    unit: str = ""
    scale: float = 1.0
    digits: int = 4

    def format_value(self, value: float, sign: str = "") -> str:
        return f"{self.scale * value:{sign}.{self.digits}f}{self.unit}"


_DISPLAYS = {
    _FOCAL_LENGTH: _Display("focal length", " px", digits=1),
    "cx_px": _Display("cx", " px", digits=1),
    "cy_px": _Display("cy", " px", digits=1),
    _READOUT_TIME: _Display("readout time", " ms", 1000, 1),
    _TIME_OFFSET: _Display("time offset", " ms", 1000, 1),
}


def compute_change(parameter: ParameterResult) -> float | None:
    """Return the value minus the stated one, or None if none was stated."""
    return None if parameter.stated is None else parameter.value - parameter.stated


def compute_change_percent(key: str, parameter: ParameterResult) -> float | None:
    """Return None but for a stated focal length, the only parameter that is a scale."""
    if key != _FOCAL_LENGTH or not parameter.stated:
        return None
    return 100 * (parameter.value / parameter.stated - 1)


def build_parameter_table(calibration: Calibration, include_held: bool = True) -> Table:
    """Without `include_held`, list only what was estimated, and a readout time that is not 0."""
    rows = []
    for name, result in calibration.cameras.items():
        for key, parameter in result.parameters.items() if result.verdict != "failed" else ():
            is_notable = parameter.is_estimated or (key == _READOUT_TIME and parameter.value)
            if include_held or is_notable:
                rows.append(_make_row(name, key, parameter))
        if include_held:
            rows += _list_time_offset_rows(name, calibration.guess.cameras[name], result)
    for name, lidar in calibration.lidars.items() if include_held else ():
        rows += _list_time_offset_rows(label_lidar(name), calibration.guess.lidars[name], lidar)
    return Table("Sensor model", ["camera", "parameter", "stated", "result", "σ", "change"], rows)


def describe_lens_change(calibration: Calibration, name: str) -> str | None:
    """Return what the user must do if this calibration gave the camera new intrinsics."""
    result = calibration.cameras[name]
    changed = {k: p for k, p in result.parameters.items() if p.is_estimated and k != _READOUT_TIME}
    if result.verdict == "failed" or not changed:
        return None
    remedy = "the pose is right only with the new intrinsics"
    if not calibration.guess.cameras[name].has_intrinsics:
        return f"its intrinsics were estimated; {remedy}"
    changes = (f"{_get_display(key).label} {_format_change(key, p)}" for key, p in changed.items())
    return f"the data contradict its stated intrinsics: {', '.join(changes)}; {remedy}"


def _list_time_offset_rows(
    label: str, stated: Camera | Lidar, result: CameraResult | LidarResult
) -> list[list[str]]:
    if result.verdict == "failed" or result.time_offset_s is None:
        return []
    sigma_s = math.inf if result.time_offset_sigma_s is None else result.time_offset_sigma_s
    parameter = ParameterResult(stated.time_offset_s, result.time_offset_s, sigma_s, True)
    return [_make_row(label, _TIME_OFFSET, parameter)]


def _make_row(label: str, key: str, parameter: ParameterResult) -> list[str]:
    display, stated, sigma = _get_display(key), parameter.stated, parameter.sigma
    return [
        label,
        display.label,
        "none" if stated is None else display.format_value(stated),
        display.format_value(parameter.value),
        display.format_value(sigma) if math.isfinite(sigma) else "unknown",
        _format_change(key, parameter),
    ]


def _get_display(key: str) -> _Display:
    return _DISPLAYS.get(key, _Display(str(key)))


def _format_change(key: str, parameter: ParameterResult) -> str:
    if not parameter.is_estimated:
        return "held"
    if (change := compute_change(parameter)) is None:
        return "estimated"
    text, percent = (
        _get_display(key).format_value(change, "+"),
        compute_change_percent(key, parameter),
    )
    return text if percent is None else f"{text} ({percent:+.2f}%)"
