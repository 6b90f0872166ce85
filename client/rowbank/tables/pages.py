"""Reading a snapshot's rows, a page from each cell at a time."""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.arrays import HISTORY, STORED
from rowbank_proto.errors import Moved, SnapshotLost
from rowbank_proto.framing import unpack
from rowbank_proto.routing import BUCKETS
from rowbank_proto.specs import bucket_count, handle_of
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.connection import Connection
from ..net.link import Link, Reply
from ..net.workers import Task
from ..utils.checks import ROW_TYPES
from .idle_rows import NO_CHANGES, Changes, caught_up, history_of, read_changes
from .rows import (
    Columns,
    RowBlock,
    column_slices,
    initial_weights,
    state_places,
    state_widths,
    weight_bits,
    words_of,
)
from .survey import Found

_LAST_ID = 2**64 - 1
_PAGE_BYTES = 8 << 20  # Of one page from each of a table's cells together.
_SAMPLE_ROWS = 512

Span = tuple[int, int]  # Unsigned ids: the one before the first, and the last.
EVERY_ID = (-1, _LAST_ID)


class TornRow(SnapshotLost):
    """A row has changed in only some of its column slices, so the changes do not describe it."""


class SnapshotReader:
    """Any client of the namespace may read a snapshot, for as long as its owner keeps it."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        tables: dict[str, Found],
        incremental: Collection[str],
    ) -> None:
        """Of the `incremental` tables, the snapshot has only what changed."""
        self._connection = connection
        self.name = name  # What the shards know it by.
        self.tables, self.incremental = tables, incremental
        self._histories: dict[str, Any] = {}

    def changes(self, name: str, step: int = 0) -> Changes:
        """The changes of a table's settings after that step."""
        return read_changes(self._connection, self.name, self.tables[name].table, step)

    def history(self, name: str) -> Any:
        """Its whole history of settings, or None."""
        if name not in self._histories:
            found = self.tables[name]
            self._histories[name] = history_of(found.table.spec, found.step, [self.changes(name)])
        return self._histories[name]

    def settled(self, name: str, step: int) -> Changes:
        """The history for a copy of its up-to-date rows, which starts at that step."""
        return history.settled(step) if (history := self.history(name)) else NO_CHANGES

    def spans(self, name: str, count: int) -> list[Span]:
        """Divide a table's ids into about that many spans of equal rows, judging by samples."""
        found = self.tables[name]
        record, edges = found.table, [-1]
        cell = max(range(len(record.cells)), key=lambda at: bucket_count(record.cells[at]))
        wanted = found.rows * bucket_count(record.cells[cell]) // BUCKETS // count
        while count > 1 and len(edges) < 4 * count:
            stream = _Stream(self._connection, self.name, record, cell, _SAMPLE_ROWS, edges[-1])
            ids = stream.take(reach := stream.fill(-1))[0]
            first = int(ids[0]) if len(ids) else reach
            edge = max(first + (reach - first) * wanted // max(len(ids), 1), reach)
            if edge >= _LAST_ID:
                break
            edges.append(edge)
        return list(itertools.pairwise([*edges, _LAST_ID]))

    def blocks(
        self,
        name: str,
        part: table_pb2.Table | None = None,
        span: Span = EVERY_ID,
        buckets: bytes = b"",
    ) -> Iterator[RowBlock]:
        """The table in unsigned id order, ids without a stored row included (see their flags).

        Each row is as it last changed, so it means something only beside the table's history.
        `part` may stand for some of its cells, and `buckets` is as in a ScanRequest.
        """
        record, (last, end) = part or self.tables[name].table, span
        parts = max(len(record.cells) // len(column_slices(record)), 1)
        limit = max(_PAGE_BYTES // (_row_bytes(record) * parts), 16)
        streams = [
            _Stream(self._connection, self.name, record, index, limit, last, buckets)
            for index in range(len(record.cells))
        ]
        while last < end:
            last = min(end, *(stream.fill(last) for stream in streams))
            slices: dict[Columns, list[list[NDArray[Any]]]] = {}
            for stream in streams:
                slices.setdefault(stream.columns, []).append(stream.take(last))
            block, whole = _assemble(record, slices)
            # Only asynchronous trainers, or a write under way, leave a row in some slices alone.
            if not whole.all() and name in self.incremental:
                raise TornRow(f"a row of table {name!r} was being changed")
            if whole.any():
                yield block.select(whole)

    def current_blocks(self, name: str, span: Span = EVERY_ID) -> Iterator[RowBlock]:
        """The same rows as they are at the snapshot's step."""
        spec = self.tables[name].table.spec
        return (caught_up(spec, self.history(name), own) for own in self.blocks(name, span=span))

    def block_of(self, name: str, ids: NDArray[np.int64]) -> RowBlock:
        """The rows of these distinct, ascending ids, stored or not, as they are at that step."""
        dense, unsigned = _blank(self.tables[name].table, ids, np.zeros), ids.view(np.uint64)
        span = (int(unsigned.min()) - 1, int(unsigned.max())) if len(ids) else (0, 0)
        for block in self.blocks(name, span=span):
            places = np.searchsorted(ids, block.ids).clip(max=len(ids) - 1)
            wanted = ids[places] == block.ids
            _put(dense, places[wanted], block.select(wanted), slice(None))
        return self.completed(name, dense)

    def completed(self, name: str, block: RowBlock) -> RowBlock:
        """Give a block's ids without a row their initial ones, and bring all up to date."""
        assert block.history is not None
        spec, absent = self.tables[name].table.spec, block.history["flags"] & STORED == 0
        if absent.any():
            block.weights[torch.from_numpy(absent)] = initial_weights(spec, block.ids[absent])
        return caught_up(spec, self.history(name), block)

    def ids(self, name: str, span: Span = EVERY_ID) -> Iterator[NDArray[np.int64]]:
        """The ids that there are to read, in no order, and once for each slice that has them."""
        record, (after, last) = self.tables[name].table, span
        for index, cell in enumerate(record.cells if after < last else ()):
            request = pb.ScanRequest(name=self.name, cell=handle_of(record, index), ids_only=True)
            request.limit, request.last = _PAGE_BYTES // 8, last
            reply = pb.ScanReply(after=None if after < 0 else after)
            while True:
                if reply.HasField("after"):
                    request.after = reply.after
                reply, payload = _scan(self._connection.by_identity[cell.shard], request)
                yield from filter(len, unpack(reply, payload, np.int64))
                if not reply.HasField("after"):
                    break

    def has_changes(self, name: str) -> bool:
        """Whether there is any row to read."""
        return next(self.ids(name), None) is not None

    def served_blocks(self, name: str, span: Span = EVERY_ID) -> Iterator[RowBlock]:
        """Weights alone: of every id of a bounded table, and of the stored rows of any other."""
        bounded = self.tables[name].table.spec.num_embeddings
        for block in (self.dense_blocks if bounded else self.current_blocks)(name, span=span):
            assert block.history is not None
            block.state = {}
            yield block if bounded else block.select(block.history["flags"] & STORED > 0)

    def dense_blocks(self, name: str, span: Span = EVERY_ID) -> Iterator[RowBlock]:
        """Every id of a bounded table in order, stored or not, as it is at the snapshot's step."""
        record, blocks = self.tables[name].table, self.blocks(name, span=span)
        block = next(blocks, None)
        for ids in id_ranges(record, span):
            dense = _blank(record, ids, np.zeros)
            while block:
                own = slice(*np.searchsorted(block.ids, [ids[0], ids[-1] + 1]).tolist())
                _put(dense, block.ids[own] - ids[0], block, own)
                if own.stop < len(block.ids):
                    break
                block = next(blocks, None)
            yield self.completed(name, dense)


def _put(target: RowBlock, places: NDArray[np.int64], source: RowBlock, own: slice) -> None:
    assert target.history is not None and source.history is not None
    target.weights[torch.from_numpy(places)] = source.weights[own]
    target.history[places] = source.history[own]
    for name, values in source.state.items():
        target.state[name][places] = values[own]


def _scan(link: Link, request: pb.ScanRequest) -> Reply:
    try:
        return link.exchange("Scan", request)
    except Moved as error:  # Its shard was retired, and then stopped.
        raise SnapshotLost(str(error)) from None


class _Stream:
    """One cell's pages, fetched one ahead."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        record: table_pb2.Table,
        index: int,
        limit: int,
        after: int,
        buckets: bytes = b"",
    ) -> None:
        cell = record.cells[index]
        self.columns = (cell.column_start, cell.column_end)
        self._words = words_of(record.spec, self.columns)
        self._workers, self._link = connection.workers, connection.by_identity[cell.shard]
        self._fields = {"name": name, "cell": handle_of(record, index), "limit": limit}
        self._fields["buckets"] = buckets
        self._reach = -1  # Every id up to this has arrived.
        self._page: list[NDArray[Any]] = []
        self._next = self._fetch(None if after < 0 else after)

    def _fetch(self, after: int | None) -> Task[tuple[Any, memoryview]]:
        request = pb.ScanRequest(after=after, **self._fields)  # type: ignore[arg-type]
        return self._workers.submit(_scan, self._link, request)

    def fill(self, taken: int) -> int:
        if self._reach <= taken:
            reply, payload = self._next.result()
            ids, records, history = unpack(reply, payload, np.uint64, np.float32, HISTORY)
            self._page = [ids, records.reshape(-1, self._words), history]
            self._reach = reply.after if reply.HasField("after") else _LAST_ID
            if self._reach < _LAST_ID:
                self._next = self._fetch(self._reach)
        return self._reach

    def take(self, last: int) -> list[NDArray[Any]]:
        count = np.searchsorted(self._page[0], np.uint64(last), "right")
        taken = [array[:count] for array in self._page]
        self._page = [array[count:] for array in self._page]
        return taken


def _assemble(
    record: table_pb2.Table, slices: dict[Columns, list[list[NDArray[Any]]]]
) -> tuple[RowBlock, NDArray[np.bool_]]:
    """Join the cells' pages into one block, and say which rows are in every slice."""
    spec, pages = record.spec, [page for pages in slices.values() for page in pages]
    # Each page is in order already, which the stable sort turns to account.
    every = np.sort(np.concatenate([page[0] for page in pages]), kind="stable")
    starts = np.flatnonzero(np.append(True, every[1:] != every[:-1])[: len(every)])
    ids = every[starts]
    block = _blank(record, ids.view(np.int64), np.empty)
    assert block.history is not None
    bits = weight_bits(spec, block.weights)
    for (start, end), own in slices.items():
        for page_ids, records, history in own:
            rows = slice(None) if len(page_ids) == len(ids) else np.searchsorted(ids, page_ids)
            block.history[rows] = history
            bits[rows, start:end] = weight_bits(spec, records)[:, : end - start]
            for name, (words, target) in state_places(record, (start, end)).items():
                block.state[name][rows, target] = records[:, words]
    return block, np.diff(starts, append=len(every)) == len(slices)


def _blank(record: table_pb2.Table, ids: NDArray[np.int64], make: Callable[..., Any]) -> RowBlock:
    """An unfilled block for these ids. `make` allocates the state and the histories."""
    spec, widths = record.spec, state_widths(record.spec, column_slices(record))
    return RowBlock(
        ids,
        torch.empty(len(ids), spec.dim, dtype=ROW_TYPES[spec.row_type], device="cpu"),
        {name: make((len(ids), width), np.float32) for name, width in widths.items()},
        make(len(ids), HISTORY),
    )


def _row_bytes(record: table_pb2.Table) -> int:
    return 4 * sum(words_of(record.spec, columns) + 6 for columns in column_slices(record))


def id_ranges(record: table_pb2.Table, span: Span = EVERY_ID) -> Iterator[NDArray[np.int64]]:
    """A bounded table's ids, a page's worth at a time."""
    count, most = min(record.spec.num_embeddings, span[1] + 1), _PAGE_BYTES // _row_bytes(record)
    for start in range(span[0] + 1, count, most):
        yield np.arange(start, min(start + most, count))
