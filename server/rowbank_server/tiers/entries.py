"""The host's records of cells and rows."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import reads, writes
from rowbank_proto.arrays import DELETED, STORED, starts_of
from rowbank_proto.routing import buckets_of

# What a shard knows about one of its cells. A cell's *number* is its place in an array of these;
# number 0 is never used.
_CELL_FIELDS = (
    "handle",
    "dim",
    "row_type",
    "rule",
    "words",  # Of one record under its rule.
    "room",  # Of the largest record under any rule that it has had.
    "reset",  # The sequence number of the change that gave it that rule, if it had one before.
    "drifts",  # A row's value may differ from its record (see tiers/pasts.py).
    "column",  # Its first column in the table.
    "limit",  # Ids are below this, unless it is zero.
    "bucket_start",
    "bucket_end",
    "first",  # The shard's first cell of the same table and columns, which may be this one,
    "next",  # and the one of those after this, or zero. A move can leave a shard with several.
    "key",  # The table's key for initial values and rounding.
    "init",
    "a",
    "b",
    "has_padding",
    "padding",
    "resident",
    "admit_after",
    "expire_after",
    "max_rows",  # Of the whole table, or zero.
    "optimizer_start",
    "step",
    "horizon",  # Rows last updated before this step have expired.
    "rows",  # Stored rows, in any tier.
    "spilled",  # RocksDB may have some of them.
    "created",  # The sequence number of that change. Older rows with its number are another cell's.
    "published",  # That of the change which named its table, or NEVER. Earlier rows are its start.
    "loaded",  # That of the last patch from a checkpoint, which is a new start.
    "rewinds",  # How often it has gone back to a checkpoint, since the shard started.
    "is_patch",
    "deleted",  # Ids deleted since their marks were last purged; -1 if they are yet to be counted.
    "forgotten",  # The marks of deletions up to this sequence number may have been purged.
    "strays",  # That of the move which took some of its buckets, until their rows are swept.
)
CELL = np.dtype([(name, np.float64 if name in ("a", "b") else np.int64) for name in _CELL_FIELDS])

# One id in memory: half a cache line. An id with no stored row still has a record, which holds
# its initial value, so kernels treat all ids alike.
ENTRY = np.dtype(
    [
        ("id", np.int64),
        ("sequence", np.int64),  # Of the change that last touched it.
        ("place", np.uint32),  # Where its record starts, in its buffer's grains.
        ("step", np.uint32),  # The table's step at that change.
        ("cell", np.uint16),  # Zero marks a free slot of an index.
        ("count", np.uint16),  # Steps that trained on it; stops at the largest `admit_after`.
        ("flags", np.uint8),
        ("uses", np.uint8),  # Lookups, halved from time to time.
        ("tick", np.uint16),  # When a lookup promised an update, or zero.
    ]
)
_RAW_ENTRY = np.dtype(f"V{ENTRY.itemsize}")
DIRTY = 4  # A flag beside STORED and DELETED: RocksDB lacks this version.
GRAIN = 4  # Words, in every buffer but a very large arena.
NEVER = 2**62  # Later than any sequence number.
LAST_ID = 2**64 - 1  # The highest id, in the unsigned order of scans.

Cells = Annotated[NDArray[np.void], reads(CELL)]
OutCells = Annotated[NDArray[np.void], writes(CELL)]
Entries = Annotated[NDArray[np.void], reads(ENTRY)]
OutEntries = Annotated[NDArray[np.void], writes(ENTRY)]


class Rows(NamedTuple):
    """Entries with their records, on the host."""

    entries: NDArray[np.void]
    data: NDArray[np.float32]


def take(entries: NDArray[np.void], which: NDArray[Any]) -> NDArray[np.void]:
    """`entries[which]`, which NumPy would copy field by field."""
    raw = entries.view(_RAW_ENTRY)
    return (raw[which] if which.dtype == bool else raw.take(which)).view(ENTRY)


def put(entries: NDArray[np.void], which: NDArray[Any], values: NDArray[np.void]) -> None:
    """`entries[which] = values`, likewise."""
    entries.view(_RAW_ENTRY)[which] = values.view(_RAW_ENTRY)


def addresses_of(entries: NDArray[np.void], grain: int = GRAIN) -> NDArray[np.int64]:
    return entries["place"].astype(np.int64) * grain


def pack(entries: NDArray[np.void], words: NDArray[np.int64]) -> int:
    """Place the records one after another, and return the size of a buffer for them."""
    entries["place"] = starts_of(words) // GRAIN
    return max(int(words.sum()), GRAIN)


def has_history(entries: NDArray[np.void]) -> NDArray[np.bool_]:
    return (entries["flags"] & (STORED | DELETED) > 0) | (entries["count"] > 0)


def is_expired(entries: NDArray[np.void], horizons: Any) -> NDArray[np.bool_]:
    return has_history(entries) & (entries["step"] < horizons)


def is_stray(entries: NDArray[np.void], cells: NDArray[np.void]) -> NDArray[np.bool_]:
    """Whether each entry's bucket has moved to another cell."""
    buckets, numbers = buckets_of(entries["id"]), entries["cell"]
    return (buckets < cells["bucket_start"][numbers]) | (buckets >= cells["bucket_end"][numbers])


def blank_entries(numbers: Any, ids: NDArray[np.int64]) -> NDArray[np.void]:
    entries = np.zeros(len(ids), ENTRY)
    entries["cell"], entries["id"] = numbers, ids
    return entries


def add_stored(counts: NDArray[np.int64], entries: NDArray[np.void], sign: int) -> None:
    """Add the entries that have a stored row to their cells' counts, or take them away."""
    found = np.bincount(entries["cell"][entries["flags"] & STORED > 0])
    counts[: len(found)] += sign * found
