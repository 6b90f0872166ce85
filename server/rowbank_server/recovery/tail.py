"""Reading the log from a position on, while it is being written, and without the shard's lock."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from rowbank_proto.errors import PositionLost

from .log import Log
from .records import Kind, header_at, record_bytes


class Place(NamedTuple):
    """A point between two records, and the shard's position there."""

    number: int
    offset: int
    boot: int
    sequence: int


def find(log: Log, boot: int, sequence: int, near: Place | None) -> Place:
    """The last place with that position. The search starts `near`, if that is not past it."""
    starts = [Place(number, 0, *at) for number, at in sorted(log.starts.copy().items())]
    for start in filter(None, [near, *starts]):
        found = None
        with contextlib.suppress(FileNotFoundError):  # A point has replaced that file.
            for place in _walk(log, start):
                if place[2:] == (boot, sequence):
                    found = place
                elif found or place.sequence > sequence:
                    break
        if found:
            return found
    raise PositionLost("the primary's log does not lead on from this copy")


def batch_end(log: Log, place: Place, enough: int) -> Place:
    """Where the next records end, within that file."""
    last = place
    for after in _walk(log, place):
        if after.number > place.number or last.offset - place.offset >= enough:
            break
        last = after
    return last


def _walk(log: Log, place: Place) -> Iterator[Place]:
    (last, size), (first, offset, boot, sequence) = log.end, place
    for number in range(first, last + 1):
        with open(log.path(number), "rb", 0) as file:
            end = size if number == last else os.fstat(file.fileno()).st_size
            yield Place(number, offset, boot, sequence)
            while offset < end:
                kind, sequence, length = header_at(log.path(number), file.fileno(), offset)
                offset += record_bytes(length)
                if kind == Kind.BOOT:
                    boot = int.from_bytes(os.pread(file.fileno(), 8, offset - 8), "little")
                yield Place(number, offset, boot, sequence)
        offset = 0
