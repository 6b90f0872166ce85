"""A share, and the messages that carry it. A large one takes several, which keep its order."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_proto import limits
from rowbank_proto.arrays import ROWS_FORM, vector_counts

from .inputs import offsets_of

Floats = NDArray[np.float32]

_MESSAGE_BYTES = 24 << 20  # From 32 MiB on, glibc maps each message's memory anew.


class Share(NamedTuple):
    """The segments of a batch or a step that go to one shard, as they travel."""

    segments: NDArray[np.void]
    ids: NDArray[np.int64]
    lengths: NDArray[np.int32]
    weights: NDArray[np.float32]
    dims: NDArray[np.int64]  # Each segment's width.
    values: int  # How many values its reply or its gradient has.


class ShareMessage(NamedTuple):
    """It has whole segments, or else a part of one that is too long for a message."""

    share: Share
    segments: slice  # Which of the whole share's it carries.


class Carried(NamedTuple):
    """The values of a message, or those of them that are for some of its segments."""

    segments: slice
    values: Floats


def _cost(ids: Any, vectors: Any, dims: Any) -> Any:
    """Message bytes, or the records that the shard may have to fetch if they weigh more."""
    record_bytes = 16 * dims + 64  # At most: weights, three vectors of state, and padding.
    fetched = -(-ids * record_bytes * _MESSAGE_BYTES // limits.MAX_LOOKUP_BYTES)
    return np.maximum(12 * ids + vectors * (4 * dims + 4), fetched)


def _cuts(costs: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Runs of neighbours that fit in a message and are about equal, or else are one item each."""
    edges, start = offsets_of(costs), 0
    while start < len(costs):
        left = int(edges[-1] - edges[start])
        even = edges[start] + left // max(-(-left // _MESSAGE_BYTES), 1)
        fitting = int(edges.searchsorted(edges[start] + _MESSAGE_BYTES, "right")) - 1
        end = fitting if left <= _MESSAGE_BYTES else min(int(edges.searchsorted(even)), fitting)
        yield start, (start := max(end, start + 1))


def messages_of(share: Share) -> list[ShareMessage]:
    """Divide a share into messages. A bag is never split, so that its sum keeps its order."""
    segments, dims, count = share.segments, share.dims, len(share.ids)
    records = count * (16 * max(dims.tolist(), default=0) + 64)
    if 16 * count + 4 * share.values <= _MESSAGE_BYTES and records <= limits.MAX_LOOKUP_BYTES:
        return [ShareMessage(share, slice(0, len(segments)))]
    vectors, messages = vector_counts(segments), []
    costs = _cost(segments["ids"], vectors, dims)
    edges = [offsets_of(own) for own in (segments["ids"], segments["bags"].clip(0), vectors * dims)]
    for start, end in _cuts(costs):
        ids, bags, values = (slice(int(own[start]), int(own[end])) for own in edges)
        which, arrays = slice(start, end), (share.ids[ids], share.lengths[bags], share.weights[ids])
        own = Share(segments[which], *arrays, dims[which], values.stop - values.start)
        parts = _parts_of(own) if costs[start] > _MESSAGE_BYTES else [own]
        messages += [ShareMessage(part, which) for part in parts]
    return messages


def _parts_of(share: Share) -> list[Share]:
    """Divide a share of one segment."""
    dim, count, is_pooled = int(share.dims[0]), len(share.ids), len(share.lengths) > 0
    if is_pooled:
        cuts, edges = (
            list(_cuts(_cost(share.lengths.astype("i8"), 1, dim))),
            offsets_of(share.lengths),
        )
    else:
        parts = -(-count // max(_MESSAGE_BYTES // int(_cost(1, 1, dim)), 1))
        cuts = list(itertools.pairwise(count * at // parts for at in range(parts + 1)))
    shares = []
    for start, end in cuts:
        ids, own = (
            slice(edges[start], edges[end]) if is_pooled else slice(start, end),
            share.segments.copy(),
        )
        own["ids"], own["bags"] = ids.stop - ids.start, end - start if is_pooled else ROWS_FORM
        arrays = (share.ids[ids], share.lengths[start:end], share.weights[ids])
        shares.append(Share(own, *arrays, share.dims, (end - start) * dim))
    return shares


def runs_of(items: Sequence[Any]) -> list[tuple[slice, list[Any]]]:
    """Group the messages of each long segment. An item is its segments, and one more thing."""
    return [
        (own, [item[1] for item in alike])
        for own, alike in itertools.groupby(items, lambda item: item[0])
    ]


def within(carried: Sequence[Carried], segments: slice, values: slice) -> list[Carried]:
    """What is for those segments and values of a share, with the segments numbered from theirs."""
    found, start, first = [], 0, segments.start
    for own, array in carried:
        low, high = max(own.start, first), min(own.stop, segments.stop)
        if low < high:
            part = array[max(values.start - start, 0) : values.stop - start]
            found.append(Carried(slice(low - first, high - first), part))
        start += len(array)
    return found


def side_by_side(sources: Sequence[Any], targets: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Matching views of two lists of arrays, which are equally long in all."""
    waiting, source = iter(sources), np.empty(0)
    for target in targets:
        while len(target):
            source = source if len(source) else next(waiting)
            size = min(len(source), len(target))
            yield source[:size], target[:size]
            source, target = source[size:], target[size:]
