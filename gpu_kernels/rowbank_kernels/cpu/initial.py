"""Initial values: a pure function of the table, id and column. A format (docs/formats.md)."""

from typing import Any

import numpy as np

from .hashes import column_bits, mix32, mix64
from .jit import I64, OutF32, inline, kernel
from .simd import LANES, store, uniform

_UNIFORM, _NORMAL = 0, 1  # As in the protocol's Initialiser.Kind.


@inline
def draw(
    table_key: Any, kind: Any, a: Any, b: Any, row_id: Any, first: Any, dim: Any, row: Any
) -> None:
    """Fill `row` with the initial values of `dim` columns, starting at column `first`."""
    key = mix64(np.uint64(row_id) ^ np.uint64(table_key))
    low, high = np.uint32(key & np.uint64(0xFFFFFFFF)), np.uint32(key >> np.uint64(32))
    if kind == _UNIFORM:
        for column in range(0, dim, LANES):
            store(row, column, dim - column, uniform(low, high, np.uint32(first + column), a, b))
    elif kind == _NORMAL:
        for column in range(dim):
            bits = mix32(column_bits(low, first + column) ^ high)
            turn = mix32(column_bits(high, first + column) ^ low)
            radius = np.sqrt(-2 * np.log((np.float64(bits) + 0.5) * 2.0**-32))
            row[column] = a + b * radius * np.cos(np.float64(turn) * (2 * np.pi * 2.0**-32))
    else:
        for column in range(dim):
            row[column] = a


@kernel
def initial_rows(
    table_key: int, kind: int, a: float, b: float, ids: I64, dim: int, out: OutF32
) -> None:
    for index in range(len(ids)):
        draw(table_key, kind, a, b, ids[index], 0, dim, out[index * dim : (index + 1) * dim])
