"""The output directory: `rig.yaml`, `result.json` and `report.html`."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import torch

from calibnet.errors import InputError
from calibnet.formats.rig_writing import format_rig, serialize_lens
from calibnet.formats.xyz_rpy import convert_to_body_pose, serialize_xyz_rpy
from calibnet.geometry.rig import PoseVerdict, Rig
from calibnet.output.report import render_report
from calibnet.output.sensor_model import compute_change, compute_change_percent
from calibnet.results import (
    PROMISE_DEG,
    PROMISE_M,
    PROMISE_PROJECTION_DEG,
    PROMISE_RANGES_M,
    Calibration,
    ParameterResult,
    RecordingResult,
)
from calibnet.storage import write_files

RESULT_VERSION = 1
_RIG_COMPANIONS = ("check.json", "monitor.jsonl")
"""Files that describe the `rig.yaml` beside them."""
_POSE_TOLERANCE = 1e-6


def validate_output_directory(output_directory: Path, input_paths: Iterable[Path] = ()) -> None:
    """Raise before the work if its results could not be written, or would replace an input."""
    for path in input_paths:
        output_path = output_directory / path.name
        if path.is_file() and output_path.is_file() and output_path.samefile(path):
            raise InputError(f"the results would replace the input {path}; choose another --out")
    ancestors = output_directory, *output_directory.absolute().parents
    existing_ancestor = next(path for path in ancestors if os.path.exists(path))
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        raise InputError(f"cannot write to {output_directory}; give a writable folder with --out")


def refuse_result_directory(output_directory: Path) -> None:
    """Guard a calibration against a command that writes a `rig.yaml` without calibrating."""
    if (output_directory / "result.json").exists():
        raise InputError(
            f"{output_directory} holds a calibration, whose rig.yaml this would replace; "
            "choose another --out"
        )


def render_calibration_files(calibration: Calibration) -> dict[str, str]:
    return {
        "rig.yaml": format_rig(calibration.rig),
        "result.json": format_json(serialize_result(calibration)),
        "report.html": render_report(calibration),
    }


def format_json(document: Mapping[str, Any]) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def write_outputs(contents: Mapping[str, str | bytes], output_directory: Path) -> list[Path]:
    """Write files by name. Existing ones that differ are kept in `previous-N/`."""
    new_files = {
        output_directory / name: content.encode() if isinstance(content, str) else content
        for name, content in contents.items()
    }
    companions = [output_directory / name for name in _RIG_COMPANIONS if "rig.yaml" in contents]
    old_files = {path: path.read_bytes() for path in [*new_files, *companions] if path.is_file()}
    backups = {}
    if old_files != new_files:
        candidates = (output_directory / f"previous-{number}" for number in count(1))
        backup_directory = next(path for path in candidates if not path.exists())
        for path, content in old_files.items():
            backups[backup_directory / path.relative_to(output_directory)] = content
    write_files(backups | new_files)
    for stale_path in old_files.keys() - new_files.keys():
        stale_path.unlink()
    return list(new_files)


def add_stored_verdicts(rig: Rig, result_path: Path) -> Rig:
    """Give cameras without a verdict that of `result.json`, if there is one.

    A pose other than the one in that file is a guess.
    """
    names = [
        name for name, camera in rig.cameras.items() if camera.calibrated and not camera.verdict
    ]
    if not (names and result_path.is_file()):
        return rig
    verdicts: dict[str, PoseVerdict] = dict.fromkeys(names, "guess")
    try:
        entries = json.loads(result_path.read_bytes())["cameras"]
        for name in rig.get_poses().keys() & names & entries.keys():
            pose = rig.get_poses()[name]
            stored_pose = pose.new_tensor(entries[name].get("camera_from_lidar") or pose.tolist())
            if torch.allclose(pose, stored_pose, atol=_POSE_TOLERANCE):
                verdicts[name] = "good" if entries[name]["verdict"] == "good" else "weak"
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{result_path} is damaged, so the verdicts are unknown; remove it"
        ) from error
    return rig.with_verdicts(verdicts)


def serialize_result(calibration: Calibration) -> dict[str, Any]:
    cameras = {}
    for name, result in calibration.cameras.items():
        camera = calibration.rig.cameras[name]
        pose = camera.camera_from_lidar
        moved_m, moved_deg = calibration.moved(name) or (None, None)
        cameras[name] = asdict(result) | {
            "sigma_m": result.sigma_m or [None] * 3,
            "sigma_deg": result.sigma_deg or [None] * 3,
            "moved_m": moved_m,
            "moved_deg": moved_deg,
            "camera_from_lidar": None if pose is None else pose.tolist(),
            **serialize_xyz_rpy(None if pose is None else convert_to_body_pose(pose)),
            "lens": serialize_lens(camera.lens) if camera.has_intrinsics else None,
            "replaced_lens": camera.replaced_lens and serialize_lens(camera.replaced_lens),
            "readout_time_s": camera.readout_time_s,
            "parameters": {k: _serialize_parameter(k, p) for k, p in result.parameters.items()},
            "projection_sigma_deg": _drop_infinite(result.projection_sigma_deg),
        }
    pairs = [
        vars(p) | {"second_from_first": p.second_from_first.tolist()} for p in calibration.pairs
    ]
    return {
        "version": RESULT_VERSION,
        "trusted": calibration.trusted,
        "promise": {
            "projection_deg": PROMISE_PROJECTION_DEG,
            "ranges_m": PROMISE_RANGES_M,
            "translation_m": PROMISE_M,
            "rotation_deg": PROMISE_DEG,
        },
        "cameras": cameras,
        "lidars": {name: _serialize_lidar(calibration, name) for name in calibration.lidars},
        "recordings": list(map(_serialize_recording, calibration.recordings)),
        "pairs": pairs,
        "motion": calibration.motion and asdict(calibration.motion),
        "skipped": len(calibration.skipped),
        "settings": calibration.settings.to_shareable_dict(),
    }


def _serialize_lidar(calibration: Calibration, name: str) -> dict[str, Any]:
    result, pose = calibration.lidars[name], calibration.rig.get_lidar_poses().get(name)
    moved_m, moved_deg = calibration.measure_lidar_move(name) or (None, None)
    return asdict(result) | {
        "sigma_m": list(map(_drop_infinite, result.sigma_m or [math.inf] * 3)),
        "sigma_deg": list(map(_drop_infinite, result.sigma_deg or [math.inf] * 3)),
        "time_offset_sigma_s": _drop_infinite(result.time_offset_sigma_s),
        "moved_m": moved_m,
        "moved_deg": moved_deg,
        "reference_from_lidar": None if pose is None else pose.tolist(),
        **serialize_xyz_rpy(pose),
    }


def _serialize_recording(recording: RecordingResult) -> dict[str, Any]:
    def serialize_gaps(gaps: Mapping[str, tuple[float, float]]) -> dict[str, Any]:
        return {name: {"gap_m": gap[0], "gap_deg": gap[1]} for name, gap in gaps.items()}

    return {
        "name": recording.name,
        "date": recording.date and recording.date.isoformat(),
        "is_consistent": recording.is_consistent,
        "reasons": recording.reasons,
        "cameras": serialize_gaps(recording.camera_gaps),
        "lidars": serialize_gaps(recording.lidar_gaps),
    }


def _serialize_parameter(key: str, parameter: ParameterResult) -> dict[str, Any]:
    return asdict(parameter) | {
        "sigma": _drop_infinite(parameter.sigma),
        "change": compute_change(parameter),
        "change_percent": compute_change_percent(key, parameter),
    }


def _drop_infinite(sigma: float | None) -> float | None:
    """JSON has no infinity."""
    return sigma if sigma is not None and math.isfinite(sigma) else None
