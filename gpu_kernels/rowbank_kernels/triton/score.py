"""Scoring a tile of rows against 16 queries, a column at a time."""

import triton
import triton.language as tl

from ..interface import LEAST_NORM, Metric
from .records import load_weights, locate

_COSINE = tl.constexpr(Metric.COSINE.value)
_L2 = tl.constexpr(Metric.L2.value)
_LEAST_NORM = tl.constexpr(LEAST_NORM)


@triton.jit(do_not_specialize=["rows", "count", "dim"])
def score_kernel(
    arena: tl.tensor,
    scratch: tl.tensor,
    addresses: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    ROWS: tl.constexpr,
    ROW_TYPE: tl.constexpr,
    METRIC: tl.constexpr,
) -> None:
    """Fill `out`, of shape [rows, count]. Neighbouring programs share their rows."""
    blocks = (count + 15) // 16
    block, lane = tl.program_id(0) % blocks, tl.arange(0, 16)[None, :]
    row = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    record = locate(arena, scratch, tl.load(addresses + row, row < rows, other=0))
    total = tl.full((ROWS, 16), 0.0, tl.float32)
    squares = tl.full((ROWS, 1), 0.0, tl.float32)
    column = 0
    while column < dim:
        weights = load_weights(record, column, row < rows, ROW_TYPE)
        query = tl.load(queries + (block * dim + column) * 16 + lane)
        if METRIC == _L2:
            total += (query - weights) * (query - weights)
        else:
            total += query * weights
            squares += weights * weights
        column += 1
    if METRIC == _L2:
        total = 0.0 - tl.sqrt_rn(total)
    elif METRIC == _COSINE:
        total = total / tl.maximum(tl.sqrt_rn(squares), _LEAST_NORM)
    place = block * 16 + lane
    tl.store(out + row * count + place, total, (row < rows) & (place < count))
