"""All of a shard's rows, whichever tier holds them.

A request *leases* its distinct rows. Those in the hot tier are used in place; the rest, its
*guests*, are assembled in a scratch buffer on the device. So a kernel always sees the whole
request at once, however small the hot tier, and tiers cannot affect a result. Afterwards the
guests are offered to the hot tier, and whatever leaves a tier moves down to the next.

Allocations, copies and reads can fail, so each method does those first and changes the tiers last.
A failure while the tiers are changing stops the shard, which then recovers the rows from its log.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.crew import Crew
from rowbank_kernels.interface import Kernels, Store
from rowbank_kernels.layout import MAX_DIM
from rowbank_proto.arrays import STORED

from ..faults import indivisible
from ..settings import Settings
from .ages import RowAges
from .captures import Capture
from .catching_up import Records, any_older, catch_up, older_rows, renew
from .cold import ColdTier, Reading, fill
from .departures import Departures
from .device import Device
from .entries import (
    DIRTY,
    ENTRY,
    GRAIN,
    NEVER,
    Rows,
    add_stored,
    addresses_of,
    blank_entries,
    has_history,
    is_expired,
    pack,
    put,
    take,
)
from .index import Filter, visit
from .initial import fill_initial, plan_rows
from .lease import Keys, Lease
from .memory import HOST, Gathered, MemoryTier, bring_home, export, gather
from .pasts import Pasts
from .stripes import Stripes

# Use counts halve after this many hits for each hot row. Misses count a quarter, so that a long
# scan ages the hot set slowly, and a change of popular ids still ages it.
_ERA_HITS = 32
_AGEING_SLOTS = 1 << 18  # Each lookup halves the counts of this many, until all are done.
_DROPPED_ROWS = 1 << 14  # A capture is handed a dropped table this many rows at a time.
_NO_GUESTS = np.zeros(0, ENTRY)


@dataclass(eq=False)
class Tally:
    """Each cell's stored rows at one moment, less the expired ones that were found since."""

    rows: NDArray[np.int64]
    horizons: NDArray[np.int64]  # At that moment.


class RowStore:
    def __init__(
        self,
        kernels: Kernels,
        pasts: Pasts,
        ages: RowAges,
        settings: Settings,
        path: Path,
    ) -> None:
        hot_bytes, warm_bytes = settings.hot_bytes, settings.warm_bytes
        self.kernels, self.crew = kernels, Crew(settings.threads)
        self.pasts, self.ages, self.cells = pasts, ages, pasts.cells
        self.folder = path.parent  # For temporary files.
        self.hot = MemoryTier(kernels, kernels.empty(max(hot_bytes // 4, GRAIN)), hot_bytes, pasts)
        self.device = Device(kernels, settings.work_bytes)  # After the hot tier has its memory.
        self.warm = None
        if warm_bytes:
            buffer = HOST.empty(max(warm_bytes // 4, GRAIN))  # No copy to the device starts here.
            self.warm = MemoryTier(HOST, buffer, warm_bytes, pasts)
        self.memory = [self.hot, self.warm] if self.warm else [self.hot]
        self.stripes = Stripes(hot_bytes + warm_bytes)
        self.departures = Departures()
        # These end with their owners, which may be calls that their clients gave up.
        self.captures: weakref.WeakSet[Capture] = weakref.WeakSet()
        self.tallies: weakref.WeakSet[Tally] = weakref.WeakSet()
        self.cold = ColdTier(path, pasts)
        self.era = 0
        self.drops = 0  # Rises whenever cells are dropped, whose numbers may then be used again.
        self.inflow = 0  # Ids that came to tables with expiry, since the sweeper last looked.
        self.requested = self.hot_hits = self.warm_hits = 0  # Distinct rows of lookups.
        self.unsettled: Lease | None = None
        self._age, self._aged = 0.0, NEVER
        self._tick = 0
        self._no_scratch = kernels.empty(GRAIN)
        self._row = np.empty(MAX_DIM, np.float32)

    def approach(self, keys: Keys, use: bool, training: bool) -> Reading | None:
        """Begin a lookup. If RocksDB is needed, run the result, with no lock, and lease with it.

        `use` counts the lookup, and `training` shields its rows from eviction until their update.
        """
        tick = self._next_tick() if use else self._tick
        misses = self._locate(keys, use, tick if training else 0)
        if use:
            self.count_lookup(len(keys.ids), misses)
        if not misses:
            return None
        missing = np.flatnonzero(keys.found[0] < 0)
        missing = missing[self.cold.may_have(keys.numbers[missing], keys.ids[missing])]
        if self.warm:
            missing = missing[self.warm.index.find(keys.numbers[missing], keys.ids[missing]) < 0]
        if not len(missing):
            return None
        return self.cold.reading(blank_entries(keys.numbers[missing], keys.ids[missing]), self.era)

    def count_lookup(self, rows: int, misses: int) -> None:
        self._tick = self._next_tick()
        self.requested += rows
        self.hot_hits += rows - misses
        self._grow_older(rows - 0.75 * misses)

    def lease(
        self,
        keys: Keys,
        use: bool = False,
        training: bool = False,
        expiring: bool = False,
        initialise: bool = True,
        reading: Reading | None = None,
        resizing: bool = False,
    ) -> Lease:
        """Make distinct rows addressable.

        `use` and `training` are as for `approach`, and `expiring` says that some of their cells
        have a horizon. Without `initialise`, the caller must overwrite every row. A change must
        pass `resizing` if a cell has had another rule, to get room for the present layout.
        """
        self.settle()
        tick = self._tick if training else 0
        numbers, ids, arena = keys.numbers, keys.ids, self.hot.arena
        misses = self._locate(keys, False, tick)
        if misses and training and self._create(keys, use, tick):
            misses = self._locate(keys, False, tick)
        has_older = resizing and any_older(self.cells, self.hot.index.slots, keys.found[0])
        if moving := self._take_out_older(keys) if has_older else None:
            misses = self._locate(keys, False, tick)
        slots, (places, addresses) = self.hot.index.slots, keys.found
        guests, scratch = _NO_GUESTS, self._no_scratch
        if misses:
            missing = np.flatnonzero(places < 0)
            moved = missing.searchsorted(moving[0]) if moving else missing[:0]
            (guests, data), warm_slots = self._fetch(numbers[missing], ids[missing], moved, reading)
            if moving:
                entries, buffer = moving[1]
                copying = addresses_of(entries), addresses_of(guests)[moved]
                entries["place"] = guests["place"][moved]
                put(guests, moved, entries)
            if initialise:
                fill_initial(self.cells, guests, data, self._row)
            guests["uses"] += use & (guests["uses"] < 255)
            guests["tick"] = tick
            places[missing] = ~np.arange(misses)
            addresses[missing] = ~addresses_of(guests)
            scratch = self.kernels.upload(data)
            if moving:
                sizes = self.pasts.record_sizes(entries)
                self.kernels.copy(buffer, copying[0], scratch, copying[1], sizes)
        store = Store(arena.buffer, scratch)
        lease = Lease(store, addresses, places, slots, guests, only_reads=use and not training)
        lease.may_have_older = has_older or (resizing and misses > 0)
        if misses:
            with indivisible():
                lease.outsiders = warm_slots < 0
                if self.warm:
                    self.warm.remove(warm_slots[~lease.outsiders])
                lease.outsiders[moved], self.unsettled = False, lease
            self.warm_hits += int((~lease.outsiders).sum()) * use
        if expiring:
            expired = np.flatnonzero(is_expired(lease.entries(), self.cells["horizon"][numbers]))
            if len(expired):
                self.overwrite(lease, expired, np.zeros(len(expired), ENTRY))
        return lease

    def settle(self) -> None:
        """Find homes for the last lease's guests. A lookup's reply need not wait for this."""
        lease, self.unsettled = self.unsettled, None
        if lease:
            with indivisible():
                guests = lease.guests
                if lease.only_reads:
                    guests = take(guests, guests["flags"] & (STORED | DIRTY) > 0)
                elif lease.only_writes:
                    guests = self._write_through(lease)
                self._spill(self.hot.admit(guests, lease.store.scratch, self._tick))

    def capture(self, owed: Filter, keep: Callable[[Rows], None], copies: bool) -> Capture:
        """Begin a capture, which lasts until it is taken out of `captures`."""
        self.captures.add(capture := Capture(self.memory, self.stripes, owed, keep, copies))
        return capture

    def preserve(self, lease: Lease, which: NDArray[np.int64] | None = None) -> None:
        """Hand the captures what they are owed of these leased rows, which are about to change."""
        if not self.captures:
            return
        places = lease.places if which is None else lease.places[which]

        def read(owed: NDArray[np.int64]) -> list[Rows]:
            return self._export(lease, owed[owed >= 0], take(lease.guests, ~owed[owed < 0]))

        for capture in self.captures:
            capture.offer(lease.hot, lease.guests, places, read)

    def bring_up_to_date(self, rows: Records, wanted: NDArray[np.int64], for_update: bool) -> None:
        """Catch up rows that are about to change, but for those that are SKIP among `wanted`."""
        renew(self.kernels, self.pasts, rows.part(older_rows(self.pasts, rows.entries)))
        if self.cells["drifts"][rows.entries["cell"]].any():
            catch_up(self.kernels, self.pasts, rows._replace(addresses=wanted), for_update)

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
        that much of the start of each record, and the rest is brought up to date.
        """
        old = take(lease.entries(), which)
        entries = old.copy()
        for name in ("sequence", "step", "count", "flags"):
            entries[name] = history[name]
        lasting, is_partial = has_history(entries), words is not None
        entries["sequence"][~lasting] = old["sequence"][~lasting]  # That tells its record's size.
        words = self.pasts.record_sizes(entries) if words is None else words
        packed = words if data is not None else np.maximum(words, self.cells["words"][old["cell"]])
        records = self.kernels.host_empty(pack(entries, packed))
        if data is not None:
            records[: len(data)] = data
        fill_initial(self.cells, entries, records, self._row)
        source, source_at = self.kernels.upload(records), addresses_of(entries)
        addresses = lease.addresses[which]
        with indivisible():
            self.preserve(lease, which)
            if is_partial:
                self.bring_up_to_date(Records(lease.store, addresses, old), addresses, False)
            # A row that ends is deleted below at once, so that memory has no news of it to keep.
            self._erase(take(old, ~lasting))
            self._uncount(take(old, lasting))
            add_stored(self.cells["rows"], entries, 1)
            self.ages.add(entries, 1)
            for sign, own in ((-1, old), (1, entries)):
                add_stored(self.hot.stored, take(own, addresses >= 0), sign)
            expiring = self.cells["expire_after"][old["cell"]] | self.cells["max_rows"][old["cell"]]
            self.inflow += int((lasting & (expiring > 0)).sum())
            self.stripes.note(entries)
            for name in ("sequence", "step", "count"):
                lease.set_field(name, which, entries[name])
            lease.set_field("flags", which, history["flags"] | lasting * np.uint8(DIRTY))
            for target, at in ((lease.store.arena, addresses), (lease.store.scratch, ~addresses)):
                self.kernels.copy(source, source_at[at >= 0], target, at[at >= 0], words[at >= 0])

    def discard(self, lease: Lease) -> None:
        """End a lease by moving its rows straight to RocksDB, unless they are stored and hot."""
        slots = lease.places[lease.places >= 0]
        slots = slots[lease.hot["flags"][slots] & STORED == 0]
        guests = take(lease.guests, lease.guests["flags"] & DIRTY > 0)
        leaving = self._export(lease, slots[lease.hot["flags"][slots] & DIRTY > 0], guests)
        with indivisible():
            self.unsettled = None
            self.hot.remove(slots)
            for rows in leaving:
                self._leave_memory(rows)

    def erase_cold(self, entries: NDArray[np.void]) -> NDArray[np.void]:
        """Delete these entries of RocksDB, unless memory has their ids. Returns those deleted."""
        for tier in self.memory:
            entries = take(entries, tier.index.find_entries(entries) < 0)
        with indivisible():
            self._erase(entries, held=False)
        return entries

    def restore(self, rows: Rows) -> None:
        """Take rows that no memory tier has."""
        self.stripes.note(rows.entries)
        self._spill(self.hot.admit(rows.entries, self.kernels.send(rows.data), 0))

    def drop(self, wanted: NDArray[np.bool_], after: int | None = None) -> None:
        """Forget the wanted cells' rows, in every tier.

        If all their entries were written `after` a sequence number, it searches only for changes.
        """
        self.settle()
        self.drops += 1
        for tier in self.memory:
            if after is None:
                slots = tier.index.select(wanted)
            else:
                ranges = self.stripes.ranges(np.flatnonzero(self.stripes.changed_after(after)))
                slots = tier.index.collect(*ranges, Filter(np.where(wanted, -1, NEVER), NEVER, 0))
            for start in range(0, len(slots) if self.captures else 0, _DROPPED_ROWS):
                self._offer(tier.index.slots, slots[start : start + _DROPPED_ROWS], tier.read)
            tier.remove(slots)
        self.cold.drop(wanted)

    def _create(self, keys: Keys, use: bool, tick: int) -> bool:
        """Give the missing ids their initial rows right in the hot tier, and say whether it did.

        That takes room there, and that no lower tier can have any of them.
        """
        index, (places, addresses) = self.hot.index, keys.found
        if self.warm and self.warm.used:
            return False
        missing, blanks = np.empty(keys.misses, np.int64), np.zeros(keys.misses, ENTRY)
        own = (keys.numbers, keys.ids, places, use, tick, self.hot.arena.end)
        words = plan_rows(self.cells, *own, missing, blanks)
        if words < 0 or not self.hot.can_create(len(blanks), words):
            return False
        with indivisible():
            places[missing] = self.hot.create(blanks, words)
            addresses[missing] = addresses_of(blanks)
            keys.inserted, keys.misses = index.inserted, 0
        return True

    def _take_out_older(self, keys: Keys) -> tuple[NDArray[np.int64], Gathered] | None:
        """Remove the hot rows that need more room to be renewed. Returns which, with them."""
        places, slots = keys.found[0], self.hot.index.slots
        which = np.flatnonzero(places >= 0)
        which = which[older_rows(self.pasts, take(slots, places[which]))]
        entries = take(slots, places[which])
        # Renewing takes a record through the layout of every later rule.
        words, room = (self.cells[name][entries["cell"]] for name in ("words", "room"))
        which = which[(self.pasts.record_sizes(entries) != room) | (words != room)]
        if not len(which):
            return None
        gathered = self.hot.gather(places[which])
        self.hot.remove(places[which])
        return which, gathered

    def _locate(self, keys: Keys, use: bool, tick: int) -> int:
        """Bring `keys.found` up to date, and return how many rows are not hot."""
        index, grain = self.hot.index, self.hot.arena.grain
        if not use and keys.version == index.version:
            if keys.misses and keys.inserted != index.inserted:
                places, addresses = keys.found
                missing = np.flatnonzero(places < 0)
                others = Keys(keys.numbers[missing], keys.ids[missing])
                misses = self._locate(others, use, tick)
                places[missing], addresses[missing] = others.found
                keys.inserted, keys.misses = index.inserted, misses
            return keys.misses
        places, addresses = keys.found = np.empty_like(keys.ids), np.empty_like(keys.ids)

        def probe(start: int, end: int) -> int:
            own = (keys.numbers[start:end], keys.ids[start:end])
            return visit(
                index.slots, grain, use, tick, *own, places[start:end], addresses[start:end]
            )

        keys.version = -1
        keys.misses = sum(self.crew.each(probe, self.crew.spans(len(keys.ids))))
        keys.version, keys.inserted = index.version, index.inserted
        return keys.misses

    def _fetch(
        self,
        numbers: NDArray[np.uint16],
        ids: NDArray[np.int64],
        known: NDArray[np.int64],
        reading: Reading | None,
    ) -> tuple[Rows, NDArray[np.int64]]:
        """Copy rows out of the lower tiers, but for the `known`. Also gives warm slots, or -1."""
        entries, words = blank_entries(numbers, ids), self.cells["room"][numbers]
        rows = Rows(entries, self.kernels.host_empty(pack(entries, words)))
        slots = self.warm.index.find(numbers, ids) if self.warm else np.full(len(ids), -1)
        (cold := slots < 0)[known] = False
        self.cold.read(rows, np.flatnonzero(cold), self.era, reading)
        found = np.flatnonzero(slots >= 0)
        if self.warm:
            fill(rows, words, found, self.warm.peek(slots[found]))
        new = ~has_history(entries)  # They get records of the present layout.
        entries["sequence"][new] = self.cells["reset"][numbers[new]]
        return rows, slots

    def _write_through(self, lease: Lease) -> NDArray[np.void]:
        """Send RocksDB the written guests for which memory has no room, and return the others.

        A large load then reaches it in the order of its ids, which needs almost no compaction.
        No capture is owed these rows, and no point has them in a layer.
        """
        guests = lease.guests
        room = sum(tier.arena.words - tier.used for tier in self.memory)
        costs = self.memory[-1].cost(self.pasts.record_sizes(guests))
        passing = lease.outsiders & (np.cumsum(costs) > room)
        if passing.any():
            for rows in bring_home(
                self.kernels,
                [gather(self.kernels, self.pasts, lease.store.scratch, take(guests, passing))],
            ):
                self.cold.write(rows, self.era)
        return take(guests, ~passing)

    def _export(
        self, lease: Lease, slots: NDArray[np.int64], guests: NDArray[np.void]
    ) -> list[Rows]:
        """Copy some of a lease's hot rows, and some of its guests, to the host."""
        own = gather(self.kernels, self.pasts, lease.store.scratch, guests)
        return bring_home(self.kernels, [self.hot.gather(slots), own])

    def _spill(self, leaving: list[Rows]) -> None:
        for rows in leaving:
            rows.entries["tick"] = 0
            for coldest in self.warm.admit(*rows, 0) if self.warm else [rows]:
                self._leave_memory(coldest)

    def _leave_memory(self, rows: Rows) -> None:
        dirty = np.flatnonzero(rows.entries["flags"] & DIRTY)
        if len(dirty):
            self._offer(rows.entries, dirty, functools.partial(export, rows, self.pasts))
            entries = take(rows.entries, dirty)
            self._note_departures(entries)
            self.cold.write(Rows(entries, rows.data), self.era)

    def _offer(
        self,
        entries: NDArray[np.void],
        which: NDArray[np.int64],
        read: Callable[[NDArray[np.int64]], Rows],
    ) -> None:
        for capture in self.captures:
            capture.offer(entries, _NO_GUESTS, which, lambda owed: [read(owed)])

    def _note_departures(self, entries: NDArray[np.void]) -> None:
        self.departures.note(entries, sum(tier.index.count for tier in self.memory))

    def _erase(self, entries: NDArray[np.void], held: bool = True) -> None:
        """Remove these rows from the counts and from RocksDB. Memory has `held` them, or not."""
        if len(entries):
            self._uncount(entries)
            if held:
                self._note_departures(take(entries, entries["flags"] & DIRTY > 0))
            entries = take(entries, self.cells["spilled"][entries["cell"]] > 0)
            blanks = Rows(blank_entries(entries["cell"], entries["id"]), np.empty(0, np.float32))
            self.cold.write(blanks, self.era)

    def _uncount(self, entries: NDArray[np.void]) -> None:
        add_stored(self.cells["rows"], entries, -1)
        self.ages.add(entries, -1)
        for tally in self.tallies:
            add_stored(
                tally.rows, take(entries, entries["step"] < tally.horizons[entries["cell"]]), -1
            )

    def _next_tick(self) -> int:
        return self._tick % 0xFFFF + 1

    def _grow_older(self, hits: float) -> None:
        self._age += hits
        if self._age > _ERA_HITS * max(self.hot.index.count, 1024):
            self._age, self._aged = 0, 0
            self.era = (self.era + 1) % 256
        if self._aged < NEVER and any(self._aged < len(tier.index.slots) for tier in self.memory):
            for tier in self.memory:
                tier.index.slots["uses"][self._aged : self._aged + _AGEING_SLOTS] >>= 1
            self._aged += _AGEING_SLOTS
        else:
            self._aged = NEVER
