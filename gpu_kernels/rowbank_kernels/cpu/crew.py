"""Threads that share one kernel's rows. Each row is worked by one of them, so no bit changes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

_LEAST_IDS = 8192  # For each thread. Fewer are done before another thread has woken.


class Crew:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), "kernels")

    def share(
        self, segments: NDArray[np.void], ids: int, work: Callable[[int, NDArray[np.void]], None]
    ) -> None:
        """Call `work` with each thread's number and its part of every segment, and wait for all."""
        parts = min(self.threads, ids // _LEAST_IDS)
        if parts < 2:
            return work(0, segments)
        others = [self._pool.submit(work, at, _part(segments, at, parts)) for at in range(1, parts)]
        try:
            work(0, _part(segments, 0, parts))
        finally:
            wait(others)
        for other in others:
            other.result()


def _part(segments: NDArray[np.void], at: int, parts: int) -> NDArray[np.void]:
    """Popular rows come first in a segment, so the threads take turns at having the first part."""
    own, turn = segments.copy(), (np.arange(len(segments)) + at) % parts
    start = segments["count"] * turn // parts
    own["count"] = segments["count"] * (turn + 1) // parts - start
    own["first"] += start
    own["out"] += start * segments["dim"]
    return own
