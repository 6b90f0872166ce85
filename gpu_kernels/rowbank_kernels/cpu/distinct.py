"""Finding distinct ids by hashing, in order of first appearance."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .hashes import spread
from .jit import inline


def table_for(ids: int) -> NDArray[np.int32]:
    """Work space in which `open_table` can prepare for up to `ids` ids."""
    return np.empty(4 << max(ids, 1).bit_length(), np.int32)


@inline
def open_table(table: Any, ids: int) -> int:
    """Clear enough of `table` for `ids` ids, and return the log of that size."""
    bits = 1
    while (1 << bits) < 3 * ids:
        bits += 1
    for at in range(1 << bits):
        table[at] = -1
    return bits


@inline
def number_ids(
    ids: Any, table: Any, bits: int, distinct: Any, end: int, limit: int, inverse: Any
) -> int:
    """Append unseen ids to `distinct[end:]`, note each id's place, and return the new end.

    Stops as soon as the end passes `limit`.
    """
    mask = (1 << bits) - 1
    for at in range(len(ids)):
        row_id = ids[at]
        slot = spread(row_id, bits)
        place = table[np.uint64(slot)]
        while place >= 0 and distinct[np.uint32(place)] != row_id:
            slot = (slot + 1) & mask
            place = table[np.uint64(slot)]
        if place < 0:
            place = end
            table[np.uint64(slot)] = place
            distinct[np.uint64(place)] = row_id
            end += 1
            if end > limit:
                break
        inverse[at] = place
    return end
