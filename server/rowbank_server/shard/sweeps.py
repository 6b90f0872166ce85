"""Removing expired rows, the marks that deleted ones leave, and strays, whose buckets have moved.

No call can see any of those, so a sweep changes no result, may run at any time, and is not logged.

Each new id pays for some of the sweep of expired rows. Marks are swept once a shard has a quarter
as many as rows of that table, and at least 16,384.
"""

import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rowbank_proto.arrays import DELETED

from ..calls.slices import Slices
from ..state.shard_state import ShardState
from ..tiers.entries import ENTRY, LAST_ID, NEVER, has_history, is_expired, is_stray, take
from ..tiers.index import Filter
from ..tiers.lease import Keys
from ..tiers.store import Tally
from ..tiers.stripes import HASHES

_SLOTS = 1 << 15  # One slice reads about this many slots of the memory tiers' indexes.
_PAGE = 4096  # One slice reads this many rows of RocksDB, or fewer wide ones.
_PAGE_WORDS = 1 << 20
# A sweep's work is counted in rows of RocksDB. Each new id owes it this much, so that it has gone
# round before the table has grown by a fifth. Beyond the credit, the next call waits for it.
_WORK_PER_ID, _CREDIT, _SLOTS_PER_ROW, _LEAST_WORK = 5, 1 << 16, 32, 64
_REST = 20  # With no work owed, it rests this many times as long as the last sweep worked.
# The marks of deleted ids are purged once there are a quarter as many as rows, and this many.
_MARK_FRACTION, _LEAST_MARKS = 4, 1 << 14


class Sweeper:
    def __init__(self, state: ShardState) -> None:
        self._state, self._store, self._cells = state, state.store, state.catalog.cells
        # By cell number: the horizon below which no row is left, with its `created` and `rewinds`.
        self._swept = np.zeros((3, len(self._cells)), np.int64)
        self._running: Iterator[int] | None = None
        self._owed = self._requested = 0
        self._seconds = self._not_before = 0.0

    def work(self) -> bool:
        """Do one slice if a sweep is due, and say whether the next may follow at once."""
        due = self._running or self._owed or time.monotonic() >= self._not_before
        strays = self._cells["strays"][: max(self._state.catalog.owners, default=0) + 1]
        if not (has_strays := strays.any()) or self._owed:
            return bool(due or has_strays) and self._take_slice()
        # Nothing waits for strays, so beside lookups the sweep rests after each slice.
        is_idle, self._requested = self._requested == self._store.requested, self._store.requested
        return self._take_slice() and is_idle

    def keep_up(self) -> None:
        """Sweep now if new ids have come faster than the background could."""
        self._owed += _WORK_PER_ID * self._store.inflow
        self._store.inflow = 0
        while self._owed > _CREDIT and self._take_slice():
            pass

    def count(self, numbers: list[int]) -> Slices[int]:
        """How many rows of these cells have not expired at the moment of the call."""
        for _ in self._sweep(np.array([n for n in numbers if self._cells["strays"][n]], np.int64)):
            yield None
        tally = Tally(self._cells["rows"].copy(), self._cells["horizon"].copy())
        self._store.tallies.add(tally)
        for _ in self._sweep(self._behind(np.array(numbers, np.int64))):
            yield None
        return int(tally.rows[numbers].sum())

    def _take_slice(self) -> bool:
        started = time.monotonic()
        if self._running is None:
            numbers = np.fromiter(self._state.catalog.owners, np.int64)
            numbers = numbers[self._cells["published"][numbers] < NEVER]
            untidy = self._has_marks(numbers) | (self._cells["strays"][numbers] > 0)
            due = np.union1d(self._behind(numbers), numbers[untidy])
            if not len(due):
                self._owed = 0
                return False
            self._running, self._seconds = self._sweep(due), 0.0
        sweep, self._running = self._running, None  # After a failure it starts over.
        work = next(sweep, None)
        self._seconds += time.monotonic() - started
        self._not_before = time.monotonic() + _REST * self._seconds
        if work is not None:
            self._running, self._owed = sweep, max(self._owed - max(work, _LEAST_WORK), 0)
        return True

    def _behind(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """The cells that may have expired rows."""
        horizons, created, rewinds = self._swept[:, numbers]
        horizons[rewinds != self._cells["rewinds"][numbers]] = 0
        horizons[created != self._cells["created"][numbers]] = 0
        return numbers[self._cells["horizon"][numbers] > horizons]

    def _has_marks(self, numbers: NDArray[np.int64] | int) -> NDArray[np.bool_]:
        deleted, rows = self._cells["deleted"][numbers], self._cells["rows"][numbers]
        return (deleted < 0) | (deleted > np.maximum(rows // _MARK_FRACTION, _LEAST_MARKS))

    def _sweep(self, numbers: NDArray[np.int64]) -> Iterator[int]:
        """Leave no row that has expired by now. Yields the work of each slice."""
        then = self._cells[numbers]
        if len(expiring := numbers[(then["horizon"] > 0) | (then["strays"] > 0)]):
            yield from self._sweep_memory(expiring)
        for number, cell in zip(numbers.tolist(), then):
            yield from self._sweep_cold(number, cell)
            if self._is_same(number, cell) and cell["published"] < NEVER:
                self._swept[:, number] = cell["horizon"], cell["created"], cell["rewinds"]
                if self._cells["strays"][number] == cell["strays"]:
                    self._cells["strays"][number] = 0

    def _is_same(self, number: int, cell: np.void) -> bool:
        now = self._cells[number]
        return (now["handle"], now["created"]) == (cell["handle"], cell["created"])

    def _sweep_memory(self, numbers: NDArray[np.int64]) -> Iterator[int]:
        store, first = self._store, 0
        wanted = Filter(np.full(len(self._cells), NEVER), NEVER, 0)
        wanted.after[numbers] = -1
        while first < HASHES:
            slots = sum(len(tier.index.slots) for tier in store.memory)
            width = min(HASHES * _SLOTS // slots, HASHES - first)
            found = [
                take(tier.index.slots, tier.index.collect(np.array([first]), width, wanted))
                for tier in store.memory
            ]
            self._purge(np.concatenate(found))
            first += width
            yield slots * width // HASHES // _SLOTS_PER_ROW
        # Rows that left memory ahead of the walk may not have reached RocksDB yet.
        drops = store.drops
        for index, _ in store.cold.batches():
            entries = take(index.slots, index.slots["cell"] > 0)
            if store.drops != drops:
                return (yield from self._sweep_memory(numbers))
            self._purge(take(entries, wanted.passes(entries)))
            yield len(entries) // _SLOTS_PER_ROW

    def _purge(self, entries: NDArray[np.void]) -> None:
        """Remove expired rows. The lease resets an id only if its latest version has expired."""
        if self._cells["strays"][entries["cell"]].any():
            strays = is_stray(entries, self._cells) & (self._cells["strays"][entries["cell"]] > 0)
            self._purge_strays(take(entries, strays))
            entries = take(entries, ~strays)
        entries = take(entries, is_expired(entries, self._cells["horizon"][entries["cell"]]))
        if len(entries):
            keys = Keys(entries["cell"].copy(), entries["id"].copy())
            self._store.discard(self._store.lease(keys, expiring=True))
            self._state.note_freed(entries)

    def _purge_strays(self, entries: NDArray[np.void]) -> None:
        if len(entries):
            lease = self._store.lease(Keys(entries["cell"].copy(), entries["id"].copy()))
            which = np.flatnonzero(has_history(lease.entries()))
            self._store.overwrite(lease, which, np.zeros(len(which), ENTRY))
            self._store.discard(lease)
            self._state.note_freed(take(entries, which))

    def _sweep_cold(self, number: int, then: np.void) -> Iterator[int]:
        if not self._is_same(number, then):
            return
        store, cell = self._store, self._cells[number]
        handle, words, deleted = int(cell["handle"]), int(cell["room"]), int(cell["deleted"])
        purging, marks = deleted >= 0 and bool(self._has_marks(number)), 0
        limit, first = min(_PAGE, _PAGE_WORDS // words), 0
        trail = store.cold.rocks.trail() if cell["rows"] + deleted > _PAGE else None
        # Marks go straight to RocksDB, so all are there once the writes before now have landed.
        landed = store.cold.fence()
        while purging and not landed():
            yield _PAGE
            if not self._is_same(number, then):
                return
        while cell["spilled"] and first <= LAST_ID:
            if trail:
                trail.reach(handle, first)
            batches = store.cold.batches()  # First, or a write could land unseen between the two.
            cursor = store.cold.rocks.cursor()
            page, _ = cursor.page(handle, words, first, LAST_ID, limit)
            del cursor  # It would keep RocksDB's old files on the disk.
            page["cell"], is_mark = number, page["flags"] & DELETED > 0
            stale = is_expired(page, cell["horizon"]) | (is_mark & purging)
            stale = take(page, stale | is_stray(page, self._cells) if cell["strays"] else stale)
            for index, _ in batches:  # These have newer versions.
                stale = take(stale, index.find_entries(stale) < 0)
            gone = store.erase_cold(stale)
            self._state.note_freed(gone)
            lost = gone["sequence"][
                (gone["step"] >= cell["horizon"]) & ~is_stray(gone, self._cells)
            ]
            cell["forgotten"] = lost.max(initial=cell["forgotten"])
            marks += int(is_mark.sum()) - int((gone["flags"] & DELETED > 0).sum())
            first = int(page["id"][-1]) % 2**64 + 1 if len(page) == limit else LAST_ID + 1
            yield len(page)
            if not self._is_same(number, then):
                return
        if deleted < 0 and cell["deleted"] < 0:
            cell["deleted"] = marks
        elif purging:
            cell["deleted"] = max(cell["deleted"] - deleted, 0)
