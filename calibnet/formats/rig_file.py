"""Parsing the text of `rig.yaml`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from calibnet.errors import RigError
from calibnet.formats.camera_info import CameraInfo, are_lenses_equivalent, drop_identity
from calibnet.formats.checks import (
    MAX_IMAGE_SIDE_PX,
    build_lens,
    build_placeholder_lens,
    build_pose,
    validate_readout_time,
)
from calibnet.formats.entries import (
    Columns,
    Degrees,
    Entry,
    Four,
    Matrix,
    Metres,
    Sigma,
    build_matrix,
)
from calibnet.formats.lidar_entries import (
    MAX_LIDARS,
    LidarEntry,
    build_lidar,
    validate_scan_format,
)
from calibnet.formats.rig_writing import VERSION, compute_verdict_checksum
from calibnet.formats.tf import list_ancestors
from calibnet.formats.xyz_rpy import (
    PoseEntry,
    convert_to_body_pose,
    convert_to_extrinsic,
    read_pose_entry,
)
from calibnet.formats.yaml_text import load_yaml, validate_document
from calibnet.geometry.lenses import Lens
from calibnet.geometry.rig import (
    Camera,
    KnownPair,
    LensOption,
    Link,
    PoseVerdict,
    Rig,
    SweepStamp,
)
from calibnet.geometry.sensor_window import SensorWindow

MAX_CAMERAS = 64
_SYMBOLS = {"intrinsics": ["fx", "fy", "cx", "cy"], "distortion": ["k1", "k2", "p1", "p2"]}
"""What the drafts of earlier releases have in place of numbers."""

_Pixels = Annotated[int, Field(ge=0, le=MAX_IMAGE_SIDE_PX)]
_Binning = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE_PX)]

IntrinsicsLoader = Callable[[str, str], Mapping[str, Any]]
"""Given an `intrinsics_file` and a camera's name in it, returns the keys of that lens."""


class _LensEntry(Entry):
    model: Literal["pinhole", "fisheye", "mei"] | None = None
    width: int | None = None
    height: int | None = None
    intrinsics: Four | None = None
    distortion: list[float] | None = None


class _WindowEntry(Entry):
    sensor_size: tuple[_Pixels, _Pixels]
    region: tuple[_Pixels, _Pixels, _Pixels, _Pixels] | None = None
    binning: tuple[_Binning, _Binning] = (1, 1)


class _CameraEntry(_LensEntry, PoseEntry):
    replaced_lens: _LensEntry | None = None
    intrinsics_file: str | None = None
    intrinsics_camera: str | None = None
    cropped: bool = False
    sensor_window: _WindowEntry | None = None
    rectified: bool | None = None
    time_offset_s: float | None = None
    time_offset_sigma_s: Sigma | None = None
    readout_time_s: float | None = None
    calibrated: bool = True
    verdict: PoseVerdict | None = None
    verdict_checksum: str | None = None
    camera_from_lidar: Matrix | None = None
    fixed: bool = False
    position_m: tuple[Metres, Metres, Metres] | None = None
    position_sigma_m: Sigma | None = None
    topic: str | None = None
    frame_id: str | None = None
    camera_from_frame: Matrix | None = None


class _PairEntry(Entry):
    first: str
    second: str
    second_from_first: Matrix | Literal["guess"]
    sigma_m: Sigma
    sigma_deg: Sigma


class _LinkEntry(Entry):
    parent: str
    parent_from_child: Matrix | Literal["moving"]


class _RigEntry(Entry):
    version: int = VERSION
    cameras: Annotated[dict[str, _CameraEntry], Field(min_length=1, max_length=MAX_CAMERAS)]
    urdf: str | None = None
    pairs: Annotated[list[_PairEntry], Field(max_length=4 * MAX_CAMERAS)] | None = None
    lidar_topic: str | None = None
    lidar_frame_id: str | None = None
    lidar_columns: Columns | None = None
    lidar_stamp: SweepStamp | None = None
    lidar_start_deg: Degrees | None = None
    lidars: Annotated[dict[str, LidarEntry | None], Field(max_length=MAX_LIDARS)] | None = None
    tf: Annotated[dict[str, _LinkEntry], Field(max_length=16 * MAX_CAMERAS)] | None = None


def parse_rig(text: str) -> Rig:
    return build_rig(load_yaml(text))


def build_rig(
    document: Any,
    load_intrinsics: IntrinsicsLoader | None = None,
    load_urdf: Callable[[str], Mapping[str, Link]] | None = None,
) -> Rig:
    _refuse_symbols(document)
    entry = validate_document(document, _RigEntry)
    if entry.version != VERSION:
        raise RigError(f"version {entry.version} is unknown; this release reads version {VERSION}")
    if entry.urdf and load_urdf is None:
        raise RigError(f"{entry.urdf} was not read; open the rig with `read_rig`")
    cameras = {}
    for name, camera_entry in entry.cameras.items():
        try:
            if camera_entry.intrinsics_file is None or load_intrinsics is None:
                cameras[name] = _build_camera(camera_entry)
            else:
                name_in_file = camera_entry.intrinsics_camera or name
                lens_fields = load_intrinsics(camera_entry.intrinsics_file, name_in_file)
                cameras[name] = _build_camera_from_file(camera_entry, lens_fields)
        except RigError as error:
            raise RigError(f"camera {name}: {error}") from error
    tree = {child: _build_link(link) for child, link in (entry.tf or {}).items()}
    for frame in tree:
        list_ancestors(tree, frame)  # raises for a loop
    validate_scan_format(entry.lidar_columns, entry.lidar_stamp, entry.lidar_start_deg, "lidar_")
    lidars = {}
    for name, lidar_entry in (entry.lidars or {}).items():
        try:
            lidars[name] = build_lidar(lidar_entry or LidarEntry())
        except RigError as error:
            raise RigError(f"LiDAR {name}: {error}") from error
    return Rig(
        cameras,
        pairs=tuple(_build_pair(pair, Rig(cameras)) for pair in entry.pairs or ()),
        tf=tree,
        lidars=lidars,
        urdf=load_urdf(entry.urdf) if entry.urdf and load_urdf else {},
        **{key: value for key, value in entry if key.startswith("lidar_")},
    )


def _refuse_symbols(document: Any) -> None:
    cameras = document.get("cameras") if isinstance(document, dict) else None
    for name, fields in cameras.items() if isinstance(cameras, dict) else ():
        for key, symbols in _SYMBOLS.items():
            if isinstance(fields, dict) and fields.get(key) == symbols:
                raise RigError(
                    f"camera {name}: replace {', '.join(symbols)} in `{key}:` with their values, "
                    "or remove the key to have them estimated"
                )


def _build_link(entry: _LinkEntry) -> Link:
    if isinstance(entry.parent_from_child, str):
        return Link(entry.parent, None)
    return Link(entry.parent, build_matrix(entry.parent_from_child))


def _build_camera_from_file(entry: _CameraEntry, lens_fields: Mapping[str, Any]) -> Camera:
    """Merge the entry with its intrinsics file. The entry may add to that, but not differ."""
    lens_fields = dict(lens_fields)
    projection = tuple(lens_fields.pop("projection", ()))
    rectification = tuple(lens_fields.pop("rectification", ()))
    from_file = validate_document(lens_fields, _CameraEntry).model_dump(exclude_defaults=True)
    for key, value in from_file.items():
        if key != "topic" and getattr(entry, key) not in (None, value):
            raise RigError(f"its {key} is {value} in {entry.intrinsics_file}; give it only once")
    if entry.model is None and "model" not in from_file:
        raise RigError(
            f"{entry.intrinsics_file} has four distortion coefficients and no model; "
            "add `model: pinhole` if they are k1, k2, p1, p2, or else `model: fisheye`"
        )
    from_file["topic"] = entry.topic or from_file.get("topic")
    camera = _build_camera(entry.model_copy(update=from_file))
    size = camera.lens.width, camera.lens.height
    info = CameraInfo(*size, rectification=rectification, projection=projection)
    try:
        rectified_lens = info.build_lens(rectified=True)
        rotation = info.compute_rectifying_rotation()
    except RigError:
        if entry.rectified and any(projection):
            raise
        return camera
    if are_lenses_equivalent(camera.lens, rectified_lens):
        return camera
    camera = replace(camera, alternative=LensOption(rectified_lens, True, drop_identity(rotation)))
    return camera.swap_lens() if entry.rectified else camera


def _build_lens(entry: _LensEntry, cropped: bool) -> Lens:
    """Return a placeholder if the entry has no intrinsics."""
    if entry.width is None or entry.height is None:
        missing = [key for key in ("width", "height") if getattr(entry, key) is None]
        raise RigError(f"it lacks {' and '.join(missing)}; add that to its entry in the rig file")
    size, model = (entry.width, entry.height), entry.model or "pinhole"
    if entry.intrinsics is not None:
        return build_lens(*size, entry.intrinsics, model, entry.distortion or (), cropped)
    if any(entry.distortion or ()):
        raise RigError(
            "it has distortion but no intrinsics; give both, or neither to estimate both"
        )
    return build_placeholder_lens(*size, model)


def _build_replaced_lens(entry: _CameraEntry) -> Lens | None:
    if entry.replaced_lens is None:
        return None
    try:
        if entry.replaced_lens.intrinsics is None:
            raise RigError("it lacks intrinsics; add them, or remove the key")
        return _build_lens(entry.replaced_lens, entry.cropped)
    except RigError as error:
        raise RigError(f"replaced_lens: {error}") from error


def _build_window(entry: _WindowEntry | None, lens: Lens) -> SensorWindow | None:
    if entry is None:
        return None
    window = SensorWindow(**dict(entry))
    if window.image_size != (lens.width, lens.height):
        raise RigError(
            "its sensor_window gives {} × {} images, ".format(*window.image_size)
            + f"not {lens.width} × {lens.height}; correct it, or remove the key"
        )
    return window if window.describe() else None


def _build_camera_pose(entry: _CameraEntry) -> Tensor | None:
    matrix = build_matrix(entry.camera_from_lidar)
    matrix_pose = None if matrix is None else convert_to_body_pose(matrix)
    body_pose = read_pose_entry(entry, matrix_pose, "camera_from_lidar")
    return matrix if body_pose is None else convert_to_extrinsic(body_pose)


def _build_camera(entry: _CameraEntry) -> Camera:
    lens, has_intrinsics = _build_lens(entry, entry.cropped), entry.intrinsics is not None
    if entry.intrinsics_file and not has_intrinsics:
        raise RigError(f"{entry.intrinsics_file} was not read; open the rig with `read_rig`")
    if entry.fixed and not has_intrinsics:
        raise RigError("a fixed camera needs the intrinsics that go with its pose; add them")
    if entry.readout_time_s is not None:
        validate_readout_time(entry.readout_time_s)
    calibrated = entry.calibrated and entry.verdict != "failed"
    pose = _build_camera_pose(entry)
    if entry.fixed and (pose is None or not calibrated):
        raise RigError("a fixed camera needs a camera_from_lidar that is calibrated")
    if (entry.position_m is None) != (entry.position_sigma_m is None):
        raise RigError("give position_m together with position_sigma_m, how well it is known")
    verdict = entry.verdict
    is_edited = entry.verdict_checksum not in (None, compute_verdict_checksum(vars(entry)))
    if verdict in ("good", "weak") and (is_edited or not has_intrinsics):
        verdict = "guess"
    return Camera(
        lens=lens,
        camera_from_lidar=pose,
        time_offset_s=entry.time_offset_s,
        time_offset_sigma_s=entry.time_offset_sigma_s,
        calibrated=calibrated,
        fixed=entry.fixed,
        position_m=entry.position_m,
        position_sigma_m=entry.position_sigma_m,
        topic=entry.topic,
        frame_id=entry.frame_id,
        camera_from_frame=build_matrix(entry.camera_from_frame),
        verdict=verdict,
        cropped=entry.cropped,
        rectified=entry.rectified,
        readout_time_s=entry.readout_time_s,
        has_intrinsics=has_intrinsics,
        replaced_lens=_build_replaced_lens(entry),
        sensor_window=_build_window(entry.sensor_window, lens),
    )


def _build_pair(entry: _PairEntry, rig: Rig) -> KnownPair:
    names = [entry.first, entry.second]
    if len(rig.cameras.keys() & names) != 2:
        raise RigError(f"the pair {' and '.join(names)} must be two of {', '.join(rig.cameras)}")
    if isinstance(entry.second_from_first, str):
        first_from_lidar, second_from_lidar = rig.select_cameras(names).require_poses().values()
        pose = second_from_lidar @ first_from_lidar.inverse()
    else:
        pose = build_pose(torch.tensor(entry.second_from_first, dtype=torch.float64))
    return KnownPair(entry.first, entry.second, pose, entry.sigma_m, entry.sigma_deg)
