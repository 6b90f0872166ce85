"""The fused backward kernel: sum each row's gradient, apply a formula, write the record back.

One program owns a row from start to finish, so there are no atomics and results repeat exactly.
"""

import triton
import triton.language as tl

from .. import interface
from .records import FP32, load_weights, locate, round_to_half, sum_rows, weight_columns
from .rules import HYPER_FIELDS
from .tiles import find_tile

SKIP = tl.constexpr(interface.SKIP)


@triton.jit(do_not_specialize=["weighted", "scale"])
def update_kernel(
    owners: tl.tensor,
    segments: tl.tensor,
    hyper: tl.tensor,
    arena: tl.tensor,
    scratch: tl.tensor,
    addresses: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    noise: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,  # A negative source is the complement of a place in these.
    weighted: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,  # Widths and sources are multiples of four.
    FORMULA: tl.constexpr,  # One of `rules.FORMULAS`.
    VECTORS: tl.constexpr,  # Its state: up to three vectors,
    SCALARS: tl.constexpr,  # and up to one scalar.
) -> None:
    tl.static_assert(VECTORS <= 3 and SCALARS <= 1)
    segment, dim, row, exists, _ = find_tile(owners, segments, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    address = tl.load(addresses + row, exists, other=0)
    live = exists & (address != SKIP)

    record = locate(arena, scratch, address)
    room = weight_columns(dim, ROW_TYPE)
    state = record + (room if ROW_TYPE == FP32 else room // 8 * 4)
    stride = (dim + 3) // 4 * 4
    in_weights = live & (column < room)
    in_vector = live & (column < stride)

    # The record is asked for first, so that it arrives while the gradient is summed.
    w = load_weights(record, column, in_weights, ROW_TYPE)
    a = tl.load(state + column, in_vector, other=0.0) if VECTORS > 0 else 0.0
    b = tl.load(state + stride + column, in_vector, other=0.0) if VECTORS > 1 else 0.0
    c = tl.load(state + 2 * stride + column, in_vector, other=0.0) if VECTORS > 2 else 0.0
    s = tl.load(state + VECTORS * stride, live, other=0.0) if SCALARS > 0 else 0.0

    start = tl.load(starts + row, live, other=0)
    length = tl.load(lengths + row, live, other=0)
    inside = column < (stride if ALIGNED else dim)
    g = scale * sum_rows(
        values, partials, sources, factors, weighted, start, length, column, inside, FP32, ALIGNED
    )

    w, a, b, c, s = FORMULA(w, g, a, b, c, s, hyper + segment * HYPER_FIELDS, dim)

    # Several warps may read the same word, such as `s`. None may write until all have read.
    tl.debug_barrier()
    w = tl.where(inside, w, 0.0)
    if ROW_TYPE == FP32:
        tl.store(record + column, w, in_weights)
    else:
        half = round_to_half(w, tl.load(noise + row, live, other=0), column, ROW_TYPE)
        tl.store(record.to(tl.pointer_type(tl.uint16)) + column, half, in_weights)
    if VECTORS > 0:
        tl.store(state + column, tl.where(inside, a, 0.0), in_vector)
    if VECTORS > 1:
        tl.store(state + stride + column, tl.where(inside, b, 0.0), in_vector)
    if VECTORS > 2:
        tl.store(state + 2 * stride + column, tl.where(inside, c, 0.0), in_vector)
    if SCALARS > 0:
        tl.store(state + VECTORS * stride, s, live)
