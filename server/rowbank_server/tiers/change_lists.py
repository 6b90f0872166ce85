"""Which of a cell's cold rows changed when, so that an increment need not read the others.

Each write to RocksDB adds a note of its ids to the cell's *change list*, which is in RocksDB too,
and so in every recovery point. Old notes are dropped once a scan would cost no more than they do.
"""

import functools
import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .entries import take
from .rocks import Cursor, Rocks, list_prefix

_NOTED = np.dtype([("id", "<i8"), ("sequence", "<i8")])
_HEAD = struct.Struct("<QQ")  # The sequence number up to which notes are gone, and the ids left.
_ORDER = struct.Struct(">Qq")  # In a note's key: its latest sequence number, and an id with that.
_FRACTION, _LEAST, _MOST = 4, 4096, 1 << 24  # A list keeps a quarter as many ids as there are rows.
# A search for an absent row may end in the first note, and RocksDB then checksums all of that.
_NOTE_IDS = 1024


class ChangeLists:
    def __init__(self, rocks: Rocks) -> None:
        self.start = 0  # Rows written back before the lists were kept are no newer than this.
        self._rocks = rocks
        self._heads: dict[int, tuple[int, int]] = {}  # By handle, for the write-back thread.

    def prepare(self, cells: NDArray[np.void], entries: NDArray[np.void]) -> Callable[[], None]:
        """What the write-back thread must call once it has written these rows."""
        # The rows that a table starts with are no changes to it.
        entries = take(entries, entries["sequence"] > cells["published"][entries["cell"]])
        numbers = np.flatnonzero(np.bincount(entries["cell"]))
        handles, rows = cells["handle"][numbers].tolist(), cells["rows"][numbers].tolist()
        return functools.partial(self._add, entries, handles, rows)

    def forget(self, handle: int) -> None:
        self._heads.pop(handle, None)

    def changed(self, cursor: Cursor, handle: int, since: int) -> list[NDArray[np.int64]] | None:
        """The ids written with a later sequence number, or None if the list is too short."""
        prefix = list_prefix(handle)
        head = next((value for _, value in cursor.items(prefix, prefix)), None)  # It comes first.
        if since < max(_HEAD.unpack(head)[0] if head else 0, self.start):
            return None
        values = (value for _, value in cursor.items(prefix + _ORDER.pack(since + 1, 0), prefix))
        notes = (np.frombuffer(value, _NOTED) for value in values)
        return [note["id"][note["sequence"] > since] for note in notes]

    def _add(self, entries: NDArray[np.void], handles: list[int], rows: list[int]) -> None:
        if not handles:
            return
        entries = take(entries, entries["cell"].argsort(kind="stable"))
        noted = np.empty(len(entries), _NOTED)
        noted["id"], noted["sequence"] = entries["id"], entries["sequence"]
        notes = np.split(noted, np.flatnonzero(np.diff(entries["cell"])) + 1)
        values, deleted, heads = {}, list[bytes](), {}
        for handle, stored, note in zip(handles, rows, notes):
            prefix, most = list_prefix(handle), min(max(stored // _FRACTION, _LEAST), _MOST)
            gone, count = self._head(handle)
            if count + len(note) > most:
                gone, count = self._shorten(prefix, gone, count, most * 3 // 4 - len(note), deleted)
            if len(note) > most:
                gone = max(gone, int(note["sequence"].max()))
            for start in range(0, len(note), _NOTE_IDS):
                part = note[start : start + _NOTE_IDS]
                row_id, latest = part[part["sequence"].argmax()].tolist()
                if latest > gone:
                    values[prefix + _ORDER.pack(latest, row_id)] = part.tobytes()
                    count += len(part)
            values[prefix], heads[handle] = _HEAD.pack(gone, count), (gone, count)
        self._rocks.replace(values, deleted)
        self._heads |= heads

    def _head(self, handle: int) -> tuple[int, int]:
        if handle not in self._heads:
            head = self._rocks.get_one(list_prefix(handle))
            self._heads[handle] = _HEAD.unpack(head) if head else (0, 0)
        return self._heads[handle]

    def _shorten(
        self, prefix: bytes, gone: int, count: int, most: int, deleted: list[bytes]
    ) -> tuple[int, int]:
        """Add the oldest notes to `deleted` until at most that many ids are left."""
        for key, value in self._rocks.cursor().items(prefix + _ORDER.pack(gone + 1, 0), prefix):
            latest = _ORDER.unpack(key[len(prefix) :])[0]
            if count <= most and latest > gone:
                return gone, count
            deleted.append(key)
            gone, count = latest, count - len(value) // _NOTED.itemsize
        return gone, 0
