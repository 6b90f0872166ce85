"""The fused backward: sum each row's gradient, apply its rule, round, and store."""

import functools
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ..interface import KERNEL_HYPER, SKIP
from ..layout import STATE, Rule
from .hashes import column_bits
from .jit import F32, I64, U32, OutF32, inline, kernel, reads, variant
from .rows import BF16, FP32, Segments, fetch_ahead, kind_of, locate, read_row, sum_rows, words_of
from .rules import apply_rule
from .simd import LANES, load, store_bf16, store_fp16

Hypers = Annotated[NDArray[np.void], reads(KERNEL_HYPER)]

BLOCK_WORDS = 8192  # The gradients that are summed before any is applied. They fit the L1 cache.
_PER_COLUMN = np.array([len(STATE[rule].vectors) for rule in Rule])
_PER_ROW = np.array([len(STATE[rule].scalars) for rule in Rule])


@inline
def _sum(
    values: F32, sources: I64, weights: F32, begin: int, end: int, dim: int, scale: Any, out: Any
) -> None:
    sum_rows(values, values, sources, weights, begin, end, dim, FP32, scale, out, 0)


@inline
def round_row(row: Any, dim: int, row_type: int, noise: Any, buffer: Any, at: int) -> None:
    """Store `row` as 16-bit weights, rounded as `Kernels.update` specifies."""
    for column in range(dim):
        bits = column_bits(noise, column)
        value = np.float32(row[column])
        size = np.float32(abs(value))
        pattern: Any = np.int64(size.view(np.uint32))
        if row_type == BF16:
            pattern = min(pattern + np.int64(bits >> 16), 0x7F7F0000) & 0xFFFF0000
            size = np.uint32(pattern).view(np.float32)
        elif size < np.float32(2.0**-14):
            units = (np.int32(size * np.float32(2.0**37)) + np.int32(bits >> 19)) >> 13
            size = np.float32(np.int32(units)) * np.float32(2.0**-24)
        else:
            pattern = min(pattern + np.int64(bits >> 19), 0x477FE000) & 0xFFFFE000
            size = np.uint32(pattern).view(np.float32)
        row[column] = np.copysign(size, value)
    for column in range(0, dim, LANES):
        exact = load(row, column, dim - column)
        if row_type == BF16:
            store_bf16(buffer, 2 * at + column, dim - column, exact)
        else:
            store_fp16(buffer, 2 * at + column, dim - column, exact)


@functools.cache
def update_kernel(width: int, only_rule: int) -> Any:
    """Compile the update for FP32 rows of one width and rule or, with zeros, for any rows."""

    def update(
        arena: OutF32,
        scratch: OutF32,
        addresses: I64,
        segments: Segments,
        hyper: Hypers,
        starts: I64,
        sources: I64,
        weights: F32,
        values: F32,
        scale: float,
        noise: U32,
        sums: OutF32,
        wide: OutF32,
    ) -> None:
        """`sums` is work space of `BLOCK_WORDS`, and `wide` for one row."""
        factor = np.float32(scale)
        # Backwards, since the rows that the lookup read last are the likeliest to be in the cache.
        for index in range(len(segments) - 1, -1, -1):
            segment, h = segments[index], hyper[index]
            dim, row_type = kind_of(segment, width)
            rule = only_rule if width else segment["rule"]
            state = (words_of(dim, row_type) + 3) & ~3
            words = state + dim * _PER_COLUMN[rule] + _PER_ROW[rule]  # Near enough for prefetching.
            stride, stop = (dim + LANES - 1) & -LANES, segment["first"] + segment["count"]
            # Summing branches unpredictably. Kept apart from it, several rows' formulas overlap.
            for first in range(segment["first"], stop, BLOCK_WORDS // stride):
                last = min(first + BLOCK_WORDS // stride, stop)
                for row in range(first, last):
                    begin, end = starts[np.uint64(row)], starts[np.uint64(row + 1)]
                    gradient = sums[(row - first) * stride :]
                    _sum(values, sources, weights, begin, end, dim, factor, gradient)
                for row in range(first, last):
                    fetch_ahead(arena, scratch, addresses, row, words)
                    address = addresses[np.uint64(row)]
                    if address == SKIP:
                        continue
                    buffer, at = locate(arena, scratch, address)
                    w, w_at, gradient = buffer, at, sums[(row - first) * stride :]
                    if row_type != FP32:
                        read_row(buffer, at, dim, row_type, wide, 0)
                        w, w_at = wide, 0
                    apply_rule(rule, w, w_at, buffer, at + state, gradient, dim, h)
                    if row_type != FP32:
                        round_row(wide, dim, row_type, noise[row], buffer, at)

    return variant(update, width, only_rule)


@inline
def _squares(gradient: Any, dim: int) -> float:
    """In FP64, so that a clip's factor does not depend on how a table's columns are cut."""
    a = b = c = d = 0.0  # Four sums, whose additions overlap.
    for column in range(0, dim - 3, 4):
        a += np.float64(gradient[column]) ** 2
        b += np.float64(gradient[column + 1]) ** 2
        c += np.float64(gradient[column + 2]) ** 2
        d += np.float64(gradient[column + 3]) ** 2
    for column in range(dim & ~3, dim):
        a += np.float64(gradient[column]) ** 2
    return a + b + c + d


@kernel
def squared_norm(
    segments: Segments, starts: I64, sources: I64, weights: F32, values: F32, gradient: OutF32
) -> float:
    """The squared norm of the rows' summed gradients. It is not finite if any of them is not."""
    result = 0.0
    for segment in segments:
        dim = segment["dim"]
        for row in range(segment["first"], segment["first"] + segment["count"]):
            begin, end, one = starts[row], starts[row + 1], np.float32(1)
            _sum(values, sources, weights, begin, end, dim, one, gradient)
            result += _squares(gradient, dim)
    return result


@kernel
def sum_gradients(
    dims: I64, places: I64, starts: I64, sources: I64, weights: F32, values: F32, out: OutF32
) -> None:
    """Put the sum of each row's gradients at its place in `out`."""
    for row in range(len(dims)):
        begin, end, one = starts[row], starts[row + 1], np.float32(1)
        _sum(values, sources, weights, begin, end, dims[row], one, out[places[row] :])
