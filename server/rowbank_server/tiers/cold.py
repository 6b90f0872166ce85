"""The cold tier: RocksDB, written in the background."""

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.rows import copy
from rowbank_proto.errors import StorageError

from .entries import DIRTY, Rows, addresses_of, record_sizes, take
from .index import Index
from .rocks import Cursor, Rocks

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 64 << 20
_BACKLOG_WRITES = 16


class _Write(NamedTuple):
    run: Callable[[], None]
    rows: Index  # So that they can be read back before they land.
    data: NDArray[np.float32]


def fill(cells: NDArray[np.void], rows: Rows, which: NDArray[np.int64], source: Rows) -> None:
    """Give `rows.entries[which]` the history and records of `source`. Takes over its entries."""
    places = rows.entries["place"][which]
    source_at = addresses_of(source.entries)
    source.entries["place"] = places
    words = record_sizes(cells, source.entries)
    copy(source.data, source_at, rows.data, addresses_of(source.entries), words)
    rows.entries[which] = source.entries


class ColdTier:
    """Rows on disk, for the worker thread. A write that fails stays readable, and is retried."""

    def __init__(self, path: Path, cells: NDArray[np.void]) -> None:
        self.rocks = Rocks(path)
        self.failure: StorageError | None = None
        self.reads = 0
        self.writes = 0
        self._cells = cells
        self._backlog: collections.deque[_Write] = collections.deque()
        self._changed = threading.Condition()
        self._closing = False
        self._writer = threading.Thread(target=self._write_all, name="write-back", daemon=True)
        self._writer.start()

    def read(self, rows: Rows, which: NDArray[np.int64], era: int) -> None:
        """Fill in those of `rows.entries[which]` that were ever spilled."""
        which = which[self._cells["spilled"][rows.entries["cell"][which]] > 0]
        with self._changed:
            backlog = list(self._backlog)
        for write in reversed(backlog):
            if len(which):
                slots = write.rows.find_entries(take(rows.entries, which))
                entries = take(write.rows.slots, slots[slots >= 0])
                entries["flags"] &= ~DIRTY & 0xFF
                fill(self._cells, rows, which[slots >= 0], Rows(entries, write.data))
                which = which[slots < 0]
        if len(which):
            self.reads += len(which)
            self.rocks.get(self._cells, rows, which, era)

    def write(self, rows: Rows, era: int) -> None:
        """Queue the dirty ones among `rows`, waiting only if the writer is far behind."""
        entries = take(rows.entries, rows.entries["flags"] & DIRTY > 0)
        if len(entries):
            self.writes += len(entries)
            self._cells["spilled"][entries["cell"]] = 1
            index = Index(len(entries))
            index.insert(entries)
            handles = self._cells["handle"][entries["cell"]]
            words = record_sizes(self._cells, entries)
            run = functools.partial(self.rocks.put, Rows(entries, rows.data), handles, words, era)
            self._queue(_Write(run, index, rows.data))

    def drop(self, wanted: NDArray[np.bool_]) -> None:
        with self._changed:
            backlog = list(self._backlog)
        for write in backlog:  # The cells' numbers will be used again.
            write.rows.remove(take(write.rows.slots, write.rows.select(wanted)))
        for handle in self._cells["handle"][wanted & (self._cells["spilled"] > 0)].tolist():
            run = functools.partial(self.rocks.drop, handle)
            self._queue(_Write(run, Index(), np.empty(0, np.float32)))

    def drain(self) -> None:
        """Wait until RocksDB has every row written so far."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog or self.failure)
            if self.failure:
                raise StorageError(str(self.failure))

    def cursor(self) -> Cursor:
        self.drain()
        return self.rocks.cursor()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._writer.join()
        self.rocks.close()

    def _queue(self, write: _Write) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or not self._is_behind())
            self._backlog.append(write)
            self._changed.notify_all()

    def _is_behind(self) -> bool:
        size = sum(write.data.nbytes for write in self._backlog)
        return size > _BACKLOG_BYTES or len(self._backlog) >= _BACKLOG_WRITES

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._closing)
                if self._closing:
                    return
            failure = None
            try:
                self._backlog[0].run()
            except BaseException as error:  # If this thread ended, the worker would wait for ever.
                failure = StorageError(f"cold rows cannot be written: {error}")
                if not self.failure:
                    log.error("%s", failure)
            with self._changed:
                self.failure = failure
                if not failure:
                    self._backlog.popleft()
                self._changed.notify_all()
            if failure:
                time.sleep(0.25)
