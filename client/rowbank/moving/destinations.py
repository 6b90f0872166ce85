"""Choosing each table's new cells, so that as few rows as possible change their shard.

A cell that stays, whole or in part, has its handle. A new one has none yet.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rowbank_proto.routing import BUCKETS
from rowbank_proto.specs import bucket_count, cell_traffic, handle_of
from rowbank_proto.v1.table_pb2 import Cell, Table, TableSpec

from .. import sharding as how
from ..tables.config import stored_sharding
from ..tables.planner import Load, cell_bytes, plan
from ..tables.rows import Columns, column_slices, words_of
from ..tables.survey import Found

ID_BYTES = 24  # An id and its history, beside its record.

Quotas = dict[str, int]  # How many buckets of a column slice each shard is to have.


def row_bytes(spec: TableSpec, cell: Cell) -> int:
    return 4 * words_of(spec, (cell.column_start, cell.column_end)) + ID_BYTES


def rows_in(found: Found, cell: Cell) -> float:
    """About how many, since ids spread evenly over the buckets."""
    return found.rows * bucket_count(cell) / BUCKETS


def laid_out(record: Table, spec: TableSpec, loads: list[Load]) -> list[Cell]:
    """The cells for a table that is to have the sharding of `spec`."""
    wanted = Table(cells=plan([spec], loads)[spec.name])
    if column_slices(wanted) != column_slices(record):
        return list(wanted.cells)
    return _like(record, wanted)


def staying(record: Table) -> list[Cell]:
    return _like(record, record)


def _like(record: Table, wanted: Table) -> list[Cell]:
    return [c for own in column_slices(record) for c in _reassign(record, own, _held(wanted, own))]


@dataclass
class _Slice:
    found: Found
    columns: Columns
    quotas: Quotas
    is_free: bool = False  # It is whole, and any shard may have it.
    weight: float = 0.0


def spread(
    tables: Sequence[Found], loads: list[Load], joining: Collection[str]
) -> dict[int, list[Cell]]:
    """Each table's cells on a new list of shards, by generation. Column slices stay as they are."""
    slices = [
        _Slice(found, columns, _held(found.table, columns))
        for found in tables
        for columns in column_slices(found.table)
    ]
    _weigh(slices)
    strain = _Strain(loads, slices)
    planned = sum(cell_bytes(own.table.spec, cell) for own in tables for cell in own.table.cells)
    for own in sorted(slices, key=lambda own: -own.weight):
        holders = _holders(own, strain.lightest_first(), planned)
        if {load.identity for load in holders} != own.quotas.keys():
            strain.assign(own, _divide(own, holders))
    _even_out([own for own in slices if own.is_free], strain, joining)
    cells: dict[int, list[Cell]] = {}
    for own in slices:
        record = own.found.table
        cells.setdefault(record.generation, []).extend(_reassign(record, own.columns, own.quotas))
    return cells


def _held(record: Table, columns: Columns) -> Quotas:
    held: Quotas = collections.Counter()
    for cell in record.cells:
        if (cell.column_start, cell.column_end) == columns:
            held[cell.shard] += bucket_count(cell)
    return dict(held)


def _weigh(slices: list[_Slice]) -> None:
    """A slice weighs its share of all stored bytes, plus its share of all traffic."""
    sizes = []
    for own in slices:
        spec, whole = own.found.table.spec, Cell(bucket_end=BUCKETS)
        whole.column_start, whole.column_end = own.columns
        sizes.append((own.found.rows * row_bytes(spec, whole), cell_traffic(spec, whole)))
    totals = [max(sum(column), 1) for column in zip(*sizes)]
    for own, size in zip(slices, sizes):
        own.weight = sum(part / total for part, total in zip(size, totals))


class _Strain:
    """The weight on each of the new shards, against its memory."""

    def __init__(self, loads: list[Load], slices: list[_Slice]) -> None:
        self.loads = {load.identity: load for load in loads}
        self._weights: dict[str, float] = collections.defaultdict(float)
        for own in slices:
            self._count(own, 1)

    def of(self, identity: str, more: float = 0.0) -> float:
        return (self._weights[identity] + more) / self.loads[identity].capacity(False)

    def lightest_first(self) -> list[Load]:
        return sorted(self.loads.values(), key=lambda load: self.of(load.identity))

    def assign(self, own: _Slice, quotas: Quotas) -> None:
        self._count(own, -1)
        own.quotas = quotas
        self._count(own, 1)

    def _count(self, own: _Slice, sign: int) -> None:
        for identity, buckets in own.quotas.items():
            self._weights[identity] += sign * own.weight * buckets / BUCKETS


def _holders(own: _Slice, loads: list[Load], planned: float) -> list[Load]:
    """The shards that are to share a slice. `loads` has the lightest first."""
    spec = own.found.table.spec
    kept = [load for load in loads if load.identity in own.quotas]
    asked = stored_sharding(spec)
    match asked:
        case how.RowWise(None):
            return loads
        case how.TableRowWise() | how.Grid():
            host = (kept or loads)[0].host
            return [load for load in loads if load.host == host]
        case None if len(own.quotas) > 1 or _is_split(spec, loads, planned):
            return loads
        case None | how.TableWise(None) | how.ColumnWise(_, None):
            own.is_free = True
    # It keeps its shards, and gets the lightest in place of those that leave.
    host = getattr(asked, "host", None) or ""
    others = sorted((x for x in loads if x not in kept), key=lambda load: load.host != host)
    return [*kept, *others][: len(own.quotas)]


def _is_split(spec: TableSpec, loads: list[Load], planned: float) -> bool:
    """Whether the planner would split it on empty shards, and it is over an even share of all."""
    size = cell_bytes(spec, Cell(column_end=spec.dim, bucket_end=BUCKETS))
    large = len(plan([spec], [dataclasses.replace(load) for load in loads])[spec.name]) > 1
    return large and (not spec.num_embeddings or size > planned / len(loads))


def _divide(own: _Slice, holders: list[Load]) -> Quotas:
    spec = own.found.table.spec
    sizes = {x.identity: 1 if spec.sharding else x.capacity(spec.resident) for x in holders}
    quotas = {shard: BUCKETS * size // sum(sizes.values()) for shard, size in sizes.items()}
    richest = sorted(quotas, key=lambda shard: (-own.quotas.get(shard, 0), shard))
    for shard in richest[: BUCKETS - sum(quotas.values())]:
        quotas[shard] += 1
    return {shard: count for shard, count in quotas.items() if count}


def _even_out(slices: list[_Slice], strain: _Strain, joining: Collection[str]) -> None:
    """Hand whole slices to the new shards, for as long as that relieves the others."""
    waiting = sorted(
        (own for own in slices if own.quotas.keys().isdisjoint(joining)),
        key=lambda own: -own.weight,
    )
    while joining:
        target = min(sorted(joining), key=strain.of)
        useful = [
            own
            for own in waiting
            if strain.of(target, own.weight) < 0.99 * strain.of(min(own.quotas))
        ]
        if not useful:
            return
        chosen = max(useful, key=lambda own: strain.of(min(own.quotas)))
        waiting = [own for own in waiting if own is not chosen]
        strain.assign(chosen, {target: BUCKETS})


def _reassign(record: Table, columns: Columns, quotas: Quotas) -> list[Cell]:
    """A slice's cells with those quotas. Each shard keeps all that it may of what it has."""
    room, owners = dict(quotas), [("", 0)] * BUCKETS  # Each bucket's shard and handle.
    cells = [
        (at, c) for at, c in enumerate(record.cells) if (c.column_start, c.column_end) == columns
    ]
    for place, (index, cell) in sorted(enumerate(cells), key=lambda own: -bucket_count(own[1][1])):
        if count := min(bucket_count(cell), room.get(cell.shard, 0)):
            # Neighbours give up the ends that face each other, which makes for fewer new cells.
            start = cell.bucket_end - count if place % 2 else cell.bucket_start
            owners[start : start + count] = [(cell.shard, handle_of(record, index))] * count
            room[cell.shard] -= count
    takers = iter([(shard, 0) for shard in sorted(room) for _ in range(room[shard])])
    result, start = [], 0
    for (shard, handle), run in itertools.groupby(
        own if own[0] else next(takers) for own in owners
    ):
        cell = Cell(shard=shard, handle=handle, column_start=columns[0], column_end=columns[1])
        cell.bucket_start, cell.bucket_end = start, (start := start + len(list(run)))
        result.append(cell)
    return result
