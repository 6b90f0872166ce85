"""Pages of a scan of RocksDB, each of which may be read before it is asked for."""

import contextlib

import numpy as np
from numpy.typing import NDArray

from rowbank_proto.errors import StorageError

from .entries import LAST_ID
from .rocks import Cursor

Source = tuple[NDArray[np.void], NDArray[np.float32]]  # Entries, and a matrix of their records.
_Start = tuple[int, int, int, int]  # A cell's handle and words, the first id, and the most rows.


class ColdPages:
    """Use it under the shard's lock."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._next: _Start | None = None  # What follows the last page, if that was full.
        self._is_steady = False  # The last page followed the one before it, so the next may too.
        self._ready: Source | None = None

    def read(self, handle: int, words: int, first: int, last: int, limit: int) -> Source:
        """As `Cursor.page`."""
        self._is_steady = self._next == (handle, words, first, limit)
        ready, self._ready, self._next = self._ready, None, None
        if ready and self._is_steady:
            count = ready[0]["id"].astype(np.uint64).searchsorted(np.uint64(last), "right")
            entries, records = ready[0][:count], ready[1][:count]
        else:
            entries, records = self._cursor.page(handle, words, first, last, limit)
        if len(entries) == limit and (end := int(entries["id"][-1]) % 2**64) < LAST_ID:
            self._next = (handle, words, end + 1, limit)
        return entries, records

    def read_ahead(self) -> None:
        """A failure is left for `read` to meet again."""
        if self._next and self._is_steady:
            (handle, words, first, limit), self._is_steady = self._next, False
            with contextlib.suppress(StorageError, MemoryError):
                self._ready = self._cursor.page(handle, words, first, LAST_ID, limit)
