"""A hash table from (cell, id) to its entry: open addressing with linear probing."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.hashes import GOLDEN64, mix64
from rowbank_kernels.cpu.jit import I64, U16, OutI64, inline, kernel, reads, writes
from rowbank_kernels.cpu.rows import AHEAD
from rowbank_kernels.cpu.simd import prefetch
from rowbank_proto.arrays import STORED

from .entries import ENTRY, Cells, Entries, OutEntries

MAX_LOAD = 0.7
BYTES_PER_ROW = 48  # An entry, with its share of the free slots.
_BLOCK = 8  # Slots that a search for victims reads together.
_PROTECTED_TICKS = 16  # Lookups after which a promised update is no longer expected.

Flags = Annotated[NDArray[np.bool_], reads(np.bool_)]
OutFlags = Annotated[NDArray[np.bool_], writes(np.bool_)]


class Index:
    """The entries of one tier. Their slots may move when it grows, and on every removal."""

    def __init__(self, rows: int = 0, zeros: Callable[..., Any] = np.zeros) -> None:
        self.slots = _empty_slots(rows, zeros)
        self.count = 0
        self.version = 0  # Rises whenever an entry, or its record, may have moved.
        self.inserted = 0  # Rises whenever keys are added.

    def find(self, cells: NDArray[np.uint16], ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each key's slot, or -1."""
        found = np.empty(len(ids), np.int64)
        _find(self.slots, cells, ids, found)
        return found

    def find_entries(self, entries: NDArray[np.void]) -> NDArray[np.int64]:
        return self.find(entries["cell"].copy(), entries["id"].copy())

    def insert(self, entries: NDArray[np.void], most: int = 0) -> NDArray[np.int64]:
        """Add new keys, and return their slots. It grows only to `most` rows, if that is enough."""
        needed, slots = self.count + len(entries), np.empty(len(entries), np.int64)
        if needed > MAX_LOAD * len(self.slots):
            old, self.slots = self.slots, _empty_slots(max(min(2 * needed, most), needed * 9 // 8))
            _insert(self.slots, old, slots[:0])
            self.version += 1
        _insert(self.slots, entries, slots)
        self.count, self.inserted = needed, self.inserted + len(entries)
        return slots

    def remove(self, entries: NDArray[np.void]) -> None:
        _remove(self.slots, entries)
        self.count -= len(entries)
        self.version += len(entries)

    def select(self, wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The slots of the wanted cells."""
        found = np.empty(self.count, np.int64)
        return found[: _select(self.slots, wanted, found)]

    def collect(self, firsts: NDArray[np.int64], width: int, wanted: "Filter") -> NDArray[np.int64]:
        """The slots of the wanted entries whose hashes are in ranges of `width` from `firsts`."""
        room = 4096
        while True:
            found = np.empty(room, np.int64)
            if (room := _collect(self.slots, firsts, width, *wanted, found)) <= len(found):
                return found[:room]


class Filter(NamedTuple):
    """Selects the entries that have all of `flags`, and were last changed within a period."""

    after: NDArray[np.int64]  # For each cell, the sequence number before the period.
    until: int
    flags: int

    def passes(self, entries: NDArray[np.void]) -> NDArray[np.bool_]:
        found = np.empty(len(entries), bool)
        _passing(entries, *self, found)
        return found


def _empty_slots(rows: int, zeros: Callable[..., Any] = np.zeros) -> NDArray[np.void]:
    """Allocate free slots for `rows` rows, aligned so that no entry straddles two cache lines."""
    size = (int(rows / MAX_LOAD) // _BLOCK + 8) * _BLOCK * ENTRY.itemsize
    block = zeros(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + size].view(ENTRY)


@inline
def hash_of(cell: Any, row_id: Any) -> Any:
    """32 bits. An index of any size keeps its entries in about this order."""
    return np.int64(mix64(np.uint64(row_id) - np.uint64(cell) * GOLDEN64) >> np.uint64(32))


@inline
def _slot_for(bits: Any, size: int) -> Any:
    return np.int64((np.uint64(bits) * np.uint64(size)) >> np.uint64(32))


@inline
def _home(cell: Any, row_id: Any, size: int) -> int:
    return _slot_for(hash_of(cell, row_id), size)


@inline
def _next(slot: int, size: int) -> int:
    return slot + 1 if slot + 1 < size else 0


@inline
def probe(slots: Any, cell: Any, row_id: Any) -> int:
    """The key's slot, or else the free one where it would go."""
    return _probe_from(_home(cell, row_id, len(slots)), slots, cell, row_id)


@inline
def _probe_from(slot: int, slots: Any, cell: Any, row_id: Any) -> int:
    while True:
        entry = slots[np.uint64(slot)]
        if entry["cell"] == 0 or (entry["id"] == row_id and entry["cell"] == cell):
            return slot
        slot = _next(slot, len(slots))


@inline
def _fetch(slots: Any, cell: Any, row_id: Any) -> int:
    home = _home(cell, row_id, len(slots))
    prefetch(slots, home)
    prefetch(slots, home + 2)
    return home


@inline
def count_use(entry: Any) -> None:
    if entry["flags"] or entry["count"]:  # An id that was never trained earns nothing.
        entry["uses"] += entry["uses"] < 255


@kernel
def _find(slots: Entries, cells: U16, ids: I64, found: OutI64) -> None:
    for key in range(len(ids)):
        if key + AHEAD < len(ids):
            _fetch(slots, cells[key + AHEAD], ids[key + AHEAD])
        slot = probe(slots, cells[key], ids[key])
        found[key] = slot if slots[slot]["cell"] else -1


@kernel
def visit(
    slots: OutEntries,
    grain: int,
    use: bool,
    tick: int,
    cells: U16,
    ids: I64,
    found: OutI64,
    addresses: OutI64,
) -> int:
    """`Index.find` for a request: also gives addresses, counts uses, and returns the misses."""
    misses = 0
    for key in range(min(AHEAD, len(ids))):
        found[key] = _fetch(slots, cells[key], ids[key])
    for key in range(len(ids)):
        if key + AHEAD < len(ids):
            found[key + AHEAD] = _fetch(slots, cells[key + AHEAD], ids[key + AHEAD])
        slot = _probe_from(found[key], slots, cells[key], ids[key])
        entry = slots[np.uint64(slot)]
        if entry["cell"] == 0:
            found[key] = -1
            misses += 1
            continue
        found[key] = slot
        addresses[key] = entry["place"] * grain
        if use:
            count_use(entry)
        if tick:
            entry["tick"] = tick
    return misses


@kernel
def _insert(slots: OutEntries, entries: Entries, found: OutI64) -> None:
    """`found`, unless it is empty, gets each entry's slot."""
    for at in range(len(entries)):
        if at + AHEAD < len(entries) and entries[at + AHEAD]["cell"]:
            _fetch(slots, entries[at + AHEAD]["cell"], entries[at + AHEAD]["id"])
        if entries[at]["cell"]:
            slot = probe(slots, entries[at]["cell"], entries[at]["id"])
            slots[slot] = entries[at]
            if len(found):
                found[at] = slot


@kernel
def _remove(slots: OutEntries, entries: Entries) -> None:
    size = len(slots)
    for at in range(len(entries)):
        if at + AHEAD < len(entries):
            _fetch(slots, entries[at + AHEAD]["cell"], entries[at + AHEAD]["id"])
        hole = probe(slots, entries[at]["cell"], entries[at]["id"])
        slot = _next(hole, size)
        # Move later entries back over the hole, so that no tombstones lengthen the probes.
        while slots[slot]["cell"]:
            from_home = slot - _home(slots[slot]["cell"], slots[slot]["id"], size)
            from_hole = slot - hole
            if from_home + size * (from_home < 0) >= from_hole + size * (from_hole < 0):
                slots[hole] = slots[slot]
                hole = slot
            slot = _next(slot, size)
        slots[hole]["cell"] = 0


@kernel
def _select(slots: Entries, wanted: Flags, found: OutI64) -> int:
    count = 0
    for slot in range(len(slots)):
        if slots[slot]["cell"] and wanted[slots[slot]["cell"]]:
            found[count] = slot
            count += 1
    return count


@inline
def passes(entry: Any, after: Any, until: int, flags: int) -> Any:
    return (after[entry["cell"]] < entry["sequence"] <= until) & (entry["flags"] & flags == flags)


@kernel
def _passing(entries: Entries, after: I64, until: int, flags: int, found: OutFlags) -> None:
    for at in range(len(entries)):
        found[at] = passes(entries[at], after, until, flags)


@kernel
def _collect(
    slots: Entries, firsts: I64, width: int, after: I64, until: int, flags: int, found: OutI64
) -> int:
    """Returns how many there are, even if `found` has no room for them all."""
    count, size = 0, len(slots)
    for at in range(len(firsts)):
        first = firsts[at]
        later = _slot_for(firsts[min(at + 2, len(firsts) - 1)], size)
        for line in range(0, 16, 2):
            prefetch(slots, later + line)
        slot = _slot_for(first, size)
        homes = _slot_for(first + width - 1, size) - slot
        # An entry lies between its home and the next free slot.
        for step in range(size):
            entry = slots[np.uint64(slot)]
            if entry["cell"] == 0:
                if step >= homes:
                    break
            elif passes(entry, after, until, flags):
                if count < len(found):
                    found[count] = slot
                count += 0 <= hash_of(entry["cell"], entry["id"]) - first < width
            slot = _next(slot, size)
    return count


@kernel
def pick_victims(
    slots: Entries,
    cells: Cells,
    tick: int,
    most_uses: int,
    overhead: int,
    words: int,
    start: int,
    stride: int,
    found: OutI64,
) -> int:
    """Find rows with at most `most_uses` until they add up to `words`, or none is left.

    Blocks of slots are visited `stride` apart. Sweeping in order would empty one end of the table
    while insertions filled the other.
    """
    blocks, block, count = len(slots) // _BLOCK, start, 0
    for _ in range(blocks):
        for line in range(0, _BLOCK, 2):
            prefetch(slots, (block + 4 * stride) % blocks * _BLOCK + line)
        for slot in range(block * _BLOCK, (block + 1) * _BLOCK):
            entry = slots[slot]
            if entry["uses"] > most_uses or not entry["cell"]:
                continue
            cell = cells[entry["cell"]]
            if cell["resident"] and entry["flags"] & STORED:
                continue
            if entry["tick"] and 0 <= tick - entry["tick"] < _PROTECTED_TICKS:
                continue
            found[count] = slot
            count += 1
            words -= cell["words"] + overhead
            if words <= 0 or count == len(found):
                return count
        block = (block + stride) % blocks
    return count


def walk(slots: NDArray[np.void], random: np.random.Generator) -> tuple[int, int]:
    """A start and a stride with which `pick_victims` visits every block once."""
    blocks = len(slots) // _BLOCK
    while True:
        start, stride = random.integers(blocks, size=2).tolist()
        if np.gcd(stride, blocks) == 1:
            return start, stride
