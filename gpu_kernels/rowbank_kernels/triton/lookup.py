"""The forward kernels. `ALIGNED` promises that widths and places in `out` are multiples of four."""

import triton
import triton.language as tl

from .records import load_weights, locate, sum_rows, weight_columns
from .tiles import find_tile


@triton.jit
def _write(
    out: tl.tensor,
    at: tl.tensor,
    exists: tl.tensor,
    column: tl.tensor,
    dim: tl.tensor,
    values: tl.tensor,
    ALIGNED: tl.constexpr,
) -> None:
    if ALIGNED:
        at = at // 4 * 4  # Changes nothing, but shows the compiler the alignment.
        dim = dim // 4 * 4
    tl.store(out + at + column, values, exists & (column < dim))


@triton.jit
def gather_kernel(
    owners: tl.tensor,
    segments: tl.tensor,
    arena: tl.tensor,
    scratch: tl.tensor,
    addresses: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    _, dim, row, exists, at = find_tile(owners, segments, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    record = locate(arena, scratch, tl.load(addresses + row, exists, other=0))
    stored = exists & (column < weight_columns(dim, ROW_TYPE))
    _write(out, at, exists, column, dim, load_weights(record, column, stored, ROW_TYPE), ALIGNED)


@triton.jit(do_not_specialize=["weighted"])
def pool_kernel(
    owners: tl.tensor,
    segments: tl.tensor,
    arena: tl.tensor,
    scratch: tl.tensor,
    addresses: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    factors: tl.tensor,
    weighted: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    PADDED: tl.constexpr,  # The rows are laid out as records are. Gradients need not be.
) -> None:
    _, dim, bag, exists, at = find_tile(owners, segments, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    start = tl.load(starts + bag, exists, other=0)
    length = tl.load(lengths + bag, exists, other=0)
    inside = column < (weight_columns(dim, ROW_TYPE) if PADDED else dim)
    total = sum_rows(
        arena,
        scratch,
        addresses,
        factors,
        weighted,
        start,
        length,
        column,
        inside,
        ROW_TYPE,
        PADDED,
    )
    _write(out, at, exists, column, dim, total, ALIGNED)
