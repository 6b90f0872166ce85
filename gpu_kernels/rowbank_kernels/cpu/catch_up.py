"""Bringing idle rows up to the present step. `Kernels.catch_up` has the formulas."""

import functools
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ..interface import KERNEL_SPAN, SKIP
from ..layout import STATE, Rule, moments_of
from .jit import F32, I64, U32, OutF32, reads, variant
from .rows import BF16, FP32, Segments, fetch_ahead, kind_of, load_weights, locate, words_of
from .simd import LANES, load, splat, sqrt, store, store_bf16, store_fp16, where_above
from .update import round_row

RowSpans = Annotated[NDArray[np.void], reads(KERNEL_SPAN)]

_MOMENTS = np.array([moments_of(rule) for rule in Rule])
_PER_COLUMN = np.array([len(STATE[rule].vectors) for rule in Rule])
_PER_ROW = np.array([len(STATE[rule].scalars) for rule in Rule])


@functools.cache
def catch_up_kernel(width: int) -> Any:
    """Compile it for FP32 rows of one width or, with zero, for any rows."""

    def catch_up(
        arena: OutF32,
        scratch: OutF32,
        addresses: I64,
        segments: Segments,
        spans: RowSpans,
        nodes: F32,
        noise: U32,
        out: OutF32,
        places: I64,
        wide: OutF32,
    ) -> None:
        """It works in place if `places` is empty. `wide` is work space for one row."""
        in_place, zero = len(places) == 0, splat(0.0)
        for segment in segments:
            (dim, row_type), rule = kind_of(segment, width), segment["rule"]
            state, stride = (words_of(dim, row_type) + 3) & ~3, (dim + 3) & ~3
            words = state + stride * _PER_COLUMN[rule] + ((_PER_ROW[rule] + 3) & ~3)
            first, second, third = _MOMENTS[rule, 0], _MOMENTS[rule, 1], _MOMENTS[rule, 2]
            for row in range(segment["first"], segment["first"] + segment["count"]):
                fetch_ahead(arena, scratch, addresses, row, words)
                if addresses[row] == SKIP:
                    continue
                (buffer, at), span = locate(arena, scratch, addresses[row]), spans[row]
                target, to = (buffer, at) if in_place else (out, places[row])
                has_state, begin = span["has_state"], span["first_node"]
                m_at, v_at = at + state + first * stride, at + state + second * stride
                third_at = at + state + third * stride
                if in_place and not has_state:
                    for word in range(state, words, LANES):
                        store(buffer, at + word, words - word, zero)
                for column in range(0, dim, LANES):
                    n = dim - column
                    w = load_weights(buffer, at, column, dim, row_type)
                    m = load(buffer, m_at + column, n) if has_state and first >= 0 else zero
                    v = load(buffer, v_at + column, n) if has_state and second >= 0 else zero
                    extra = load(buffer, third_at + column, n) if has_state and third >= 0 else zero
                    if rule == Rule.AMSGRAD.value:
                        divisor = extra = where_above(
                            span["peak"] * v, extra, span["peak"] * v, extra
                        )
                    else:
                        divisor, extra = v, span["second"] * extra
                    change = span["shrink"] * w + span["pull"] * m
                    if span["nodes"]:
                        root = sqrt(divisor)
                        for node in range(begin, begin + span["nodes"]):
                            weight, offset = (
                                nodes[np.uint64(2 * node)],
                                nodes[np.uint64(2 * node + 1)],
                            )
                            change = change + weight * m / (root + offset)
                    new = span["keep"] * w - change
                    if row_type == FP32:
                        store(target, to + column, n, new)
                    elif len(noise):
                        store(wide, column, n, new)
                    elif row_type == BF16:
                        store_bf16(target, 2 * to + column, n, new)
                    else:
                        store_fp16(target, 2 * to + column, n, new)
                    if in_place and first >= 0:
                        store(buffer, m_at + column, n, span["leak"] * w + span["first"] * m)
                    if in_place and second >= 0:
                        store(buffer, v_at + column, n, span["second"] * v)
                    if in_place and third >= 0:
                        store(buffer, third_at + column, n, extra)
                if row_type != FP32 and len(noise):
                    round_row(wide, dim, row_type, noise[row], target, to)

    return variant(catch_up, width)
