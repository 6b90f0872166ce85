"""Dividing the gradients of very popular rows into chunks, which are summed side by side.

One program owns a row, and would otherwise add up all its gradients while the GPU stood idle. The
chunks depend only on how many gradients the row has, so the result repeats.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..interface import Bags, RowGradients
from ..layout import RowType

_POPULAR, _LEAST_CHUNK = 128, 64


class Chunked(NamedTuple):
    rows: Bags  # Each row's sources and weights. A popular row's are its chunks' partial sums.
    sources: NDArray[np.int64]
    chunks: Bags
    segments: NDArray[np.void]  # The chunks of each of the update's segments.
    words: int  # Of all the partial sums.


def chunked(segments: NDArray[np.void], gradients: RowGradients) -> Chunked:
    _, sources, weights, _, _ = gradients
    starts, lengths = gradients.starts[:-1], np.diff(gradients.starts).astype(np.int32)
    popular = np.flatnonzero(lengths > _POPULAR)
    # The square root makes the two rounds of summing equally long.
    sizes = np.maximum(np.ceil(np.sqrt(lengths[popular])).astype(np.int64), _LEAST_CHUNK)
    counts = -(-lengths[popular] // sizes)
    edges = np.concatenate([[0], np.cumsum(counts)])
    owner = np.repeat(np.arange(len(popular)), counts)
    offsets = (np.arange(edges[-1]) - edges[owner]) * sizes[owner]
    left = lengths[popular][owner] - offsets
    chunks = Bags(
        starts[popular][owner] + offsets, left.clip(max=sizes[owner]).astype("i4"), weights
    )

    own = segments.copy()
    ends = np.stack([segments["first"], segments["first"] + segments["count"]])
    own["first"], last = edges[np.searchsorted(popular, ends)]
    own["count"], own["row_type"] = last - own["first"], RowType.FP32
    words = (own["count"] * own["dim"] + 3) & ~3
    own["out"] = np.cumsum(words) - words
    if len(popular):
        places = np.zeros(edges[-1], np.int64)
        for dim, first, count, out in own[own["count"] > 0][
            ["dim", "first", "count", "out"]
        ].tolist():
            places[first : first + count] = out + dim * np.arange(count)
        starts = starts.copy()
        starts[popular], lengths[popular] = len(sources) + edges[:-1], counts
        sources = np.concatenate([sources, ~places])
        if len(weights):
            weights = np.concatenate([weights, np.ones(len(places), np.float32)])
    return Chunked(Bags(starts, lengths, weights), sources, chunks, own, int(words.sum()))
