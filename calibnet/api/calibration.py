"""The functions that calibrate a rig."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from calibnet.api.arguments import (
    Matchers,
    PathLike,
    list_rig_files,
    prepare_output,
    resolve_matchers,
    validate_intrinsics,
    write_calibration,
)
from calibnet.calibration.pipeline import (
    calibrate_vehicle,
    refine_matches,
)
from calibnet.errors import InputError
from calibnet.geometry import poses
from calibnet.geometry.rig import Rig
from calibnet.matching.registry import find_device
from calibnet.progress import Progress, ignore_progress
from calibnet.recordings.files import read_rig
from calibnet.recordings.joining import validate_recording_count
from calibnet.recordings.matches_file import read_matches
from calibnet.recordings.recording import Recording
from calibnet.recordings.sources import list_recordings
from calibnet.results import Calibration
from calibnet.settings import Settings


def calibrate(
    recording: Recording | PathLike | Sequence[Recording | PathLike],
    rig: Rig | PathLike | None = None,
    out: PathLike | None = None,
    settings: Settings = Settings(),
    wandb: str | None = None,
    progress: Progress = ignore_progress,
    *,
    matchers: Matchers | None = None,
) -> Calibration:
    """Calibrate every sensor of a rig, from a recording, a list of them, or a directory of them.

    `rig` replaces the recording's own first guess, and `wandb` names a W&B project to log to.
    `matchers`, from coarse to fine, replace `settings.weights`.
    """
    recordings = _open_recordings(recording, rig, settings)
    for opened in recordings:
        validate_intrinsics(opened.rig, settings)
    output_directory = prepare_output(out, wandb, list_rig_files(recordings, rig))
    matchers, settings = resolve_matchers(matchers, settings)
    result = calibrate_vehicle(recordings, matchers, settings, progress)
    return write_calibration(result, output_directory, wandb)


def _open_recordings(
    items: Recording | PathLike | Sequence[Recording | PathLike],
    rig: Rig | PathLike | None,
    settings: Settings,
) -> list[Recording]:
    sources = list_recordings([items] if isinstance(items, Recording | PathLike) else items)
    validate_recording_count(len(sources))
    stated_rig, recordings = read_rig(rig) if isinstance(rig, PathLike) else rig, []
    for source in sources:
        try:
            recordings.append(source.open(stated_rig, settings.lidar, settings.cameras))
        except InputError as error:
            if len(sources) == 1 or source.name in str(error):
                raise
            raise type(error)(f"{source.name}: {error}") from error
    return recordings


def refine(
    matches: PathLike,
    rig: Rig | PathLike,
    out: PathLike | None = None,
    settings: Settings = Settings(),
    wandb: str | None = None,
) -> Calibration:
    """Stage 2 alone, on the matches in an `.npz` file, with `rig` as the first estimate."""
    output_directory, device = (
        prepare_output(out, wandb, list_rig_files([], rig)),
        find_device(settings.device),
    )
    initial_rig = rig if isinstance(rig, Rig) else read_rig(rig)
    initial_rig.require_intrinsics("refine")
    matches_by_camera = read_matches(Path(matches), initial_rig)
    matches_by_camera = {name: part.to(device) for name, part in matches_by_camera.items()}
    result = refine_matches(matches_by_camera, initial_rig, settings)
    return write_calibration(result, output_directory, wandb)


@dataclass(frozen=True)
class Demo:
    calibration: Calibration
    before: dict[str, tuple[float, float]]
    after: dict[str, tuple[float, float]]
    """Each camera's distance from the truth, in metres and degrees."""


def demo(
    out: PathLike | None = None,
    settings: Settings = Settings(),
    progress: Progress = ignore_progress,
) -> Demo:
    """Calibrate a simulated three-camera rig from a wrong guess. The seed picks the street."""
    from calibnet.simulation.demo import simulate_demo_recording

    recording, truth = simulate_demo_recording(settings.seed)
    result = calibrate(recording, out=out, settings=settings, progress=progress)

    def measure_errors(rig: Rig) -> dict[str, tuple[float, float]]:
        true_poses = truth.require_poses()
        return {
            name: poses.measure_distance(pose, true_poses[name])
            for name, pose in rig.require_poses().items()
        }

    return Demo(result, measure_errors(result.guess), measure_errors(result.rig))
