"""What a check of an existing calibration returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from calibnet.results import Calibration


@dataclass(frozen=True)
class SensorCheck:
    status: Literal["right", "wrong", "unknown"]
    reason: str
    gap_m: float | None = None
    gap_deg: float | None = None
    """Between the existing calibration and the new one."""
    drift_xyz_m: Sequence[float] | None = None
    drift_rpy_deg: Sequence[float] | None = None
    """The new pose in the existing one's body frame: x forward, y left and z up."""


@dataclass(frozen=True, kw_only=True)
class RecordingCheck:
    name: str = ""
    date: datetime | None = None
    cameras: Mapping[str, SensorCheck] = field(default_factory=dict)
    lidars: Mapping[str, SensorCheck] = field(default_factory=dict)
    error: str | None = None
    """In a series: why the recording was not checked."""
    directory: str | None = None
    """In a series: the subdirectory of `out` that holds its new calibration."""

    @property
    def passed(self) -> bool:
        sensors = [*self.cameras.values(), *self.lidars.values()]
        return self.error is None and all(sensor.status == "right" for sensor in sensors)


@dataclass(frozen=True, kw_only=True)
class Check(RecordingCheck):
    calibration: Calibration
    """The new one, whose rig keeps the existing one's `fixed`, `position_m` and `pairs`."""


@dataclass(frozen=True)
class CheckSeries:
    recordings: Sequence[RecordingCheck]
    """By date if all that were read have one, and else in the order given."""

    @property
    def passed(self) -> bool:
        return all(recording.passed for recording in self.recordings)
