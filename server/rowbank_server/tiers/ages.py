"""How many stored rows each step has left, in the cells of tables with `max_rows`."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rowbank_proto.arrays import STORED

from .entries import is_stray, take

Counts = NDArray[np.int64]  # Two rows: ascending steps, and the rows that last changed in each.


class RowAges:
    """A cell's counts have its expired rows until they are swept, and never its strays."""

    def __init__(self, cells: NDArray[np.void]) -> None:
        self._cells = cells
        self.counted: dict[int, Counts] = {}  # By cell number. A cell that is absent needs a scan.

    def start(self, numbers: Iterable[int]) -> None:
        self.counted.update((number, np.zeros((2, 0), np.int64)) for number in numbers)

    def counts_any(self, numbers: NDArray[np.uint16]) -> bool:
        return bool(self.counted) and bool(self._cells["max_rows"][numbers].any())

    def add(self, entries: NDArray[np.void], sign: int) -> None:
        """Count the entries that have a stored row, or take them away."""
        if not self.counts_any(entries["cell"]):
            return
        entries = take(entries, entries["flags"] & STORED > 0)
        for number in self.counted.keys() & np.flatnonzero(np.bincount(entries["cell"])).tolist():
            own = take(entries, entries["cell"] == number)
            if self._cells["strays"][number]:
                own = take(own, ~is_stray(own, self._cells))
            self.add_steps(number, own["step"], sign)

    def add_steps(self, number: int, steps: NDArray[np.uint32], sign: int) -> None:
        counts, (steps, found) = self.counted[number], np.unique(steps, return_counts=True)
        places = counts[0].searchsorted(steps)
        is_new = places == counts[0].searchsorted(steps, "right")
        counts[1, places[~is_new]] += sign * found[~is_new]
        if is_new.any():
            counts = np.insert(counts, places[is_new], [steps[is_new], sign * found[is_new]], 1)
            self.counted[number] = counts[:, counts[1] != 0]

    def live(self, number: int) -> Counts:
        counts = self.counted[number]
        return counts[:, counts[0].searchsorted(self._cells["horizon"][number]) :]

    def dump(self, number: int) -> bytes | None:
        return self.counted[number].tobytes() if number in self.counted else None

    def restore(self, number: int, data: bytes | None) -> None:
        self.counted.pop(number, None)
        if data is not None and self._cells["max_rows"][number]:
            self.counted[number] = np.frombuffer(data, np.int64).reshape(2, -1).copy()
