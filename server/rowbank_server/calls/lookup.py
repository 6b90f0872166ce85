"""Answering a lookup: ids to rows to one fused kernel, which writes into the reply."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.grouping import CheckedSegments
from rowbank_kernels.cpu.jit import I32, I64, OutI32, OutI64, kernel
from rowbank_kernels.cpu.rows import OutKernelSegments
from rowbank_kernels.interface import KERNEL_SEGMENT, Bags
from rowbank_proto import limits
from rowbank_proto.arrays import ROWS_FORM, STORED, value_type, vector_counts
from rowbank_proto.errors import LimitExceeded
from rowbank_proto.framing import Allocate, Blank, Frame, frame
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.checked_share import CheckedShare, OutCheckedSegments, check_sizes
from ..state.shard_state import ShardState
from ..tiers.catching_up import Records, show
from ..tiers.entries import Cells
from ..tiers.index import Flags
from .slices import Slices


def look_up(
    state: ShardState,
    request: pb.LookupRequest,
    given: list[NDArray[Any]],
    allocate: Allocate | None = None,
) -> Slices[Frame]:
    wire = np.dtype(value_type(request.wire_type))
    check_sizes(*given[:3])
    share = state.recent.check(request.header.namespace, given, keep=request.training)
    store, cells, segments = state.store, state.catalog.cells, share.segments
    row_bytes = _weigh(cells, segments)
    for what, size, limit in (
        ("reply", share.values * wire.itemsize, limits.MAX_MESSAGE_BYTES),
        ("rows", row_bytes, limits.MAX_LOOKUP_BYTES),
    ):
        if size > limit:
            raise LimitExceeded(f"a lookup needs {size} bytes for its {what}; the limit is {limit}")
    groups, numbers, refresh = share.groups, share.keys.numbers, request.HasField("since")
    distinct_bytes = 4 * int(cells["room"][groups.cells] @ groups.counts)
    arrays_bytes = 6 * share.values + 32 * len(share.ids) + 16 * len(share.lengths)
    store.device.check_room("a lookup", distinct_bytes, arrays_bytes)
    if reading := store.approach(share.keys, not refresh, request.training):
        drops = store.drops
        yield reading.run
        if store.drops != drops:  # The cells' numbers may now mean other cells.
            return (yield from look_up(state, request, given, allocate))
    expiring = any(cells["horizon"][groups.cells].tolist())
    lease = store.lease(share.keys, not refresh, request.training, expiring, reading=reading)
    if request.hint:  # The rows find their places in memory after the reply.
        return frame(pb.LookupReply(position=state.position()), [])[0]
    records, places, addresses = lease.store, lease.addresses, np.empty(len(share.ids), np.int64)
    if drifts := any(cells["drifts"][groups.cells].tolist()):
        records, places = show(
            store.kernels, store.pasts, Records(records, places, lease.entries())
        )
    _take(places, groups.inverse, addresses)
    changed, presence = np.empty(0, np.int32), np.empty(0, np.uint8)
    if request.presence:
        presence = (lease.field("flags") & STORED).take(groups.inverse)
    if refresh:
        # After a failover, the first lookup may have seen changes that were never acknowledged.
        is_known = state.history.includes(request.since, state.sequence)
        stale = lease.field("sequence") > (request.since.sequence if is_known else -1)
        if expiring:
            # Expiry is no change, and leaves no trace: a row that is not there may have been.
            stale |= (cells["horizon"][numbers] > 0) & (lease.field("flags") & STORED == 0)
        if drifts:  # Every step moves every row.
            stale |= cells["drifts"][numbers] > 0
        changed, share, kept = _only_stale(share, stale)
        addresses = addresses[kept]
    arrays: list[Any] = [Blank(wire, share.values), changed, presence]
    reply, (vectors,) = frame(pb.LookupReply(position=state.position()), arrays, allocate=allocate)
    described = describe_lookup(cells, share)
    store.kernels.lookup(records, addresses, *described, vectors, request.wire_type)
    return reply


@kernel
def _weigh(cells: Cells, segments: CheckedSegments) -> int:
    """The bytes of a record for every id."""
    words = 0
    for segment in segments:
        words += cells[segment["cell"]]["words"] * segment["ids"]
    return 4 * words


@kernel
def _take(values: I64, places: I32, out: OutI64) -> None:
    """NumPy's own would first widen the places."""
    for at in range(len(places)):
        out[at] = values[np.uint32(places[at])]


def describe_lookup(
    cells: NDArray[np.void], share: CheckedShare
) -> tuple[NDArray[np.void], NDArray[np.void], Bags]:
    segments = share.segments
    for_kernel, starts = np.empty(len(segments), KERNEL_SEGMENT), np.empty(len(share.lengths), "i8")
    gathered = _describe(cells, segments, share.lengths, for_kernel, starts)
    return for_kernel[:gathered], for_kernel[gathered:], Bags(starts, share.lengths, share.weights)


@kernel
def _describe(
    cells: Cells, segments: CheckedSegments, lengths: I32, out: OutKernelSegments, starts: OutI64
) -> int:
    """Put the gathered segments before the pooled ones, and return how many those first are."""
    at = gathered = 0
    for pooled in (False, True):
        gathered = at
        for segment in segments:
            if (segment["bags"] != ROWS_FORM) == pooled:
                own, at = out[at], at + 1
                own["dim"], own["row_type"] = segment["dim"], cells[segment["cell"]]["row_type"]
                own["first"] = segment["first_bag"] if pooled else segment["first_id"]
                own["count"] = segment["bags"] if pooled else segment["ids"]
                own["out"], own["rule"], start = segment["first_value"], 0, segment["first_id"]
                for bag in range(segment["first_bag"], segment["first_bag"] + segment["bags"]):
                    starts[bag], start = start, start + lengths[bag]
    return gathered


def _only_stale(
    share: CheckedShare, stale: NDArray[np.bool_]
) -> tuple[NDArray[np.int32], CheckedShare, NDArray[np.int64]]:
    """The vectors that have a stale row: their numbers, their share, and which ids it keeps."""
    segments, lengths = share.segments.copy(), share.lengths.copy()
    changed = np.empty(len(share.ids), np.int32)
    kept = np.empty(len(share.ids), np.int64)
    vectors = _keep_stale(stale, share.groups.inverse, segments, lengths, changed, kept)
    kept, lengths = kept[: segments["ids"].sum()], lengths[: segments["bags"].clip(0).sum()]
    weights = share.weights[kept] if len(share.weights) else share.weights
    values = int(vector_counts(segments) @ segments["dim"])
    return (
        changed[:vectors],
        CheckedShare(segments, share.ids[kept], lengths, weights, values, share.cells, share.crew),
        kept,
    )


@kernel
def _keep_stale(
    stale: Flags,
    inverse: I32,
    segments: OutCheckedSegments,
    lengths: OutI32,
    changed: OutI32,
    kept: OutI64,
) -> int:
    """Cut `segments` and `lengths` down in place, and return how many vectors are left."""
    number = vectors = ids = bags = values = 0
    for segment in segments:
        entry, bag, pooled = segment["first_id"], segment["first_bag"], segment["bags"] != ROWS_FORM
        count, before = segment["bags"] if pooled else segment["ids"], vectors
        segment["first_id"], segment["first_bag"], segment["first_value"] = ids, bags, values
        for vector in range(count):
            size, wanted = lengths[bag + vector] if pooled else 1, False
            for at in range(size):
                kept[ids + at] = entry + at
                wanted |= stale[inverse[entry + at]]
            if size:
                changed[vectors] = number + vector
            if pooled and wanted:
                lengths[bags], bags = size, bags + 1
            entry, ids, vectors = entry + size, ids + size * wanted, vectors + wanted
        segment["ids"] = ids - segment["first_id"]
        segment["bags"] = vectors - before if pooled else ROWS_FORM
        number, values = number + count, values + (vectors - before) * segment["dim"]
    return vectors
