"""The types and conversions that the entries of `rig.yaml` share."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from calibnet.formats.checks import MAX_OFFSET_M, build_pose

Four = Annotated[list[float], Field(min_length=4, max_length=4)]
Matrix = Annotated[list[Four], Field(min_length=3, max_length=4)]
Sigma = Annotated[float, Field(ge=0)]
Degrees = Annotated[float, Field(ge=-360, le=360)]
Metres = Annotated[float, Field(gt=-MAX_OFFSET_M, lt=MAX_OFFSET_M)]
Columns = Annotated[tuple[str, ...], Field(max_length=256)]


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def build_matrix(rows: list[list[float]] | None) -> Tensor | None:
    return None if rows is None else build_pose(torch.tensor(rows, dtype=torch.float64))


def serialize_tensor(tensor: Tensor) -> list[Any]:
    """Return nested lists, rounded to 12 decimals and without negative zeros."""
    return tensor.round(decimals=12).add(0).tolist()


def serialize_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Omit the fields that are None, and convert tensors to lists."""
    return {
        key: serialize_tensor(value) if isinstance(value, Tensor) else value
        for key, value in fields.items()
        if value is not None
    }


def compute_checksum(rows: Iterable[Sequence[float] | None]) -> str:
    """Hash numbers to six decimals, so that an edit of them is noticed."""
    numbers = [round(number, 6) + 0.0 for row in rows for number in row or ()]
    return f"crc32-{zlib.crc32(repr(numbers).encode()):08x}"
