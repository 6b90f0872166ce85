"""Removing expired rows.

An expired row already reads as its initial value, so a sweep changes no result, may run at any
time, and is not logged.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..state.shard_state import ShardState
from ..tiers.entries import LAST_ID, has_history
from ..tiers.store import Keys

_SLOTS = 1 << 17  # One slice of a sweep reads this many slots of a memory tier's index.
_PAGE = 4096  # One slice of a sweep reads this many rows of RocksDB.


class Sweeper:
    """Sweeps a cell, a slice at a time, whenever its horizon has moved on by its expiry period."""

    def __init__(self, state: ShardState) -> None:
        self._state = state
        self._swept: dict[int, int] = {}  # The horizon at each handle's last sweep.
        self._running: Iterator[None] | None = None

    def work(self) -> bool:
        """Do one slice, and say whether there was any to do."""
        if self._running is None:
            cells = self._state.catalog.cells
            numbers = np.fromiter(self._state.catalog.owners, np.int64)
            numbers = numbers[cells["horizon"][numbers] > 0]
            handles = cells["handle"][numbers].tolist()
            self._swept = {handle: self._swept.get(handle, 0) for handle in handles}
            moved = cells["horizon"][numbers] - list(self._swept.values())
            due = numbers[moved >= np.maximum(cells["expire_after"][numbers], 1)].tolist()
            if not due:
                return False
            self._running = self._sweep(due)
        if next(self._running, True):
            self._running = None
        return True

    def sweep_now(self, numbers: list[int]) -> None:
        """Leave no expired row in these cells."""
        numbers = [n for n in numbers if self._state.catalog.cells["horizon"][n]]
        if numbers:
            for _ in self._sweep(numbers, whole=True):
                pass

    def _sweep(self, numbers: list[int], whole: bool = False) -> Iterator[None]:
        store, cells = self._state.store, self._state.catalog.cells
        handles = cells["handle"][numbers].tolist()
        self._swept.update(zip(handles, cells["horizon"][numbers].tolist()))
        for tier in store.memory:
            # Removals move entries between slices; a later sweep finds any that slip past.
            size = len(tier.index.slots) if whole else _SLOTS
            for start in range(0, len(tier.index.slots), size):
                store.settle()
                found = tier.index.expired(cells, start, start + size)
                for at in range(0, len(found), _PAGE):
                    part = found[at : at + _PAGE]
                    self._purge(part["cell"].copy(), part["id"].copy())
                yield
        for number, handle in zip(numbers, handles):
            if cells["handle"][number] != handle or not cells["spilled"][number]:
                continue
            first, cursor = 0, store.cold.cursor()
            while first <= LAST_ID and cells["handle"][number] == handle:
                page, _ = cursor.page(handle, cells["words"][number], first, LAST_ID, _PAGE)
                ids = page["id"][has_history(page) & (page["step"] < cells["horizon"][number])]
                self._purge(np.full(len(ids), number, np.uint16), ids)
                self._state.note_freed(number, len(ids))
                yield
                if len(page) < _PAGE:
                    break
                first = int(page["id"][-1]) % 2**64 + 1

    def _purge(self, numbers: NDArray[np.uint16], ids: NDArray[np.int64]) -> None:
        """Remove expired rows. The lease resets an id only if its latest version has expired."""
        if len(ids):
            store = self._state.store
            store.discard(store.lease(Keys(numbers, ids), expiring=True))
