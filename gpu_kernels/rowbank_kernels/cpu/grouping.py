"""The host half of the fused backward: find a request's distinct rows and their contributions.

Ids arrive in host memory, so this runs there whatever device holds the rows.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .distinct import number_ids, open_table, table_for
from .jit import F32, I32, I64, OutF32, OutI32, OutI64, kernel, reads

# A segment that the server has checked, with the places where its ids, bags and values start.
_SEGMENT_FIELDS = ("cell", "dim", "first_id", "ids", "first_bag", "bags", "first_value")
CHECKED_SEGMENT = np.dtype([(name, np.int64) for name in _SEGMENT_FIELDS])
ROWS_FORM = -1  # As a segment's `bags`: it has one vector for each id.

CheckedSegments = Annotated[NDArray[np.void], reads(CHECKED_SEGMENT)]


class Groups(NamedTuple):
    """A request's distinct rows, ordered by cell and then by first appearance."""

    ids: NDArray[np.int64]
    inverse: NDArray[np.int32]  # Which of them each id of the request is.
    segments: NDArray[np.void]  # The request's segments, stably ordered by cell.
    leaders: NDArray[np.intp]  # Each cell's first segment, as numbered in the request.
    cells: NDArray[np.int64]
    counts: NDArray[np.int64]  # Distinct rows in each cell.


def group(segments: NDArray[np.void], ids: NDArray[np.int64]) -> Groups:
    order = np.argsort(segments["cell"], kind="stable")
    segments = segments[order]
    cells = segments["cell"]
    opens = np.ones(len(segments) + 1, bool)
    opens[1:-1] = cells[1:] != cells[:-1]
    edges = np.flatnonzero(opens)
    sizes = np.add.reduceat(segments["ids"], edges[:-1])
    distinct, inverse = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)
    table = table_for(int(sizes.max(initial=0)))
    found = _number(segments, edges, ids, table, sizes, distinct, inverse)
    return Groups(distinct[:found], inverse, segments, order[edges[:-1]], cells[edges[:-1]], sizes)


def contributions(
    groups: Groups, lengths: NDArray[np.int32], weights: NDArray[np.float32]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]:
    """The starts, sources and weights of `interface.RowGradients`, in the request's order."""
    starts = np.zeros(len(groups.ids) + 2, np.int64)
    sources = np.empty(len(groups.inverse), np.int64)
    ordered = np.empty(len(weights), np.float32)
    _transpose(groups.segments, groups.inverse, lengths, weights, starts, sources, ordered)
    return starts[:-1], sources, ordered


@kernel
def _number(
    segments: CheckedSegments,
    edges: I64,
    ids: I64,
    table: OutI32,
    sizes: OutI64,
    distinct: OutI64,
    inverse: OutI32,
) -> int:
    """Number the distinct ids. Each cell's size goes in as its ids, and out as distinct ones."""
    end = 0
    for cell in range(len(sizes)):
        bits, begin = open_table(table, sizes[cell]), end
        for segment in segments[edges[cell] : edges[cell + 1]]:
            first, count = segment["first_id"], segment["ids"]
            end = number_ids(ids, first, first + count, table, bits, distinct, end, count, inverse)
        sizes[cell] = end - begin
    return end


@kernel
def _transpose(
    segments: CheckedSegments,
    inverse: I32,
    lengths: I32,
    weights: F32,
    starts: OutI64,
    sources: OutI64,
    ordered: OutF32,
) -> None:
    # A counting sort. Row r's cursor is starts[r + 1], which ends as the start of row r + 1.
    for entry in range(len(inverse)):
        starts[np.uint32(inverse[entry] + 2)] += 1
    for row in range(2, len(starts)):
        starts[row] += starts[row - 1]
    for segment in segments:
        entry, pooled = segment["first_id"], segment["bags"] != ROWS_FORM
        for vector in range(segment["bags"] if pooled else segment["ids"]):
            source = segment["first_value"] + vector * segment["dim"]
            for _ in range(lengths[segment["first_bag"] + vector] if pooled else 1):
                cursor = np.uint32(inverse[np.uint64(entry)] + 1)
                place = np.uint64(starts[cursor])
                starts[cursor] += 1
                sources[place] = source
                if len(weights):
                    ordered[place] = weights[entry] if pooled else 1
                entry += 1
