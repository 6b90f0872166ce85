"""Reading tables as they were at one step, while training goes on."""

import contextlib
import functools
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.arrays import HISTORY, STORED
from rowbank_proto.errors import LimitExceeded, Moved, SnapshotLost, TableNotFound
from rowbank_proto.framing import unpack
from rowbank_proto.specs import handle_of
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..checks import ROW_TYPES
from ..job.job import has_split_step, unfinished_steps
from ..net.connection import Connection, View
from ..net.link import Link
from ..net.workers import Pulse, Task
from .catalog import Catalog
from .rows import (
    Columns,
    RowBlock,
    column_slices,
    initial_weights,
    slice_of,
    state_places,
    state_widths,
    weight_bits,
    words_of,
)
from .survey import Found, Survey, uneven_table, warn_of_uneven

_LAST_ID = 2**64 - 1
_PAGE_BYTES = 8 << 20  # Of one page from each of a table's cells together.
_PATIENCE_SECONDS = 1.0  # For a half-committed step, before its trainer is taken for dead.
_RENEW_SECONDS = 2.0

# Given a table and a shard's identity: the position after which rows are wanted, or None for all.
Since = Callable[[table_pb2.Table, str], pb.Position | None]


# For a shard that had none of a table's rows at the time: all that it has now is new.
BEFORE_ARRIVAL = pb.Position(boot=1)


class TornRow(SnapshotLost):
    """A row has changed in only some of its column slices, so the changes do not describe it."""


class Snapshot:
    """Tables held at one step, in a `with` block. Reads raise SnapshotLost if a shard restarts."""

    def __init__(
        self,
        catalog: Catalog,
        names: Sequence[str] | None,
        since: Since = lambda *_: None,
        lenient: bool = False,
        for_move: bool = False,
    ) -> None:
        """`names` defaults to every table. If `lenient`, shards may be a step or a patch apart.

        One `for_move` has the marks of all deletions, and no half of even an asynchronous step.
        """
        self._for_move = for_move
        self._connection = connection = catalog.connection
        self._name, self._since, self._lenient = "", since, lenient
        self._renewals: list[Pulse] = []
        weakref.finalize(self, _stop, self._renewals)  # In case `close` is interrupted.
        catalog.job.drain()
        started = time.monotonic()
        while True:
            survey = catalog.survey(names or ())
            wanted = sorted(survey.published) if names is None else names
            records = [found.table for found in catalog.find(wanted, survey)]
            waited, self.time = time.monotonic() - started, time.time()
            try:
                listings = self._take(survey.view, records, waited > _PATIENCE_SECONDS)
                survey = Survey(connection, answers=(survey.view, listings))
                if survey.unfinished_patches() and not lenient:
                    raise SnapshotLost(
                        "a load or a mirror has reached some shards only; run it again, or let a"
                        " job write to the namespace, which completes it"
                    )
                self.tables: dict[str, Found] = {name: survey.find(name) for name in wanted}
                for record in records:
                    if self.tables[record.spec.name].table.generation != record.generation:
                        raise SnapshotLost(f"table {record.spec.name!r} keeps being replaced")
                break
            except BaseException as error:
                self.close()
                # The limit is that on open snapshots, which other readers will release.
                passing = isinstance(error, SnapshotLost | TableNotFound | LimitExceeded)
                if not passing or waited > connection.options.timeout:
                    raise
                time.sleep(min(0.01 + waited / 4, 0.5))
        self.positions = {link.identity: own.position for link, own in zip(survey.links, listings)}
        lacking = {generation for listing in survey.listings for generation in listing.incomplete}
        # The tables whose deletions the shards can no longer all list. They must be read whole.
        self.incomplete = {
            n for n, found in self.tables.items() if found.table.generation in lacking
        }
        self.epoch = max(listing.epoch for listing in survey.listings)

    def _take(self, view: View, records: list[table_pb2.Table], overdue: bool) -> list[pb.Listing]:
        """Hold every shard, so that none can commit, and take the snapshot if they agree."""
        connection = self._connection
        self._name = name = uuid.uuid4().hex
        # A shard that joined the list after the tables were placed has nothing to hold.
        placed = {identity for record in records for identity in record.shards}
        self._links = every = view.links
        links = [link for link in every if link.identity in placed]
        # One at a time and in a fixed order, or two readers could each hold the other's shard.
        links.sort(key=lambda link: link.identity)
        holds = ((link, pb.SnapshotRequest(header=view.header(link), name=name)) for link in links)
        replies = [link.call("Hold", request) for link, request in holds]
        self._synchronous = synchronous = all(reply.job != "async" for reply in replies)
        self._split = has_split_step(replies)
        whole = self._for_move or (synchronous and not self._lenient)
        owed = unfinished_steps(links, replies) if whole else []
        if owed:
            self.close()
            for link, request in owed if overdue else ():
                if not link.info.read_only:
                    link.call("Finish", request)
            raise SnapshotLost(
                "a step is committed on some shards only; a job with a read-write token must"
                " connect to complete it"
            )

        def take(link: Link) -> pb.Listing:
            if link not in links:
                return link.call("List", pb.ListRequest(header=view.header(link)))
            request = pb.SnapshotRequest(name=name, renewed=True, accepts_incomplete=True)
            request.MergeFrom(pb.SnapshotRequest(header=view.header(link), marks=self._for_move))
            for record in records:
                if any(cell.shard == link.identity for cell in record.cells):
                    request.tables.add(
                        generation=record.generation, since=self._since(record, link.identity)
                    )
            return link.call("Snapshot", request)

        for link in links:
            renewal = pb.SnapshotRequest(header=link.header(), name=name)
            renew = functools.partial(link.notify, "Renew", renewal, _RENEW_SECONDS)
            self._renewals.append(Pulse(_RENEW_SECONDS, renew))
        return connection.each(take, every)

    def check_even(self, action: str = "saved") -> None:
        """Refuse, or else warn of, a table whose shards are at different steps."""
        for name, found in self.tables.items():
            if found.uneven and (found.rolled_back or (self._synchronous and self._split)):
                raise uneven_table(name, action)
            if found.uneven and self._synchronous:
                warn_of_uneven(name)

    @property
    def name(self) -> str:
        """What the shards know it by."""
        return self._name

    def blocks(
        self,
        name: str,
        part: table_pb2.Table | None = None,
        after: int | None = None,
        buckets: bytes = b"",
    ) -> Iterator[RowBlock]:
        """The table in unsigned id order, ids without a stored row included (see their flags).

        `part` may stand for some of its cells, and `after` is the id before the first one wanted.
        `buckets` is as in a ScanRequest.
        """
        whole_record = self.tables[name].table
        record = part or whole_record
        parts = max(len(record.cells) // len(column_slices(record)), 1)
        limit = max(_PAGE_BYTES // (_row_bytes(record) * parts), 16)
        streams = [
            _Stream(self._connection, self._name, record, index, limit, after, buckets)
            for index in range(len(record.cells))
        ]
        last = -1 if after is None else after
        while last < _LAST_ID:
            last = min(stream.fill(last) for stream in streams)
            slices: dict[Columns, list[list[NDArray[Any]]]] = {}
            for stream in streams:
                slices.setdefault(stream.columns, []).append(stream.take(last))
            block, whole = _assemble(record, slices)
            # Only asynchronous trainers, or a write under way, leave a row in some slices alone.
            if not whole.all() and self._since(whole_record, record.cells[0].shard) is not None:
                raise TornRow(f"a row of table {name!r} was being changed")
            if whole.any():
                yield block.select(whole)

    def has_changes(self, name: str) -> bool:
        """Whether there is any row to read."""
        record = self.tables[name].table
        parts = (slice_of(record, columns) for columns in column_slices(record))
        return any(next(self.blocks(name, part), None) for part in parts)

    def served_blocks(self, name: str) -> Iterator[RowBlock]:
        """Weights alone: of every id of a bounded table, and of the stored rows of any other."""
        bounded = self.tables[name].table.spec.num_embeddings
        for block in (self.dense_blocks if bounded else self.blocks)(name):
            assert block.history is not None
            block.state = {}
            yield block if bounded else block.select(block.history["flags"] & STORED > 0)

    def dense_blocks(self, name: str) -> Iterator[RowBlock]:
        """Every id of a bounded table in order; one without a row has its initial weights."""
        record, blocks = self.tables[name].table, self.blocks(name)
        block = next(blocks, None)
        for ids in id_ranges(record):
            dense = _blank(record, ids, np.zeros)
            assert dense.history is not None
            while block:
                assert block.history is not None
                own = slice(*np.searchsorted(block.ids, [ids[0], ids[-1] + 1]).tolist())
                rows = block.ids[own] - ids[0]
                dense.weights[torch.from_numpy(rows)] = block.weights[own]
                dense.history[rows] = block.history[own]
                for part, values in block.state.items():
                    dense.state[part][rows] = values[own]
                if own.stop < len(block.ids):
                    break
                block = next(blocks, None)
            absent = dense.history["flags"] & STORED == 0
            dense.weights[torch.from_numpy(absent)] = initial_weights(record.spec, ids[absent])
            yield dense

    def close(self) -> None:
        name, self._name = self._name, ""
        _stop(self._renewals)
        if name and not self._connection.closed:
            self._connection.each(
                lambda link: link.notify(
                    "Release", pb.SnapshotRequest(header=link.header(), name=name), 5.0
                ),
                self._links,
            )

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            self.close()


def _stop(pulses: list[Pulse]) -> None:
    while pulses:
        pulses.pop().stop()


class _Stream:
    """One cell's pages, fetched one ahead."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        record: table_pb2.Table,
        index: int,
        limit: int,
        after: int | None,
        buckets: bytes,
    ) -> None:
        cell = record.cells[index]
        self.columns = (cell.column_start, cell.column_end)
        self._words = words_of(record.spec, self.columns)
        self._workers, self._link = connection.workers, connection.by_identity[cell.shard]
        self._fields = {"name": name, "cell": handle_of(record, index), "limit": limit}
        self._fields["buckets"] = buckets
        self._reach = -1  # Every id up to this has arrived.
        self._page: list[NDArray[Any]] = []
        self._next = self._fetch(after)

    def _fetch(self, after: int | None) -> Task[tuple[Any, memoryview]]:
        request = pb.ScanRequest(after=after, **self._fields)  # type: ignore[arg-type]
        return self._workers.submit(self._link.exchange, "Scan", request)

    def fill(self, taken: int) -> int:
        if self._reach <= taken:
            try:
                reply, payload = self._next.result()
            except Moved as error:  # Its shard was retired, and then stopped.
                raise SnapshotLost(str(error)) from None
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


def id_ranges(record: table_pb2.Table) -> Iterator[NDArray[np.int64]]:
    """A bounded table's ids, a page's worth at a time."""
    count, most = record.spec.num_embeddings, _PAGE_BYTES // _row_bytes(record)
    for start in range(0, count, most):
        yield np.arange(start, min(start + most, count))
