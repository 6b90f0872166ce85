"""The cold tier: RocksDB, written in the background."""

import collections
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.backend import aligned_empty
from rowbank_kernels.cpu.rows import copy
from rowbank_proto.errors import StorageError

from .change_lists import ChangeLists, Note
from .entries import DIRTY, ENTRY, LAST_ID, Rows, addresses_of, pack, put, take
from .file_chores import spilled_zeros
from .index import Index
from .pasts import Pasts
from .rocks import Cursor, Rocks

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 64 << 20
_BACKLOG_WRITES = 16
_CHECKPOINT_SLACK = 8  # The backlog may be this many times longer behind a checkpoint.


class KeyedRows(NamedTuple):
    """Rows that can be found by their keys. It never changes, so any thread may read it."""

    rows: Index
    data: NDArray[np.float32]

    @classmethod
    def of(cls, rows: Rows) -> "KeyedRows":
        index = Index(len(rows.entries))
        index.insert(rows.entries)
        return cls(index, rows.data)

    def spilled(self, folder: Path) -> "KeyedRows":
        """A copy in temporary files, for a reader that may keep it for long."""
        index, data = Index(), spilled_zeros(folder, len(self.data), np.float32)
        index.slots = spilled_zeros(folder, len(self.rows.slots), ENTRY)
        index.slots[:], data[:] = self.rows.slots, self.data
        return KeyedRows(index, data)


@dataclass
class _Write:
    run: Callable[[], None]
    batch: KeyedRows | None = None  # So that its rows can be read back before they land.


def fill(rows: Rows, words: NDArray[np.int64], which: NDArray[np.int64], source: Rows) -> None:
    """Give `rows.entries[which]` the history and records of `source`. Takes over its entries.

    `words` has the room for each record in `rows`. After a smaller one, anything may follow.
    """
    source_at = addresses_of(source.entries)
    source.entries["place"] = rows.entries["place"][which]
    sizes = (len(source.data) - source_at).clip(0, words[which])  # Deletions have no records.
    copy(source.data, source_at, rows.data, addresses_of(source.entries), sizes)
    put(rows.entries, which, source.entries)


def fill_from(
    batches: Iterable[KeyedRows], rows: Rows, words: NDArray[np.int64], which: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Fill each of `which` from the first batch that has it, and return the rest."""
    for index, data in batches:
        if len(which):
            slots = index.find_entries(take(rows.entries, which))
            if len(entries := take(index.slots, slots[slots >= 0])):
                entries["flags"] &= ~DIRTY & 0xFF
                fill(rows, words, which[slots >= 0], Rows(entries, data))
                which = which[slots < 0]
    return which


class Reading:
    """Cold rows that are read without the shard's lock. Writes made meanwhile take precedence."""

    def __init__(self, read: Callable[[], Rows]) -> None:
        self._read = read
        self.batches: collections.deque[KeyedRows] = collections.deque()  # The newest first.

    def run(self) -> None:
        self.batches.append(KeyedRows.of(self._read()))


class ColdView(NamedTuple):
    """The cold tier at one moment: the writes that had yet to land, newest first, over RocksDB."""

    batches: list[KeyedRows]
    notes: list[Note]
    cursor: Cursor


class ColdTier:
    """Rows on disk, used under the shard's lock. A failed write stays readable, and is retried."""

    def __init__(self, path: Path, pasts: Pasts) -> None:
        self.rocks = Rocks(path)
        self.lists = ChangeLists(self.rocks)
        self.failure: StorageError | None = None
        self.reads = 0
        self.writes = 0
        self._pasts, self._cells = pasts, pasts.cells
        # No cold row has a higher unsigned id, so a load in order of ids never searches RocksDB.
        self._highest = np.full(len(pasts.cells), LAST_ID, np.uint64)
        self._backlog: collections.deque[_Write] = collections.deque()
        self._readings: weakref.WeakSet[Reading] = weakref.WeakSet()
        self._changed = threading.Condition()
        self._closing = False
        self._writer = threading.Thread(target=self._write_all, name="write-back", daemon=True)
        self._writer.start()

    def may_have(self, numbers: NDArray[np.uint16], ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        spilled = self._cells["spilled"][numbers] > 0
        return spilled & (ids.view(np.uint64) <= self._highest[numbers])

    def read(self, rows: Rows, which: NDArray[np.int64], era: int, reading: Reading | None) -> None:
        """Fill in those of `rows.entries[which]` that were ever spilled."""
        numbers = rows.entries["cell"]
        which = which[self.may_have(numbers[which], rows.entries["id"][which])]
        if len(which):
            words, handles = self._cells["room"][numbers], self._cells["handle"][numbers]
            which = fill_from(reading.batches if reading else (), rows, words, which)
            self._read(self.batches(), handles, words, era, rows, which)

    def reading(self, entries: NDArray[np.void], era: int) -> Reading:
        words, handles = (self._cells[name][entries["cell"]] for name in ("room", "handle"))
        read = functools.partial(self._read, self.batches(), handles, words, era)
        rows = Rows(entries, aligned_empty(pack(entries, words)))
        self._readings.add(reading := Reading(lambda: read(rows, np.arange(len(entries)))))
        return reading

    def write(self, rows: Rows, era: int) -> None:
        """Queue rows, or delete those without history. It waits if the writer is far behind."""
        entries, cells = rows.entries, self._cells
        if len(entries):
            self.writes += len(entries)
            numbers = entries["cell"].astype(np.int64)
            self._highest[numbers[cells["spilled"][numbers] == 0]] = 0
            np.maximum.at(self._highest, numbers, entries["id"].astype(np.uint64))
            cells["spilled"][numbers] = 1
            handles, words = cells["handle"][numbers], self._pasts.record_sizes(entries)
            note = self.lists.prepare(cells, entries)

            def run() -> None:
                self.rocks.put(rows, handles, words, era)
                note()

            batch = KeyedRows.of(rows)
            for reading in self._readings:
                reading.batches.appendleft(batch)
            self._queue(_Write(run, batch))

    def drop(self, wanted: NDArray[np.bool_]) -> None:
        with self._changed:
            for write in self._backlog:  # The cells' numbers will be used again.
                if write.batch:
                    index, data = write.batch
                    write.batch = KeyedRows.of(Rows(take(index.slots, index.select(~wanted)), data))
        if handles := self._cells["handle"][wanted & (self._cells["spilled"] > 0)].tolist():
            self._queue(_Write(functools.partial(self._drop, handles)))

    def batches(self) -> list[KeyedRows]:
        """The writes that have yet to land, newest first. Ask before reading RocksDB."""
        with self._changed:
            return [write.batch for write in reversed(self._backlog) if write.batch]

    def view(self) -> ColdView:
        # In this order, or a write could land unseen between two of them.
        return ColdView(self.batches(), self.lists.recent(), self.rocks.cursor())

    def checkpoint(self, path: Path) -> Future[None]:
        """Have a checkpoint made of just the rows that were written so far."""
        done: Future[None] = Future()

        def run() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    self.lists.store()
                    self.rocks.checkpoint(path)
                    done.set_result(None)
                except BaseException as error:  # The point fails, and the writes behind it go on.
                    done.set_exception(error)

        self._queue(_Write(run))
        return done

    def fence(self) -> Callable[[], bool]:
        """A test of whether RocksDB has every row written so far, which raises if it cannot."""
        with self._changed:
            last = self._backlog[-1] if self._backlog else None

        def has_landed() -> bool:
            with self._changed:
                if self.failure:
                    raise StorageError(str(self.failure))
                return self._closing or all(write is not last for write in self._backlog)

        return has_landed

    def drain(self) -> None:
        """Wait until RocksDB has every row written so far. Any thread may."""
        has_landed = self.fence()
        with self._changed:
            self._changed.wait_for(has_landed)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._writer.join()
        self.rocks.close()

    def _read(
        self,
        batches: list[KeyedRows],
        handles: NDArray[np.int64],
        words: NDArray[np.int64],
        era: int,
        rows: Rows,
        which: NDArray[np.int64],
    ) -> Rows:
        if len(which := fill_from(batches, rows, words, which)):
            self.reads += len(which)
            self.rocks.get(rows, which, handles, words, era)
        return rows

    def _drop(self, handles: list[int]) -> None:
        for handle in handles:
            self.rocks.drop(handle)
            self.lists.forget(handle)

    def _queue(self, write: _Write) -> None:
        with self._changed:
            first = self._backlog[0] if self._backlog else None

            def has_room() -> bool:
                if not self._is_behind(1):
                    return True
                # One write must land for each that joins, unless a checkpoint holds them all up.
                moves = self._backlog[0] is not first or not self._backlog[0].batch
                return moves and not self._is_behind(_CHECKPOINT_SLACK)

            self._changed.wait_for(lambda: self.failure or has_room())
            self._backlog.append(write)
            self._changed.notify_all()

    def _is_behind(self, slack: int) -> bool:
        size = sum(write.batch.data.nbytes for write in self._backlog if write.batch)
        return size > slack * _BACKLOG_BYTES or len(self._backlog) >= slack * _BACKLOG_WRITES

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
