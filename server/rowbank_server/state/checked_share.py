"""A request's ids and bags, checked so thoroughly that kernels can trust them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.crew import Crew
from rowbank_kernels.cpu.grouping import (
    CHECKED_SEGMENT,
    CheckedSegments,
    Groups,
    Terms,
    contributions,
    group,
)
from rowbank_kernels.cpu.hashes import bucket
from rowbank_kernels.cpu.jit import I32, I64, kernel, reads, writes
from rowbank_proto import limits
from rowbank_proto.arrays import ROWS_FORM, WIRE_SEGMENT
from rowbank_proto.errors import InvalidInput, LimitExceeded
from rowbank_proto.routing import BUCKETS

from ..tiers.entries import Cells
from ..tiers.lease import Keys
from .catalog import ShardCatalog
from .sibling_cells import cell_of, divide

SHARE_TYPES = (WIRE_SEGMENT, np.int64, np.int32, np.float32)
WireSegments = Annotated[NDArray[np.void], reads(WIRE_SEGMENT)]
OutCheckedSegments = Annotated[NDArray[np.void], writes(CHECKED_SEGMENT)]


@dataclass(frozen=True, eq=False)
class CheckedShare:
    segments: NDArray[np.void]
    ids: NDArray[np.int64]
    lengths: NDArray[np.int32]
    weights: NDArray[np.float32]
    values: int  # In its reply, or in its gradient.
    cells: NDArray[np.void]  # The catalog's.
    crew: Crew

    def arrays(self) -> tuple[NDArray[Any], ...]:
        return self.ids, self.lengths, self.weights

    @cached_property
    def groups(self) -> Groups:
        return divide(self.cells, group(self.segments, self.ids, self.crew))

    @cached_property
    def keys(self) -> Keys:
        return keys_of(self.groups)

    @cached_property
    def terms(self) -> Terms:
        """Where each distinct row's gradients are among the share's values."""
        return contributions(self.groups, self.lengths, self.weights, self.crew)


def keys_of(groups: Groups) -> Keys:
    return Keys(groups.cells.astype(np.uint16).repeat(groups.counts), groups.ids)


def check_sizes(
    wire_segments: NDArray[np.void], ids: NDArray[np.int64], lengths: NDArray[np.int32]
) -> None:
    for what, count, limit in (
        ("ids", len(ids), limits.MAX_IDS),
        ("bags", len(lengths), limits.MAX_IDS),
        ("segments", len(wire_segments), limits.MAX_SEGMENTS),
    ):
        if count > limit:
            raise LimitExceeded(f"a request has {count} {what}; the limit is {limit}")


def check_share(
    catalog: ShardCatalog,
    crew: Crew,
    namespace: str,
    wire_segments: NDArray[np.void],
    ids: NDArray[np.int64],
    lengths: NDArray[np.int32],
    weights: NDArray[np.float32],
) -> CheckedShare:
    segments = np.empty(len(wire_segments), CHECKED_SEGMENT)
    numbers = catalog.resolve(namespace, wire_segments["cell"])
    segments["cell"] = catalog.cells["first"][numbers]
    if catalog.cells["is_patch"][numbers].any():
        raise InvalidInput("a patch cannot be looked up or trained")
    values = lay_out(catalog.cells, wire_segments, len(ids), lengths, segments)
    if values < 0:
        raise _misfit(catalog, wire_segments, len(ids), lengths, segments, ~values)
    if len(weights) not in (0, len(ids)):
        raise InvalidInput(f"the request has {len(weights)} weights for {len(ids)} ids")
    check_ids(catalog, segments, ids, with_siblings=True)
    return CheckedShare(segments, ids, lengths, weights, values, catalog.cells, crew)


@kernel
def lay_out(
    cells: Cells, given: WireSegments, ids: int, lengths: I32, segments: OutCheckedSegments
) -> int:
    """Find where each segment's ids, bags and values start, and return how many values there are.

    If a segment does not fit the arrays, it returns the complement of that segment's number. If
    the arrays are longer than all segments, it returns the complement of their count.
    """
    first_id = first_bag = first_value = 0
    for at in range(len(given)):
        segment, count, bags = segments[at], given[at]["ids"], given[at]["bags"]
        segment["ids"], segment["first_id"] = count, first_id
        segment["bags"], segment["first_bag"] = bags, first_bag
        segment["dim"], segment["first_value"] = cells[segment["cell"]]["dim"], first_value
        if not (0 <= count <= ids - first_id and ROWS_FORM <= bags <= len(lengths) - first_bag):
            return ~at
        if bags != ROWS_FORM:
            own, total, least = lengths[first_bag : first_bag + bags], 0, 0
            for bag in range(bags):
                total, least = total + own[bag], min(least, own[bag])
            if least < 0 or total != count:
                return ~at
        first_id, first_bag = first_id + count, first_bag + max(bags, 0)
        first_value += segment["dim"] * (count if bags == ROWS_FORM else bags)
    return first_value if first_id == ids and first_bag == len(lengths) else ~len(given)


def _misfit(
    catalog: ShardCatalog,
    given: NDArray[np.void],
    ids: int,
    lengths: NDArray[np.int32],
    segments: NDArray[np.void],
    at: int,
) -> InvalidInput:
    """Say why `lay_out` stopped at that segment."""
    if at < len(given):
        count, bags, first = (int(segments[name][at]) for name in ("ids", "bags", "first_bag"))
        table = f"table {catalog.owners[segments['cell'][at]].name!r}"
        if not (0 <= count <= ids and ROWS_FORM <= bags <= len(lengths)):
            return InvalidInput(f"{table}: the request cannot hold {count} ids in {bags} bags")
        own = lengths[first : first + max(bags, 0)]
        if own.min(initial=0) < 0:
            return InvalidInput(f"{table}: a bag has the negative length {own.min()}")
        if len(own) == bags and own.sum() != count:
            return InvalidInput(
                f"{table}: the lengths add up to {own.sum()}, but there are {count} ids"
            )
    return InvalidInput(
        f"the segments name {given['ids'].sum()} ids and {given['bags'].clip(0).sum()} bags, but"
        f" the request has {ids} and {len(lengths)}"
    )


def check_ids(
    catalog: ShardCatalog,
    segments: NDArray[np.void],
    ids: NDArray[np.int64],
    with_siblings: bool = False,
) -> None:
    at = first_misplaced(catalog.cells, segments, ids, with_siblings)
    if at >= 0:
        segment = segments[np.searchsorted(segments["first_id"], at, "right") - 1]
        spec = catalog.owners[segment["cell"]].table.spec
        if spec.num_embeddings and not 0 <= ids[at] < spec.num_embeddings:
            raise InvalidInput(
                f"id {ids[at]} is outside table {spec.name!r}, which has {spec.num_embeddings} rows"
            )
        raise InvalidInput(f"id {ids[at]} of table {spec.name!r} belongs to another cell")


@kernel
def first_misplaced(cells: Cells, segments: CheckedSegments, ids: I64, with_siblings: bool) -> int:
    for segment in segments:
        first = number = segment["cell"]
        own = ids[segment["first_id"] : segment["first_id"] + segment["ids"]]
        last = np.uint64(cells[first]["limit"] - 1)  # All ones for an open table.
        # The first loops have no exit, so that they vectorise.
        wrong = np.int64(len(own))
        for at in range(len(own)):
            wrong += np.uint64(own[at]) > last
        while number:
            start = cells[number]["bucket_start"]
            size = cells[number]["bucket_end"] - start
            wrong -= len(own) * (size == BUCKETS)
            for at in range(len(own) * (size < BUCKETS)):
                wrong -= np.uint64(bucket(own[at]) - start) < np.uint64(size)
            number = cells[number]["next"] * with_siblings
        for at in range(len(own) if wrong else 0):
            found = cell_of(cells, first, own[at])
            if np.uint64(own[at]) > last or not (found == first or (found and with_siblings)):
                return segment["first_id"] + at
    return -1
