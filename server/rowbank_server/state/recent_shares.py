"""The shares of recent lookups, kept so that their refresh and update skip the checks."""

from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.crew import Crew
from rowbank_kernels.cpu.jit import U32, kernel

from .catalog import ShardCatalog
from .checked_share import CheckedShare, check_share

_MOST_IDS = 1 << 23  # In all; each takes 30 to 60 bytes, until its gradient comes.
_MOST_LOOKUPS = 256


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return len(a) == len(b) and _same_words(a.view(np.uint32), b.view(np.uint32))


@kernel
def _same_words(a: U32, b: U32) -> bool:
    differences = np.uint32(0)
    for at in range(len(a)):
        differences = np.uint32(differences | a[at] ^ b[at])
    return bool(differences == 0)


class RecentShares:
    """A cache of checked shares. They are found by content, so a miss costs only time."""

    def __init__(self, catalog: ShardCatalog, crew: Crew) -> None:
        self._catalog, self._crew = catalog, crew
        self._shares: OrderedDict[tuple[str, bytes, bytes], CheckedShare] = OrderedDict()
        self._size = 0

    def check(self, namespace: str, arrays: list[NDArray[Any]], keep: bool) -> CheckedShare:
        """Do `check_share`, or reuse its result. The result is remembered only with `keep`."""
        key = (namespace, arrays[0].tobytes(), arrays[1][:8].tobytes())
        share = self._take(key)
        if not share or not all(map(_same, arrays[1:], share.arrays())):
            share = check_share(self._catalog, self._crew, namespace, *arrays)
        if keep:
            self._shares[key], self._size = share, self._size + _size_of(share)
            while len(self._shares) > _MOST_LOOKUPS or self._size > _MOST_IDS:
                self._take(next(iter(self._shares)))
        return share

    def anticipate(self) -> None:
        """Prepare the latest lookup's update, while the trainer runs its dense model."""
        if self._shares:
            _ = next(reversed(self._shares.values())).terms

    def clear(self) -> None:
        """Forget every share. Call this when cells are removed, since their numbers are reused."""
        self._shares, self._size = OrderedDict(), 0

    def _take(self, key: tuple[str, bytes, bytes]) -> CheckedShare | None:
        if share := self._shares.pop(key, None):
            self._size -= _size_of(share)
        return share


def _size_of(share: CheckedShare) -> int:
    return len(share.ids) + len(share.lengths) + len(share.segments)
