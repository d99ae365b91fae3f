"""UBJSON, as XGBoost writes it: every length has 64 bits, and a list says how long it is.

XGBoost saves this four times as fast as JSON, and a tree's arrays need no parsing.
"""

from struct import Struct
from typing import Any

import numpy as np

_TYPES = {"i": "i1", "U": "u1", "I": "i2", "l": "i4", "L": "i8", "d": "f4", "D": "f8"}
_DTYPES = {ord(mark): np.dtype(f">{kind}") for mark, kind in _TYPES.items()}
_MARKS = {kind: mark.encode() for mark, kind in _TYPES.items()}
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}
_OPEN, _CLOSE, _LIST, _TYPED, _TEXT = b"{}[$S"
_length = Struct(">xQ").unpack_from


def dumps(value: Any) -> bytes:
    if isinstance(value, dict):
        return b"{%b}" % b"".join(dumps(key)[1:] + dumps(own) for key, own in value.items())
    if isinstance(value, list):
        return b"[#" + dumps(len(value)) + b"".join(map(dumps, value))
    if isinstance(value, np.ndarray):
        kind = value.dtype.str[1:]
        return b"[$" + _MARKS[kind] + b"#" + dumps(len(value)) + value.astype(f">{kind}").tobytes()
    if isinstance(value, str):
        return b"S" + dumps(len(text := value.encode())) + text
    return b"L" + int(value).to_bytes(8, signed=True)


def loads(data: bytes) -> Any:
    """An array of one type is a view of `data`. Anything cut short or left over is an error."""
    value, end = _value(data, 0)
    if end != len(data):
        raise ValueError("This is not one UBJSON value.")
    return value


def _value(data: bytes, at: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends."""
    mark = data[at]
    if mark == _LIST and data[at + 1] == _TYPED:
        array = np.frombuffer(data, _DTYPES[data[at + 2]], _length(data, at + 4)[0], at + 13)
        return array, at + 13 + array.nbytes
    if mark == _TEXT:
        end = at + 10 + _length(data, at + 1)[0]
        return data[at + 10 : end].decode(), end
    if mark == _OPEN:
        members, at = {}, at + 1
        while data[at] != _CLOSE:
            end = at + 9 + _length(data, at)[0]
            key = data[at + 9 : end].decode()
            members[key], at = _value(data, end)
        return members, at + 1
    if mark == _LIST:
        items, (count,), at = [], _length(data, at + 2), at + 11
        for _ in range(count):
            item, at = _value(data, at)
            items.append(item)
        return items, at
    if mark in _CONSTANTS:
        return _CONSTANTS[mark], at + 1
    return np.frombuffer(data, _DTYPES[mark], 1, at + 1).item(), at + 1 + _DTYPES[mark].itemsize
