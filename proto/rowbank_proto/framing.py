"""Bulk messages: valid protobuf, whose arrays are written and read in place.

Protobuf allows fields in any order, so a frame puts `payload` first, at a fixed offset, and the
small fields after it. Neither end then passes the arrays through the protobuf library, which
would copy them twice.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from numpy.typing import DTypeLike, NDArray

from .errors import InvalidInput

M = TypeVar("M", bound=Message)
Frame = bytes | memoryview  # An encoded message. A view is of memory that an `Allocate` gave.
Allocate = Callable[[int], memoryview | None]  # Gives that many bytes, or None for plain `bytes`.

# Eight bytes of padding in field 13, then the tag of field 15, whose length takes five bytes.
_PREFIX = b"\x6a\x08" + bytes(8) + b"\x7a"
_START = 16
_FEW_BYTES = 1 << 15  # Copying these twice is quicker than asking NumPy to do it once.
_ROOM = 1536  # Enough for a header and a turn, with the longest names.

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)
_Memory: Any = ctypes.c_ubyte * (1 << 40)  # Longer than any frame, so that one type serves all.


class Blank(NamedTuple):
    """An array that the caller of `frame` fills in afterwards."""

    dtype: DTypeLike
    size: int

    @property
    def nbytes(self) -> int:
        return int(self.size) * np.dtype(self.dtype).itemsize


@functools.lru_cache(256)
def _start(length: int) -> bytes:
    """What comes before a payload of that length."""
    varint = length & 0x7F | (length & 0x3F80) << 1 | (length & 0x1FC000) << 2
    varint |= (length & 0xFE00000) << 3 | length >> 28 << 32
    return _PREFIX + (varint | 0x80808080).to_bytes(5, "little")


def _aligned(size: int) -> int:
    return size + 15 & ~15


def _writable(data: Frame) -> memoryview:
    """A view through which to fill a new `bytes`, the only type that gRPC sends."""
    if not isinstance(data, bytes):
        return data
    memory = _Memory.from_address(_address_of(data))
    memory.owner = data  # This keeps it alive for as long as any view.
    return memoryview(memory).cast("B")[: len(data)]


def blank_bytes(size: int) -> tuple[bytes, memoryview]:
    """A new `bytes`, and the view through which to fill it."""
    data = _new_bytes(None, size)
    return data, _writable(data)


def reply_bytes(arrays: int) -> int:
    """The most that a reply takes if its arrays take that much."""
    return arrays + 256


def frame(
    message: Any,
    arrays: Sequence[NDArray[Any] | Blank],
    unfinished: bool = False,
    allocate: Allocate | None = None,
) -> tuple[Any, list[NDArray[Any]]]:
    """Encode a message with its arrays. Also returns a view through which to fill each `Blank`.

    An `unfinished` frame has room for more fields, which `finish` must fill before it is sent.
    """
    sizes = [array.nbytes for array in arrays]
    message.sizes[:] = sizes
    tail = message.SerializeToString() + bytes(_ROOM * unfinished)
    length = sum(map(_aligned, sizes))
    total = _START + length + len(tail)
    data = (allocate and allocate(total)) or _new_bytes(None, total)
    raw = _writable(data)
    raw[:_START] = _start(length)
    raw[_START + length :] = tail
    views, at = [], _START
    for array, size in zip(arrays, sizes):
        if isinstance(array, Blank):
            views.append(np.frombuffer(raw, array.dtype, int(array.size), at))
        elif size <= _FEW_BYTES:
            raw[at : at + size] = array.tobytes()
        else:
            np.frombuffer(raw, array.dtype, array.size, at)[:] = array.ravel()
        at += size
        if padding := -size % 16:
            raw[at : at + padding] = bytes(padding)
            at += padding
    return data, views


def joined(message: Any, arrays: Sequence[bytes]) -> bytes:
    """The same bytes as `frame` gives. It is quicker for small arrays that are ready."""
    message.sizes[:] = map(len, arrays)
    payload = b"".join([array + bytes(-len(array) % 16) for array in arrays])
    return _start(len(payload)) + payload + message.SerializeToString()


def finish(data: Frame, message: Any) -> Frame:
    """Add a message's fields to an unfinished frame, in place. Padding takes the rest."""
    fields = message.SerializeToString()
    left = _ROOM - len(fields) - 3
    padding = bytes([_PREFIX[0], left & 0x7F | 0x80, left >> 7]) + bytes(left)
    _writable(data)[-_ROOM:] = fields + padding
    return data


@functools.cache
def _is_bulk(descriptor: Any) -> bool:
    return "payload" in descriptor.fields_by_name


def unframe(kind: type[M], data: Frame) -> tuple[M, memoryview]:
    """Decode any message. The payload is a view of `data` where it can be."""
    message: Any = kind()
    bulk = _is_bulk(kind.DESCRIPTOR)
    try:
        framed = bulk and len(data) >= _START and data[: len(_PREFIX)] == _PREFIX
        a, b, c, d, e = data[len(_PREFIX) : _START] if framed else bytes(5)
        if a & b & c & d & ~e & 0x80:  # The payload's length, as a varint of five bytes.
            end = _START + (a & 127 | (b & 127) << 7 | (c & 127) << 14 | (d & 127) << 21 | e << 28)
            if end <= len(data):
                message.ParseFromString(bytes(data[end:]))
                return message, memoryview(data)[_START:end]
        message.ParseFromString(bytes(data))
    except (DecodeError, UnicodeDecodeError):
        raise InvalidInput(f"the message is not a valid {kind.__name__}") from None
    return message, memoryview(message.payload if bulk else b"")


def unpack(message: Any, payload: memoryview, *dtypes: Any) -> list[NDArray[Any]]:
    """A message's arrays, as views. Arrays missing from its end are empty."""
    places = _places(type(message).__name__, tuple(message.sizes[:]), len(payload), dtypes)
    return [np.frombuffer(payload, *place) for place in places]


@functools.lru_cache(256)  # Serving repeats a few shapes, and this is much of a small call.
def _places(
    name: str, given: tuple[int, ...], total: int, dtypes: tuple[DTypeLike, ...]
) -> list[tuple[np.dtype[Any], int, int]]:
    """Each array's type, length and offset, if arrays of the `given` sizes fill the payload."""
    sizes = [*given, *[0] * (len(dtypes) - len(given))]
    if len(sizes) > len(dtypes):
        raise InvalidInput(f"a {name} has at most {len(dtypes)} arrays, not {len(sizes)}")
    if sum(map(_aligned, sizes)) != total:
        raise InvalidInput(f"a {name} with arrays of {sizes} bytes has {total} in all")
    places, at = [], 0
    for size, dtype in zip(sizes, [np.dtype(dtype) for dtype in dtypes]):
        if size % dtype.itemsize:
            raise InvalidInput(f"{size} bytes in a {name} are not an array of {dtype}")
        places.append((dtype, size // dtype.itemsize, at))
        at += _aligned(size)
    return places
