"""Lookups that promised an update, kept so that their refresh and update repeat no work."""

from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .catalog import Catalog
from .work import Work, check_work

_MOST_IDS = 1 << 20  # In all; each takes about 50 bytes.
_MOST_LOOKUPS = 64


class RecentWork:
    """Found by content, so a hit or a miss changes nothing but the time."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._works: OrderedDict[tuple[str, bytes, bytes], Work] = OrderedDict()

    def check(self, namespace: str, arrays: list[NDArray[Any]], keep: bool) -> Work:
        """`check_work`. The result is remembered only with `keep`."""
        key = (namespace, arrays[0].tobytes(), arrays[1][:8].tobytes())
        work = self._works.pop(key, None)
        if not work or not all(map(np.array_equal, arrays[1:], work.arrays())):
            work = check_work(self._catalog, namespace, *arrays)
        if keep:
            self._works[key] = work
            while len(self._works) > _MOST_LOOKUPS or self._size() > _MOST_IDS:
                self._works.popitem(last=False)
        return work

    def clear(self) -> None:
        """Call when cells are removed, since their numbers will be used again."""
        self._works.clear()

    def _size(self) -> int:
        return sum(len(w.ids) + len(w.lengths) + len(w.runs) for w in self._works.values())
