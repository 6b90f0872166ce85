"""The Kernels interface on the CPU."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interface import Bags, Buffer, Gradients, Store
from ..layout import MAX_DIM, Rule, record_words
from . import rows, update

# How many state words each rule has for every padded column, and for every row.
_PER_COLUMN = np.array([(record_words(8, 0, r) - record_words(4, 0, r)) // 4 - 1 for r in Rule])
_PER_ROW = np.array([record_words(0, 0, rule) for rule in Rule])


def aligned_empty(words: int) -> NDArray[np.float32]:
    """An array that starts on a page, so that records span as few cache lines as they can."""
    slack = mmap.PAGESIZE // 4
    block = np.empty(words + slack, np.float32)
    start = -block.ctypes.data % mmap.PAGESIZE // 4
    return block[start : start + words]


class CpuKernels:
    device = "cpu"

    def __init__(self) -> None:
        self._gradient = aligned_empty(MAX_DIM)
        self._wide = aligned_empty(MAX_DIM)

    def empty(self, words: int) -> Buffer:
        return aligned_empty(words)

    def host_empty(self, words: int) -> NDArray[np.float32]:
        return aligned_empty(words)

    def upload(self, array: NDArray[np.float32]) -> Buffer:
        return array

    def download(self, buffer: Buffer) -> NDArray[np.float32]:
        return np.asarray(buffer)

    def prepare(self, dim: int, row_type: int, rule: int) -> None:
        """One compiled kernel serves every kind of row, and importing it compiled it."""

    copy = staticmethod(rows.copy)

    def lookup(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        gathered: NDArray[np.void],
        pooled: NDArray[np.void],
        bags: Bags,
        out: NDArray[np.float32],
    ) -> None:
        rows.gather(*store, addresses, gathered, out)
        rows.pool(*store, addresses, pooled, bags.starts, bags.lengths, bags.weights, out)

    def update(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        hyper: NDArray[np.void],
        gradients: Gradients,
        noise: NDArray[np.uint32],
    ) -> None:
        # Only prefetching uses these sizes, so 16-bit rows may be overestimated.
        rule = segments["rule"]
        words = segments["dim"] * (1 + _PER_COLUMN[rule]) + _PER_ROW[rule]
        work: Any = (addresses, segments, words, hyper, *gradients, noise)
        update.update(*store, *work, self._gradient, self._wide)  # type: ignore[call-arg]
