"""A share, and the messages that carry it. A large one takes several, which keep its order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_proto import limits
from rowbank_proto.arrays import ROWS_FORM, vector_counts

from .inputs import offsets_of

_MESSAGE_BYTES = 32 << 20


class Share(NamedTuple):
    """The segments of a batch or a step that go to one shard, as they travel."""

    segments: NDArray[np.void]
    ids: NDArray[np.int64]
    lengths: NDArray[np.int32]
    weights: NDArray[np.float32]
    dims: NDArray[np.int64]  # Each segment's width.
    values: int  # How many values its reply or its gradient has.


class ShareMessage(NamedTuple):
    share: Share
    segments: NDArray[np.intp] | slice  # Which of the whole share's segments it carries.
    values: slice  # Which of the whole share's values it carries.
    first_vector: int


def _cost(ids: Any, vectors: int, dims: Any) -> Any:
    """Message bytes, or the records that the shard may have to fetch if they weigh more."""
    record_bytes = 16 * dims + 64  # At most: weights, three vectors of state, and padding.
    per_id = 12 + record_bytes * 2 * _MESSAGE_BYTES // limits.MAX_LOOKUP_BYTES
    return ids * per_id + vectors * (4 * dims + 4)


def messages_of(share: Share) -> Iterator[ShareMessage]:
    """Divide a share into messages. A bag is never split, so that its sum keeps its order."""
    segments, dims = share.segments, share.dims
    # A quick bound on the cost. Beyond it, the loop below may still make only one message.
    most = _cost(len(share.ids), 0, max(dims.tolist(), default=0)) + 4 * (
        share.values + len(share.ids)
    )
    if most <= _MESSAGE_BYTES:
        yield ShareMessage(share, slice(None), slice(None), 0)
        return
    vectors = vector_counts(segments)
    segment_of = np.repeat(np.arange(len(segments)), vectors)
    pooled = (segments["bags"] != ROWS_FORM)[segment_of]
    sizes = np.ones(len(pooled), np.int32)
    sizes[pooled] = share.lengths
    id_edges, value_edges = offsets_of(sizes), offsets_of(dims[segment_of])
    costs = offsets_of(_cost(sizes.astype(np.int64), 1, dims[segment_of]))
    vector_edges, start, first_segment = offsets_of(vectors), 0, 0
    while start < len(sizes):
        fitting = int(np.searchsorted(costs, costs[start] + _MESSAGE_BYTES, "right")) - 1
        end = max(fitting, start + 1)
        # Empty segments go along too, since they advance their table's step.
        last_segment = segment_of[end - 1] + 1 if end < len(sizes) else len(segments)
        which = np.arange(min(first_segment, segment_of[start]), last_segment)
        low, high = vector_edges[which].clip(start, end), vector_edges[which + 1].clip(start, end)
        own = segments[which]
        own["ids"] = id_edges[high] - id_edges[low]
        own["bags"] = np.where(own["bags"] == ROWS_FORM, ROWS_FORM, high - low)
        ids, values = (slice(edges[start], edges[end]) for edges in (id_edges, value_edges))
        lengths, size = sizes[start:end][pooled[start:end]], int(values.stop - values.start)
        carried = Share(own, share.ids[ids], lengths, share.weights[ids], dims[which], size)
        yield ShareMessage(carried, which, values, start)
        start, first_segment = end, last_segment
