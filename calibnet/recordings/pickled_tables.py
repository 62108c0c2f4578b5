"""Numeric columns from a pickled pandas DataFrame, without unpickling it.

The opcodes are interpreted here into plain containers. A global is kept as its name and a call as
its arguments, so no file can import or call anything.
"""

import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_OPCODE_COUNT = 20_000
"""A table of numeric columns has a few hundred, whatever its length."""
_LITERAL_OPCODES = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE", "SHORT_BINUNICODE", "BINUNICODE",
    "SHORT_BINBYTES", "BINBYTES", "BINBYTES8",
}  # fmt: skip
_NUMERIC_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")


@dataclass(eq=False, repr=False)
class _Call:
    """An object that the pickle would construct."""

    function: object
    arguments: Any
    state: Any = None


def parse_dataframe(content: bytes) -> dict[str, NDArray[Any]]:
    """Return the columns by name. Raises `ValueError` for any other pickle."""
    try:
        frame = _interpret_opcodes(content)
        if frame.function != "pandas.core.frame DataFrame":
            raise ValueError("it is not a DataFrame")
        _, block_values, block_names, _ = frame.state["_data"].state
        columns: dict[str, NDArray[Any]] = {}
        for values, index in zip(block_values, block_names, strict=True):
            names = index.arguments[1]["data"].state[4]
            if not all(type(name) is str for name in names):
                raise ValueError("a column's name is not text")
            columns |= dict(zip(names, _convert_block(values), strict=True))
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("it is not a DataFrame of numeric columns") from error
    return columns


def _convert_block(array: _Call) -> NDArray[Any]:
    """Return (columns, rows) from the state of a NumPy array."""
    _, (column_count, row_count), dtype, is_fortran_order, data = array.state
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if code not in _NUMERIC_TYPES or byte_order not in ("<", ">", "|") or type(data) is not bytes:
        raise ValueError("a column is not numeric")
    values = np.frombuffer(data, byte_order + code)
    return values.reshape(column_count, row_count, order="F" if is_fortran_order else "C")


def _interpret_opcodes(content: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, Any] = {}

    def pop_items(count: int | None = None) -> list[Any]:
        """Pop `count` items, or those above the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = stack[start:], []
        return items

    for position, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if position > _MAX_OPCODE_COUNT:
            raise ValueError(f"it has over {_MAX_OPCODE_COUNT:,} opcodes")
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERAL_OPCODES or name == "GLOBAL":
                stack.append(argument)
            case "STACK_GLOBAL":
                stack.append(" ".join(part[:100] for part in pop_items(2)))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_LIST" | "EMPTY_TUPLE":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            # Tuples become lists, which are no keys: hashing nested tuples takes exponential time.
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(pop_items(int(opcode.name[5:]) if opcode.name[5:] else None))
            case "APPEND" | "APPENDS":
                items = pop_items(1 if opcode.name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop_items(2 if opcode.name == "SETITEM" else None)
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "REDUCE" | "NEWOBJ":
                stack.append(_Call(*pop_items(2)))
            case "BUILD":
                [state] = pop_items(1)
                stack[-1].state = state
            case name:
                raise ValueError(f"it uses the opcode {name}")
    return stack.pop()
