"""Threads that share one call's rows. Each row is worked by one of them, so no bit changes."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

_LEAST_IDS = 8192  # For each thread. Fewer are done before another thread has woken.


class Crew:
    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(threads, "crew")  # It starts them as they are needed.

    def each(self, work: Callable[..., T], parts: Sequence[Sequence[Any]]) -> list[T]:
        """Call `work` with each part's arguments, the first on this thread, and wait for all."""
        if len(parts) == 1:
            return [work(*parts[0])]
        others = [self._pool.submit(work, *part) for part in parts[1:]]
        try:
            first = work(*parts[0])
        finally:
            wait(others)
        return [first, *(other.result() for other in others)]

    def spans(self, count: int, least: int = _LEAST_IDS) -> list[tuple[int, int]]:
        """Divide `range(count)` evenly among as many threads as can have `least` each."""
        if (parts := min(self.threads, count // least)) <= 1:
            return [(0, count)]
        return list(itertools.pairwise(count * at // parts for at in range(parts + 1)))

    def spans_of_blocks(self, edges: NDArray[np.int64]) -> list[tuple[int, int]]:
        """Divide whole blocks of ids among the threads. Block b has ids `edges[b : b + 2]`."""
        spans = self.spans(int(edges[-1]))
        if len(spans) == 1:
            return [(0, len(edges) - 1)]
        cuts = np.searchsorted((edges[:-1] + edges[1:]) // 2, [start for start, _ in spans[1:]])
        return list(itertools.pairwise(sorted({0, *cuts.tolist(), len(edges) - 1})))

    def share(
        self, segments: NDArray[np.void], ids: int, work: Callable[[int, NDArray[np.void]], None]
    ) -> None:
        """Call `work` with each thread's number and its part of every segment, and wait for all."""
        if (parts := len(self.spans(ids))) == 1:
            return work(0, segments)
        self.each(work, [(at, _part(segments, at, parts)) for at in range(parts)])


ALONE = Crew()


def _part(segments: NDArray[np.void], at: int, parts: int) -> NDArray[np.void]:
    """Popular rows come first in a segment, so the threads take turns at having the first part."""
    own, turn = segments.copy(), (np.arange(len(segments)) + at) % parts
    start = segments["count"] * turn // parts
    own["count"] = segments["count"] * (turn + 1) // parts - start
    own["first"] += start
    own["out"] += start * segments["dim"]
    return own
