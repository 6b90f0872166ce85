"""A request's distinct rows, and its hold on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.interface import Store

from .entries import put, take


@dataclass(eq=False)
class Keys:
    """The cells and ids of distinct rows. They remember where a lease found the hot ones."""

    numbers: NDArray[np.uint16]
    ids: NDArray[np.int64]
    version: int = -1  # Of the hot tier's index, at the time.
    inserted: int = 0  # Likewise.
    found: Any = None  # The lease's places and addresses.
    misses: int = 0  # How many of those places are not hot.


@dataclass
class Lease:
    """A request's hold on its distinct rows, which is valid until the store's next call."""

    store: Store
    addresses: NDArray[np.int64]
    places: NDArray[np.int64]  # A slot of `hot`, or the complement of an index into `guests`.
    hot: NDArray[np.void]
    guests: NDArray[np.void]
    only_reads: bool = False  # No update follows, so an id without a row needs no place.
    # Which guests came from outside memory. If `only_writes`, they displace no other row.
    outsiders: Any = None
    may_have_older: bool = False  # Records of an earlier rule. Only a `resizing` lease says so.
    only_writes: bool = False

    def entries(self) -> NDArray[np.void]:
        """A copy of every row's entry."""
        entries = take(self.hot, np.maximum(self.places, 0))
        if len(self.guests):
            put(entries, self.places < 0, self.guests)
        return entries

    def field(self, name: str) -> NDArray[Any]:
        """A copy of one field of every row's entry."""
        if not len(self.guests):
            return self.hot[name][self.places]
        values = self.hot[name][np.maximum(self.places, 0)]
        values[self.places < 0] = self.guests[name]
        return values

    def set_field(self, name: str, which: NDArray[np.int64], values: Any) -> None:
        places = self.places[which]
        values = np.broadcast_to(values, places.shape)
        self.hot[name][places[places >= 0]] = values[places >= 0]
        self.guests[name][~places[places < 0]] = values[places < 0]
