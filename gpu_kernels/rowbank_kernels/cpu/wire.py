"""Converting and checking the vectors that cross the wire."""

import numpy as np

from .jit import F32, U16, U32, OutF32, OutU16, kernel
from .rows import FP16
from .simd import LANES, load, load_bf16, load_fp16, store, store_bf16, store_fp16


@kernel
def narrow(values: F32, row_type: int, out: OutU16) -> None:
    """Round to the nearest FP16 or BF16."""
    for at in range(0, len(values), LANES):
        n = len(values) - at
        if row_type == FP16:
            store_fp16(out, at, n, load(values, at, n))
        else:
            store_bf16(out, at, n, load(values, at, n))


@kernel
def widen(values: U16, row_type: int, out: OutF32) -> None:
    for at in range(0, len(values), LANES):
        n = len(values) - at
        if row_type == FP16:
            store(out, at, n, load_fp16(values, at, n))
        else:
            store(out, at, n, load_bf16(values, at, n))


@kernel
def largest_pattern(patterns: U32) -> int:
    """The bits of the largest magnitude among FP32 values; NaN counts as above infinity."""
    largest = np.uint32(0)
    for at in range(len(patterns)):
        largest = max(largest, np.uint32(patterns[at] & np.uint32(0x7FFFFFFF)))
    return int(largest)
