"""`report.html`: one file that needs no network, with its script and styles inlined."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import jinja2

from calibnet.output import tables
from calibnet.output.overlay import draw_background
from calibnet.output.report.frames import encode_frames, encode_image
from calibnet.output.report.page_data import build_page_data
from calibnet.output.sensor_model import PROMISE_TEXT, build_parameter_table, describe_lens_change
from calibnet.results import Calibration, Residuals

_SCRIPT_NAMES = ("geometry.js", "canvas.js", "overlay.js", "scene.js", "main.js")
_CELLS_PER_PIXEL = 0.5
"""A mean residual of one pixel is drawn as this fraction of a grid cell."""
_MAX_BACKGROUND_BYTES = 20_000


def render_report(calibration: Calibration) -> str:
    frames = encode_frames(calibration)
    script = '"use strict";\n' + "".join(map(_read_resource, _SCRIPT_NAMES))
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return templates.from_string(_read_resource("report.html.j2")).render(
        calibration=calibration,
        sensors=_list_sensors(calibration),
        image_urls=[
            frame.image_url for camera_frames in frames.values() for frame in camera_frames
        ],
        data=build_page_data(calibration, frames),
        motion=tables.describe_motion(calibration),
        promise=PROMISE_TEXT,
        pose_table=tables.build_pose_table(calibration),
        recording_table=tables.build_recording_table(calibration),
        parameter_table=build_parameter_table(calibration),
        style=_read_resource("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read_resource(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _list_sensors(calibration: Calibration) -> list[dict[str, Any]]:
    """Return the template's fields for each camera, and then for each further LiDAR."""
    sensors: list[dict[str, Any]] = []
    for name, camera in calibration.cameras.items():
        preview, residuals = calibration.previews.get(name), calibration.residuals.get(name)
        sensors.append(
            {
                "label": name,
                "is_camera": True,
                "result": camera,
                "moved": calibration.moved(name),
                "pose": calibration.rig.get_poses().get(name),
                "lens_change": describe_lens_change(calibration, name),
                "background": preview
                and encode_image(draw_background(preview), _MAX_BACKGROUND_BYTES),
                "residuals": residuals and _build_residual_grid(residuals),
            }
        )
    for name, lidar in calibration.lidars.items():
        sensors.append(
            {
                "label": tables.label_lidar(name),
                "is_camera": False,
                "result": lidar,
                "moved": calibration.measure_lidar_move(name),
                "pose": calibration.rig.get_lidar_poses().get(name),
                "lens_change": None,
            }
        )
    return sensors


def _build_residual_grid(residuals: Residuals) -> dict[str, Any]:
    """Return the grid's size, and each cell's column, row, inlier ratio and arrow."""
    arrows = (_CELLS_PER_PIXEL * residuals.mean_px.nan_to_num()).clamp(-1, 1).tolist()
    ratios = residuals.agreement.tolist()
    cells = [
        (column, row, ratios[row][column], *arrows[row][column])
        for row, column in residuals.agreement.isfinite().nonzero().tolist()
    ]
    return {"width": len(ratios[0]), "height": len(ratios), "cells": cells}
