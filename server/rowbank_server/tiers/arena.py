"""One buffer that holds records of any sizes."""

import ctypes
import functools
import mmap

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.interface import Buffer, Kernels
from rowbank_proto.arrays import starts_of

from .entries import GRAIN
from .file_chores import in_background

_MOVE_WORDS = 8 << 20  # How much compaction moves at a time.
_TOUCH_WORDS = 1 << 20  # How much further `touch_ahead` goes, so that it is seldom needed.
_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE. It changes no byte, and other systems refuse it.
_madvise = ctypes.CDLL(None).madvise


class Arena:
    """Allocates from a free list for each size, and then from the unused end.

    When the mix of sizes shifts, free space is stranded in the wrong lists until `compact`.
    """

    def __init__(self, kernels: Kernels, buffer: Buffer, words: int) -> None:
        self.buffer = buffer
        self.words = words
        self.grain = GRAIN
        while words // self.grain >= 2**32:
            self.grain *= 2
        self.stranded = 0
        self._kernels = kernels
        self.end = 0
        self._touched = self._wanted = 0  # How far `touch_ahead` has gone, and should go.
        self._free: dict[int, list[NDArray[np.int64]]] = {}

    @property
    def unused(self) -> int:
        return self.words - self.end

    def rounded(self, words: NDArray[np.int64]) -> NDArray[np.int64]:
        return words if self.grain == GRAIN else -(-words // self.grain) * self.grain

    def allocate(self, words: NDArray[np.int64]) -> NDArray[np.int64]:
        """An address for each record, or -1 where there is no room."""
        words = self.rounded(words)
        addresses = np.full(len(words), -1, np.int64)
        for size in _sizes(words) if self.stranded else ():
            wanting, free = np.flatnonzero(words == size), self._free.get(size, [])
            while len(wanting) and free:
                block = free.pop()
                count = min(len(block), len(wanting))
                addresses[wanting[:count]] = block[:count]
                self.stranded -= count * size
                wanting = wanting[count:]
                if count < len(block):
                    free.append(block[count:])
        rest = np.flatnonzero(addresses < 0)
        rest = rest[: np.searchsorted(np.cumsum(words[rest]), self.unused, "right")]
        addresses[rest] = self.end + starts_of(words[rest])
        self.end += int(words[rest].sum())
        return addresses

    def extend(self, words: int) -> None:
        """Take that much from the unused end of a buffer on the host, where it must fit."""
        self.end += words
        self._wanted = min(self.end + words, self.words)

    def touch_ahead(self) -> None:
        """Have the system supply the pages for another such `extend`, so that no call waits."""
        if (start := max(self._touched, self.end)) < self._wanted:
            self._touched = min(self._wanted + _TOUCH_WORDS, self.words)
            in_background(functools.partial(_populate, self.buffer[start : self._touched]))

    def release(self, addresses: NDArray[np.int64], words: NDArray[np.int64]) -> None:
        words = self.rounded(words)
        for size in _sizes(words):
            self._free.setdefault(size, []).append(addresses[words == size])
        self.stranded += int(words.sum())

    def compact(self, addresses: NDArray[np.int64], words: NDArray[np.int64]) -> NDArray[np.int64]:
        """Slide all the live records together, and return their new addresses."""
        order = np.argsort(addresses)
        old, sizes = addresses[order], words[order]
        new = starts_of(self.rounded(sizes))
        self.end = int(self.rounded(sizes).sum())
        edges = np.searchsorted(new, np.arange(0, self.end + _MOVE_WORDS, _MOVE_WORDS))
        for part in map(slice, edges[:-1], edges[1:]):
            if not np.array_equal(old[part], new[part]):
                # Through a second buffer, as a GPU copies overlapping records in no fixed order.
                between, at = self._kernels.empty(int(sizes[part].sum())), starts_of(sizes[part])
                self._kernels.copy(self.buffer, old[part], between, at, sizes[part])
                self._kernels.copy(between, at, self.buffer, new[part], sizes[part])
        self._free.clear()
        self.stranded = 0
        moved = np.empty_like(new)
        moved[order] = new
        return moved


def _populate(memory: NDArray[np.float32]) -> None:
    slack = memory.ctypes.data % mmap.PAGESIZE
    start, size = memory.ctypes.data - slack, memory.nbytes + slack
    _madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _POPULATE_WRITE)


def _sizes(words: NDArray[np.int64]) -> list[int]:
    return np.flatnonzero(np.bincount(words)).tolist()
