"""Letting a kernel read or write several arrays as one, with no copy."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def spanning(arrays: Sequence[Floats]) -> tuple[Floats, list[int]]:
    """A view that reaches over all the arrays, and where each starts in it.

    The memory between them is not theirs, and may not exist. So only a kernel may get the view,
    with places inside the arrays. It keeps those alive.
    """
    if len(arrays) == 1:
        return arrays[0], [0]
    spans = [(array.ctypes.data, len(array)) for array in arrays]
    low, lowest = min((at, index) for index, (at, _) in enumerate(spans))
    assert all((at - low) % 4 == 0 for at, _ in spans)
    size = max((at - low) // 4 + count for at, count in spans)
    view = np.lib.stride_tricks.as_strided(arrays[lowest], (size,), (4,))
    vars(view.base)["arrays"] = arrays
    return view, [(at - low) // 4 for at, _ in spans]
