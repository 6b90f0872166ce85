"""All of a shard's rows, whichever tier holds them.

A request *leases* its distinct rows. Those in the hot tier are used in place; the rest, its
*guests*, are assembled in a scratch buffer on the device. So a kernel always sees the whole
request at once, however small the hot tier, and tiers cannot affect a result. Afterwards the
guests are offered to the hot tier, and whatever leaves a tier moves down to the next.

Allocations, copies and reads can fail, so each method does those first and changes the tiers last.
A failure while the tiers are changing stops the shard, which then recovers the rows from its log.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_kernels.cpu.crew import Crew
from rowbank_kernels.interface import Kernels, Store
from rowbank_kernels.layout import MAX_DIM
from rowbank_proto.arrays import STORED

from ..faults import indivisible
from .cold import ColdTier, fill
from .entries import DIRTY, ENTRY, GRAIN, Rows, addresses_of, has_history, pack, record_sizes, take
from .index import visit
from .initial import fill_initial
from .memory import MemoryTier, export

# Use counts halve after this many hits for each hot row. Misses count a quarter, so that a long
# scan ages the hot set slowly, and a change of popular ids still ages it.
_ERA_HITS = 32
_NO_GUESTS = np.zeros(0, ENTRY)


@dataclass(eq=False)
class Keys:
    """The cells and ids of distinct rows. They remember where a lease found the hot ones."""

    numbers: NDArray[np.uint16]
    ids: NDArray[np.int64]
    version: int = -1  # Of the hot tier's index, at the time.
    found: Any = None  # The lease's places and addresses.


@dataclass
class Lease:
    """A request's hold on its distinct rows, which is valid until the store's next call."""

    store: Store
    addresses: NDArray[np.int64]
    places: NDArray[np.int64]  # A slot of `hot`, or the complement of an index into `guests`.
    hot: NDArray[np.void]
    guests: NDArray[np.void]

    def entries(self) -> NDArray[np.void]:
        """A copy of every row's entry."""
        entries = take(self.hot, np.maximum(self.places, 0))
        entries[self.places < 0] = self.guests
        return entries

    def field(self, name: str) -> NDArray[Any]:
        """A copy of one field of every row's entry."""
        if not len(self.guests):
            return self.hot[name][self.places]
        values = self.hot[name][np.maximum(self.places, 0)]
        values[self.places < 0] = self.guests[name]
        return values

    def set_field(self, name: str, which: NDArray[np.int64], values: Any) -> None:
        places = self.places[which]
        values = np.broadcast_to(values, places.shape)
        self.hot[name][places[places >= 0]] = values[places >= 0]
        self.guests[name][~places[places < 0]] = values[places < 0]


class RowStore:
    def __init__(
        self,
        kernels: Kernels,
        crew: Crew,
        cells: NDArray[np.void],
        hot_bytes: int,
        warm_bytes: int,
        path: Path,
    ) -> None:
        self.kernels, self.crew = kernels, crew
        self.cells = cells
        self.hot = MemoryTier(kernels, kernels.empty(max(hot_bytes // 4, GRAIN)), hot_bytes, cells)
        self.warm = None
        if warm_bytes:
            buffer = kernels.host_empty(max(warm_bytes // 4, GRAIN))
            self.warm = MemoryTier(CpuKernels(), buffer, warm_bytes, cells)
        self.memory = [self.hot, self.warm] if self.warm else [self.hot]
        self.cold = ColdTier(path, cells)
        self.era = 0
        self.requested = self.hot_hits = self.warm_hits = 0  # Distinct rows of lookups.
        self.unsettled: Lease | None = None
        self._age = 0.0
        self._tick = 0
        self._no_scratch = kernels.empty(GRAIN)
        self._row = np.empty(MAX_DIM, np.float32)

    def lease(
        self,
        keys: Keys,
        use: bool = False,
        training: bool = False,
        expiring: bool = False,
        initialise: bool = True,
    ) -> Lease:
        """Make distinct rows addressable.

        `use` counts a lookup, `training` shields the rows from eviction until their update, and
        `expiring` says that some of their cells have a horizon. Without `initialise`, the caller
        must overwrite every row.
        """
        self.settle()
        if use:
            self._tick = self._tick % 0xFFFF + 1
        tick = self._tick if training else 0
        numbers, ids, arena = keys.numbers, keys.ids, self.hot.arena
        slots, misses = self.hot.index.slots, self._locate(keys, use, tick)
        places, addresses = keys.found
        guests, scratch = _NO_GUESTS, self._no_scratch
        if misses:
            missing = np.flatnonzero(places < 0)
            (guests, data), warm_slots = self._fetch(numbers[missing], ids[missing])
            if initialise:
                fill_initial(self.cells, guests, data, self._row)
            guests["uses"] += use & (guests["uses"] < 255)
            guests["tick"] = tick
            places[missing] = ~np.arange(misses)
            addresses[missing] = ~addresses_of(guests)
            scratch = self.kernels.upload(data)
        lease = Lease(Store(arena.buffer, scratch), addresses, places, slots, guests)
        if misses:
            with indivisible():
                if self.warm:
                    self.warm.remove(warm_slots)
                self.unsettled = lease
            self.warm_hits += len(warm_slots) * use
        if use:
            self.requested += len(ids)
            self.hot_hits += len(ids) - misses
            self._grow_older(len(ids) - 0.75 * misses)
        if expiring:
            entries = lease.entries()
            expired = has_history(entries) & (entries["step"] < self.cells["horizon"][numbers])
            if expired.any():
                self.overwrite(lease, np.flatnonzero(expired), np.zeros(expired.sum(), ENTRY))
        return lease

    def settle(self) -> None:
        """Find homes for the last lease's guests. A lookup's reply need not wait for this."""
        lease, self.unsettled = self.unsettled, None
        if lease:
            with indivisible():
                self._spill(self.hot.admit(lease.guests, lease.store.scratch, self._tick))

    def overwrite(
        self,
        lease: Lease,
        which: NDArray[np.int64],
        history: NDArray[np.void],
        data: NDArray[np.float32] | None = None,
        words: NDArray[np.int64] | None = None,
    ) -> None:
        """Replace leased rows with the packed records in `data`, or with initial ones.

        `history` holds their new sequence, step, count and flags. With `words`, `data` holds only
        that much of the start of each record, and the rest stays as it is.
        """
        entries = take(lease.entries(), which)
        gained = (history["flags"] & STORED).astype(np.int64) - (entries["flags"] & STORED)
        changes = np.bincount(entries["cell"], gained).astype(np.int64)
        entries["flags"] = history["flags"]
        if words is None:
            words = record_sizes(self.cells, entries)
        records = self.kernels.host_empty(pack(entries, words))
        if data is not None:
            records[: len(data)] = data
        fill_initial(self.cells, entries, records, self._row)
        source, source_at = self.kernels.upload(records), addresses_of(entries)
        addresses = lease.addresses[which]
        with indivisible():
            self.cells["rows"][: len(changes)] += changes
            for name in ("sequence", "step", "count"):
                lease.set_field(name, which, history[name])
            lease.set_field("flags", which, history["flags"] | DIRTY)
            for target, at in ((lease.store.arena, addresses), (lease.store.scratch, ~addresses)):
                self.kernels.copy(source, source_at[at >= 0], target, at[at >= 0], words[at >= 0])

    def discard(self, lease: Lease) -> None:
        """End a lease by moving its rows straight to RocksDB, unless they are stored and hot."""
        slots = lease.places[lease.places >= 0]
        slots = slots[lease.hot["flags"][slots] & STORED == 0]
        leaving = [self.hot.read(slots)]
        if len(lease.guests):
            guests = lease.guests.copy()
            leaving.append(export(self.kernels, self.cells, lease.store.scratch, guests))
        with indivisible():
            self.unsettled = None
            self.hot.remove(slots)
            for rows in leaving:
                spilled = self.cells["spilled"][rows.entries["cell"]] > 0
                needed = take(rows.entries, spilled | has_history(rows.entries))
                self.cold.write(Rows(needed, rows.data), self.era)

    def restore(self, rows: Rows) -> None:
        """Take rows that no memory tier has."""
        self._spill(self.hot.admit(rows.entries, self.kernels.upload(rows.data), 0))

    def drop(self, wanted: NDArray[np.bool_]) -> None:
        """Forget the wanted cells' rows, in every tier."""
        self.settle()
        for tier in self.memory:
            tier.remove(tier.index.select(wanted))
        self.cold.drop(wanted)

    def _locate(self, keys: Keys, use: bool, tick: int) -> int:
        """Bring `keys.found` up to date, and return how many rows are not hot."""
        index, grain = self.hot.index, self.hot.arena.grain
        if not use and keys.version == index.version:
            places, addresses = keys.found
            missing = np.flatnonzero(places < 0)
            if not len(missing):
                return 0
            others = Keys(keys.numbers[missing], keys.ids[missing])
            misses = self._locate(others, use, tick)
            places[missing], addresses[missing] = others.found
            return misses
        places, addresses = keys.found = np.empty((2, len(keys.ids)), np.int64)

        def probe(start: int, end: int) -> int:
            own = (keys.numbers[start:end], keys.ids[start:end])
            return visit(
                index.slots, grain, use, tick, *own, places[start:end], addresses[start:end]
            )

        keys.version = -1
        misses = sum(self.crew.each(probe, self.crew.spans(len(keys.ids))))
        keys.version = index.version
        return misses

    def _fetch(
        self, numbers: NDArray[np.uint16], ids: NDArray[np.int64]
    ) -> tuple[Rows, NDArray[np.int64]]:
        """Copy rows out of the lower tiers. Also returns the warm slots that were copied."""
        entries = np.zeros(len(ids), ENTRY)
        entries["cell"], entries["id"] = numbers, ids
        size = pack(entries, self.cells["words"][numbers])
        rows = Rows(entries, self.kernels.host_empty(size))
        slots = self.warm.index.find(numbers, ids) if self.warm else np.full(len(ids), -1)
        self.cold.read(rows, np.flatnonzero(slots < 0), self.era)
        found = np.flatnonzero(slots >= 0)
        if self.warm:
            fill(self.cells, rows, found, self.warm.read(slots[found]))
        return rows, slots[found]

    def _spill(self, leaving: list[Rows]) -> None:
        for rows in leaving:
            rows.entries["tick"] = 0
            for coldest in self.warm.admit(*rows, 0) if self.warm else [rows]:
                self.cold.write(coldest, self.era)

    def _grow_older(self, hits: float) -> None:
        self._age += hits
        if self._age > _ERA_HITS * max(self.hot.index.count, 1024):
            self._age = 0
            self.era = (self.era + 1) % 256
            for tier in self.memory:
                tier.index.slots["uses"] >>= 1
