"""Placing new tables. The same shards, loads and specs always give the same cells."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from rowbank_kernels.layout import record_words
from rowbank_proto.errors import InvalidInput
from rowbank_proto.routing import BUCKETS
from rowbank_proto.specs import bucket_count, cell_traffic
from rowbank_proto.v1.table_pb2 import Cell, TableSpec

from .. import sharding as how
from .config import stored_sharding

_INDEX_BYTES = 48  # For each row, in a shard's id index.
_LARGE_BYTES = 256 << 20  # Below this a table is not split just to even out the shards.


@dataclass
class Load:
    """A shard, and what it carries so far."""

    identity: str
    host: str
    hot_bytes: int
    warm_bytes: int
    stored_bytes: float = 0
    resident_bytes: float = 0
    traffic: float = 0  # Values a sample, if every bag has one id.

    def capacity(self, resident: bool) -> int:
        return max(self.hot_bytes + (0 if resident else self.warm_bytes), 1)

    def room(self, resident: bool) -> float:
        return self.capacity(resident) - (self.resident_bytes if resident else self.stored_bytes)


def cell_bytes(spec: TableSpec, cell: Cell) -> float:
    """A cell's size with every row stored, or zero for open ids, whose number nobody knows."""
    words = record_words(cell.column_end - cell.column_start, spec.row_type, spec.optimizer.rule)
    fraction = bucket_count(cell) / BUCKETS
    return (4 * words + _INDEX_BYTES) * spec.num_embeddings * fraction


def _whole(spec: TableSpec) -> Cell:
    return Cell(column_end=spec.dim, bucket_end=BUCKETS)


def plan(specs: Sequence[TableSpec], loads: list[Load]) -> dict[str, list[Cell]]:
    """Each table's cells. Adds them to `loads`."""
    placer = _Placer(specs, loads)
    # Requests first, as they leave no choice; then the largest, as they leave the least.
    order = sorted(specs, key=lambda s: (not s.sharding, not s.resident, -placer.weight(s), s.name))
    return {spec.name: placer.place(spec) for spec in order}


class _Placer:
    def __init__(self, specs: Sequence[TableSpec], loads: list[Load]) -> None:
        self._loads = loads
        self._capacity = sum(load.capacity(False) for load in loads)
        self._bytes = sum(load.stored_bytes for load in loads)
        self._bytes += sum(cell_bytes(spec, _whole(spec)) for spec in specs)
        self._traffic = sum(load.traffic for load in loads)
        self._traffic += sum(cell_traffic(spec, _whole(spec)) for spec in specs)
        self._hosts: dict[str, list[Load]] = {}
        for load in loads:
            self._hosts.setdefault(load.host, []).append(load)

    def weight(self, spec: TableSpec) -> float:
        whole = _whole(spec)
        size, traffic = cell_bytes(spec, whole), cell_traffic(spec, whole)
        return size / max(self._bytes, 1) + traffic / self._traffic

    def _pressure(self, load: Load, spec: TableSpec, fraction: float = 1) -> tuple[bool, float]:
        """How badly off the shard would be with a fraction of the table: overflow counts first."""
        size = cell_bytes(spec, _whole(spec)) * fraction
        fair_bytes = max(self._bytes, 1) * load.capacity(False) / self._capacity
        traffic = load.traffic + cell_traffic(spec, _whole(spec)) * fraction
        strain = (load.stored_bytes + size) / fair_bytes
        strain += traffic * len(self._loads) / self._traffic
        return size > 0.9 * load.room(spec.resident), strain

    def place(self, spec: TableSpec) -> list[Cell]:
        slices = self._slices(spec, stored_sharding(spec))
        columns = [spec.dim * index // len(slices) for index in range(len(slices) + 1)]
        cells = []
        for (start, end), holders in zip(itertools.pairwise(columns), slices):
            # A request is met evenly; the planner's own split follows the shards' sizes.
            sizes = [1 if spec.sharding else load.capacity(spec.resident) for load in holders]
            edges = [BUCKETS * done // sum(sizes) for done in itertools.accumulate([0, *sizes])]
            for (first, last), load in zip(itertools.pairwise(edges), holders):
                if first < last:
                    cell = Cell(shard=load.identity, column_start=start, column_end=end)
                    cell.bucket_start, cell.bucket_end = first, last
                    load.stored_bytes += cell_bytes(spec, cell)
                    load.resident_bytes += cell_bytes(spec, cell) * spec.resident
                    load.traffic += cell_traffic(spec, cell)
                    cells.append(cell)
        return cells

    def _slices(self, spec: TableSpec, wanted: how.Sharding | None) -> list[list[Load]]:
        """For each column slice, the shards that share its rows."""
        lightest = sorted(self._loads, key=lambda load: self._pressure(load, spec))
        match wanted:
            case how.TableWise(shard):
                return [lightest[:1] if shard is None else self._numbered(spec, [shard])]
            case how.RowWise(shards):
                return [self._numbered(spec, shards) if shards else self._loads]
            case how.TableRowWise(host):
                return [self._host(spec, host)]
            case how.ColumnWise(slices, shards):
                loads = self._numbered(spec, shards) if shards else lightest
                return _deal(spec, slices, [[load] for load in loads])
            case how.TableColumnWise(slices, host):
                return _deal(spec, slices, [[load] for load in self._host(spec, host)])
            case how.Grid(slices):
                return _deal(spec, slices, list(self._hosts.values()))
        # Never by columns, which would change per-row statistics.
        size = cell_bytes(spec, _whole(spec))
        dominant = size > max(_LARGE_BYTES, 1.25 * self._bytes / len(self._loads))
        if not spec.num_embeddings or dominant or self._pressure(lightest[0], spec)[0]:
            return [self._loads]
        return [lightest[:1]]

    def _numbered(self, spec: TableSpec, numbers: Sequence[int]) -> list[Load]:
        if max(numbers) >= len(self._loads):
            raise InvalidInput(
                f"table {spec.name!r} asks for shard {max(numbers)}, but the shards are numbered"
                f" 0 to {len(self._loads) - 1}"
            )
        return [self._loads[number] for number in numbers]

    def _host(self, spec: TableSpec, host: str | None) -> list[Load]:
        if host is None:
            return min(
                self._hosts.values(),
                key=lambda loads: max(self._pressure(x, spec, 1 / len(loads)) for x in loads),
            )
        if host not in self._hosts:
            raise InvalidInput(
                f"table {spec.name!r} asks for host {host!r}, but the hosts are {list(self._hosts)}"
            )
        return self._hosts[host]


def _deal(spec: TableSpec, slices: int | None, holders: list[list[Load]]) -> list[list[Load]]:
    if slices and slices > spec.dim:
        raise InvalidInput(
            f"table {spec.name!r} has {spec.dim} columns, too few for {slices} slices"
        )
    return [holders[index % len(holders)] for index in range(slices or min(len(holders), spec.dim))]
