"""Finding distinct ids by hashing, in order of first appearance."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .hashes import spread
from .jit import inline
from .simd import prefetch

_FREE = 2**31 - 1
_AHEAD = 16


def table_for(ids: int) -> NDArray[np.int32]:
    """Allocate a hash table that `open_table` can prepare for up to `ids` ids."""
    return np.empty(4 << max(ids, 1).bit_length(), np.int32)


@inline
def open_table(table: Any, ids: int) -> int:
    """Clear enough of `table` for `ids` ids, and return the log of that size."""
    bits = 1
    while (1 << bits) < 3 * ids:
        bits += 1
    for at in range(1 << bits):
        table[at] = _FREE
    return bits


@inline
def number_ids(
    ids: Any,
    begin: int,
    stop: int,
    table: Any,
    bits: int,
    distinct: Any,
    end: int,
    room: int,
    inverse: Any,
) -> int:
    """Append the unseen ones of `ids[begin:stop]` to `distinct[end:]`, and return the new end.

    `inverse`, which parallels `ids`, gets each one's place there. Calls that share a table go
    through `ids` in order. With more than `room` unseen ids, only the returned end is of use.
    """
    # Whether an id is new cannot be predicted, so nothing branches on it. The table holds the
    # position at which each id first appeared, and a free slot stands for the current one.
    mask, unseen, slots = (1 << bits) - 1, 0, inverse[begin:stop]
    own = ids[begin:stop]
    for at in range(len(own)):
        slots[at] = spread(own[at], bits)
    for at in range(len(own)):
        prefetch(table, slots[np.uint64(min(at + _AHEAD, len(own) - 1))])
        slot = slots[at]
        first = min(table[np.uint32(slot)], begin + at)
        while ids[np.uint64(first)] != own[at]:
            slot = (slot + 1) & mask
            first = min(table[np.uint32(slot)], begin + at)
        table[np.uint32(slot)] = slots[at] = first
        unseen += first == begin + at
        if unseen > room:
            return end + unseen
    for at in range(len(own)):
        first = slots[at]
        slots[at], distinct[np.uint64(end)] = end, own[at]
        slots[at] = inverse[np.uint32(first)]
        end += first == begin + at
    return end
