"""Answering a lookup: ids to rows to one fused kernel, which writes into the reply."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.wire import narrow
from rowbank_kernels.interface import SEGMENT, Bags
from rowbank_proto import limits
from rowbank_proto.arrays import ROWS_FORM, STORED, starts_of, value_type, vector_counts
from rowbank_proto.errors import LimitExceeded
from rowbank_proto.framing import Blank, frame, unpack
from rowbank_proto.v1 import shard_pb2 as pb

from .state import State
from .work import WORK_TYPES, Work, check_sizes


def look_up(
    state: State, request: pb.LookupRequest, payload: memoryview, position: pb.Position
) -> bytes:
    wire = np.dtype(value_type(request.wire_type))
    given = unpack(request, payload, *WORK_TYPES)
    check_sizes(*given[:3])
    work = state.recent.check(request.header.namespace, given, keep=request.training)
    store, cells, runs = state.store, state.catalog.cells, work.runs
    for what, size, limit in (
        ("reply", work.values * wire.itemsize, limits.MAX_MESSAGE_BYTES),
        ("rows", 4 * int(cells["words"][runs["cell"]] @ runs["ids"]), limits.MAX_LOOKUP_BYTES),
    ):
        if size > limit:
            raise LimitExceeded(f"a lookup needs {size} bytes for its {what}; the limit is {limit}")
    groups, numbers, refresh = work.groups, work.keys.numbers, request.HasField("since")
    expiring = bool(cells["horizon"][groups.cells].any())
    lease = store.lease(work.keys, not refresh, request.training, expiring)
    addresses = lease.addresses.take(groups.inverse)
    changed, presence = np.empty(0, np.int32), np.empty(0, np.uint8)
    if request.presence:
        presence = (lease.field("flags") & STORED).take(groups.inverse)
    if refresh:
        stale = lease.field("sequence") > min(request.since, position.sequence)
        if expiring:
            # Expiry is no change, and leaves no trace: a row that is not there may have been.
            stale |= (cells["horizon"][numbers] > 0) & (lease.field("flags") & STORED == 0)
        changed, work, kept = _only_stale(work, stale.take(groups.inverse))
        addresses = addresses[kept]
    arrays: list[Any] = [Blank(wire, work.values), changed, presence]
    reply, (vectors, _, _) = frame(pb.LookupReply(position=position), arrays)
    out = np.empty(work.values, np.float32) if request.wire_type else vectors
    store.kernels.lookup(lease.store, addresses, *describe_lookup(cells, work), out)
    if request.wire_type:
        narrow(out, request.wire_type, vectors)
    return reply


def describe_lookup(
    cells: NDArray[np.void], work: Work
) -> tuple[NDArray[np.void], NDArray[np.void], Bags]:
    runs = work.runs
    pooled = runs["bags"] != ROWS_FORM
    segments = np.zeros(len(runs), SEGMENT)
    segments["dim"], segments["row_type"] = runs["dim"], cells["row_type"][runs["cell"]]
    segments["first"] = np.where(pooled, runs["first_bag"], runs["first_id"])
    segments["count"], segments["out"] = vector_counts(runs), runs["first_value"]
    bags = Bags(_bag_starts(work), work.lengths, work.weights)
    return segments[~pooled], segments[pooled], bags


def _bag_starts(work: Work) -> NDArray[np.int64]:
    runs = work.runs
    unpooled = starts_of(np.where(runs["bags"] == ROWS_FORM, runs["ids"], 0))
    return starts_of(work.lengths) + np.repeat(unpooled, np.maximum(runs["bags"], 0))


def _only_stale(
    work: Work, stale: NDArray[np.bool_]
) -> tuple[NDArray[np.int32], Work, NDArray[np.bool_]]:
    """The vectors that have a stale id: their numbers, their work, and which ids it keeps."""
    runs = work.runs.copy()
    vectors = vector_counts(runs)
    in_bag = np.repeat(runs["bags"] != ROWS_FORM, vectors)
    sizes = np.ones(len(in_bag), np.int32)
    sizes[in_bag] = work.lengths
    wanted = kept = stale
    if len(work.lengths):
        wanted = _sums(stale, sizes) > 0
        kept = np.repeat(wanted, sizes)
    counts = _sums(wanted, vectors)
    runs["ids"] = _sums(kept, runs["ids"])
    runs["bags"] = np.where(runs["bags"] == ROWS_FORM, ROWS_FORM, counts)
    runs["first_id"] = starts_of(runs["ids"])
    runs["first_bag"] = starts_of(np.maximum(runs["bags"], 0))
    runs["first_value"] = starts_of(counts * runs["dim"])
    weights = work.weights[kept] if len(work.weights) else work.weights
    values = int(counts @ runs["dim"])
    less = Work(runs, work.ids[kept], sizes[wanted & in_bag], weights, values)
    return np.flatnonzero(wanted).astype(np.int32), less, kept


def _sums(flags: NDArray[np.bool_], sizes: NDArray[np.integer]) -> NDArray[np.int64]:
    """How many flags are set in each of consecutive runs, which may be empty."""
    edges = np.concatenate([[0], np.cumsum(sizes)])
    return np.diff(np.searchsorted(np.flatnonzero(flags), edges))
