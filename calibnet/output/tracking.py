"""Logging to Weights & Biases. Nothing here runs unless the user names a project."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibnet.errors import InputError
from calibnet.output.overlay import draw_before_and_after
from calibnet.output.sensor_model import build_parameter_table, compute_change_percent
from calibnet.output.tables import Table, build_calibration_table, build_recording_table
from calibnet.results import Calibration, CameraResult


def log_calibration(
    project: str, output_directory: Path, calibration: Calibration, files: Sequence[Path]
) -> None:
    metrics = {"trusted": float(calibration.trusted)}
    images: dict[str, NDArray[np.uint8]] = {}
    for name, result in calibration.cameras.items():
        values = _list_camera_metrics(result)
        values |= zip(("moved_m", "moved_deg"), calibration.moved(name) or (), strict=False)
        metrics |= {f"{name}/{key}": value for key, value in values.items()}
        overlays = draw_before_and_after(calibration, name)
        images |= {f"{name}/{title}": image for title, image in overlays.items()}
    if calibration.motion and calibration.motion.time_offset_s is not None:
        metrics["shared_time_offset_s"] = calibration.motion.time_offset_s
    config = calibration.settings.to_shareable_dict()
    assumptions = [
        [name, text] for name, c in calibration.cameras.items() for text in c.assumptions
    ]
    tables = {
        "calibration": build_calibration_table(calibration),
        "sensor_model": build_parameter_table(calibration),
        "assumptions": Table("Assumptions", ["camera", "not tested"], assumptions),
    }
    if calibration.recordings:
        tables["recordings"] = build_recording_table(calibration)
    log_run(project, "calibration", output_directory, config, metrics, tables, images, files)


def _list_camera_metrics(result: CameraResult) -> dict[str, float]:
    values = {
        "agreement": result.agreement,
        "time_offset_s": result.time_offset_s,
        "projection_sigma_deg": result.projection_sigma_deg,
    }
    for key, parameter in result.parameters.items():
        values[str(key)] = parameter.value
        values[f"{key}/change_percent"] = compute_change_percent(key, parameter)
    return {key: value for key, value in values.items() if value is not None}


def validate_project(project: str) -> None:
    """Raise now if W&B would refuse the project's name or the environment after the work."""
    try:
        settings = make_run_settings()
        settings.project = project
    except Exception as error:  # W&B raises its own errors and pydantic's
        cause = textwrap.shorten(str(error), 160)
        raise InputError(
            f"cannot log with --wandb {project} ({cause}); give only the project's name, "
            "and a team as WANDB_ENTITY"
        ) from error


def make_run_settings() -> Any:
    """Return settings for a run that never prompts, and stays offline without a login."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    mode = wandb.setup().settings.mode
    if mode == "online" and not wandb.login(prompt=False, verify=False):
        mode = "offline"
    return wandb.Settings(mode=mode, console="off", quiet=True, x_disable_stats=True)


def open_run(project: str, job_type: str, output_directory: Path, config: Mapping[str, Any]) -> Any:
    """Start a run. Without a login it is saved offline, under `output_directory`."""
    settings = make_run_settings()
    import wandb

    return wandb.init(
        project=project,
        job_type=job_type,
        dir=output_directory.absolute(),
        config=dict(config),
        settings=settings,
        reinit="create_new",
    )


def log_run(
    project: str,
    job_type: str,
    output_directory: Path,
    config: Mapping[str, Any],
    metrics: Mapping[str, float],
    tables: Mapping[str, Table],
    images: Mapping[str, NDArray[np.uint8]],
    files: Sequence[Path],
) -> None:
    """Log one run, with `files` as an artifact."""
    with open_run(project, job_type, output_directory, config) as run:
        import wandb

        row: dict[str, Any] = dict(metrics)
        for name, table in tables.items():
            row[f"tables/{name}"] = wandb.Table(list(table.header), [list(r) for r in table.rows])
        if images:
            row["overlays"] = [
                wandb.Image(i, caption=name, file_type="jpg") for name, i in images.items()
            ]
        run.log(row)
        artifact = wandb.Artifact(job_type, type=job_type)
        for path in files:
            artifact.add_file(str(path))
        run.log_artifact(artifact)
