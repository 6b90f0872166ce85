"""Walking the memory tiers a slice at a time, while rows come and go.

Slots move, but a row's hash does not. So a walk goes by *stripes*, which are ranges of that hash,
and it meets every row that stays in memory exactly once, in whichever tier.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import OutI64, inline, kernel

from .entries import Entries
from .index import hash_of

HASHES = 2**32
_STRIPE_BYTES = 8 << 10  # Of the tiers' budgets.
_LEAST_BITS, _MOST_BITS = 4, 22


class Stripes:
    """Knows when each stripe last changed, so that a search for changes skips all the others."""

    def __init__(self, budget: int) -> None:
        bits = min(max(((budget - 1) // _STRIPE_BYTES).bit_length(), _LEAST_BITS), _MOST_BITS)
        self.shift = 32 - bits
        self.ends = np.zeros(1 << bits, np.int64)  # One more than the last change's number.
        # An update marks a byte instead, since these are few enough to stay in the cache.
        self._marks, self._marks_end = np.zeros(1 << bits, np.bool_), 0

    def note(self, entries: NDArray[np.void]) -> None:
        _note(self.ends, self.shift, entries)

    def marks_for(self, sequence: int) -> NDArray[np.bool_]:
        """The flags in which the latest change, which has this number, sets its stripes."""
        self._marks_end = sequence + 1
        return self._marks

    def changed_after(self, sequence: int) -> NDArray[np.bool_]:
        """It may name too many, unless that was the latest change at an earlier call of this."""
        if self._marks_end:
            np.maximum(self.ends, self._marks_end, out=self.ends, where=self._marks)
            self._marks[:], self._marks_end = False, 0
        return self.ends > sequence + 1

    def ranges(self, stripes: NDArray[np.int64]) -> tuple[NDArray[np.int64], int]:
        """Their first hashes and their width, for `Index.collect`."""
        return stripes << self.shift, 1 << self.shift


@inline
def stripe_of(entry: Any, shift: int) -> Any:
    return np.uint64(hash_of(entry["cell"], entry["id"]) >> shift)


@kernel
def _note(ends: OutI64, shift: int, entries: Entries) -> None:
    for entry in entries:
        stripe = stripe_of(entry, shift)
        ends[stripe] = max(ends[stripe], entry["sequence"] + 1)
