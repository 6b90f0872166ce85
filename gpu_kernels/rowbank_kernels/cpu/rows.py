"""Reading, summing and copying rows: the pieces of the CPU lookup."""

from typing import Annotated, Any, cast

import numpy as np
from numpy.typing import NDArray

from ..interface import SEGMENT
from ..layout import RowType
from .jit import F32, I32, I64, OutF32, inline, kernel, reads
from .simd import LANES, load, load_bf16, load_fp16, prefetch, splat, store

Segments = Annotated[NDArray[np.void], reads(SEGMENT)]

# As NumPy integers, because Numba compiles a function anew for each plain constant passed to it.
FP32, FP16, BF16 = (cast(int, np.int64(kind)) for kind in RowType)
AHEAD = 16  # Rows between a prefetch and its use: enough to cover a trip to main memory.
_PREFETCH_WORDS = 160  # The processor streams the rest of a longer row by itself.


@inline
def locate(arena: Any, scratch: Any, address: int) -> tuple[Any, int]:
    if address >= 0:
        return arena, address
    return scratch, ~address


@inline
def fetch(buffer: Any, at: int, words: int) -> None:
    words = min(words, _PREFETCH_WORDS)
    for word in range(0, words, 16):
        prefetch(buffer, at + word)
    prefetch(buffer, at + words - 1)


@inline
def fetch_address(arena: Any, scratch: Any, addresses: I64, index: int, words: int) -> None:
    if index < len(addresses):
        buffer, at = locate(arena, scratch, addresses[index])
        fetch(buffer, at, words)


@inline
def load_weights(buffer: Any, at: int, column: int, dim: int, row_type: int) -> Any:
    if row_type == FP32:
        return load(buffer, at + column, dim - column)
    if row_type == FP16:
        return load_fp16(buffer, 2 * at + column, dim - column)
    return load_bf16(buffer, 2 * at + column, dim - column)


@inline
def read_row(buffer: Any, at: int, dim: int, row_type: int, out: Any, out_at: int) -> None:
    for column in range(0, dim, LANES):
        store(out, out_at + column, dim - column, load_weights(buffer, at, column, dim, row_type))


@inline
def sum_rows(
    arena: Any,
    scratch: Any,
    addresses: I64,
    weights: F32,
    begin: int,
    end: int,
    dim: int,
    row_type: int,
    scale: Any,
    out: Any,
    out_at: int,
    ahead: int,
) -> None:
    """Store `scale` times the weighted sum of rows `begin` to `end`, prefetching `ahead` words."""
    weighted = len(weights) > 0
    column = 0
    # Four sums at once keep the adder busy, and read each address once for 64 columns.
    while row_type == FP32 and column + 4 * LANES <= dim:
        a = b = c = d = splat(0.0)
        for entry in range(begin, end):
            if ahead:
                fetch_address(arena, scratch, addresses, entry + AHEAD, ahead)
            buffer, at = locate(arena, scratch, addresses[entry])
            weight = splat(weights[entry] if weighted else np.float32(1))
            at += column
            a = a + weight * load(buffer, at, LANES)
            b = b + weight * load(buffer, at + LANES, LANES)
            c = c + weight * load(buffer, at + 2 * LANES, LANES)
            d = d + weight * load(buffer, at + 3 * LANES, LANES)
        store(out, out_at + column, LANES, a * scale)
        store(out, out_at + column + LANES, LANES, b * scale)
        store(out, out_at + column + 2 * LANES, LANES, c * scale)
        store(out, out_at + column + 3 * LANES, LANES, d * scale)
        column += 4 * LANES
        ahead = 0
    while column < dim:
        a = splat(0.0)
        for entry in range(begin, end):
            if ahead:
                fetch_address(arena, scratch, addresses, entry + AHEAD, ahead)
            buffer, at = locate(arena, scratch, addresses[entry])
            weight = splat(weights[entry] if weighted else np.float32(1))
            a = a + weight * load_weights(buffer, at, column, dim, row_type)
        store(out, out_at + column, dim - column, a * scale)
        column += LANES
        ahead = 0


@kernel
def gather(arena: F32, scratch: F32, addresses: I64, segments: Segments, out: OutF32) -> None:
    for segment in segments:
        dim, row_type, first = segment["dim"], segment["row_type"], segment["first"]
        words = dim if row_type == FP32 else (dim + 1) // 2
        for row in range(segment["count"]):
            fetch_address(arena, scratch, addresses, first + row + AHEAD, words)
            buffer, at = locate(arena, scratch, addresses[first + row])
            read_row(buffer, at, dim, row_type, out, segment["out"] + row * dim)


@kernel
def pool(
    arena: F32,
    scratch: F32,
    addresses: I64,
    segments: Segments,
    starts: I64,
    lengths: I32,
    weights: F32,
    out: OutF32,
) -> None:
    for segment in segments:
        dim, row_type, first = segment["dim"], segment["row_type"], segment["first"]
        words = dim if row_type == FP32 else (dim + 1) // 2
        for bag in range(segment["count"]):
            begin = starts[first + bag]
            end = begin + lengths[first + bag]
            at = segment["out"] + bag * dim
            one = np.float32(1)
            sum_rows(
                arena, scratch, addresses, weights, begin, end, dim, row_type, one, out, at, words
            )


@kernel
def copy(source: F32, source_at: I64, target: OutF32, target_at: I64, words: I64) -> None:
    for row in range(len(words)):
        if row + AHEAD < len(words):
            fetch(source, source_at[row + AHEAD], words[row + AHEAD])
            fetch(target, target_at[row + AHEAD], words[row + AHEAD])
        size, read_at, write_at = words[row], source_at[row], target_at[row]
        for word in range(0, size, LANES):
            store(target, write_at + word, size - word, load(source, read_at + word, size - word))
