"""The rows that only memory has, as they were at one moment, gathered while training goes on.

A *capture* is owed every row that RocksDB lacked at its moment. It walks the tiers for them in
slices. If one is about to change or leave memory first, the store hands it over there and then.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import I64, OutI64, kernel
from rowbank_kernels.cpu.rows import AHEAD
from rowbank_kernels.cpu.simd import prefetch

from .entries import Entries, Rows
from .index import Filter, Flags, passes
from .memory import MemoryTier
from .stripes import Stripes, stripe_of

_SLICE_WORDS = 1 << 18
_MOST_STRIPES = 4096  # In one slice.


class Capture:
    def __init__(
        self,
        tiers: list[MemoryTier],
        stripes: Stripes,
        owed: Filter,
        keep: Callable[[Rows], None],
        copies: bool,
    ) -> None:
        """`keep` is given the rows that are handed over.

        If the walk `copies` the rows that it meets, those need not be handed over afterwards.
        """
        self.owed, self.failure = owed, ""
        self._tiers, self._stripes, self._keep, self._copies = tiers, stripes, keep, copies
        self._ahead = stripes.changed_after(int(owed.after.min()))
        self._order, self._walked = np.flatnonzero(self._ahead), 0
        self._bits = np.arange(max(len(self._order) - 1, 0).bit_length())

    @property
    def is_walked(self) -> bool:
        return self._walked == 1 << len(self._bits)

    def walk(self) -> list[tuple[MemoryTier, NDArray[np.int64]]]:
        """Take the next slice, and return the slots of its rows in each tier."""
        # Going by the average row means that one wide table does not make every slice small.
        count = _SLICE_WORDS * len(self._ahead) // (1 + sum(tier.used for tier in self._tiers))
        end = min(self._walked + min(max(count, 1), _MOST_STRIPES), 1 << len(self._bits))
        # It counts with its bits reversed. Restored in hash order, rows would all crowd one end of
        # an index that is still growing, and linear probing would take quadratic time.
        places = (np.arange(self._walked, end)[:, None] >> self._bits & 1) @ (1 << self._bits[::-1])
        stripes = self._order[places[places < len(self._order)]]
        ranges = self._stripes.ranges(stripes)
        found = [(tier, tier.index.collect(*ranges, self.owed)) for tier in self._tiers]
        self._ahead[stripes], self._walked = False, end
        return [(tier, slots) for tier, slots in found if len(slots)]

    def offer(
        self,
        entries: NDArray[np.void],
        guests: NDArray[np.void],
        places: NDArray[np.int64],
        read: Callable[[NDArray[np.int64]], list[Rows]],
    ) -> None:
        """Take the rows that are owed among those at `places`, which are like a lease's.

        `read` copies rows, given their places.
        """
        try:
            found, ahead = np.empty_like(places), self._ahead if self._copies else self._ahead[:0]
            count = _owed(entries, guests, places, *self.owed, ahead, self._stripes.shift, found)
            for rows in read(found[:count]) if count and not self.failure else ():
                self._keep(rows)
        except Exception as error:  # The capture fails, and the change goes on without it.
            self.failure = str(error) or repr(error)


@kernel
def _owed(
    entries: Entries,
    guests: Entries,
    places: I64,
    after: I64,
    until: int,
    flags: int,
    ahead: Flags,
    shift: int,
    found: OutI64,
) -> int:
    """Unless `ahead` is empty, a row is owed only if its stripe is set there."""
    count = 0
    for row in range(len(places)):
        prefetch(entries, max(places[min(row + AHEAD, len(places) - 1)], 0))
        entry = entries[places[row]] if places[row] >= 0 else guests[~places[row]]
        if passes(entry, after, until, flags) and (
            not len(ahead) or ahead[stripe_of(entry, shift)]
        ):
            found[count] = places[row]
            count += 1
    return count
