"""The host half of the fused backward: find a request's distinct rows and their contributions.

Ids arrive in host memory, so this runs there whatever device holds the rows.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .crew import ALONE, Crew
from .distinct import number_ids, open_table, table_for
from .jit import F32, I32, I64, OutF32, OutI32, OutI64, kernel, reads

# A segment that the server has checked, with the places where its ids, bags and values start.
_SEGMENT_FIELDS = ("cell", "dim", "first_id", "ids", "first_bag", "bags", "first_value")
CHECKED_SEGMENT = np.dtype([(name, np.int64) for name in _SEGMENT_FIELDS])
ROWS_FORM = -1  # As a segment's `bags`: it has one vector for each id.

CheckedSegments = Annotated[NDArray[np.void], reads(CHECKED_SEGMENT)]
# The starts, sources and weights of `interface.RowGradients`.
Terms = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]


class Groups(NamedTuple):
    """A request's distinct rows, ordered by cell and then by first appearance."""

    ids: NDArray[np.int64]
    inverse: NDArray[np.int32]  # Which of them each id of the request is.
    segments: NDArray[np.void]  # The request's segments, stably ordered by cell.
    leaders: NDArray[np.intp]  # Each cell's first segment, as numbered in the request.
    cells: NDArray[np.int64]
    counts: NDArray[np.int64]  # Distinct rows in each cell.
    edges: NDArray[np.int64]  # Where each cell's segments start, and where the last one's end.
    id_edges: NDArray[np.int64]  # The same, counted in their ids,
    row_edges: NDArray[np.int64]  # and in distinct rows.


def group(segments: NDArray[np.void], ids: NDArray[np.int64], crew: Crew = ALONE) -> Groups:
    order = segments["cell"].argsort(kind="stable")
    segments = segments.take(order)
    cells, sizes, edges, id_edges = (np.empty(len(segments) + 1, np.int64) for _ in range(4))
    count = _find_cells(segments, cells, sizes, edges, id_edges)
    edges, id_edges = edges[: count + 1], id_edges[: count + 1]
    distinct, inverse = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)

    def number(first: int, last: int) -> int:
        table, start = table_for(max(sizes[first:last].tolist(), default=0)), id_edges[first]
        return _number(segments, edges[first:], ids, table, sizes[first:last], start, *found)

    found, spans, end = (distinct, inverse), crew.spans_of_blocks(id_edges), 0
    # Each thread numbers its rows from where its ids start. The gaps are closed afterwards.
    for (first, last), stop in zip(spans, crew.each(number, spans)):
        if gap := id_edges[first] - end:
            distinct[end : stop - gap] = distinct[end + gap : stop]
            _renumber(segments[edges[first] : edges[last]], gap, inverse)
        end = stop - gap
    row_edges = np.zeros(count + 1, np.int64)
    sizes[:count].cumsum(out=row_edges[1:])
    leaders, by_cell = order[edges[:-1]], (cells[:count], sizes[:count], edges, id_edges, row_edges)
    return Groups(distinct[:end], inverse, segments, leaders, *by_cell)


def contributions(
    groups: Groups, lengths: NDArray[np.int32], weights: NDArray[np.float32], crew: Crew = ALONE
) -> Terms:
    """Each distinct row's gradients, in the request's order."""
    starts = np.zeros(len(groups.ids) + 1, np.int64)
    sources = np.empty(len(groups.inverse), np.int64)
    ordered = np.empty(len(weights), np.float32)

    def transpose(first: int, last: int) -> None:
        own = groups.segments[groups.edges[first] : groups.edges[last]]
        span = (groups.row_edges[first], groups.row_edges[last], groups.id_edges[first])
        _transpose(own, *span, groups.inverse, lengths, weights, starts[1:], sources, ordered)

    crew.each(transpose, crew.spans_of_blocks(groups.id_edges))
    return starts, sources, ordered


def merge(
    parts: Sequence[Groups], terms: Sequence[Terms], offsets: Sequence[int], crew: Crew = ALONE
) -> tuple[Groups, Terms]:
    """The rows and terms of several requests, whose values start at those offsets, in order.

    Only distinct rows are numbered again. The result's `leaders` count the parts' cells.
    """
    segments = np.zeros(sum(len(part.cells) for part in parts), CHECKED_SEGMENT)
    segments["cell"] = np.concatenate([part.cells for part in parts])
    segments["ids"] = counts = np.concatenate([part.counts for part in parts])
    segments["first_id"] = counts.cumsum() - counts
    whole = group(segments, np.concatenate([part.ids for part in parts]), crew)
    rows = np.split(whole.inverse, np.cumsum([len(part.ids) for part in parts[:-1]]))
    starts = np.zeros(len(whole.ids) + 2, np.int64)
    for own, (own_starts, _, _) in zip(rows, terms):
        _count_terms(own, own_starts, starts[2:])
    starts.cumsum(out=starts)
    sources = np.empty(starts[-1], np.int64)
    weights = np.empty(len(sources) * any(len(own[2]) for own in terms), np.float32)
    for own, own_terms, offset in zip(rows, terms, offsets):
        _place_terms(own, *own_terms, offset, starts[1:], sources, weights)
    return whole, (starts[:-1], sources, weights)


@kernel
def _count_terms(rows: I32, starts: I64, counts: OutI64) -> None:
    for at in range(len(rows)):
        counts[np.uint32(rows[at])] += starts[at + 1] - starts[at]


@kernel
def _place_terms(
    rows: I32,
    starts: I64,
    sources: I64,
    weights: F32,
    offset: int,
    cursors: OutI64,
    all_sources: OutI64,
    all_weights: OutF32,
) -> None:
    for at in range(len(rows)):
        row, first = np.uint32(rows[at]), starts[at]
        place, count = cursors[row], starts[at + 1] - first
        for term in range(count):
            all_sources[np.uint64(place + term)] = sources[np.uint64(first + term)] + offset
        for term in range(count if len(all_weights) else 0):
            all_weights[place + term] = weights[first + term] if len(weights) else 1
        cursors[row] = place + count


@kernel
def _find_cells(
    segments: CheckedSegments, cells: OutI64, sizes: OutI64, edges: OutI64, id_edges: OutI64
) -> int:
    """Describe the runs of segments that have one cell, and return how many there are."""
    count = edges[0] = id_edges[0] = 0
    for at in range(len(segments)):
        if count == 0 or segments[at]["cell"] != cells[count - 1]:
            cells[count], sizes[count] = segments[at]["cell"], 0
            count += 1
        sizes[count - 1] += segments[at]["ids"]
        edges[count], id_edges[count] = at + 1, id_edges[count - 1] + sizes[count - 1]
    return count


@kernel
def _renumber(segments: CheckedSegments, gap: int, inverse: OutI32) -> None:
    for segment in segments:
        own = inverse[segment["first_id"] : segment["first_id"] + segment["ids"]]
        for at in range(len(own)):
            own[at] -= gap


@kernel
def _number(
    segments: CheckedSegments,
    edges: I64,
    ids: I64,
    table: OutI32,
    sizes: OutI64,
    end: int,
    distinct: OutI64,
    inverse: OutI32,
) -> int:
    """Number distinct ids from `end` on. A cell's size goes in as its ids, and out as rows."""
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
    first_row: int,
    last_row: int,
    start: int,
    inverse: I32,
    lengths: I32,
    weights: F32,
    cursors: OutI64,
    sources: OutI64,
    ordered: OutF32,
) -> None:
    # A counting sort. A row's cursor moves from its start to the start of the next row.
    for segment in segments:
        own = inverse[segment["first_id"] : segment["first_id"] + segment["ids"]]
        for entry in range(len(own)):
            cursors[np.uint32(own[entry])] += 1
    for row in range(first_row, last_row):
        cursors[row], start = start, start + cursors[row]
    for segment in segments:
        entry, pooled = segment["first_id"], segment["bags"] != ROWS_FORM
        for vector in range(segment["bags"] if pooled else segment["ids"]):
            source = segment["first_value"] + vector * segment["dim"]
            for _ in range(lengths[segment["first_bag"] + vector] if pooled else 1):
                cursor = np.uint32(inverse[np.uint64(entry)])
                place = np.uint64(cursors[cursor])
                cursors[cursor] += 1
                sources[place] = source
                if len(weights):
                    ordered[place] = weights[entry] if pooled else 1
                entry += 1
