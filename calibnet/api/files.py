"""The functions that describe a recording and convert a result."""

from pathlib import Path

from calibnet.api.arguments import (
    PathLike,
    prepare_output,
    read_calibrated_rig,
)
from calibnet.errors import InputError
from calibnet.geometry.rig import Rig
from calibnet.output.files import (
    refuse_result_directory,
    write_outputs,
)
from calibnet.recordings.inspection import Inspection, inspect_path
from calibnet.settings import Settings


def inspect(
    recording: PathLike,
    rig: PathLike | None = None,
    out: PathLike | None = None,
    settings: Settings = Settings(),
) -> Inspection:
    """A recording's sensors, what it lacks, and a starter `rig.yaml`."""
    path, given_path = Path(recording), Path(rig) if rig else None
    output_directory = prepare_output(
        out, None, [path, path / "rig.yaml", *filter(None, [given_path])]
    )
    if output_directory:
        refuse_result_directory(output_directory)
    result = inspect_path(path, given_path, settings.lidar, settings.cameras)
    if output_directory and result.starter:
        write_outputs({"rig.yaml": result.starter}, output_directory)
    return result


def export(
    rig: Rig | PathLike, format: str, out: PathLike | None = None, *, skip_failed: bool = False
) -> dict[str, str]:
    """A calibration in another tool's format: the text of each file, by its name.

    `rig` may also be the directory of a result. A failed LiDAR is left out, and a failed camera is
    refused unless `skip_failed` is set.
    """
    from calibnet.output.exports import EXPORTS, select_exported_cameras

    if format not in EXPORTS:
        raise InputError(f"there is no format {format}; choose from {', '.join(EXPORTS)}")
    rig = rig if isinstance(rig, Rig) else read_calibrated_rig(rig)
    if rig.is_urdf_only:
        raise InputError("a URDF is only a first guess; export the result of `calibnet calibrate`")
    files = EXPORTS[format](select_exported_cameras(rig, skip_failed))
    if output_directory := prepare_output(out, None):
        write_outputs(files, output_directory)
    return files
