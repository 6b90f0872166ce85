"""Reading, summing and copying rows, from which the CPU lookup is built."""

import functools
from typing import Annotated, Any, cast

import numpy as np
from numpy.typing import NDArray

from ..interface import KERNEL_SEGMENT
from ..layout import RowType
from .jit import F32, I32, I64, OutF32, inline, kernel, reads, variant, writes
from .simd import LANES, load, load_bf16, load_fp16, prefetch, splat, store

Segments = Annotated[NDArray[np.void], reads(KERNEL_SEGMENT)]
OutKernelSegments = Annotated[NDArray[np.void], writes(KERNEL_SEGMENT)]

# As NumPy integers, because Numba compiles a function anew for each plain constant passed to it.
FP32, FP16, BF16 = (cast(int, np.int64(kind)) for kind in RowType)
AHEAD = 32  # A row is prefetched this many places ahead of its use.
_PREFETCH_WORDS = 160  # The processor streams the rest of a longer row by itself.


@inline
def kind_of(segment: Any, width: int) -> tuple[int, int]:
    """A segment's width and row type. They are compile-time constants unless `width` is zero."""
    if width:
        return width, FP32
    return segment["dim"], segment["row_type"]


@inline
def locate(arena: Any, scratch: Any, address: int) -> tuple[Any, int]:
    if address >= 0:
        return arena, address
    return scratch, ~address


@inline
def fetch(buffer: Any, at: int, words: int) -> None:
    last = min(words, _PREFETCH_WORDS) - 1
    for line in range(5):  # Unrolled, and enough for 64 weights and a statistic.
        prefetch(buffer, at + min(16 * line, last))
    for line in range(5, (last + 31) >> 4):
        prefetch(buffer, at + min(16 * line, last))


@inline
def fetch_ahead(arena: Any, scratch: Any, addresses: I64, index: int, words: int) -> None:
    """Prefetch the row that comes `AHEAD` places after this one."""
    later = addresses[np.uint64(min(index + AHEAD, len(addresses) - 1))]
    buffer, at = locate(arena, scratch, later)
    fetch(buffer, at, words)


@inline
def words_of(dim: int, row_type: int) -> int:
    return dim if row_type == FP32 else (dim + 1) // 2


@inline
def load_weights(buffer: Any, at: int, column: int, dim: int, row_type: int) -> Any:
    if row_type == FP32:
        return load(buffer, at + column, dim - column)
    if row_type == FP16:
        return load_fp16(buffer, 2 * at + column, dim - column)
    return load_bf16(buffer, 2 * at + column, dim - column)


@inline
def read_row(buffer: Any, at: int, dim: int, row_type: int, out: Any, out_at: int) -> None:
    wide = dim & -4 * LANES if row_type == FP32 else 0
    for column in range(0, wide, 4 * LANES):
        for part in range(4):  # Unrolled, and with no masks.
            offset = column + part * LANES
            store(out, out_at + offset, LANES, load(buffer, at + offset, LANES))
    for column in range(wide, dim, LANES):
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
) -> None:
    """Store `scale` times the weighted sum of rows `begin` to `end`."""
    weighted, words = len(weights) > 0, words_of(dim, row_type)
    column = 0
    # Four sums at once keep the adder busy, and read each address once for 64 columns.
    while row_type == FP32 and column + 4 * LANES <= dim:
        a = b = c = d = splat(0.0)
        for entry in range(begin, end):
            if column == 0:
                fetch_ahead(arena, scratch, addresses, entry, words)
            buffer, at = locate(arena, scratch, addresses[np.uint64(entry)])
            weight = splat(weights[np.uint64(entry)] if weighted else np.float32(1))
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
    while column < dim:
        a = splat(0.0)
        for entry in range(begin, end):
            if column == 0:
                fetch_ahead(arena, scratch, addresses, entry, words)
            buffer, at = locate(arena, scratch, addresses[np.uint64(entry)])
            weight = splat(weights[np.uint64(entry)] if weighted else np.float32(1))
            a = a + weight * load_weights(buffer, at, column, dim, row_type)
        store(out, out_at + column, dim - column, a * scale)
        column += LANES


@functools.cache
def lookup_kernels(width: int) -> tuple[Any, Any]:
    """Compile `gather` and `pool` for FP32 rows of one width or, with zero, for any rows."""

    def gather(arena: F32, scratch: F32, addresses: I64, segments: Segments, out: OutF32) -> None:
        for segment in segments:
            dim, row_type = kind_of(segment, width)
            words, first = words_of(dim, row_type), segment["first"]
            for row in range(segment["count"]):
                fetch_ahead(arena, scratch, addresses, first + row, words)
                buffer, at = locate(arena, scratch, addresses[np.uint64(first + row)])
                read_row(buffer, at, dim, row_type, out, segment["out"] + row * dim)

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
        one = np.float32(1)
        for segment in segments:
            dim, kind = kind_of(segment, width)
            first = segment["first"]
            for bag in range(segment["count"]):
                begin = starts[first + bag]
                end = begin + lengths[first + bag]
                at = segment["out"] + bag * dim
                sum_rows(arena, scratch, addresses, weights, begin, end, dim, kind, one, out, at)

    return variant(gather, width), variant(pool, width)


@kernel
def copy(source: F32, source_at: I64, target: OutF32, target_at: I64, words: I64) -> None:
    for row in range(len(words)):
        size, read_at, write_at = words[row], source_at[row], target_at[row]
        fetch_ahead(source, source, source_at, row, size)
        fetch_ahead(target, target, target_at, row, size)
        for word in range(0, size, LANES):
            store(target, write_at + word, size - word, load(source, read_at + word, size - word))
