"""Tables frozen at one moment, to be read page by page while training goes on.

A snapshot is a capture of the memory tiers over a view of the cold tier. It copies a row only if
that row changes or leaves memory while it is open. It does not outlive the process.
"""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.backend import aligned_empty
from rowbank_kernels.interface import Store
from rowbank_proto.arrays import DELETED, HISTORY, STORED
from rowbank_proto.errors import InvalidInput, SnapshotLost
from rowbank_proto.framing import Blank, frame, unframe, unpack
from rowbank_proto.limits import MAX_CHANGES, MAX_STEP
from rowbank_proto.routing import BUCKETS, buckets_of
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.shard_state import ShardState
from ..tiers.catching_up import Records, older_rows, renew
from ..tiers.change_lists import by_handle
from ..tiers.cold import fill, fill_from
from ..tiers.cold_pages import ColdPages, Source
from ..tiers.entries import DIRTY, LAST_ID, NEVER, Rows, blank_entries, has_history, pack, take
from ..tiers.index import Filter
from ..tiers.kept_rows import KeptRows
from ..tiers.memory import MemoryTier
from ..tiers.noted_ids import NotedIds
from ..tiers.pasts import Pasts
from .slices import Slices, run_through

# A page is read under the shard's lock, so it is small.
_PAGE_BYTES, _PAGE_ROWS = 4 << 20, 8192
_LISTED_ROWS = 2048  # In a page whose rows may each need a search of RocksDB.
_WALKS = 8  # Slices of the capture's walk that are taken together, since they copy no record.
_FIELDS = ["handle", "room", "horizon", "rows", "spilled", "created"]


@dataclass
class HeldCell:
    """One cell of a snapshot."""

    pasts: Pasts  # With a catalog's array of cells, in which it has the number 1.
    number: int
    handle: int
    words: int  # The room for any of its records.
    horizon: int
    rows: int
    since: int  # -1 for all stored rows.
    spilled: bool
    marks: bool  # Deleted ids are wanted too.
    scans: bool = False  # Its cold rows are read in order, because `ids` does not name them.
    ids: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))  # Sorted.

    @property
    def settings(self) -> NDArray[np.void]:
        return self.pasts.cells


class Page(NamedTuple):
    """Where a cell's rows are, up to the id `last`."""

    last: int
    ids: NDArray[np.int64]  # Those whose newest version may be outside RocksDB.
    cold: list[Source]  # What a scan of RocksDB found, if there was one.

    def within(self, buckets: NDArray[np.bool_]) -> "Page":
        kept = [buckets[buckets_of(entries["id"])] for entries, _ in self.cold]
        cold = [(take(entries, own), rows[own]) for (entries, rows), own in zip(self.cold, kept)]
        return Page(self.last, self.ids[buckets[buckets_of(self.ids)]], cold)


class ShardSnapshot:
    def __init__(
        self,
        state: ShardState,
        since: dict[int, int],
        marks: bool = False,
    ) -> None:
        """`since` maps each cell number to the sequence number after which its rows are wanted.

        For -1, which is all of them, `marks` says whether deleted ids are wanted too.
        """
        self.store = store = state.store
        self.silence = 0.0  # Seconds since its reader was last heard.
        self._cells: dict[int, HeldCell] = {}
        after = np.full(len(store.cells), NEVER)
        for number, sequence in since.items():
            own = Pasts(store.cells[[0, number]])
            own[1] = store.pasts[number]
            handle, *sizes, spilled, created = own.cells[_FIELDS][1].tolist()
            after[number], kinds = max(sequence, created - 1), (spilled > 0, marks or sequence >= 0)
            self._cells[handle] = HeldCell(own, number, handle, *sizes, sequence, *kinds)  # type: ignore[call-arg, arg-type]
        spilled = any(cell.spilled for cell in self._cells.values())
        self._cold = store.cold.view() if spilled else None
        self._pages = ColdPages(self._cold.cursor) if self._cold else None
        self._trail = store.cold.rocks.trail() if spilled else None
        self._noted = NotedIds(store.folder)
        self._is_walked = self._is_sorted = False
        self._sorting = threading.Lock()
        self._kept = KeptRows(store.folder)
        self._capture = store.capture(Filter(after, state.sequence, DIRTY), self._keep, False)

    def cell(self, handle: int) -> HeldCell:
        if handle not in self._cells:
            raise InvalidInput(f"the snapshot has no cell {handle:x}")
        return self._cells[handle]

    def scan(self, request: pb.ScanRequest) -> Slices[bytes]:
        """Read one page. The same request always gets the same page, so it is safe to retry."""
        cell = self.cell(request.cell)
        first = request.after + 1 if request.HasField("after") else 0
        if request.HasField("settings_after"):
            return _settings_page(cell, request.settings_after, first)
        if first > (end := request.last if request.HasField("last") else LAST_ID):
            return frame(pb.ScanReply(), [])[0]
        if len(request.buckets) not in (0, BUCKETS // 8):
            raise InvalidInput(f"a scan must have a bit for each of {BUCKETS} buckets, or none")
        bits = np.unpackbits(np.frombuffer(request.buckets, np.uint8), bitorder="little")
        buckets = bits > 0 if len(bits) else None
        last, ids, sources = yield from self.page(cell, first, end, request.limit, buckets)
        reply = pb.ScanReply(after=last if last < end else None)
        if request.ids_only:
            sources = [(yield from self._reading(cell, ids)), *sources]
            return frame(reply, [_newest(cell, [own for own, _ in sources])[0]["id"].copy()])[0]
        if cell.settings["reset"][1]:
            sources = [(yield from self._reading(cell, ids)), *sources]
            sources = [self._renewed(cell, *source) for source in sources]
        elif len(ids):
            # The rows go right into a reply, which serves unless some must be merged or left out.
            data, records, history = _blank_reply(reply, cell, ids)
            entries = yield from self._read_into(cell, ids, records)
            if not sources and _is_wanted(cell, entries).all():
                _complete(records, history, entries)
                return data
            sources.insert(0, (entries, records))
        return _merge(reply, cell, sources) if sources else frame(reply, [])[0]

    def pages(self, handle: int) -> Iterator[list[NDArray[Any]]]:
        """All of a cell's ids, records and histories, with no pause for other calls."""
        request = pb.ScanRequest(cell=handle, limit=2**31)
        while True:
            reply, payload = unframe(pb.ScanReply, run_through(self.scan(request)))
            yield unpack(reply, payload, np.int64, np.float32, HISTORY)
            if not reply.HasField("after"):
                return
            request.after = reply.after

    def page(
        self,
        cell: HeldCell,
        first: int,
        last: int,
        limit: int,
        buckets: NDArray[np.bool_] | None = None,
    ) -> Slices[Page]:
        """Find the rows with unsigned ids from `first`. It ends where a source has `limit`."""
        while self._check() and not self._is_sorted:
            yield None if self._walk() else self._sort
        large = cell.scans and cell.rows > _PAGE_ROWS
        if large and self._trail and (fetches := self._trail.reach(cell.handle, first)):
            yield functools.partial(wait, fetches)
            self._check()
        most = _LISTED_ROWS if cell.spilled and not cell.scans else _PAGE_ROWS
        limit = max(min(limit, most, _PAGE_BYTES // (4 * cell.words + 32)), 1)
        start, cold = int(cell.ids.searchsorted(np.uint64(first))), []
        if start + limit < len(cell.ids):
            last = min(last, int(cell.ids[start + limit - 1]))
        if self._pages and cell.scans:
            cold.append(self._pages.read(cell.handle, cell.words, first, last, limit))
            if len(cold[0][0]) == limit:
                last = int(cold[0][0]["id"][-1]) % 2**64
        ids = cell.ids[start : cell.ids.searchsorted(np.uint64(last), "right")]
        ids = ids[np.append(True, ids[1:] != ids[:-1])[: len(ids)]]
        page = Page(last, ids.view(np.int64), cold)
        if buckets is None and not cell.settings["strays"][1]:
            return page
        wanted, own = np.zeros(BUCKETS, bool), cell.settings[1]
        wanted[own["bucket_start"] : own["bucket_end"]] = True
        return page.within(wanted if buckets is None else wanted & buckets)

    def unchanged(
        self, tier: MemoryTier, wanted: NDArray[np.void]
    ) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Which of the wanted entries a tier still has as they were, and their slots."""
        slots = tier.index.find_entries(wanted)
        same = (slots >= 0) & self._capture.owed.passes(take(tier.index.slots, slots))
        return same, slots[same]

    def anticipate(self) -> None:
        """Read the cold rows of the next page, while the last is on its way."""
        if self._pages:
            self._pages.read_ahead()

    def close(self) -> None:
        self._capture.failure = "its reader let it go"
        self.store.captures.discard(self._capture)
        self._cold = self._pages = None
        self._kept.close()

    def _check(self) -> bool:
        self.silence = 0.0
        if failure := self._capture.failure:
            raise SnapshotLost(f"the snapshot is gone: {failure}")
        return True

    def _keep(self, rows: Rows) -> None:
        if not self._is_walked:  # The walk may never meet these.
            self._note(rows.entries)
        self._kept.add(rows)

    def _note(self, entries: NDArray[np.void]) -> None:
        self._noted.add(entries["cell"], entries["id"])

    def _walk(self) -> bool:
        """Note the keys of some more rows in memory, and say whether there are others."""
        failure, self._capture.failure = self._capture.failure, "a slice of its walk failed"
        for _ in range(_WALKS):
            for tier, slots in () if self._capture.is_walked else self._capture.walk():
                self._note(take(tier.index.slots, slots))
        self._capture.failure, self._is_walked = failure, self._capture.is_walked
        return not self._is_walked

    def _sort(self) -> None:
        """Give each cell its ids. This runs without the shard's lock, once the walk has ended."""
        with self._sorting:
            if self._is_sorted:
                return
            cold = self._cold
            for index, _ in cold.batches if cold else ():
                entries = take(index.slots, index.slots["cell"] > 0)
                self._note(take(entries, self._capture.owed._replace(flags=0).passes(entries)))
            if cold:  # These writes soon land, and then only this snapshot keeps their memory.
                cold.batches[:] = [batch.spilled(self.store.folder) for batch in cold.batches]
            recent = by_handle(cold.notes if cold else [])
            for cell in self._cells.values():
                listed = None
                if cold and cell.spilled and cell.since >= 0:
                    wanted = (recent.get(cell.handle, []), cell.handle, cell.since)
                    listed = self.store.cold.lists.changed(cold.cursor, *wanted)
                for ids in listed or ():
                    self._noted.add(cell.number, ids)
                cell.scans = cell.spilled and listed is None
            groups = self._noted.by_cell(max(cell.number for cell in self._cells.values()) + 1)
            for cell in self._cells.values():
                cell.ids = groups[cell.number]
            self._noted, self._is_sorted = NotedIds(self.store.folder), True

    def read(self, cell: HeldCell, ids: NDArray[np.int64]) -> Source:
        """Each id's row as it was: unchanged in memory, or else kept, or else cold."""
        return run_through(self._reading(cell, ids))

    def _reading(self, cell: HeldCell, ids: NDArray[np.int64]) -> Slices[Source]:
        records = aligned_empty(len(ids) * cell.words).reshape(-1, cell.words)
        return (yield from self._read_into(cell, ids, records)), records

    def _renewed(
        self, cell: HeldCell, entries: NDArray[np.void], records: NDArray[np.float32]
    ) -> Source:
        """The rows in the present rule's layout."""
        kernels, entries["cell"] = self.store.kernels, 1
        older = older_rows(cell.pasts, entries)
        if len(older := older[entries["flags"][older] & STORED > 0]):
            buffer, addresses = (
                kernels.upload(records[older].reshape(-1)),
                cell.words * np.arange(len(older)),
            )
            renew(
                kernels, cell.pasts, Records(Store(buffer, buffer), addresses, take(entries, older))
            )
            records[older] = kernels.download(buffer).reshape(len(older), -1)
        return entries, records[:, : cell.settings["words"][1]]

    def _read_into(
        self, cell: HeldCell, ids: NDArray[np.int64], records: NDArray[np.float32]
    ) -> Slices[NDArray[np.void]]:
        entries, words = blank_entries(cell.number, ids), np.full(len(ids), cell.words)
        pack(entries, words)
        rows, which = Rows(entries, records.reshape(-1)), np.arange(len(ids))
        for tier in self.store.memory:
            same, slots = self.unchanged(tier, take(entries, which))
            if len(slots):
                fill(rows, words, which[same], tier.peek(slots))
                which = which[~same]
        if len(which) and self._kept.count:
            read, left = self._kept.reader(), list[NDArray[np.int64]]()
            yield lambda: left.append(read(rows, words, which))
            self._check()
            which = left[0]
        if self._cold:
            which = fill_from(self._cold.batches, rows, words, which)
            self._cold.cursor.get(cell.handle, rows, which, words)
        return entries


def _settings_page(cell: HeldCell, step: int, first: int) -> bytes:
    changes = cell.pasts[1].history.changes
    changes = changes[changes["step"].searchsorted(np.uint32(min(step, MAX_STEP)), "right") :][
        first:
    ]
    after = first + MAX_CHANGES - 1 if len(changes) > MAX_CHANGES else None
    return frame(pb.ScanReply(after=after), [changes[:MAX_CHANGES]])[0]


def _newest(
    cell: HeldCell, sources: list[NDArray[np.void]]
) -> tuple[NDArray[np.void], NDArray[np.int64]]:
    """The wanted entries, and their places. The earliest source with an id has its newest."""
    entries, order = sources[0], np.arange(len(sources[0]))
    if len(sources) > 1:
        entries = np.concatenate(sources)
        order = np.unique(entries["id"].astype(np.uint64), return_index=True)[1]
    order = order[_is_wanted(cell, entries)[order]]
    return take(entries, order), order


def _merge(reply: pb.ScanReply, cell: HeldCell, sources: list[Source]) -> bytes:
    entries, order = _newest(cell, [entries for entries, _ in sources])
    records = sources[0][1] if len(sources) == 1 else np.concatenate([own for _, own in sources])
    data, out, history = _blank_reply(reply, cell, entries["id"])
    np.take(records, order, 0, out, mode="clip")  # The default mode copies twice.
    _complete(out, history, entries)
    return data


def _is_wanted(cell: HeldCell, entries: NDArray[np.void]) -> NDArray[np.bool_]:
    wanted = has_history(entries) & (entries["step"] >= cell.horizon)
    if not cell.marks:
        wanted &= entries["flags"] & DELETED == 0
    return wanted & (entries["sequence"] > cell.since)


def _blank_reply(
    reply: pb.ScanReply, cell: HeldCell, ids: NDArray[np.int64]
) -> tuple[bytes, NDArray[np.float32], NDArray[np.void]]:
    """A reply for these ids, and the views through which to fill in its records and histories."""
    words = int(cell.settings["words"][1])
    blanks = Blank(np.float32, len(ids) * words), Blank(HISTORY, len(ids))
    data, (records, history) = frame(reply, [ids, *blanks])
    return data, records.reshape(-1, words), history


def _complete(
    records: NDArray[np.float32], history: NDArray[np.void], entries: NDArray[np.void]
) -> None:
    """Fill in a reply's histories, and clear the records of the ids that have no row."""
    history["step"], history["count"] = entries["step"], entries["count"]
    history["flags"] = entries["flags"] & (STORED | DELETED)
    records[history["flags"] & STORED == 0] = 0
