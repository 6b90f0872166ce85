"""Files of checksummed records: the log files, and a recovery point's state."""

import enum
import mmap
import os
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from rowbank_proto.errors import StorageError

_MAGIC = b"rBk1"
_FIELDS = struct.Struct("<4sIQQQ")  # Magic, kind, sequence, length, the data's hash.
_HEADER = _FIELDS.size + 8  # Then the hash of those fields.


class Kind(enum.IntEnum):
    # In the log. The first five, MOVE and SAVED hold the request as it arrived.
    CLAIM = 1
    ALTER = 2
    WRITE = 3
    STAGE = 4  # Also in points.
    FINISH = 5
    BOOT = 6
    UNLOGGED = 7  # Changes followed that only a later recovery point holds.
    MOVE = 8
    SAVED = 9
    READER = 10  # Of a pair: a snapshot to open or, with no tables, to release.
    # In points.
    FILES = 15
    STATE = 16
    ROWS = 17
    END = 18  # Formats 1 and 2 reused log files, and put this before what was left of one.
    DEPARTURES = 19


class FileRecord(NamedTuple):
    kind: int
    sequence: int
    data: bytes
    end: int  # In the file.


def damaged(path: Path, problem: str) -> StorageError:
    return StorageError(f"{path} is damaged: {problem}")


def write_record(fd: int, kind: Kind, sequence: int, *parts: Any) -> int:
    """Append a record made of buffers, and return its size."""
    views = [memoryview(part).cast("B") for part in parts if len(part)]
    digest = xxhash.xxh3_64()
    for view in views:
        digest.update(view)
    length = sum(map(len, views))
    fields = _FIELDS.pack(_MAGIC, kind, sequence, length, digest.intdigest())
    views.insert(0, memoryview(fields + _seal(fields)))
    while views:
        written = os.writev(fd, views)
        while views and written >= len(views[0]):
            written -= len(views.pop(0))
        if views:
            views[0] = views[0][written:]
    return record_bytes(length)


def record_bytes(length: int) -> int:
    return _HEADER + length


def _seal(fields: bytes) -> bytes:
    return xxhash.xxh3_64_intdigest(fields).to_bytes(8, "little")


def _parse(header: bytes) -> tuple[Any, ...] | None:
    fields = header[: _FIELDS.size]
    if len(header) == _HEADER and header[_FIELDS.size :] == _seal(fields):
        return _FIELDS.unpack(fields)[1:]
    return None


def header_at(path: Path, fd: int, offset: int) -> tuple[int, int, int]:
    """The kind, sequence number and length of a record that is known to be there."""
    if not (fields := _parse(os.pread(fd, _HEADER, offset))):
        raise damaged(path, f"the record at byte {offset} fails its checksum")
    return fields[:3]


def records_in(batch: bytes) -> Iterator[FileRecord]:
    """Whole records that came from another server's log."""
    at = 0
    while at < len(batch):
        kind, sequence, length, digest = _parse(batch[at : at + _HEADER]) or (0, 0, 0, None)
        data, at = batch[at + _HEADER : at + _HEADER + length], at + _HEADER + length
        if xxhash.xxh3_64_intdigest(data) != digest:
            raise StorageError("a record from the primary's log fails its checksum")
        yield FileRecord(kind, sequence, data, at)


def read_records(path: Path, open_since: int | None = None) -> Iterator[FileRecord]:
    """Yield a file's records. For the last log file, `open_since` is its first sequence number.

    There, records with lower numbers are left from the file's earlier use. One of those ends the
    file, and so does a bad record with no newer header after it.
    """
    if not path.exists():
        raise StorageError(f"{path} is missing")
    with open(path, "rb") as file:
        size, at = os.fstat(file.fileno()).st_size, 0
        while at < size:
            fields = _parse(file.read(_HEADER))
            end = at + 1
            if fields and fields[1] >= (open_since or 0):
                kind, sequence, length, digest = fields
                end = at + _HEADER + length
                data = file.read(min(length, size))
                if len(data) == length and xxhash.xxh3_64_intdigest(data) == digest:
                    yield FileRecord(kind, sequence, data, end)
                    at = end
                    continue
            if open_since is not None and not _has_header(file.fileno(), end, open_since):
                return
            raise damaged(path, f"the record at byte {at} is cut short or fails its checksum")


def read_ahead(records: Iterator[FileRecord]) -> Iterator[FileRecord]:
    """Read and check the next record on another thread, while the caller uses this one."""
    with ThreadPoolExecutor(1, "reader") as pool:
        reading = pool.submit(next, records, None)
        while record := reading.result():
            reading = pool.submit(next, records, None)
            yield record


def _has_header(fd: int, start: int, since: int) -> bool:
    """Whether a newer header follows. Left-over records are skipped: their ids could spell one."""
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as data, memoryview(data) as view:
        while start < len(data) and (start := data.find(_MAGIC, start)) >= 0:
            if fields := _parse(data[start : start + _HEADER]):
                _, sequence, length, digest = fields
                if sequence >= since:
                    return True
                end = start + _HEADER + length
                if xxhash.xxh3_64_intdigest(view[start + _HEADER : end]) == digest:
                    start = end
                    continue
            start += 1
    return False
