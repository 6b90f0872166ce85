"""The tables of every namespace, and the cells of them that this shard holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import I64, OutI64, inline, kernel
from rowbank_kernels.idle.history import NO_CHANGES, SettingsHistory
from rowbank_kernels.layout import record_words
from rowbank_proto import limits
from rowbank_proto.errors import InvalidInput, TableNotFound
from rowbank_proto.routing import BUCKETS, table_key
from rowbank_proto.specs import bucket_count, cell_traffic, handle_of, take_settings
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.storage_pb2 import StoredTable
from rowbank_proto.v1.table_pb2 import Table

from ..tiers.ages import RowAges
from ..tiers.entries import CELL, NEVER
from ..tiers.index import BYTES_PER_ROW
from ..tiers.pasts import EarlierRule, Past, Pasts

_SEQUENCES = ("created", "published", "loaded", "forgotten", "strays")
_COUNTERS = ("step", "horizon", "rows", "deleted", *_SEQUENCES)


@dataclass(eq=False)
class LocalTable:
    namespace: str
    table: Table
    numbers: list[int]  # Of its cells here, which may be none.
    hidden: bool = True
    rolled_back: bool = False

    @property
    def name(self) -> str:
        return self.table.spec.name


@dataclass
class _Space:
    tables: dict[int, LocalTable] = field(default_factory=dict)  # By generation.
    published: dict[str, LocalTable] = field(default_factory=dict)
    by_name: dict[str, list[LocalTable]] = field(default_factory=dict)  # Hidden ones too.
    traffic: float = 0.0  # Of the published tables, as `cell_traffic` counts it.
    handles: NDArray[np.int64] | None = None  # Sorted, with a sentinel; None when out of date.
    numbers: NDArray[np.int64] | None = None
    added: list[int] = field(default_factory=list)  # Cells that those two do not have yet.


def planned_bytes(table: Table, identity: str) -> int:
    """The memory that a shard's cells of a bounded table take once every row is stored."""
    spec, total = table.spec, 0
    for cell in table.cells:
        if cell.shard == identity:
            width = cell.column_end - cell.column_start
            size = 4 * record_words(width, spec.row_type, spec.optimizer.rule) + BYTES_PER_ROW
            total += size * spec.num_embeddings * bucket_count(cell) // BUCKETS
    return min(total, 2**62 // limits.MAX_TABLES)


class ShardCatalog:
    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.cells = np.zeros(1 << 16, CELL)  # An entry has 16 bits for its cell's number.
        self.pasts, self.ages = Pasts(self.cells), RowAges(self.cells)
        self.planned_bytes = self.resident_bytes = 0  # Of all published tables.
        self.owners: dict[int, LocalTable] = {}  # By cell number.
        self.generations: dict[int, LocalTable] = {}
        self._spaces: dict[str, _Space] = {}

    def __iter__(self) -> Iterator[LocalTable]:
        return iter(self.generations.values())

    def tables(self, namespace: str) -> dict[int, LocalTable]:
        return self._spaces.get(namespace, _Space()).tables

    def named(self, namespace: str, name: str) -> LocalTable | None:
        return self._spaces.get(namespace, _Space()).published.get(name)

    def all_named(self, namespace: str, name: str) -> list[LocalTable]:
        """Hidden ones too."""
        return self._spaces.get(namespace, _Space()).by_name.get(name, [])

    def namesakes(self, local: LocalTable) -> list[LocalTable]:
        return self.all_named(local.namespace, local.name)

    def took(self, namespace: str, patch: int) -> bool:
        """Whether a patch has been published already."""
        return patch > 0 and any(
            t.table.last_patch == patch for t in self.tables(namespace).values()
        )

    def require(self, namespace: str, generation: int) -> LocalTable:
        table = self.tables(namespace).get(generation)
        if table is None:
            raise TableNotFound(
                f"namespace {namespace!r} has no table of generation {generation:x};"
                " it was dropped, reset or replaced"
            )
        return table

    def directory(self, namespace: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The namespace's handles, ascending, and their cells' numbers. The last is no cell's."""
        space = self._spaces.get(namespace) or _Space()
        if space.handles is None or space.numbers is None:
            numbers = np.array([n for t in space.tables.values() for n in t.numbers], np.int64)
            numbers = numbers[np.argsort(self.cells["handle"][numbers])]
            space.handles = np.append(self.cells["handle"][numbers], 2**63 - 1)
            space.numbers = np.append(numbers, 0)
        elif space.added:
            numbers = np.array(space.added)[np.argsort(self.cells["handle"][space.added])]
            at = np.searchsorted(space.handles, new := self.cells["handle"][numbers])
            grown = np.insert(space.handles, at, new), np.insert(space.numbers, at, numbers)
            space.handles, space.numbers = grown
        space.added.clear()
        return space.handles, space.numbers

    def find(self, namespace: str, handles: NDArray[np.int64]) -> NDArray[np.int64]:
        """The cells' numbers, or 0 for a handle that the namespace does not have."""
        found = np.empty(len(handles), np.int64)
        _find(*self.directory(namespace), np.ascontiguousarray(handles), found)
        return found

    def resolve(self, namespace: str, handles: NDArray[np.int64]) -> NDArray[np.int64]:
        numbers = self.find(namespace, handles)
        if not numbers.all():
            handle = int(handles[np.argmin(numbers)])
            table = self.require(namespace, handle & ~0xFFFF)
            raise InvalidInput(f"this shard has no cell {handle & 0xFFFF} of table {table.name!r}")
        return numbers

    def mask(self, numbers: list[int]) -> NDArray[np.bool_]:
        wanted = np.zeros(len(self.cells), bool)
        wanted[numbers] = True
        return wanted

    def add(self, namespace: str, table: Table, numbers: list[int] | None = None) -> LocalTable:
        """Add a hidden table, on the given cell numbers or on free ones."""
        own = [(i, cell) for i, cell in enumerate(table.cells) if cell.shard == self.identity]
        if numbers is None:
            handles = self.cells["handle"][1 : len(self.owners) + len(own) + 1]
            numbers = (np.flatnonzero(handles == 0)[: len(own)] + 1).tolist()
        local, spec = LocalTable(namespace, Table(), numbers), table.spec
        local.table.CopyFrom(table)
        for number, (index, cell) in zip(numbers, own):
            width = cell.column_end - cell.column_start
            values = {
                "handle": handle_of(table, index),
                "dim": width,
                "row_type": spec.row_type,
                "rule": spec.optimizer.rule,
                "words": record_words(width, spec.row_type, spec.optimizer.rule),
                "column": cell.column_start,
                "limit": spec.num_embeddings,
                "bucket_start": cell.bucket_start,
                "bucket_end": cell.bucket_end,
                "key": table_key(spec.name, spec.seed),
                "init": spec.init.kind,
                "a": spec.init.a,
                "b": spec.init.b,
                "has_padding": spec.HasField("padding_id"),
                "padding": spec.padding_id,
                "optimizer_start": table.optimizer_start,
                "published": NEVER,
                "is_patch": table.patches > 0,
            }
            for name, value in values.items():
                self.cells[name][number] = value
            self.owners[number] = local
            self.pasts[number] = Past(SettingsHistory.empty(spec.optimizer.rule))
        slices: dict[int, list[int]] = {}
        for number, (_, cell) in zip(numbers, own):
            slices.setdefault(cell.column_start, []).append(number)
        for alike in slices.values():
            self.cells["first"][alike], self.cells["next"][alike] = alike[0], [*alike[1:], 0]
        self._apply_settings(local)
        if spec.max_rows and not table.patches:
            self.ages.start(self.first_slice(local))
        space = self._spaces.setdefault(namespace, _Space())
        space.tables[table.generation] = self.generations[table.generation] = local
        space.by_name.setdefault(local.name, []).append(local)
        space.added += numbers
        return local

    def publish(self, local: LocalTable, sequence: int) -> None:
        local.hidden = False
        self.cells["published"][local.numbers] = sequence
        self._spaces[local.namespace].published[local.name] = local
        self._count(local, 1)

    def configure(self, local: LocalTable, wanted: Table) -> None:
        """Take the settings that may change when a table is reopened."""
        spec = local.table.spec
        self._count(local, -1)
        take_settings(spec, wanted.spec)
        spec.optimizer.settings = wanted.spec.optimizer.settings
        self._count(local, 1)
        self._apply_settings(local)
        self.expire(np.array(local.numbers, np.int64))

    def advance(
        self,
        local: LocalTable,
        wanted: Table,
        step: int,
        horizon: int,
        changes: NDArray[np.void] = NO_CHANGES,
    ) -> None:
        """Take on the settings and counters of a table that these rows now count as equal to."""
        table, cells, numbers = local.table, self.cells, local.numbers
        self._count(local, -1)
        table.spec.CopyFrom(wanted.spec)
        table.origin, table.optimizer_start = wanted.origin, wanted.optimizer_start
        table.confirmed, local.rolled_back = wanted.confirmed, False
        table.unsaved &= wanted.unsaved
        table.ClearField("bookmark")
        if wanted.HasField("bookmark"):
            table.bookmark.CopyFrom(wanted.bookmark)
        self._count(local, 1)
        self._apply_settings(local)
        cells["limit"][numbers] = table.spec.num_embeddings
        cells["optimizer_start"][numbers] = table.optimizer_start
        cells["step"][numbers] = np.maximum(cells["step"][numbers], step)
        cells["horizon"][numbers] = np.maximum(cells["horizon"][numbers], horizon)
        self.splice(local, changes)

    def rewind(self, local: LocalTable, patch: LocalTable) -> None:
        """Go back to a patch's step. The patch has every row that was different then."""
        for number, source in zip(local.numbers, patch.numbers):
            for name in ("step", "horizon"):
                self.cells[name][number] = self.cells[name][source]
            self.cells["rewinds"][number] += 1
            self.pasts[number] = Past(self.pasts[source].history, self.pasts[number].earlier)

    def splice(self, local: LocalTable, changes: NDArray[np.void]) -> None:
        """Put changes of settings in the table's history, and bring that to the table's step."""
        for number in local.numbers:
            step = int(self.cells["step"][number])
            self.pasts.extend(number, self.pasts[number].history.spliced(changes, step))

    def reset(self, old: LocalTable, new: LocalTable, sequence: int) -> None:
        """Publish a table that has no cells yet, with those of the old one. No row is touched."""
        cells, pasts = self.cells[old.numbers], [self.pasts[number] for number in old.numbers]
        ages, keeps_state = [self.ages.dump(number) for number in old.numbers], new.table.rewinds
        self.remove(old)
        self.remove(new)
        new.table.resets, new.table.rewinds = 0, False
        new.table.last_patch = old.table.last_patch
        self.publish(self.add(new.namespace, new.table, old.numbers), sequence)
        for number, counts in zip(old.numbers, ages):
            self.ages.restore(number, counts)
        for name in ("spilled", "rewinds", *_COUNTERS):
            self.cells[name][old.numbers] = cells[name]
        empty = SettingsHistory.empty(new.table.spec.optimizer.rule)
        for number, step, past in zip(old.numbers, cells["step"].tolist(), pasts):
            if not keeps_state:
                fresh = empty.spliced(past.history.settled(step), step)
                past = Past(fresh, (*past.earlier, EarlierRule(sequence, past.history)))
            self.pasts[number] = past

    def resize(self, local: LocalTable, num_embeddings: int, epoch: int) -> None:
        """Allow more ids. No row moves or changes, since neither depends on the table's size."""
        self._count(local, -1)
        for number in local.numbers:
            first, step = self.cells[number][["limit", "step"]].tolist()
            self.pasts.extend(number, self.pasts[number].history.with_ids_from(first, step))
        local.table.spec.num_embeddings, local.table.grown_in = num_embeddings, epoch
        self.cells["limit"][local.numbers] = num_embeddings
        self._count(local, 1)

    def remove(self, local: LocalTable) -> None:
        space = self._spaces[local.namespace]
        self._count(local, -1)
        space.by_name[local.name].remove(local)
        if not space.by_name[local.name]:
            del space.by_name[local.name]
        del space.tables[local.table.generation], self.generations[local.table.generation]
        if space.published.get(local.name) is local:
            del space.published[local.name]
        if not space.tables:
            del self._spaces[local.namespace]
        for number in local.numbers:
            del self.owners[number], self.pasts[number]
            self.ages.counted.pop(number, None)
        self.cells[local.numbers] = np.zeros(1, CELL)
        space.handles = None

    def expire(self, numbers: NDArray[np.int64]) -> None:
        """Bring horizons up to their cells' steps. None ever goes back, so expiry is final."""
        cells = self.cells
        numbers = numbers[cells["expire_after"][numbers] > 0]
        if len(numbers):
            oldest = cells["step"][numbers] - cells["expire_after"][numbers] + 1
            cells["horizon"][numbers] = np.maximum(cells["horizon"][numbers], oldest)

    def first_slice(self, local: LocalTable) -> list[int]:
        """The cells of the first column slice. Every slice has every row, so rows count here."""
        return [number for number in local.numbers if self.cells["column"][number] == 0]

    def listing(self, namespace: str, names: Sequence[str], arrivals: bool) -> pb.Listing:
        """List a namespace's tables. With `names` it lists only those, and pays only for those."""
        space = self._spaces.get(namespace, _Space())
        listing = pb.Listing(planned_bytes=self.planned_bytes, resident_bytes=self.resident_bytes)
        if names:
            tables = [local for name in set(names) for local in space.by_name.get(name, ())]
            listing.unlisted_traffic = space.traffic - sum(map(self._traffic, tables))
        else:
            tables = list(space.tables.values())
            listing.namespaces[:] = sorted(name for name, s in self._spaces.items() if s.published)
        listing.tables.extend(self.describe(t) for t in tables if arrivals or not t.table.moves)
        return listing

    def describe(self, local: LocalTable) -> pb.TableState:
        state = pb.TableState(
            table=local.table,
            hidden=local.hidden,
            rolled_back=local.rolled_back,
            step=self.cells["step"][local.numbers].max(initial=0),
            horizon=self.cells["horizon"][local.numbers].max(initial=0),
            rows=self.cells["rows"][self.first_slice(local)].sum(),
            has_strays=bool(self.cells["strays"][local.numbers].any()),
            has_forgotten=bool(self.cells["forgotten"][local.numbers].any()),
        )
        histories = [self.pasts[number].history for number in local.numbers]
        state.table.has_history = any(len(history.changes) for history in histories)
        state.table.drifts = state.table.has_history and any(own.moving_steps for own in histories)
        return state

    def dump(self, local: LocalTable, histories: dict[SettingsHistory, int]) -> StoredTable:
        """`histories` numbers those that it refers to, from 1."""

        def place(history: SettingsHistory) -> int:
            return histories.setdefault(history, len(histories) + 1)

        stored = StoredTable(table=local.table, hidden=local.hidden, rolled_back=local.rolled_back)
        for number in local.numbers:
            cell = self.cells[number]
            counters = {name: int(cell[name]) for name in ("handle", *_COUNTERS)}
            own = stored.cells.add(number=number, spilled=bool(cell["spilled"]), **counters)
            own.settings = place(self.pasts[number].history)
            if (ages := self.ages.dump(number)) is not None:
                own.ages = ages
            for until, history in self.pasts[number].earlier:
                own.earlier.add(until=until, settings=place(history))
        return stored

    def restore(
        self, namespace: str, stored: StoredTable, histories: Sequence[SettingsHistory]
    ) -> None:
        local = self.add(namespace, stored.table, [cell.number for cell in stored.cells])
        local.rolled_back = stored.rolled_back
        if not stored.hidden:
            self.publish(local, 0)
        for cell in stored.cells:
            for name in ("spilled", *_COUNTERS):
                self.cells[name][cell.number] = getattr(cell, name)
            self.ages.restore(cell.number, cell.ages if cell.HasField("ages") else None)
            if cell.settings:
                earlier = (EarlierRule(r.until, histories[r.settings - 1]) for r in cell.earlier)
                self.pasts[cell.number] = Past(histories[cell.settings - 1], tuple(earlier))
        if stored.hidden and not stored.table.moves:  # Format 1 has no such field.
            self.cells["published"][local.numbers] = NEVER

    def _traffic(self, local: LocalTable) -> float:
        own = (cell for cell in local.table.cells if cell.shard == self.identity)
        return 0.0 if local.hidden else sum(cell_traffic(local.table.spec, cell) for cell in own)

    def _count(self, local: LocalTable, sign: int) -> None:
        """Add a table to the totals that listings report, or take it out of them."""
        if not local.hidden:
            size = sign * planned_bytes(local.table, self.identity)
            self.planned_bytes += size
            self.resident_bytes += size * local.table.spec.resident
            self._spaces[local.namespace].traffic += sign * self._traffic(local)

    def _apply_settings(self, local: LocalTable) -> None:
        spec = local.table.spec
        self.cells["resident"][local.numbers] = spec.resident
        self.cells["admit_after"][local.numbers] = spec.admit_after
        self.cells["expire_after"][local.numbers] = spec.expire_after_steps
        self.cells["max_rows"][local.numbers] = spec.max_rows
        for number in () if spec.max_rows else local.numbers:
            self.ages.counted.pop(number, None)


@inline
def number_of(handles: Any, numbers: Any, handle: int) -> int:
    """The number of a cell in a namespace's `directory`, or 0 if it is not there."""
    low, high = 0, len(handles) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if handles[middle] < handle else (low, middle)
    return numbers[low] if handles[low] == handle else 0


@kernel
def _find(handles: I64, numbers: I64, wanted: I64, found: OutI64) -> None:
    for at in range(len(wanted)):
        found[at] = number_of(handles, numbers, wanted[at])
