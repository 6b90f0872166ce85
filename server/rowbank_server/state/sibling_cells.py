"""Finding each id's cell, where a move has left a shard with several for the same columns.

One segment of a lookup or a step stands for all of those, so they cost a client no more than one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.grouping import Groups
from rowbank_kernels.cpu.hashes import bucket
from rowbank_kernels.cpu.jit import I64, OutI32, OutI64, inline, kernel

from ..tiers.entries import Cells


@inline
def cell_of(cells: Any, first: int, row_id: int) -> int:
    """The cell, from `first` on, that has the id's bucket, or 0."""
    number, own = first, bucket(row_id)
    while number and not cells[number]["bucket_start"] <= own < cells[number]["bucket_end"]:
        number = cells[number]["next"]
    return number


def divide(cells: NDArray[np.void], groups: Groups) -> Groups:
    """Order the rows of each first cell by the cells that really have them, and list all those."""
    if not any(cells["next"][groups.cells].tolist()):
        return groups
    numbers, counts, owners = np.empty((3, _count_cells(cells, groups.cells)), np.int64)
    ids, inverse = np.empty_like(groups.ids), groups.inverse
    space = np.empty((2, len(ids)), np.int32)
    given = (groups.cells, groups.row_edges, groups.ids)
    _divide(cells, *given, space[0], space[1], numbers, counts, owners, ids, inverse)
    return groups._replace(ids=ids, leaders=groups.leaders[owners], cells=numbers, counts=counts)


@kernel
def _count_cells(cells: Cells, firsts: I64) -> int:
    count = 0
    for number in firsts:
        while number:
            count, number = count + 1, cells[number]["next"]
    return count


@kernel
def _divide(
    cells: Cells,
    firsts: I64,
    edges: I64,
    ids: I64,
    buckets: OutI32,
    places: OutI32,
    numbers: OutI64,
    counts: OutI64,
    owners: OutI64,
    ordered: OutI64,
    inverse: OutI32,
) -> None:
    for row in range(len(ids)):
        buckets[row] = bucket(ids[row])
    at = place = 0
    for owner in range(len(firsts)):
        number = firsts[owner]
        while number:
            start, before = cells[number]["bucket_start"], place
            size = np.uint64(cells[number]["bucket_end"] - start)
            for row in range(np.uint64(edges[owner]), np.uint64(edges[owner + 1])):
                is_here = int(np.uint64(buckets[row] - start) < size)  # Too random to branch on.
                places[row] += (place - places[row]) * is_here
                place += is_here
            numbers[at], counts[at], owners[at] = number, place - before, owner
            at, number = at + 1, cells[number]["next"]
    for row in range(len(ids)):
        ordered[np.uint32(places[row])] = ids[row]
    for entry in range(len(inverse)):
        inverse[entry] = places[np.uint32(inverse[entry])]
