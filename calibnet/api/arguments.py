"""Turning the public functions' arguments into inputs, and their results into files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from calibnet.errors import InputError
from calibnet.geometry.rig import Rig
from calibnet.matching.protocol import BatchMatcher, Matcher
from calibnet.matching.weights import load_matchers
from calibnet.output.files import (
    add_stored_verdicts,
    render_calibration_files,
    validate_output_directory,
    write_outputs,
)
from calibnet.output.tracking import log_calibration, validate_project
from calibnet.recordings import open_recording
from calibnet.recordings.camera_names import select_camera_names
from calibnet.recordings.files import read_rig
from calibnet.recordings.recording import Recording
from calibnet.recordings.splits import RecordingPart, expand_recordings
from calibnet.results import Calibration
from calibnet.settings import Settings

PathLike = Path | str
Recordings = Recording | PathLike | Sequence[Recording | PathLike]
Matchers = Sequence[Matcher | BatchMatcher]


def read_calibrated_rig(path: PathLike, cameras: Sequence[str] = ()) -> Rig:
    """Read a result's directory or a rig file, with every verdict that is known of it."""
    rig_path = Path(path, "rig.yaml") if Path(path).is_dir() else Path(path)
    rig = read_rig(rig_path)
    if rig_path.name == "rig.yaml":
        rig = add_stored_verdicts(rig, rig_path.with_name("result.json"))
    return rig.select_cameras(select_camera_names(rig, cameras))


def resolve_matchers(matchers: Matchers | None, settings: Settings) -> tuple[Matchers, Settings]:
    """Return the matchers to use, and settings whose `weights` name them in the results."""
    if matchers is None:
        return load_matchers(settings), settings
    if settings.weights or settings.matcher:
        raise InputError("give either matchers or settings.weights and settings.matcher, not both")
    return matchers, replace(settings, weights=tuple(type(item).__name__ for item in matchers))


def mark_as_guess(rig: Rig) -> Rig:
    names = [name for name, camera in rig.cameras.items() if camera.calibrated]
    return rig.with_verdicts(dict.fromkeys(names, "guess"))


def open_selected_sensors(
    source: Recording | PathLike, rig: Rig | PathLike | None, settings: Settings
) -> Recording:
    return open_recording(source, rig, settings.lidar, settings.cameras)


def open_recordings(
    sources: Recordings, rig: Rig | PathLike | None, settings: Settings
) -> dict[str, Recording]:
    """Open recordings, globs and splits. Each is listed once, under a unique name."""
    items: list[Recording | RecordingPart] = []
    for source in [sources] if isinstance(sources, Recording | PathLike) else sources:
        items += [source] if isinstance(source, Recording) else expand_recordings(source)
    if not items:
        raise InputError("give one recording or more")
    unique_items = {id(i) if isinstance(i, Recording) else i.resolve(): i for i in items}
    recordings: dict[str, Recording] = {}
    for item in unique_items.values():
        if isinstance(item, Recording):
            label, opened = (
                Path(item.name).resolve().name,
                open_selected_sensors(item, rig, settings),
            )
        else:
            label = item.label
            cameras = settings.cameras or item.cameras
            opened = replace(item, cameras=cameras).open(rig, settings.lidar)
        is_taken = label in recordings
        recordings[f"{label} (recording {len(recordings) + 1})" if is_taken else label] = opened
    return recordings


def validate_intrinsics(rig: Rig, settings: Settings) -> None:
    """Refuse a camera without intrinsics unless these settings estimate them."""
    if settings.procedure == "paper":
        rig.require_intrinsics("--procedure paper")
    if settings.intrinsics == "fixed":
        rig.require_intrinsics("--intrinsics fixed")


def list_rig_files(recordings: Sequence[Recording], rig: Rig | PathLike | None) -> list[Path]:
    paths = [Path(recording.name, "rig.yaml") for recording in recordings]
    if isinstance(rig, PathLike) and Path(rig).name == "rig.yaml":
        paths.append(Path(rig))
    return paths


def prepare_output(
    out: PathLike | None, wandb: str | None, inputs: Sequence[Path] = ()
) -> Path | None:
    if out is None:
        if wandb:
            raise InputError("logging to W&B needs a directory for its files; give `out`")
        return None
    validate_output_directory(Path(out), inputs)
    if wandb:
        validate_project(wandb)
    return Path(out)


def write_calibration(
    result: Calibration, output_directory: Path | None, wandb: str | None
) -> Calibration:
    if output_directory:
        files = write_outputs(render_calibration_files(result), output_directory)
        if wandb:
            log_calibration(wandb, output_directory, result, files)
    return result
