"""The inputs of a camera's result that the data could not test."""

from collections.abc import Iterator

from calibnet.validation.parameter_reports import list_parameter_assumptions
from calibnet.validation.verdicts import VerdictInputs

_MAX_TESTED_OFFSET_SIGMA_S = 0.01


def list_assumptions(inputs: VerdictInputs) -> Iterator[str]:
    yield from list_parameter_assumptions(inputs.evidence, inputs.camera)
    stated_offset_ms = 1000 * (inputs.camera.time_offset_s or 0.0)
    if not inputs.is_motion_known:
        yield "the rig was stationary for each frame, or its scans are compensated for motion"
    elif inputs.data_offset_sigma_s > _MAX_TESTED_OFFSET_SIGMA_S:
        if inputs.camera.time_offset_sigma_s is None and inputs.shares_clock:
            yield "the camera shares its time offset with the other cameras"
        else:
            yield f"the camera's time offset is {stated_offset_ms:.1f} ms"
