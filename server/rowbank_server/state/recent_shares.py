"""Lookups that promised an update, kept so that their refresh and update repeat no share."""

from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .catalog import ShardCatalog
from .checked_share import CheckedShare, check_share

_MOST_IDS = 1 << 20  # In all; each takes about 50 bytes.
_MOST_LOOKUPS = 64


class RecentShares:
    """Found by content, so a hit or a miss changes nothing but the time."""

    def __init__(self, catalog: ShardCatalog) -> None:
        self._catalog = catalog
        self._shares: OrderedDict[tuple[str, bytes, bytes], CheckedShare] = OrderedDict()

    def check(self, namespace: str, arrays: list[NDArray[Any]], keep: bool) -> CheckedShare:
        """`check_share`. The result is remembered only with `keep`."""
        key = (namespace, arrays[0].tobytes(), arrays[1][:8].tobytes())
        share = self._shares.pop(key, None)
        if not share or not all(map(np.array_equal, arrays[1:], share.arrays())):
            share = check_share(self._catalog, namespace, *arrays)
        if keep:
            self._shares[key] = share
            while len(self._shares) > _MOST_LOOKUPS or self._size() > _MOST_IDS:
                self._shares.popitem(last=False)
        return share

    def clear(self) -> None:
        """Call when cells are removed, since their numbers will be used again."""
        self._shares.clear()

    def _size(self) -> int:
        return sum(len(w.ids) + len(w.lengths) + len(w.segments) for w in self._shares.values())
