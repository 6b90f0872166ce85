"""Which of a cell's cold rows changed when, so that an increment need not read the others.

Each write to RocksDB adds a note of its ids to the cell's *change list*. The recent notes are in
memory, and go to RocksDB before every recovery point. Old notes are dropped once a scan would cost
no more than they do.
"""

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .entries import take
from .rocks import Cursor, Rocks, list_prefix

_NOTED = np.dtype([("id", "<i8"), ("sequence", "<i8")])
_RAW = np.dtype("V16")  # NumPy copies these whole, and not field by field.
_HEAD = struct.Struct("<QQ")  # The sequence number up to which notes are gone, and the ids left.
_ORDER = struct.Struct(">Qq")  # In a note's key: its latest sequence number, and an id with that.
_FRACTION, _LEAST, _MOST = 4, 4096, 1 << 24  # A list keeps a quarter as many ids as there are rows.
# A search for an absent row may end in the first note, and RocksDB then checksums all of that.
_NOTE_IDS = 1024
_MOST_RECENT = 1 << 21  # Ids in the notes in memory.
_NOTE_COST = 32  # A note itself takes as much memory as this many ids.


class Note(NamedTuple):
    """The ids of one cell that one write had."""

    handle: int
    latest: int  # Of their sequence numbers.
    rows: int  # In the cell, at the time.
    ids: NDArray[np.void]


def by_handle(notes: list[Note]) -> dict[int, list[Note]]:
    found: dict[int, list[Note]] = {}
    for note in notes:
        found.setdefault(note.handle, []).append(note)
    return found


class ChangeLists:
    def __init__(self, rocks: Rocks) -> None:
        self.start = 0  # Rows written back before the lists were kept are no newer than this.
        self._rocks = rocks
        self._heads: dict[int, tuple[int, int]] = {}  # By handle, for the write-back thread.
        self._recent: list[Note] = []
        self._count = 0

    def prepare(self, cells: NDArray[np.void], entries: NDArray[np.void]) -> Callable[[], None]:
        """What the write-back thread must call once it has written these rows."""
        # The rows that a table starts with are no changes to it.
        entries = take(entries, entries["sequence"] > cells["published"][entries["cell"]])
        numbers = np.flatnonzero(np.bincount(entries["cell"]))
        handles, rows = cells["handle"][numbers].tolist(), cells["rows"][numbers].tolist()
        return functools.partial(self._add, entries, handles, rows)

    def forget(self, handle: int) -> None:
        self._heads.pop(handle, None)
        self._recent = [note for note in self._recent if note.handle != handle]

    def recent(self) -> list[Note]:
        """The notes that RocksDB may lack. Any thread may ask, just before it takes a cursor."""
        return self._recent.copy()

    def store(self) -> None:
        """Give RocksDB the recent notes, on the write-back thread.

        They get a file of their own. Their keys lie beyond all rows, so a file with both would
        overlap every other, and even rows that came in order would have to be compacted.
        """
        if self._recent:
            self._rocks.flush()
            for handle, notes in by_handle(self._recent).items():
                self._store_list(handle, notes)
            self._rocks.flush()
        self._recent, self._count = [], 0

    def changed(
        self, cursor: Cursor, recent: list[Note], handle: int, since: int
    ) -> list[NDArray[np.int64]] | None:
        """The ids written with a later sequence number, or None if the list is too short."""
        prefix = list_prefix(handle)
        head = next((value for _, value in cursor.items(prefix, prefix)), None)  # It comes first.
        if since < max(_HEAD.unpack(head)[0] if head else 0, self.start):
            return None
        values = (value for _, value in cursor.items(prefix + _ORDER.pack(since + 1, 0), prefix))
        notes = [np.frombuffer(value, _NOTED) for value in values]
        notes += [note.ids for note in recent if note.latest > since]
        return [note["id"][note["sequence"] > since] for note in notes]

    def _add(self, entries: NDArray[np.void], handles: list[int], rows: list[int]) -> None:
        if not handles:
            return
        if self._count > _MOST_RECENT:
            self.store()
        entries = take(entries, entries["cell"].argsort(kind="stable"))
        noted = np.empty(len(entries), _NOTED)
        noted["id"], noted["sequence"] = entries["id"], entries["sequence"]
        notes = np.split(noted, np.flatnonzero(np.diff(entries["cell"])) + 1)
        for handle, stored, note in zip(handles, rows, notes):
            self._recent.append(Note(handle, int(note["sequence"].max()), stored, note))
        self._count += len(entries) + _NOTE_COST * len(handles)

    def _store_list(self, handle: int, notes: list[Note]) -> None:
        most = min(max(notes[-1].rows // _FRACTION, _LEAST), _MOST)
        noted = np.frombuffer(b"".join(note.ids.tobytes() for note in notes), _NOTED)
        prefix, values, deleted = list_prefix(handle), {}, list[bytes]()
        gone, count = self._head(handle)
        if count + len(noted) > most:
            gone, count = self._shorten(prefix, gone, count, most * 3 // 4 - len(noted), deleted)
        if len(noted) > most:
            gone = max(gone, int(np.partition(noted["sequence"], -most - 1)[-most - 1]))
        noted = noted.view(_RAW)[noted["sequence"] > gone].view(_NOTED)
        for start in range(0, len(noted), _NOTE_IDS):
            part = noted[start : start + _NOTE_IDS]
            row_id, latest = part[part["sequence"].argmax()].tolist()
            values[prefix + _ORDER.pack(latest, row_id)] = part.tobytes()
        head = (gone, count + len(noted))
        self._rocks.replace(values | {prefix: _HEAD.pack(*head)}, deleted)
        self._heads[handle] = head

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
