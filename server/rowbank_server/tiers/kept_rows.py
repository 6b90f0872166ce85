"""The old versions of the rows that changed while a snapshot was open."""

import collections
import contextlib
import functools
import mmap
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, ClassVar

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.rows import copy
from rowbank_proto import memfd
from rowbank_proto.errors import SnapshotLost

from .entries import GRAIN, Rows, addresses_of, put, take
from .file_chores import WriteBehind, in_background, spilled_zeros
from .index import Index

# A full index is followed by a larger one, since growing it would hold up the writer.
_FIRST_ROWS, _MOST_ROWS = 1 << 12, 1 << 22
_QUEUED_BYTES = 256 << 20  # For all snapshots together.
_BRIEF_BYTES = 256 << 20  # A smaller file, like a mirror's, is usually gone before it is flushed.


class KeptRows:
    """Their records and indexes go to temporary files or, if the disk is full, to memory.

    A thread of its own writes and indexes them, since new pages and the disk can both be slow.
    """

    _queued: ClassVar[collections.deque[tuple[Future[None], int]]] = collections.deque()

    def __init__(self, folder: Path) -> None:
        self.count = 0  # Rows that were added.
        self._folder = folder
        self._file: BinaryIO | None = None
        self._size, self._behind = 0, WriteBehind(_BRIEF_BYTES)
        self._indexes: list[Index] = []
        self._room = self._rows = 0
        self._mapped = np.empty(0, np.float32)
        self._lock = threading.Lock()  # For all of the above.
        self._writer = ThreadPoolExecutor(1, "kept-rows")
        self._last: Future[None] = Future()
        self._failure = ""

    def add(self, rows: Rows) -> None:
        """Take these rows over, under the shard's lock. It waits if the writer is far behind."""
        queued = self._queued
        while queued and (queued[0][0].done() or sum(size for _, size in queued) > _QUEUED_BYTES):
            queued.popleft()[0].result()
        self._last = self._writer.submit(self._store, rows)
        queued.append((self._last, rows.data.nbytes + rows.entries.nbytes))
        self.count += len(rows.entries)

    def reader(self) -> Callable[[Rows, NDArray[np.int64], NDArray[np.int64]], NDArray[np.int64]]:
        """Gives `_fill` for the rows that were added, once some are. That needs no lock."""
        return functools.partial(self._fill, self._last)

    def close(self) -> None:
        """Unmapping and removing a file of some gigabytes takes seconds."""
        self._failure = "its reader let it go"
        self._writer.shutdown(wait=False)
        if self.count:
            in_background(self._remove)

    def _store(self, rows: Rows) -> None:
        with self._lock:
            try:
                if not self._failure:
                    self._index(rows.entries, self._append(rows.data.data.cast("B")))
            except Exception as error:
                self._failure = str(error) or repr(error)

    def _index(self, entries: NDArray[np.void], start: int) -> None:
        places = entries["place"] + np.int64(start // (4 * GRAIN))
        entries["tick"], entries["place"] = places >> 32, places  # The file may exceed 64 GiB.
        if len(entries) > self._room:
            self._room = max(min(max(4 * self._rows, _FIRST_ROWS), _MOST_ROWS), len(entries))
            self._indexes.append(Index(self._room, functools.partial(spilled_zeros, self._folder)))
        self._indexes[-1].insert(entries)
        self._room, self._rows = self._room - len(entries), self._rows + len(entries)

    def _fill(
        self,
        last: Future[None],
        rows: Rows,
        words: NDArray[np.int64],
        which: NDArray[np.int64],
    ) -> NDArray[np.int64]:
        """Fill in those of `which` that are kept, and return the rest."""
        last.result()
        copies = []
        with self._lock:
            if self._failure:
                raise SnapshotLost(f"the snapshot is gone: {self._failure}")
            self._map()
            for index in self._indexes:
                slots = index.find_entries(take(rows.entries, which))
                found, entries = which[slots >= 0], take(index.slots, slots[slots >= 0])
                source = addresses_of(entries) + (entries["tick"].astype(np.int64) << 32) * GRAIN
                entries["place"] = rows.entries["place"][found]
                if len(found):
                    sizes = np.minimum(words[found], len(self._mapped) - source)
                    target = (rows.data, addresses_of(entries), sizes)
                    copies.append((self._mapped, source, *target))
                put(rows.entries, found, entries)
                which = which[slots < 0]
        for places in copies:  # These may wait for the disk, and must not hold up the writer.
            copy(*places)
        return which

    def _map(self) -> None:
        """It maps room to grow into, since a new mapping has to fault every page in again."""
        if self._file and self._mapped.nbytes < self._size:
            size = self._size
            with contextlib.suppress(OSError):
                os.ftruncate(self._file.fileno(), 2 * size)
                size *= 2
            memory = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)
            old, self._mapped = [self._mapped], np.frombuffer(memory, np.float32)
            in_background(old.clear)

    def _append(self, data: memoryview) -> int:
        """Returns where in the file it starts."""
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            _write(self._file, data, self._size)
        except OSError:
            old, self._file = self._file, open(memfd.create(), "r+b", 0)  # noqa: SIM115
            self._mapped = np.empty(0, np.float32)
            if old:
                with old:
                    for start in range(0, self._size, 1 << 24):
                        _write(self._file, os.pread(old.fileno(), 1 << 24, start), start)
            _write(self._file, data, self._size)
        self._size += len(data)
        self._behind.follow(self._file.fileno(), self._size)
        return self._size - len(data)

    def _remove(self) -> None:
        with self._lock:
            self._indexes, self._mapped = [], np.empty(0, np.float32)
            if self._file:
                self._file.close()


def _write(file: BinaryIO, data: bytes | memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        data, offset = data[written:], offset + written
