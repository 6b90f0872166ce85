"""Each query's best k ids so far. Shards and clients both keep these, on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .jit import F32, I32, I64, OutF32, OutI64, inline, kernel
from .simd import LANES

Candidates = tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.float32]]  # Queries first.


def in_blocks(queries: NDArray[np.float32]) -> NDArray[np.float32]:
    """A matrix of queries, laid out as `Queries.values`."""
    padded = np.pad(queries, ((0, -len(queries) % LANES), (0, 0)))
    return padded.reshape(-1, LANES, queries.shape[1]).transpose(0, 2, 1).flatten()


class Best:
    """The higher score wins, and then the lower id, so the order of arrival does not matter."""

    def __init__(
        self,
        k: int,
        floors: NDArray[np.float32],
        lengths: NDArray[np.int64],
        excluded: NDArray[np.int64],
    ) -> None:
        """Query q leaves out the next `lengths[q]` of `excluded`, which ascend."""
        self.floors = floors.copy()  # A lower score cannot be among a query's best.
        self._edges, self._excluded = np.append(0, np.cumsum(lengths)), excluded
        self._sizes = np.zeros(len(floors), np.int64)
        self._ids = np.zeros((len(floors), k), np.int64)
        self._scores = np.zeros((len(floors), k), np.float32)

    def add(self, queries: NDArray[np.int32], ids: NDArray[np.int64], scores: Any) -> int | None:
        """Take candidates that it has not seen. Returns an id whose score is NaN, if any is."""
        heaps = (self._sizes, self._ids.reshape(-1), self._scores.reshape(-1), self.floors)
        at = _add(queries, ids, scores, self._edges, self._excluded, *heaps)
        return None if at < 0 else int(ids[at])

    def candidates(self) -> Candidates:
        held = np.arange(self._ids.shape[1]) < self._sizes[:, None]
        return np.nonzero(held)[0].astype(np.int32), self._ids[held], self._scores[held]

    def ranked(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Ids and scores, the best first. A query with too few ends in -1 and minus infinity."""
        empty = np.arange(self._ids.shape[1]) >= self._sizes[:, None]
        ids, scores = np.where(empty, -1, self._ids), np.where(empty, -np.inf, self._scores)
        order = np.lexsort((ids, -scores, empty))
        return np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1)


@inline
def _is_worse(score: Any, row_id: Any, other_score: Any, other_id: Any) -> Any:
    return score < other_score or (score == other_score and row_id > other_id)


@inline
def _has(ascending: Any, start: int, end: int, value: Any) -> Any:
    stop = end
    while start < end:
        middle = (start + end) // 2
        start, end = (middle + 1, end) if ascending[middle] < value else (start, middle)
    return start < stop and ascending[start] == value


@kernel
def _add(
    queries: I32,
    ids: I64,
    scores: F32,
    edges: I64,
    excluded: I64,
    sizes: OutI64,
    heap_ids: OutI64,
    heap_scores: OutF32,
    floors: OutF32,
) -> int:
    """Each query has a binary heap, whose root is the worst of its best."""
    k = len(heap_ids) // len(sizes)
    for at in range(len(ids)):
        query, row_id, score = queries[at], ids[at], scores[at]
        root, full = query * k, sizes[query] == k
        if score < floors[query] or (
            full and _is_worse(score, row_id, heap_scores[root], heap_ids[root])
        ):
            continue
        if _has(excluded, edges[query], edges[query + 1], row_id):
            continue
        if score != score:
            return at
        place = 0 if full else sizes[query]
        while full and 2 * place + 1 < k:
            child = root + 2 * place + 1
            if 2 * place + 2 < k and _is_worse(
                heap_scores[child + 1], heap_ids[child + 1], heap_scores[child], heap_ids[child]
            ):
                child += 1
            if not _is_worse(heap_scores[child], heap_ids[child], score, row_id):
                break
            heap_ids[root + place], heap_scores[root + place] = heap_ids[child], heap_scores[child]
            place = child - root
        while not full and place:
            parent = root + (place - 1) // 2
            if not _is_worse(score, row_id, heap_scores[parent], heap_ids[parent]):
                break
            heap_ids[root + place] = heap_ids[parent]
            heap_scores[root + place], place = heap_scores[parent], parent - root
        heap_ids[root + place], heap_scores[root + place] = row_id, score
        sizes[query] += not full
        if sizes[query] == k:
            floors[query] = heap_scores[root]
    return -1
