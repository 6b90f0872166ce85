"""The changed rows that have left memory since the last recovery point."""

import numpy as np
from numpy.typing import NDArray

DEPARTURE = np.dtype([("id", "<i8"), ("cell", "<u2")])
_TURNOVERS = 2  # Once the tiers have been emptied this often, a whole point is the smaller one.
_LEAST = 4096


class Departures:
    """A point that builds on earlier ones lists these, since RocksDB's version is now the newer."""

    def __init__(self) -> None:
        self.parts: list[NDArray[np.void]] = []
        self.count = 0
        self.is_complete = True

    def note(self, entries: NDArray[np.void], rows_in_memory: int) -> None:
        self.count += len(entries)
        if self.count > max(_TURNOVERS * rows_in_memory, _LEAST):
            self.parts, self.is_complete = [], False
        elif self.is_complete and len(entries):
            self.parts.append(part := np.empty(len(entries), DEPARTURE))
            part["id"], part["cell"] = entries["id"], entries["cell"]

    def extend(self, other: "Departures") -> None:
        self.is_complete &= other.is_complete
        self.parts = other.parts + self.parts if self.is_complete else []
        self.count += other.count
