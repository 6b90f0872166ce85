"""The values in a checkpoint of torch.distributed.checkpoint, whole or a few rows at a time.

A chunk may be larger than memory, and DCP's own reader loads each one whole.
"""

import collections
import contextlib
import io
import math
import pickle
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch

from rowbank_proto.errors import CheckpointError, Error

from ..checkpoint.manifest import reading
from ..checkpoint.remote import Url
from .dcp_metadata import DcpChunk, DcpEntry, is_plain_layout


class _ChunkFile(io.RawIOBase):
    """A chunk's bytes, as a file of their own."""

    def __init__(self, chunk: DcpChunk) -> None:
        self._chunk, self._at = chunk, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, self._chunk.length)[whence] + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        file, start, left = self._chunk.file, self._chunk.start + self._at, self._left()
        if not (size := left if size < 0 else min(size, left)):
            return b""
        self._at += size
        with reading(file):
            if isinstance(file, Url):
                return file.read_range(start, start + size)
            with open(file, "rb") as source:
                source.seek(start)
                return source.read(size)

    def _left(self) -> int:
        return max(self._chunk.length - self._at, 0)


@contextlib.contextmanager
def _decoding(key: str, chunk: DcpChunk) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{key!r} in {chunk.file} holds more than tensors and plain values"
        ) from None
    except Exception as error:
        raise CheckpointError(
            f"{key!r} in {chunk.file} is damaged, or not in DCP's default format: {error}"
        ) from None


def _archive(file: Any) -> zipfile.ZipFile:
    """What `torch.save` wrote. A member's checksum is verified as its end is read."""
    archive = zipfile.ZipFile(file)
    for member in archive.infolist():
        if not member.CRC:  # torch can be told to leave them out.
            del member.CRC
    return archive


def _check_covered(key: str, entry: DcpEntry) -> None:
    inside = all(
        0 <= offset <= limit - size
        for chunk in entry.chunks
        for offset, size, limit in zip(chunk.offsets, chunk.sizes, entry.shape)
    )
    if not inside or sum(math.prod(own.sizes) for own in entry.chunks) != math.prod(entry.shape):
        raise CheckpointError(f"the checkpoint has only a part of {key!r}; every rank must save")


def read_value(key: str, entry: DcpEntry) -> Any:
    """A whole tensor, or a plain value."""

    def load(chunk: DcpChunk) -> Any:
        data = io.BytesIO(_ChunkFile(chunk).read())
        if _archive(data).testzip():
            raise ValueError("it does not match its checksum")
        data.seek(0)
        return torch.load(data, map_location="cpu", weights_only=True)

    if entry.dtype is None:
        with _decoding(key, entry.chunks[0]):
            return load(entry.chunks[0])
    _check_covered(key, entry)
    whole = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    for chunk in entry.chunks:
        with _decoding(key, chunk):
            whole[_box(chunk.offsets, chunk.sizes)] = load(chunk).detach()
    return whole


def read_pieces(key: str, entry: DcpEntry, rows: range) -> Iterator[torch.Tensor]:
    """A tensor's rows from `rows.start` to `rows.stop`, `rows.step` of them at a time."""
    assert entry.dtype is not None
    _check_covered(key, entry)
    ahead = collections.deque(c for c in entry.chunks if c.offsets[0] + c.sizes[0] > rows.start)
    opened: list[tuple[DcpChunk, IO[bytes]]] = []
    for start in rows:
        stop = min(start + rows.step, rows.stop)
        piece = torch.empty((stop - start, *entry.shape[1:]), dtype=entry.dtype, device="cpu")
        while ahead and ahead[0].offsets[0] < stop:
            with _decoding(key, chunk := ahead.popleft()):
                opened.append((chunk, _values_from(chunk, entry.dtype, start)))
        for chunk, values in opened:
            first = max(start, chunk.offsets[0])
            sizes = (min(stop, chunk.offsets[0] + chunk.sizes[0]) - first, *chunk.sizes[1:])
            with _decoding(key, chunk):
                data = bytearray(values.read(math.prod(sizes) * entry.dtype.itemsize))
                box = _box((first - start, *chunk.offsets[1:]), sizes)
                piece[box] = torch.frombuffer(data, dtype=entry.dtype).view(sizes)
        opened = [(c, values) for c, values in opened if c.offsets[0] + c.sizes[0] > stop]
        yield piece


def _values_from(chunk: DcpChunk, dtype: torch.dtype, row: int) -> IO[bytes]:
    """The bytes of a chunk's values, from that row of the whole tensor on."""
    archive = _archive(_ChunkFile(chunk))
    root, row_values = archive.namelist()[0].split("/")[0], math.prod(chunk.sizes[1:])
    if not is_plain_layout(archive.read(f"{root}/data.pkl"), chunk.sizes):
        raise ValueError("its rows are not stored one after another")
    values = archive.open(f"{root}/data/0")
    values.seek(max(row - chunk.offsets[0], 0) * row_values * dtype.itemsize)
    return values


def _box(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))
