"""Answering a lookup: ids to rows to one fused kernel, which writes into the reply."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.wire import narrow
from rowbank_kernels.interface import KERNEL_SEGMENT, Bags
from rowbank_proto import limits
from rowbank_proto.arrays import ROWS_FORM, STORED, starts_of, value_type, vector_counts
from rowbank_proto.errors import LimitExceeded
from rowbank_proto.framing import Allocate, Blank, Frame, frame, unpack
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.checked_share import SHARE_TYPES, CheckedShare, check_sizes
from ..state.shard_state import ShardState


def look_up(
    state: ShardState,
    request: pb.LookupRequest,
    payload: memoryview,
    position: pb.Position,
    allocate: Allocate | None = None,
) -> Frame:
    wire = np.dtype(value_type(request.wire_type))
    given = unpack(request, payload, *SHARE_TYPES)
    check_sizes(*given[:3])
    share = state.recent.check(request.header.namespace, given, keep=request.training)
    store, cells, segments = state.store, state.catalog.cells, share.segments
    row_bytes = 4 * int(cells["words"][segments["cell"]] @ segments["ids"])
    for what, size, limit in (
        ("reply", share.values * wire.itemsize, limits.MAX_MESSAGE_BYTES),
        ("rows", row_bytes, limits.MAX_LOOKUP_BYTES),
    ):
        if size > limit:
            raise LimitExceeded(f"a lookup needs {size} bytes for its {what}; the limit is {limit}")
    groups, numbers, refresh = share.groups, share.keys.numbers, request.HasField("since")
    expiring = bool(cells["horizon"][groups.cells].any())
    lease = store.lease(share.keys, not refresh, request.training, expiring)
    addresses = lease.addresses.take(groups.inverse)
    changed, presence = np.empty(0, np.int32), np.empty(0, np.uint8)
    if request.presence:
        presence = (lease.field("flags") & STORED).take(groups.inverse)
    if refresh:
        stale = lease.field("sequence") > min(request.since, position.sequence)
        if expiring:
            # Expiry is no change, and leaves no trace: a row that is not there may have been.
            stale |= (cells["horizon"][numbers] > 0) & (lease.field("flags") & STORED == 0)
        changed, share, kept = _only_stale(share, stale.take(groups.inverse))
        addresses = addresses[kept]
    arrays: list[Any] = [Blank(wire, share.values), changed, presence]
    reply, (vectors, _, _) = frame(pb.LookupReply(position=position), arrays, allocate=allocate)
    out = np.empty(share.values, np.float32) if request.wire_type else vectors
    store.kernels.lookup(lease.store, addresses, *describe_lookup(cells, share), out)
    if request.wire_type:
        narrow(out, request.wire_type, vectors)
    return reply


def describe_lookup(
    cells: NDArray[np.void], share: CheckedShare
) -> tuple[NDArray[np.void], NDArray[np.void], Bags]:
    segments = share.segments
    pooled = segments["bags"] != ROWS_FORM
    for_kernel = np.zeros(len(segments), KERNEL_SEGMENT)
    for_kernel["dim"], for_kernel["row_type"] = segments["dim"], cells["row_type"][segments["cell"]]
    for_kernel["first"] = np.where(pooled, segments["first_bag"], segments["first_id"])
    for_kernel["count"], for_kernel["out"] = vector_counts(segments), segments["first_value"]
    bags = Bags(_bag_starts(share), share.lengths, share.weights)
    return for_kernel[~pooled], for_kernel[pooled], bags


def _bag_starts(share: CheckedShare) -> NDArray[np.int64]:
    segments = share.segments
    unpooled = starts_of(np.where(segments["bags"] == ROWS_FORM, segments["ids"], 0))
    return starts_of(share.lengths) + np.repeat(unpooled, np.maximum(segments["bags"], 0))


def _only_stale(
    share: CheckedShare, stale: NDArray[np.bool_]
) -> tuple[NDArray[np.int32], CheckedShare, NDArray[np.bool_]]:
    """The vectors that have a stale id: their numbers, their share, and which ids it keeps."""
    segments = share.segments.copy()
    vectors = vector_counts(segments)
    in_bag = np.repeat(segments["bags"] != ROWS_FORM, vectors)
    sizes = np.ones(len(in_bag), np.int32)
    sizes[in_bag] = share.lengths
    wanted = kept = stale
    if len(share.lengths):
        wanted = _sums(stale, sizes) > 0
        kept = np.repeat(wanted, sizes)
    counts = _sums(wanted, vectors)
    segments["ids"] = _sums(kept, segments["ids"])
    segments["bags"] = np.where(segments["bags"] == ROWS_FORM, ROWS_FORM, counts)
    segments["first_id"] = starts_of(segments["ids"])
    segments["first_bag"] = starts_of(np.maximum(segments["bags"], 0))
    segments["first_value"] = starts_of(counts * segments["dim"])
    weights = share.weights[kept] if len(share.weights) else share.weights
    values = int(counts @ segments["dim"])
    less = CheckedShare(segments, share.ids[kept], sizes[wanted & in_bag], weights, values)
    return np.flatnonzero(wanted).astype(np.int32), less, kept


def _sums(flags: NDArray[np.bool_], sizes: NDArray[np.integer]) -> NDArray[np.int64]:
    """How many flags are set in each of the consecutive blocks of `sizes`, which may be empty."""
    edges = np.concatenate([[0], np.cumsum(sizes)])
    return np.diff(np.searchsorted(np.flatnonzero(flags), edges))
