"""Giving back the disk space of dropped, deleted and expired rows.

What sweeps and deletions leave in RocksDB is compacted once that is a quarter of the table.
"""

import logging
import threading
import time
from collections import Counter

from rowbank_proto.errors import StorageError

from ..recovery.journal import Journal
from ..state.shard_state import DISK_BYTES_PER_ID, RECLAIM_BYTES

log = logging.getLogger(__name__)

_FRACTION = 1 / 4  # Of a cell's stored bytes, that must be freed before it is compacted.
_RETRY_SECONDS = 10.0


class Reclaimer:
    """Compacts those cells in RocksDB, then asks for a point, since the last holds the files."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._state = journal, journal.state
        self._compactor: threading.Thread | None = None
        self._compacted: Counter[int] = Counter()
        self._not_before = 0.0
        self._has_pointed = False  # It has asked for a point ahead of the next compaction.
        # Format 1 kept no record of the space that a dropped table had yet to give back.
        handles = self._sizes()
        for handle, size in self._state.store.cold.rocks.bytes_by_edge().items():
            if handle not in handles:
                self._state.freed[handle] = max(self._state.freed[handle], size)

    def work(self) -> None:
        freed = self._state.freed
        if self._compactor:
            if not self._compactor.is_alive():
                self.close()
        elif self._journal.is_taking_point():
            return  # Until it is done, the files that a compaction replaces stay on the disk too.
        elif freed.total() >= RECLAIM_BYTES and time.monotonic() >= self._not_before:
            sizes = self._sizes()
            due = Counter(
                {h: size for h, size in freed.items() if size > _FRACTION * sizes.get(h, 0)}
            )
            if due.total() >= RECLAIM_BYTES:
                self._journal.directory.make_room()
                if not self._has_pointed and self._journal.holds_old_files():
                    self._journal.must_shrink = self._has_pointed = True
                    return
                self._has_pointed = False
                compactor = threading.Thread(target=self._compact, args=[due], daemon=True)
                compactor.start()
                self._compactor = compactor

    def close(self) -> None:
        if self._compactor:
            self._compactor.join()
            self._state.freed -= self._compacted
            self._journal.must_shrink |= bool(self._compacted)
            self._compactor, self._compacted = None, Counter()

    def _sizes(self) -> dict[int, int]:
        cells = self._state.catalog.cells[list(self._state.catalog.owners)]
        sizes = cells["rows"] * (4 * cells["words"] + DISK_BYTES_PER_ID)
        return dict(zip(cells["handle"].tolist(), sizes.tolist()))

    def _compact(self, due: Counter[int]) -> None:
        cold, started = self._state.store.cold, time.monotonic()
        try:
            cold.drain()
            for handle in due:
                cold.rocks.compact(handle)
        except StorageError as error:
            log.error("%s", error)
            self._not_before = time.monotonic() + _RETRY_SECONDS
        else:  # It then rests for as long as it worked.
            self._compacted, self._not_before = due, 2 * time.monotonic() - started
