"""Point cloud files."""

import io
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from calibnet.errors import DamagedFrameError
from calibnet.formats.checks import MAX_OFFSET_M
from calibnet.recordings.bin_scans import UnknownLayoutError, read_bin
from calibnet.recordings.points import Columns, build_scan
from calibnet.recordings.recording import Scan

CLOUD_SUFFIXES = (".laz", ".las", ".pcd", ".ply", ".bin")
MAX_CLOUD_BYTES = 1_000_000_000
_PCD_DATA_LINE = re.compile(rb"^DATA .*\n?", re.MULTILINE)
_PLY_EMPTY_ELEMENT = re.compile(rb"^element (?!vertex)\S+ 0\s*\n(property .*\n)*", re.MULTILINE)

_Origin = Sequence[float]
_ZERO = (0.0, 0.0, 0.0)


def read_scan(
    path: Path, stamp_s: float | None = None, bin_columns: Sequence[str] | None = None
) -> Scan:
    """Read a cloud file. `bin_columns` is the rig's `lidar_columns`."""
    try:
        if path.stat().st_size > MAX_CLOUD_BYTES:
            raise ValueError(f"it is over the limit of {MAX_CLOUD_BYTES:,} bytes")
        match path.suffix.lower():
            case ".pcd":
                columns, origin = _read_pcd(path)
            case ".ply":
                columns, origin = _read_ply(path)
            case ".bin":
                columns, origin = read_bin(path, bin_columns), _ZERO
            case _:
                columns, origin = _read_las(path), _ZERO
        if not (len(origin) == 3 and np.linalg.norm(origin) < MAX_OFFSET_M):
            raise ValueError(f"its viewpoint is not within {MAX_OFFSET_M:g} m of the origin")
    except UnknownLayoutError as error:
        raise DamagedFrameError(
            f"{path} has an unknown layout ({error}); state it in the rig file, as in "
            "`lidar_columns: [x, y, z, intensity, ring, time]`"
        ) from error
    except Exception as error:  # each library has its own exceptions for a damaged file
        cause = textwrap.shorten(str(error), 90)
        raise DamagedFrameError(
            f"{path} is not a readable point cloud ({cause}); save it again or remove it"
        ) from error
    scan = build_scan(columns, str(path), stamp_s)
    return replace(scan, origin=torch.tensor(origin, dtype=torch.float32))


def write_scan(path: Path, scan: Scan) -> None:
    """Write KITTI's `.bin` layout."""
    intensity = torch.zeros(len(scan.points)) if scan.intensity is None else scan.intensity
    torch.column_stack([scan.points, intensity]).numpy().astype("<f4").tofile(path)


def _read_las(path: Path) -> Columns:
    import laspy

    cloud = laspy.read(path)
    names = ["x", "y", "z", "intensity"]
    if "gps_time" in cloud.point_format.dimension_names:
        names.append("gps_time")
    return {name: np.asarray(getattr(cloud, name)) for name in names}


def _read_pcd(path: Path) -> tuple[Columns, _Origin]:
    from pypcd4 import PointCloud

    content = path.read_bytes()
    if not (data_line := _PCD_DATA_LINE.search(content)):
        raise ValueError("it has no DATA line")
    lines = [line.split() for line in content[: data_line.end()].decode("utf-8-sig").splitlines()]
    header = {tokens[0]: tokens[1:] for tokens in lines if tokens and not tokens[0].startswith("#")}
    origin = [float(word) for word in header.pop("VIEWPOINT", _ZERO)[:3]]
    # pypcd4 takes neither PCL's padding fields with a count of 0, nor a header without counts.
    counts = header.setdefault("COUNT", ["1"] * len(header["FIELDS"]))
    for key in ("FIELDS", "SIZE", "TYPE", "COUNT"):
        pairs = zip(header[key], counts, strict=True)
        header[key] = [word for word, count in pairs if count != "0"]
    header["DATA"] = header.pop("DATA")  # it must come last
    body = content[data_line.end() :]
    if header["DATA"] == ["ascii"]:
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    text = "".join(f"{key} {' '.join(tokens)}\n" for key, tokens in header.items())
    cloud = PointCloud.from_fileobj(io.BytesIO(text.encode() + body))
    rows = np.atleast_1d(cloud.pc_data)
    if len(rows) != cloud.points:
        raise ValueError(f"it holds {len(rows)} of {cloud.points} points")
    return {name.removesuffix("__0000"): rows[name] for name in rows.dtype.names or ()}, origin


def _read_ply(path: Path) -> tuple[Columns, _Origin]:
    from trimesh.exchange.ply import load_ply

    header, separator, body = path.read_bytes().partition(b"end_header")
    # trimesh fails on an empty element, such as PCL's `element face 0`.
    file = io.BytesIO(_PLY_EMPTY_ELEMENT.sub(b"", header) + separator + body)
    elements = load_ply(file, skip_materials=True)["metadata"]["_ply_raw"]

    def get_columns(name: str) -> Columns:
        element = elements.get(name, {"properties": ()})
        return {key: np.ravel(element["data"][key]) for key in element["properties"]}

    camera = get_columns("camera")  # PCL's sensor origin
    origin = [float(camera.get(f"view_p{axis}", np.zeros(1))[0]) for axis in "xyz"]
    return get_columns("vertex"), origin
