"""Tables frozen at one moment, to be read page by page while training goes on.

A snapshot is the memory tiers' dirty rows, copied in id order to a temporary file, over a RocksDB
cursor. Neither outlives the process.
"""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_proto.arrays import DELETED, HISTORY, STORED
from rowbank_proto.errors import InvalidInput, StorageError
from rowbank_proto.framing import Blank, frame
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.shard_state import ShardState
from ..tiers.entries import LAST_ID, has_history, record_sizes, take
from ..tiers.rocks import key_order

_PAGE_BYTES = 16 << 20
# How long a reader may be silent: one that renews its snapshot, and one that does not (release 1).
_RENEWED_SECONDS, _UNRENEWED_SECONDS = 12.0, 1800.0
_Source = tuple[NDArray[np.void], NDArray[np.float32]]  # One tier's entries and records in a page.


class _TierRows(NamedTuple):
    """One tier's rows of one cell."""

    ids: NDArray[np.uint64]
    entries: NDArray[np.void]
    offset: int  # Of the first record in the file.


class _Cell(NamedTuple):
    words: int
    horizon: int
    since: int  # -1 for all stored rows.
    spilled: bool
    tiers: list[_TierRows]


class ShardSnapshot:
    def __init__(
        self, state: ShardState, request: pb.SnapshotRequest, since: dict[int, int], folder: Path
    ) -> None:
        """`since` maps each cell number to the sequence number after which its rows are wanted."""
        store, cells = state.store, state.catalog.cells
        self.namespace = request.header.namespace
        self.listing = pb.Listing()  # The reply that announced it, for a request that is repeated.
        self.silence = 0.0  # Seconds since its reader was last heard.
        self.patience = _RENEWED_SECONDS if request.renewed else _UNRENEWED_SECONDS
        self._cells = {
            int(cells["handle"][n]): _Cell(
                int(cells["words"][n]), int(cells["horizon"][n]), after, cells["spilled"][n], []
            )
            for n, after in since.items()
        }
        floors = np.zeros(len(cells), np.int64)
        floors[list(since)] = list(since.values())
        spilled = any(cell.spilled for cell in self._cells.values())
        self._cursor = store.cold.cursor() if spilled else None
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            for tier in store.memory:
                slots = tier.dirty(state.catalog.mask(list(since)))
                entries = take(tier.index.slots, slots)
                newer = np.flatnonzero(entries["sequence"] > floors[entries["cell"]])
                order = newer[key_order(take(entries, newer))]
                self._add_tier(cells, take(entries, order))
                for rows in tier.chunks(slots[order]):
                    self._file.write(rows.data[: record_sizes(cells, rows.entries).sum()].data)
            self._file.flush()
        except OSError as error:
            raise StorageError(f"a snapshot cannot be written in {folder}: {error}") from None

    def _add_tier(self, cells: NDArray[np.void], entries: NDArray[np.void]) -> None:
        offset, start = self._file.tell(), 0
        counts = np.bincount(entries["cell"])
        for number in np.flatnonzero(counts):
            own, cell = entries[start : start + counts[number]], cells[number]
            ids = own["id"].astype(np.uint64)
            self._cells[int(cell["handle"])].tiers.append(_TierRows(ids, own, offset))
            start += len(own)
            offset += 4 * len(own) * int(cell["words"])

    def page(self, request: pb.ScanRequest) -> bytes:
        """Read one page. The same request always gets the same page, so it is safe to retry."""
        self.silence = 0.0
        cell = self._cells.get(request.cell)
        if cell is None:
            raise InvalidInput(f"the snapshot has no cell {request.cell:x}")
        limit = max(min(request.limit, _PAGE_BYTES // (4 * cell.words + 32)), 1)
        first, last = request.after + 1 if request.HasField("after") else 0, LAST_ID
        if first > last:
            return frame(pb.ScanReply(), [])[0]
        # The page ends where the first source would exceed the limit.
        starts = [int(np.searchsorted(held.ids, np.uint64(first))) for held in cell.tiers]
        for held, start in zip(cell.tiers, starts):
            if start + limit < len(held.ids):
                last = min(last, int(held.ids[start + limit - 1]))
        cold = []
        if self._cursor and cell.spilled:
            cold = [self._cursor.page(request.cell, cell.words, first, last, limit)]
            if len(cold[0][0]) == limit:
                last = int(cold[0][0]["id"][-1]) % 2**64
        sources = [self._read(cell, held, start, last) for held, start in zip(cell.tiers, starts)]
        reply = pb.ScanReply(after=last if last < LAST_ID else None)
        return _merge(reply, cell, sources + cold) if sources or cold else frame(reply, [])[0]

    def _read(self, cell: _Cell, held: _TierRows, start: int, last: int) -> _Source:
        end, size = int(np.searchsorted(held.ids, np.uint64(last), "right")), 4 * cell.words
        data = os.pread(self._file.fileno(), (end - start) * size, held.offset + start * size)
        return held.entries[start:end], np.frombuffer(data, np.float32).reshape(-1, cell.words)

    def close(self) -> None:
        self._cursor = None
        self._file.close()


def _merge(reply: pb.ScanReply, cell: _Cell, sources: list[_Source]) -> bytes:
    """Merge the sources into one reply. The earliest source with an id has its newest version."""
    entries, records = sources[0]
    order = np.arange(len(entries))
    if len(sources) > 1:
        entries, records = (np.concatenate(parts) for parts in zip(*sources))
        order = np.unique(entries["id"].astype(np.uint64), return_index=True)[1]
    wanted = has_history(entries) & (entries["step"] >= cell.horizon)
    if cell.since < 0:
        wanted &= entries["flags"] & DELETED == 0
    order = order[(wanted & (entries["sequence"] > cell.since))[order]]
    entries = take(entries, order)
    history = np.empty(len(order), HISTORY)
    history["step"], history["count"] = entries["step"], entries["count"]
    history["flags"] = entries["flags"] & (STORED | DELETED)
    blank = Blank(np.float32, len(order) * cell.words)
    data, (_, out, _) = frame(reply, [entries["id"], blank, history])
    out = out.reshape(-1, cell.words)
    np.take(records, order, 0, out, mode="clip")  # The default mode copies twice.
    out[history["flags"] & STORED == 0] = 0
    return data
