"""Other tools' intrinsics files, as the keys of a camera in `rig.yaml`."""

from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from calibnet.errors import RigError
from calibnet.formats.camera_info import parse_camera_matrix, parse_model_name

CameraFields = dict[str, Any]
"""The keys of `rig.yaml`. A ROS file adds `projection` and `rectification`, both row-major."""

_MATRIX_KEYS = ("cameramatrix", "cameramat", "k", "intrinsicmatrix", "intrinsics", "mtx")
_DISTORTION_KEYS = (
    "distortioncoefficients",
    "distortioncoeffs",
    "distcoeffs",
    "distcoeff",
    "d",
    "dist",
    "distortion",
)
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


def load_xml(text: str) -> Any:
    """Parse OpenCV's XML into the structure of its YAML."""

    def convert_node(node: ElementTree.Element) -> Any:
        if len(node):
            return {child.tag: convert_node(child) for child in node}
        tokens = (node.text or "").split()
        return tokens[0] if len(tokens) == 1 else tokens

    try:
        return convert_node(ElementTree.fromstring(text))
    except (ElementTree.ParseError, RecursionError) as error:
        raise RigError(f"not valid XML: {error}") from error


def select_camera(document: Any, name: str) -> CameraFields:
    """Return the file's only camera, or else the one with this name."""
    cameras = parse_cameras(document) if isinstance(document, dict) else {}
    if not cameras:
        raise RigError("it holds no camera matrix; give a ROS, OpenCV or Kalibr calibration file")
    if len(cameras) > 1 and name not in cameras:
        raise RigError(f"choose one of {', '.join(cameras)} with `intrinsics_camera:`")
    return cameras.get(name) or next(iter(cameras.values()))


def parse_cameras(document: Mapping[str, Any]) -> dict[str, CameraFields]:
    """Return the file's cameras by name, which is empty if the file gives none."""
    try:
        if "camera_data_" in document:
            entries = document["camera_data_"]
            return {entry["key"]: _parse_argoverse(entry["value"]) for entry in entries}
        if "projection_parameters" in document:
            return {"": _parse_camodocal(document)}
        if parameters := _find_vikit_parameters(document):
            return {"": _parse_vikit(parameters)}
        chain = {
            name: _parse_kalibr(entry)
            for name, entry in document.items()
            if isinstance(entry, dict) and "camera_model" in entry
        }
        entries = {_normalize_key(key): value for key, value in document.items()}
        if not chain and entries.keys() & _MATRIX_KEYS:
            return {"": _parse_opencv(entries)}
        return chain
    except RigError:
        raise
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise RigError(
            f"a camera's entry is malformed ({error}); give the file as its tool wrote it"
        ) from error


def _normalize_key(key: Any) -> str:
    return "".join(filter(str.isalnum, str(key))).lower()


def _parse_numbers(value: Any) -> list[float]:
    """Flatten a matrix with `data`, a list of rows, or a list."""
    rows = value["data"] if isinstance(value, dict) else value
    if not isinstance(rows, list | None):
        raise ValueError(f"{str(rows)[:30]} is no list")
    return [float(cell) for row in rows or () for cell in (row if isinstance(row, list) else [row])]


def _parse_flag(value: Any) -> bool:
    text = str(value).lower()
    return _FLAGS[text] if text in _FLAGS else bool(float(text))


def _parse_opencv(entries: Mapping[str, Any]) -> CameraFields:
    """Parse a file of OpenCV or of ROS. The latter names its model, and has P and R."""

    def get_value(*keys: str) -> Any:
        return next((entries[key] for key in keys if key in entries), None)

    if not entries.keys() & _DISTORTION_KEYS:
        raise RigError("it has no distortion_coefficients; add them, as zeros if there are none")
    distortion = _parse_numbers(get_value(*_DISTORTION_KEYS))
    model = get_value("distortionmodel", "model")
    if "xi" in entries:
        xi = entries["xi"] if isinstance(entries["xi"], dict | list) else [entries["xi"]]
        model, distortion = "mei", [*_parse_numbers(xi), *distortion]
    elif model not in (None, "pinhole"):
        model = parse_model_name(str(model))
    elif "fisheyemodel" in entries:
        model = "fisheye" if _parse_flag(entries["fisheyemodel"]) else "pinhole"
    elif len(distortion) != 4 or not any(distortion):
        model = "pinhole"
    if model == "fisheye" and not any(distortion[4:]):
        distortion = distortion[:4]
    width, height = _parse_numbers(get_value("imagesize", "resolution")) or (None, None)
    matrix = _parse_numbers(get_value(*_MATRIX_KEYS))
    fields = {
        "model": model,
        "width": width or get_value("imagewidth", "camerawidth", "width"),
        "height": height or get_value("imageheight", "cameraheight", "height"),
        "intrinsics": matrix if len(matrix) == 4 else parse_camera_matrix(matrix),
        "distortion": distortion,
        "topic": get_value("imagetopic"),
    }
    # Outside ROS's files, `P` and `R` may be an extrinsic.
    if "projectionmatrix" in entries:
        fields["projection"] = _parse_numbers(entries["projectionmatrix"])
        fields["rectification"] = _parse_numbers(get_value("rectificationmatrix"))
    elif {"p", "r", "distortionmodel"} <= entries.keys():
        fields["projection"] = _parse_numbers(entries["p"])
        fields["rectification"] = _parse_numbers(entries["r"])
    return fields


def _parse_kalibr(entry: Mapping[str, Any]) -> CameraFields:
    *xi, fx, fy, cx, cy = _parse_numbers(entry["intrinsics"])
    model = parse_model_name(entry.get("distortion_model") or "")
    distortion = _parse_numbers(entry.get("distortion_coeffs"))
    projection, (width, height) = entry["camera_model"], entry["resolution"]
    if (projection, model, len(xi)) == ("omni", "pinhole", 1):
        model, distortion = "mei", [*xi, *(distortion or [0] * 4)]
    elif projection != "pinhole" or xi:
        raise RigError(
            f"Kalibr's model {projection} is not supported; use pinhole, or omni with radtan"
        )
    return {
        "model": model,
        "width": width,
        "height": height,
        "intrinsics": [fx, fy, cx, cy],
        "distortion": distortion,
        "topic": entry.get("rostopic"),
    }


def _parse_camodocal(entry: Mapping[str, Any]) -> CameraFields:
    """Parse a Mei or pinhole camera, as KITTI-360 and VINS have them."""
    projection = entry["projection_parameters"]
    distortion = [entry["distortion_parameters"].get(key) for key in ("k1", "k2", "p1", "p2")]
    model, keys = "pinhole", ("fx", "fy", "cx", "cy")
    if "mirror_parameters" in entry:
        model, keys = "mei", ("gamma1", "gamma2", "u0", "v0")
        distortion.insert(0, entry["mirror_parameters"]["xi"])
    return {
        "model": model,
        "width": entry["image_width"],
        "height": entry["image_height"],
        "intrinsics": [projection[key] for key in keys],
        "distortion": distortion,
    }


def _find_vikit_parameters(document: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """In ROS 2, the parameters are nested, as in `/**: ros__parameters: camera:`."""
    for _ in range(4):
        if "cam_fx" in document:
            return document
        sections = [value for value in document.values() if isinstance(value, dict)]
        if len(sections) != 1:
            break
        document = sections[0]
    return None


def _parse_vikit(entry: Mapping[str, Any]) -> CameraFields:
    """Parse FAST-LIVO2's camera file. Its `scale` is internal, and not that of recorded images."""
    model_name = str(entry.get("cam_model", "Pinhole"))
    if model_name.lower() == "pinhole":
        model, keys = "pinhole", ("cam_d0", "cam_d1", "cam_d2", "cam_d3")
    elif model_name.lower() == "equidistantcamera":
        model, keys = "fisheye", ("k1", "k2", "k3", "k4")
    else:
        raise RigError(f"cam_model {model_name} is not supported; use Pinhole or EquidistantCamera")
    return {
        "model": model,
        "width": entry["cam_width"],
        "height": entry["cam_height"],
        "intrinsics": [entry[f"cam_{key}"] for key in ("fx", "fy", "cx", "cy")],
        "distortion": [entry.get(key, 0) for key in keys],
    }


def _parse_argoverse(entry: Mapping[str, Any]) -> CameraFields:
    """Argoverse's images are undistorted, and its file does not give their size."""
    keys = ("length_x", "length_y", "center_x", "center_y")
    return {"model": "pinhole", "intrinsics": [entry[f"focal_{key}_px_"] for key in keys]}
