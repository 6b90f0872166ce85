"""The old versions of the rows that changed while a snapshot was open."""

import contextlib
import functools
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.rows import copy

from .entries import GRAIN, Rows, addresses_of, put, take
from .file_chores import WriteBehind, in_background
from .index import Index

# A full index is followed by a larger one, since growing it would hold up the shard.
_FIRST_ROWS, _MOST_ROWS = 1 << 12, 1 << 20
_BRIEF_BYTES = 256 << 20  # A smaller file, like a mirror's, is usually gone before it is flushed.


class KeptRows:
    """Their records go to a temporary file or, if the disk is full, to memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self._size, self._behind = 0, WriteBehind(_BRIEF_BYTES)
        self._indexes: list[Index] = []
        self._room = self._rows = 0
        self._mapped = np.empty(0, np.float32)

    def add(self, rows: Rows) -> None:
        entries = rows.entries
        places = entries["place"] + np.int64(self._size // (4 * GRAIN))
        self._append(rows.data.data.cast("B"))
        entries["tick"], entries["place"] = places >> 32, places  # The file may exceed 64 GiB.
        if len(entries) > self._room:
            self._room = max(min(max(4 * self._rows, _FIRST_ROWS), _MOST_ROWS), len(entries))
            self._indexes.append(Index(self._room))
        self._indexes[-1].insert(entries)
        self._room, self._rows = self._room - len(entries), self._rows + len(entries)

    def fill(
        self, rows: Rows, words: NDArray[np.int64], which: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], list[Callable[[], None]]]:
        """Fill in the entries of those of `which` that are kept, and return the rest.

        Also returns what copies their records. That may wait for the disk, and needs no lock.
        """
        if self._file and len(which) and self._mapped.nbytes < self._size:
            # It maps room to grow into, since a new mapping has to fault every page in again.
            size = self._size
            with contextlib.suppress(OSError):
                os.ftruncate(self._file.fileno(), 2 * size)
                size *= 2
            memory = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)
            old, self._mapped = [self._mapped], np.frombuffer(memory, np.float32)
            in_background(old.clear)
        copies: list[Callable[[], None]] = []
        for index in self._indexes:
            slots = index.find_entries(take(rows.entries, which))
            found, entries = which[slots >= 0], take(index.slots, slots[slots >= 0])
            source = addresses_of(entries) + (entries["tick"].astype(np.int64) << 32) * GRAIN
            entries["place"] = rows.entries["place"][found]
            if len(found):
                places = (self._mapped, source, rows.data, addresses_of(entries), words[found])
                copies.append(functools.partial(copy, *places))
            put(rows.entries, found, entries)
            which = which[slots < 0]
        return which, copies

    def close(self) -> None:
        """Unmapping and removing a file of some gigabytes takes seconds."""
        file, memory = self._file, [self._indexes, self._mapped]
        self._file, self._indexes, self._mapped = None, [], np.empty(0, np.float32)
        if file:
            in_background(functools.partial(_remove, file, memory))

    def _append(self, data: memoryview) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            _write(self._file, data, self._size)
        except OSError:
            old, self._file = self._file, open(os.memfd_create("rowbank"), "r+b", 0)  # noqa: SIM115
            self._mapped = np.empty(0, np.float32)
            if old:
                with old:
                    for start in range(0, self._size, 1 << 24):
                        _write(self._file, os.pread(old.fileno(), 1 << 24, start), start)
            _write(self._file, data, self._size)
        self._size += len(data)
        self._behind.follow(self._file.fileno(), self._size)


def _remove(file: BinaryIO, memory: list[object]) -> None:
    memory.clear()
    file.close()


def _write(file: BinaryIO, data: bytes | memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        data, offset = data[written:], offset + written
