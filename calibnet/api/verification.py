"""The functions that test an existing calibration."""

import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from calibnet.api.arguments import (
    Matchers,
    PathLike,
    list_rig_files,
    mark_as_guess,
    open_selected_sensors,
    prepare_output,
    resolve_matchers,
)
from calibnet.calibration.pipeline import (
    check_recording,
)
from calibnet.checks import Check, CheckSeries, RecordingCheck
from calibnet.errors import InputError
from calibnet.formats.rig_writing import format_rig
from calibnet.geometry.rig import Rig
from calibnet.monitoring.events import Event
from calibnet.monitoring.monitor import Monitor
from calibnet.monitoring.playback import Monitoring, monitor_recording
from calibnet.motion.ego_motion import require_motion_source
from calibnet.output.checks import serialize_check, serialize_series
from calibnet.output.exports.text import make_identifier
from calibnet.output.files import (
    format_json,
    refuse_result_directory,
    render_calibration_files,
    write_outputs,
)
from calibnet.output.tracking import open_run
from calibnet.progress import Progress, ignore_progress, track_progress
from calibnet.recordings.files import read_rig
from calibnet.recordings.recording import Recording
from calibnet.recordings.sources import list_recordings
from calibnet.settings import Settings
from calibnet.storage import write_files

type Series = list[Any] | tuple[Recording | PathLike, ...]
"""Of recordings, their paths, and directories of them."""

_PENDING_MESSAGE = "the run ended before this recording was checked"


@overload
def check(
    recording: Recording | PathLike,
    rig: Rig | PathLike | None = ...,
    out: PathLike | None = ...,
    settings: Settings = ...,
    progress: Progress = ...,
    *,
    matchers: Matchers | None = ...,
) -> Check: ...


@overload
def check(
    recording: Series,
    rig: Rig | PathLike | None = ...,
    out: PathLike | None = ...,
    settings: Settings = ...,
    progress: Progress = ...,
    *,
    matchers: Matchers | None = ...,
) -> CheckSeries: ...


def check(
    recording: Recording | PathLike | Series,
    rig: Rig | PathLike | None = None,
    out: PathLike | None = None,
    settings: Settings = Settings(),
    progress: Progress = ignore_progress,
    *,
    matchers: Matchers | None = None,
) -> Check | CheckSeries:
    """Whether the recording's calibration, or `rig`, is still right.

    A list, in which a directory stands for all its recordings, gives a check of each.
    """
    if isinstance(recording, list | tuple):
        return _check_series(recording, rig, out, settings, progress, matchers)
    opened = open_selected_sensors(recording, rig, settings)
    opened.rig.require_intrinsics("check")
    output_directory = prepare_output(out, None, list_rig_files([opened], rig))
    matchers, settings = resolve_matchers(matchers, settings)
    result = _check_opened(opened, matchers, settings, progress)
    if output_directory:
        _write_check(result, output_directory)
    return result


def _check_opened(
    recording: Recording, matchers: Matchers, settings: Settings, progress: Progress
) -> Check:
    """A LiDAR without a pose has nothing to check, and so is not calibrated."""
    recording.rig.require_intrinsics("check")
    rig = recording.rig.select_lidars(recording.rig.get_lidar_poses())
    result = check_recording(recording.with_rig(rig), matchers, settings, progress)
    return replace(result, name=recording.name, date=recording.date)


def _write_check(result: Check, directory: Path) -> None:
    files = {"check.json": format_json(serialize_check(result))}
    write_outputs(files | render_calibration_files(result.calibration), directory)


def _check_series(
    recordings: Series,
    rig: Rig | PathLike | None,
    out: PathLike | None,
    settings: Settings,
    progress: Progress,
    matchers: Matchers | None,
) -> CheckSeries:
    """Hold one recording at a time, and rewrite `check.json` after each."""
    sources = list_recordings(recordings)
    stated_rig = read_rig(rig) if isinstance(rig, PathLike) else rig
    directory_names = [
        f"{number:03d}-{make_identifier(Path(source.name).stem)}"
        for number, source in enumerate(sources, 1)
    ]
    if output_directory := prepare_output(out, None):
        refuse_result_directory(output_directory)
        for name in directory_names:
            prepare_output(output_directory / name, None, list_rig_files([], rig))
    matchers, settings = resolve_matchers(matchers, settings)

    checks = [RecordingCheck(name=source.name, error=_PENDING_MESSAGE) for source in sources]
    if output_directory:
        write_outputs({"check.json": _format_series(checks)}, output_directory)
    for index in track_progress(range(len(sources)), "Checking recordings", progress):
        try:
            opened = sources[index].open(stated_rig, settings.lidar, settings.cameras)
            checks[index] = replace(checks[index], date=opened.date)
            result = _check_opened(opened, matchers, settings, progress)
        except (InputError, OSError) as error:
            checks[index] = replace(checks[index], error=str(error))
        else:
            checks[index] = replace(
                checks[index], cameras=result.cameras, lidars=result.lidars, error=None
            )
            if output_directory:
                _write_check(result, output_directory / directory_names[index])
                checks[index] = replace(checks[index], directory=directory_names[index])
        if output_directory:
            write_files({output_directory / "check.json": _format_series(checks).encode()})
    return _sort_by_date(checks)


def _format_series(checks: list[RecordingCheck]) -> str:
    return format_json(serialize_series(_sort_by_date(checks)))


def _sort_by_date(checks: list[RecordingCheck]) -> CheckSeries:
    if all(item.date or item.error for item in checks):
        checks = sorted(checks, key=lambda item: item.date.timestamp() if item.date else math.inf)
    return CheckSeries(checks)


def monitor(
    recording: Recording | PathLike,
    rig: Rig | PathLike | None = None,
    out: PathLike | None = None,
    settings: Settings = Settings(),
    wandb: str | None = None,
    progress: Progress = ignore_progress,
    on_alarm: Callable[[Event], None] | None = None,
    *,
    matchers: Matchers | None = None,
) -> Monitoring:
    """Feed a recording to a `Monitor`. Each event is written as it happens."""
    opened = open_selected_sensors(recording, rig, settings)
    opened.rig.require_intrinsics("monitor")
    output_directory = prepare_output(out, wandb, list_rig_files([opened], rig))
    if output_directory:
        refuse_result_directory(output_directory)
    require_motion_source(opened, settings.motion)
    matchers, settings = resolve_matchers(matchers, settings)
    rig_monitor = Monitor(opened.rig, settings, opened.compensated, matchers=matchers)
    with ExitStack() as stack:
        event_log = run = None
        if output_directory:
            # If the run is interrupted, this file remains, and nothing has confirmed its poses.
            initial_files = {
                "monitor.jsonl": "",
                "rig.yaml": format_rig(mark_as_guess(opened.rig).with_lidar_guesses()),
            }
            event_log = stack.enter_context(
                write_outputs(initial_files, output_directory)[0].open("a", 1, "utf-8")
            )
        if output_directory and wandb:
            run = stack.enter_context(
                open_run(wandb, "monitoring", output_directory, settings.to_shareable_dict())
            )

        def report(event: Event) -> None:
            if event_log:
                row = vars(event) | {"camera_from_lidar": event.camera_from_lidar.tolist()}
                event_log.write(json.dumps(row) + "\n")
            if run:
                values = {
                    "m": event.moved_m,
                    "deg": event.moved_deg,
                    "alarm": event.kind == "moved",
                }
                run.log(
                    {f"{event.camera}/moved_{k}": float(v) for k, v in values.items()}, event.frame
                )
            if on_alarm and event.kind != "steady":
                on_alarm(event)

        result = monitor_recording(rig_monitor, opened, progress, report)
    if output_directory:
        text = format_rig(result.rig.with_lidar_guesses())
        write_files({output_directory / "rig.yaml": text.encode()})
    return result
