"""The Kernels interface on the CPU."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interface import Bags, Buffer, Hits, Queries, RowGradients, Spans, Store
from ..layout import MAX_DIM, Rule
from . import catch_up, rows, score, update, wire
from .crew import Crew
from .jit import I64, OutI64, kernel
from .rows import FP32, Segments

# FP32 rows of these widths get kernels of their own, whose loops unroll. The rest share one set.
_OWN_KERNELS = (32, 64, 128, 256)
_LEAST_PRODUCTS = 1 << 22  # For each thread that scores rows.
_WIDTH = np.zeros(MAX_DIM + 1, np.int64)
_WIDTH[list(_OWN_KERNELS)] = _OWN_KERNELS
_RULES = len(Rule)


@kernel
def _find_kernels(segments: Segments, widths: I64, rules: bool, keys: OutI64) -> None:
    for at in range(len(segments)):
        width = widths[segments[at]["dim"]] if segments[at]["row_type"] == FP32 else 0
        keys[at] = width * _RULES + (segments[at]["rule"] if rules and width else 0)


def _by_kernel(segments: NDArray[np.void], rules: bool) -> Iterator[tuple[int, int, Any]]:
    """The width and rule that each needed kernel is compiled for, and an index of its segments."""
    keys = np.empty(len(segments), np.int64)
    _find_kernels(segments, _WIDTH, rules, keys)
    kinds = set(keys.tolist())
    for key in kinds:
        yield *divmod(key, _RULES), slice(None) if len(kinds) == 1 else keys == key


def aligned_empty(words: int) -> NDArray[np.float32]:
    """An array that starts on a page, so that records span as few cache lines as they can."""
    slack = mmap.PAGESIZE // 4
    block = np.empty(words + slack, np.float32)
    start = -block.ctypes.data % mmap.PAGESIZE // 4
    return block[start : start + words]


class CpuKernels:
    device, is_host = "cpu", True

    def __init__(self, threads: int = 1) -> None:
        self._crew = Crew(threads)
        sizes = (update.BLOCK_WORDS, MAX_DIM)
        self._spaces = [[aligned_empty(size) for size in sizes] for _ in range(threads)]

    def free_bytes(self) -> int:
        return sys.maxsize

    def reserve(self, words: int) -> None:
        """The host's memory is not reserved."""

    def check(self) -> None:
        """The host cannot fail and leave this process running."""

    def pin(self, memory: memoryview) -> None:
        """These kernels write to any memory."""

    def empty(self, words: int) -> Buffer:
        return aligned_empty(words)

    def host_empty(self, words: int) -> NDArray[np.float32]:
        return aligned_empty(words)

    def upload(self, array: NDArray[np.float32]) -> Buffer:
        return array

    def send(self, array: NDArray[np.float32]) -> Buffer:
        return array

    def join(self, buffers: Sequence[Buffer]) -> Buffer:
        return np.concatenate(buffers)

    def download(self, buffer: Buffer) -> NDArray[np.float32]:
        return np.asarray(buffer)

    def download_all(self, buffers: Sequence[Buffer]) -> list[NDArray[np.float32]]:
        return list(map(self.download, buffers))

    def prepare(self, dim: int, row_type: int, rule: int) -> None:
        width = int(_WIDTH[dim]) if row_type == FP32 else 0
        rows.lookup_kernels(width)
        catch_up.catch_up_kernel(width)
        update.update_kernel(width, int(rule) if width else 0)

    copy = staticmethod(rows.copy)

    def lookup(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        gathered: NDArray[np.void],
        pooled: NDArray[np.void],
        bags: Bags,
        out: NDArray[Any],
        wire_type: int = 0,
    ) -> None:
        wide = np.empty(len(out), np.float32) if wire_type else out

        def work(_: int, part: NDArray[np.void]) -> None:
            for form, some in enumerate((part[: len(gathered)], part[len(gathered) :])):
                for width, _, own in _by_kernel(some, rules=False) if len(some) else ():
                    read = rows.lookup_kernels(width)[form]
                    read(*store, addresses, some[own], *(bags if form else ()), wide)

        both = np.concatenate([gathered, pooled]) if len(gathered) and len(pooled) else None
        either = gathered if len(gathered) else pooled
        self._crew.share(either if both is None else both, len(addresses), work)
        if wire_type:
            wire.narrow(wide, wire_type, out)

    def score(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        queries: Queries,
        floors: NDArray[np.float32],
    ) -> Hits:
        def work(start: int, end: int) -> tuple[NDArray[Any], ...]:
            most, tile = (end - start) * len(floors), np.zeros(score.space_for(queries.dim), "f4")
            found = np.empty(most, np.int32), np.empty(most, np.int32), np.empty(most, np.float32)
            arguments: Any = (*store, addresses[start:end], *queries, floors, tile, *found)
            count = score.score_rows(*arguments)
            return found[0][:count] + np.int32(start), found[1][:count], found[2][:count]

        spans = self._crew.spans(len(addresses), _LEAST_PRODUCTS // len(queries.values) + 1)
        return Hits(*map(np.concatenate, zip(*self._crew.each(work, spans))))

    def update(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        hyper: NDArray[np.void],
        gradients: RowGradients,
        noise: NDArray[np.uint32],
    ) -> None:
        def work(thread: int, part: NDArray[np.void]) -> None:
            for width, rule, own in _by_kernel(part, rules=True):
                given = (addresses, part[own], hyper[own], *gradients, noise)
                update.update_kernel(width, rule)(*store, *given, *self._spaces[thread])

        self._crew.share(segments, len(addresses), work)

    def catch_up(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        spans: Spans,
        noise: NDArray[np.uint32],
        out: tuple[Buffer, NDArray[np.int64]] | None = None,
    ) -> None:
        target = out or (store.scratch, addresses[:0])

        def work(thread: int, part: NDArray[np.void]) -> None:
            for width, _, own in _by_kernel(part, rules=False):
                given = (addresses, part[own], *spans, noise, *target, self._spaces[thread][1])
                catch_up.catch_up_kernel(width)(*store, *given)

        self._crew.share(segments, len(addresses), work)
