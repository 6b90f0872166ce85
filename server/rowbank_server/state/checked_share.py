"""A request's ids and bags, checked so thoroughly that kernels can trust them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.grouping import CHECKED_SEGMENT, CheckedSegments, Groups, group
from rowbank_kernels.cpu.hashes import bucket
from rowbank_kernels.cpu.jit import I64, kernel
from rowbank_proto import limits
from rowbank_proto.arrays import ROWS_FORM, WIRE_SEGMENT, starts_of, vector_counts
from rowbank_proto.errors import InvalidInput, LimitExceeded
from rowbank_proto.routing import BUCKETS

from ..tiers.entries import Cells
from ..tiers.store import Keys
from .catalog import ShardCatalog

SHARE_TYPES = (WIRE_SEGMENT, np.int64, np.int32, np.float32)


@dataclass(frozen=True, eq=False)
class CheckedShare:
    segments: NDArray[np.void]
    ids: NDArray[np.int64]
    lengths: NDArray[np.int32]
    weights: NDArray[np.float32]
    values: int  # In its reply, or in its gradient.

    def arrays(self) -> tuple[NDArray[Any], ...]:
        return self.ids, self.lengths, self.weights

    @cached_property
    def groups(self) -> Groups:
        return group(self.segments, self.ids)

    @cached_property
    def keys(self) -> Keys:
        """The keys of the share's distinct rows."""
        groups = self.groups
        return Keys(np.repeat(groups.cells.astype(np.uint16), groups.counts), groups.ids)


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
    namespace: str,
    wire_segments: NDArray[np.void],
    ids: NDArray[np.int64],
    lengths: NDArray[np.int32],
    weights: NDArray[np.float32],
) -> CheckedShare:
    segments = np.empty(len(wire_segments), CHECKED_SEGMENT)
    segments["cell"] = numbers = catalog.resolve(namespace, wire_segments["cell"])

    def refuse(at: int, problem: str) -> InvalidInput:
        return InvalidInput(f"table {catalog.owners[numbers[at]].name!r}: {problem}")

    counts, bags = wire_segments["ids"], wire_segments["bags"]
    wild = (counts < 0) | (counts > len(ids)) | (bags < ROWS_FORM) | (bags > len(lengths))
    if wild.any():
        at = int(wild.argmax())
        raise refuse(at, f"the request cannot hold {counts[at]} ids in {bags[at]} bags")
    sent_bags = np.maximum(bags, 0)
    if counts.sum() != len(ids) or sent_bags.sum() != len(lengths):
        raise InvalidInput(
            f"the segments name {counts.sum()} ids and {sent_bags.sum()} bags, but the request"
            f" has {len(ids)} and {len(lengths)}"
        )
    if len(weights) not in (0, len(ids)):
        raise InvalidInput(f"the request has {len(weights)} weights for {len(ids)} ids")
    segments["ids"], segments["first_id"] = counts, starts_of(counts)
    segments["bags"], segments["first_bag"] = bags, starts_of(sent_bags)
    if lengths.min(initial=0) < 0:
        at = int(np.searchsorted(np.cumsum(sent_bags), lengths.argmin(), "right"))
        raise refuse(at, f"a bag has the negative length {lengths.min()}")
    ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    totals = ends[segments["first_bag"] + sent_bags] - ends[segments["first_bag"]]
    uneven = (bags != ROWS_FORM) & (totals != counts)
    if uneven.any():
        at = int(uneven.argmax())
        raise refuse(at, f"the lengths add up to {totals[at]}, but there are {counts[at]} ids")
    check_ids(catalog, segments, ids)
    segments["dim"] = catalog.cells["dim"][numbers]
    sizes = vector_counts(wire_segments) * segments["dim"]
    segments["first_value"] = starts_of(sizes)
    return CheckedShare(segments, ids, lengths, weights, int(sizes.sum()))


def check_ids(catalog: ShardCatalog, segments: NDArray[np.void], ids: NDArray[np.int64]) -> None:
    at = _first_misplaced(catalog.cells, segments, ids)
    if at >= 0:
        segment = segments[np.searchsorted(segments["first_id"], at, "right") - 1]
        spec = catalog.owners[segment["cell"]].table.spec
        if spec.num_embeddings and not 0 <= ids[at] < spec.num_embeddings:
            raise InvalidInput(
                f"id {ids[at]} is outside table {spec.name!r}, which has {spec.num_embeddings} rows"
            )
        raise InvalidInput(f"id {ids[at]} of table {spec.name!r} belongs to another cell")


@kernel
def _first_misplaced(cells: Cells, segments: CheckedSegments, ids: I64) -> int:
    for segment in segments:
        cell = cells[segment["cell"]]
        own = ids[segment["first_id"] : segment["first_id"] + segment["ids"]]
        last = np.uint64(cell["limit"] - 1)  # All ones for an open table.
        start, end = cell["bucket_start"], cell["bucket_end"]
        # The first loops have no exit, so that they vectorise.
        wrong = np.int64(0)
        for at in range(len(own)):
            wrong += np.uint64(own[at]) > last
        if end - start < BUCKETS:
            for at in range(len(own)):
                wrong += np.uint64(bucket(own[at]) - start) >= np.uint64(end - start)
        for at in range(len(own) if wrong else 0):
            if np.uint64(own[at]) > last or not start <= bucket(own[at]) < end:
                return segment["first_id"] + at
    return -1
