"""What cells remember besides their rows: their histories of settings, and their earlier rules.

A record is as its last change left it. It has the layout of the rule that the cell had then, and
lacks what the steps since have done to idle rows. Only another change to the row alters that.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.idle.history import SettingsHistory
from rowbank_kernels.layout import record_words


class EarlierRule(NamedTuple):
    until: int  # The sequence number of the change that ended it.
    history: SettingsHistory


class Past(NamedTuple):
    history: SettingsHistory  # Since the cell got its present rule.
    earlier: tuple[EarlierRule, ...] = ()


class Pasts:
    def __init__(self, cells: NDArray[np.void]) -> None:
        self.cells = cells
        self._pasts: dict[int, Past] = {}
        self._sizes: dict[int, tuple[NDArray[np.int64], NDArray[np.int64]]] = {}

    def __getitem__(self, number: int) -> Past:
        return self._pasts[number]

    def __setitem__(self, number: int, past: Past) -> None:
        cell = self.cells[number]
        histories = [*(own.history for own in past.earlier), past.history]
        words = np.array([record_words(cell["dim"], cell["row_type"], h.rule) for h in histories])
        cell["room"], cell["reset"] = words.max(), past.earlier[-1].until if past.earlier else 0
        cell["drifts"] = any(len(history.changes) for history in histories)
        self._pasts[number] = past
        self._sizes.pop(number, None)
        if words.min() < words.max():
            self._sizes[number] = np.array([own.until for own in past.earlier]), words

    def __delitem__(self, number: int) -> None:
        del self._pasts[number]
        self._sizes.pop(number, None)

    def extend(self, number: int, history: SettingsHistory) -> None:
        """Give a cell a later history under the same rule."""
        self._pasts[number] = Past(history, self._pasts[number].earlier)
        if len(history.changes):
            self.cells["drifts"][number] = 1

    def record_sizes(self, entries: NDArray[np.void]) -> NDArray[np.int64]:
        numbers, sequences = entries["cell"], entries["sequence"]
        words = self.cells["words"][numbers]
        if self._sizes:
            older = np.flatnonzero(sequences < self.cells["reset"][numbers])
            for number in self._sizes.keys() & np.unique(numbers[older]).tolist():
                own, (ends, sizes) = older[numbers[older] == number], self._sizes[number]
                words[own] = sizes[ends.searchsorted(sequences[own], "right")]
        return words
