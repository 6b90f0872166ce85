"""A tier of rows in memory, on the GPU or the host, within one byte budget.

It keeps the most used rows. Newcomers may always displace the least used eighth, which lets a
row stay from its lookup to its update and gather uses; to displace more they must have been used
more. So one pass over cold ids only churns that eighth.
"""

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_kernels.interface import Buffer, Kernels
from rowbank_kernels.layout import MAX_DIM
from rowbank_proto.arrays import STORED

from .arena import Arena
from .entries import GRAIN, Rows, add_stored, addresses_of, pack, take
from .index import BYTES_PER_ROW, Index, pick_victims, walk
from .initial import fill_initial
from .pasts import Pasts

_OPEN_FRACTION = 1 / 8
_SAMPLE = 4096  # Slots that stand for the tier when choosing whom to evict.
HOST = CpuKernels()  # For rows that are in host memory already.


Gathered = tuple[NDArray[np.void], Buffer]  # Like `Rows`, but still on the device.


def gather(
    kernels: Kernels,
    pasts: Pasts,
    buffer: Buffer,
    entries: NDArray[np.void],
    grain: int = GRAIN,
) -> Gathered:
    """Pack records into a new buffer, without waiting for the device. Takes over `entries`."""
    source, words = addresses_of(entries, grain), pasts.record_sizes(entries)
    target = kernels.empty(pack(entries, words))
    kernels.copy(buffer, source, target, addresses_of(entries), words)
    return entries, target


def bring_home(kernels: Kernels, parts: list[Gathered]) -> list[Rows]:
    """Copy to the host those parts that have any rows, with one wait for the device."""
    parts = [part for part in parts if len(part[0])]
    arrays = kernels.download_all([buffer for _, buffer in parts])
    return [Rows(entries, data) for (entries, _), data in zip(parts, arrays)]


def export(rows: Rows, pasts: Pasts, which: NDArray[np.int64]) -> Rows:
    """A packed copy of some rows on the host."""
    return Rows(*gather(HOST, pasts, rows.data, take(rows.entries, which)))


class MemoryTier:
    def __init__(self, kernels: Kernels, buffer: Buffer, budget: int, pasts: Pasts) -> None:
        self.kernels = kernels
        self.index = Index()
        self.arena = Arena(kernels, buffer, budget // 4)
        # The index is in host memory, so it counts only against a budget that is there too.
        self.overhead = BYTES_PER_ROW // 4 if kernels.device == "cpu" else 0
        self.used = 0  # Words.
        self.stored = np.zeros(len(pasts.cells), np.int64)  # Stored rows, by cell.
        self.evictions = 0
        self._pasts, self._cells = pasts, pasts.cells
        self._random = np.random.default_rng(0)

    def cost(self, words: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.arena.rounded(words) + self.overhead

    def gather(self, slots: NDArray[np.int64]) -> Gathered:
        entries = take(self.index.slots, slots)
        return gather(self.kernels, self._pasts, self.arena.buffer, entries, self.arena.grain)

    def read(self, slots: NDArray[np.int64]) -> Rows:
        entries, buffer = self.gather(slots)
        return Rows(entries, self.kernels.download(buffer))

    def peek(self, slots: NDArray[np.int64]) -> Rows:
        """Like `read`, but the records may stay in the tier, so copy them before it changes."""
        if self.kernels.is_host and self.arena.grain == GRAIN:
            return Rows(take(self.index.slots, slots), self.arena.buffer)
        return self.read(slots)

    def remove(self, slots: NDArray[np.int64]) -> None:
        entries = take(self.index.slots, slots)
        words = self._pasts.record_sizes(entries)
        self.index.remove(entries)
        add_stored(self.stored, entries, -1)
        self.arena.release(addresses_of(entries, self.arena.grain), words)
        self.used -= int(self.cost(words).sum())

    def admit(self, guests: NDArray[np.void], buffer: Buffer, tick: int) -> list[Rows]:
        """Offer new rows, whose records are in `buffer`. Returns those evicted or turned away."""
        words = self._pasts.record_sizes(guests)
        costs = self.cost(words)
        chosen, leaving = np.arange(len(guests)), list[Gathered]()
        if costs.sum() > self.arena.words - self.used:
            chosen, leaving = self._make_room(guests, costs, tick)
        addresses = self.arena.allocate(words[chosen])
        homeless = addresses < 0
        if homeless.any() and (
            self.arena.stranded > self.arena.words // 16
            or self._is_pinned(take(guests, chosen[homeless])).any()
        ):
            self._compact()  # Which also takes back the addresses just handed out.
            addresses = self.arena.allocate(words[chosen])
        chosen, addresses = chosen[addresses >= 0], addresses[addresses >= 0]
        if len(chosen):
            entries = take(guests, chosen)
            source = addresses_of(entries)
            self.kernels.copy(buffer, source, self.arena.buffer, addresses, words[chosen])
            entries["place"] = addresses // self.arena.grain
            self._insert(entries, int(costs[chosen].sum()))
            add_stored(self.stored, entries, 1)
        if len(chosen) < len(guests):
            refused = np.ones(len(guests), bool)
            refused[chosen] = False
            leaving.append(gather(self.kernels, self._pasts, buffer, take(guests, refused)))
        return bring_home(self.kernels, leaving)

    def can_create(self, rows: int, words: int) -> bool:
        """Whether `create` can take records of that size in all. Otherwise they need `admit`."""
        arena = self.arena
        if not self.kernels.is_host or arena.stranded or arena.grain != GRAIN:
            return False
        return words + rows * self.overhead <= min(arena.words - self.used, arena.unused)

    def create(self, blanks: NDArray[np.void], words: int) -> NDArray[np.int64]:
        """Make initial records, placed from the arena's end on, and return their slots."""
        self.arena.extend(words)
        slots = self._insert(blanks, words + len(blanks) * self.overhead)
        fill_initial(self._cells, blanks, self.arena.buffer, np.empty(MAX_DIM, np.float32))
        return slots

    def _insert(self, entries: NDArray[np.void], cost: int) -> NDArray[np.int64]:
        self.used += cost
        most = (self.index.count + len(entries)) * self.arena.words // self.used
        return self.index.insert(entries, most)

    def _is_pinned(self, entries: NDArray[np.void]) -> NDArray[np.bool_]:
        return self._cells["resident"][entries["cell"]] & entries["flags"] & STORED > 0

    def _make_room(
        self, guests: NDArray[np.void], costs: NDArray[np.int64], tick: int
    ) -> tuple[NDArray[np.int64], list[Gathered]]:
        """Evict for the guests that deserve a place, and say which of them now fit."""
        capacity = self.arena.words
        worth = np.where(self._is_pinned(guests), 256, guests["uses"].astype(np.int16))
        order = np.argsort(-worth, kind="stable")
        order = order[costs[order] <= capacity]
        totals = np.cumsum(costs[order])
        shortfalls = totals - (capacity - self.used)
        uses = self._sample_uses()
        ranks = (shortfalls * (len(uses) / max(self.used, 1))).astype(np.int64)
        rivals = uses[ranks.clip(0, len(uses) - 1)]
        deserving = (shortfalls <= capacity * _OPEN_FRACTION) | (worth[order] > rivals)
        count = max(int(deserving.sum()), min(len(order), 1))
        leaving = []
        if count and shortfalls[count - 1] > 0:
            most_uses = int(max(rivals[count - 1], uses[len(uses) // 64]))
            target = capacity - int(totals[count - 1])
            # A resident row must get in, even at the cost of a row that awaits its update.
            last_resort = [(255, -1)] if worth[order[0]] > 255 else []
            for limit, now in ((most_uses, tick), (most_uses + 1, tick), *last_resort):
                if self.used > target:
                    leaving.append(self._evict(self.used - target, limit, now))
        return order[: np.searchsorted(totals, capacity - self.used, "right")], leaving

    def _sample_uses(self) -> NDArray[np.uint8]:
        """The use counts of a sample of rows, in ascending order. It is never empty."""
        slots = self.index.slots
        start = int(self._random.integers(max(len(slots) - _SAMPLE, 1)))
        sample = slots[start : start + _SAMPLE]
        uses = np.sort(sample["uses"][(sample["cell"] > 0) & ~self._is_pinned(sample)])
        return uses if len(uses) else np.zeros(1, np.uint8)

    def _evict(self, words: int, most_uses: int, tick: int) -> Gathered:
        slots = self.index.slots
        found = np.empty(min(words // GRAIN + 1, len(slots)), np.int64)
        rule = (tick, most_uses, self.overhead, words)
        count = pick_victims(slots, self._cells, *rule, *walk(slots, self._random), found)
        self.evictions += count
        rows = self.gather(found[:count])
        self.remove(found[:count])
        return rows

    def _compact(self) -> None:
        slots = self.index.slots
        live = np.flatnonzero(slots["cell"])
        addresses = slots["place"][live].astype(np.int64) * self.arena.grain
        moved = self.arena.compact(addresses, self._pasts.record_sizes(take(slots, live)))
        slots["place"][live] = moved // self.arena.grain
        self.index.version += 1
