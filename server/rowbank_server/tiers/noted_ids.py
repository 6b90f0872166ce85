"""The ids that a snapshot must look for outside RocksDB. There may be one for every hot row."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import I64, U16, OutI64, kernel

from .file_chores import spilled_zeros

_FIRST_IDS = 1 << 14


class NotedIds:
    """Gathers keys in any order, in temporary files, and then sorts them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._noted: list[tuple[NDArray[np.uint16], NDArray[np.int64]]] = []
        self._free = np.empty(0, np.uint16), np.empty(0, np.int64)
        self._count = 0

    def add(self, numbers: NDArray[np.uint16] | int, ids: NDArray[np.int64]) -> None:
        if (count := len(ids)) > len(self._free[1]):
            room = max(count, self._count, _FIRST_IDS)
            self._free = tuple(spilled_zeros(self._folder, room, a.dtype) for a in self._free)  # type: ignore[assignment]
        free_numbers, free_ids = self._free
        free_numbers[:count], free_ids[:count] = numbers, ids
        self._noted.append((free_numbers[:count], free_ids[:count]))
        self._free, self._count = (free_numbers[count:], free_ids[count:]), self._count + count

    def by_cell(self, cells: int) -> list[NDArray[np.uint64]]:
        """The ids of each number below `cells`, ascending. Some may be there more than once."""
        ends, every = np.zeros(cells, np.int64), spilled_zeros(self._folder, self._count, np.int64)
        for numbers, _ in self._noted:
            ends += np.bincount(numbers, minlength=cells)
        ends = ends.cumsum() - ends
        for numbers, ids in self._noted:
            _deal(numbers, ids, ends, every)
        groups = np.split(every.view(np.uint64), ends[:-1])
        for group in groups:
            group.sort()
        return groups


@kernel
def _deal(numbers: U16, ids: I64, ends: OutI64, every: OutI64) -> None:
    """Put each id at the end of its cell's stretch."""
    for at in range(len(ids)):
        every[ends[numbers[at]]] = ids[at]
        ends[numbers[at]] += 1
