"""A rig folder's `timestamps.csv`, as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from calibnet.errors import RecordingError
from calibnet.recordings.recording import Frame

_HEADER = re.compile(r"\bframe\b.*\blidar\b|\blidar\b.*\bframe\b", re.IGNORECASE)
_FIXED_TITLES = ("frame", "lidar")
_MAX_STAMP_S = 1e11
"""Stamps beyond this, the year 5000, are in a smaller unit."""


@dataclass(frozen=True)
class FrameStamps:
    lidar_s: float | None
    cameras_s: dict[str, float]


def normalize_frame_name(name: str) -> str:
    """Spreadsheets drop the leading zeros of frame names."""
    number = re.fullmatch(r"(\d+)(\.0+)?", name)
    return number[1].lstrip("0") if number else name


def format_timestamps(frames: Sequence[Frame], camera_names: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_FIXED_TITLES, *map(_make_title, camera_names)])
    for frame in frames:
        writer.writerow(
            [frame.name, frame.lidar_stamp_s, *map(frame.camera_stamps_s.get, camera_names)]
        )
    return text.getvalue()


def parse_timestamps(text: str, camera_names: Sequence[str]) -> dict[str, FrameStamps]:
    """Return the rows by normalized frame name. An empty cell is a missing stamp."""
    (_, header), *rows = _split_table(text, 3 if camera_names else 2) or [(0, [])]
    frame_column, lidar_column, *camera_columns = columns = _find_columns(header, camera_names)
    stamps: dict[str, FrameStamps] = {}
    for line_number, cells in rows:
        if cells[0].startswith("#"):
            continue
        if any(cells[len(header) :]) or len(cells) <= max(columns):
            raise RecordingError(f"line {line_number} has {len(cells)} cells, not {len(header)}")
        if (frame_name := normalize_frame_name(cells[frame_column])) in stamps:
            raise RecordingError(f"line {line_number} repeats a frame; keep one row for each")
        lidar_cell = cells[lidar_column]
        stamps[frame_name] = FrameStamps(
            lidar_s=_parse_seconds(lidar_cell, line_number) if lidar_cell else None,
            cameras_s={
                name: _parse_seconds(cells[column], line_number)
                for name, column in zip(camera_names, camera_columns, strict=True)
                if cells[column]
            },
        )
    return stamps


def list_titles(text: str) -> list[str]:
    """Return the header of a table that has a column for a camera."""
    return (_split_table(text, 3) or [(0, [])])[0][1]


def _make_title(camera_name: str) -> str:
    return f"cameras/{camera_name}" if camera_name.lower() in _FIXED_TITLES else camera_name


def _split_table(text: str, min_column_count: int) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of the header, and of each row below it."""
    lines = {
        number: line.lstrip("# ") if _HEADER.search(line) else line
        for number, line in enumerate(io.StringIO(text, newline=None), 1)
        if line.strip(' ,;|"\t\n')
    }
    header_line = next((line for line in lines.values() if _HEADER.search(line)), ",")
    delimiter = next((character for character in "\t;|," if character in header_line), " ")
    stripped_lines = (line.strip(" \r\n") for line in lines.values())
    try:
        reader = csv.reader(stripped_lines, delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise RecordingError(f"not a CSV table ({error})") from error
    # A title, a comment or a spreadsheet's `sep=` may precede the header.
    header_indices = (
        i for i, row in enumerate(rows) if len(row) >= min_column_count and _is_header(row)
    )
    return list(zip(lines, rows, strict=False))[next(header_indices, 0) :]


def _is_header(row: Sequence[str]) -> bool:
    """A title may hold both words too, so a row of two cells must have nothing else."""
    return bool(_HEADER.search(" ".join(row))) and (
        len(row) > 2 or {cell.lower() for cell in row} == set(_FIXED_TITLES)
    )


def _find_columns(header: Sequence[str], camera_names: Sequence[str]) -> list[int]:
    """Return the columns of the frame, the LiDAR and each camera.

    A camera named like a fixed column has the title `cameras/<name>`, or is its second occurrence.
    """
    names = [*_FIXED_TITLES, *camera_names]
    columns: list[int] = []
    for position, name in enumerate(names):
        titles = {name} if position < len(_FIXED_TITLES) else {name, f"cameras/{name}"}
        unused = {index: title for index, title in enumerate(header) if index not in columns}
        matching = [index for index, title in unused.items() if title in titles]
        folded_titles = {title.lower() for title in titles}
        matching = matching or [i for i, title in unused.items() if title.lower() in folded_titles]
        if not 1 <= len(matching) <= names[position:].count(name):
            example = ",".join([*_FIXED_TITLES, *map(_make_title, camera_names)])
            raise RecordingError(f"the first line needs one column named {name}, as in: {example}")
        columns.append(matching[0])
    return columns


def _parse_seconds(cell: str, line_number: int) -> float:
    try:
        # If commas do not separate the cells, a comma can only be a decimal mark.
        if abs(seconds := float(cell.replace(",", "."))) < _MAX_STAMP_S:
            return seconds
    except ValueError:
        pass
    raise RecordingError(
        f"line {line_number}: {cell[:40]!r} is not a time; write seconds, as in 12.345"
    )
