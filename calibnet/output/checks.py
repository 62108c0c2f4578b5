"""The results of `check` as JSON and as a table."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from calibnet.checks import CheckSeries, RecordingCheck, SensorCheck
from calibnet.output.tables import Table, format_date, format_error_cell, label_lidar

CHECK_VERSION = 1


def serialize_check(check: RecordingCheck) -> dict[str, Any]:
    return {"version": CHECK_VERSION} | _serialize_recording(check)


def serialize_series(series: CheckSeries) -> dict[str, Any]:
    return {
        "version": CHECK_VERSION,
        "passed": series.passed,
        "recordings": list(map(_serialize_recording, series.recordings)),
    }


def build_series_table(series: CheckSeries) -> Table:
    """Return a row for each sensor of each recording, so that any number of them fits."""
    rows = []
    for check in series.recordings:
        sensors = list_sensor_checks(check)
        cells = [[name, sensor.status, _format_gap(sensor)] for name, sensor in sensors]
        for row in cells or [["", "unreadable", ""]]:
            rows.append([check.name, format_date(check.date), *row])
    return Table("Checks", ["recording", "date (UTC)", "sensor", "status", "drift (cm / °)"], rows)


def list_sensor_checks(check: RecordingCheck) -> list[tuple[str, SensorCheck]]:
    lidars = [(label_lidar(name), lidar) for name, lidar in check.lidars.items()]
    return [*check.cameras.items(), *lidars]


def _format_gap(sensor: SensorCheck) -> str:
    if sensor.gap_m is None or sensor.gap_deg is None:
        return ""
    return format_error_cell(sensor.gap_m, sensor.gap_deg)


def _serialize_recording(check: RecordingCheck) -> dict[str, Any]:
    def serialize_sensors(sensors: Mapping[str, SensorCheck]) -> dict[str, Any]:
        return {name: asdict(sensor) for name, sensor in sensors.items()}

    return {
        "name": check.name,
        "date": check.date and check.date.isoformat(),
        "passed": check.passed,
        "error": check.error,
        "directory": check.directory,
        "cameras": serialize_sensors(check.cameras),
        "lidars": serialize_sensors(check.lidars),
    }
