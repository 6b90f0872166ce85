"""Scoring rows against queries: eight rows and sixteen queries at a time."""

from typing import Any

import numpy as np

from ..interface import LEAST_NORM, Metric
from .jit import F32, I64, OutF32, OutI32, inline, kernel
from .rows import fetch_ahead, locate, read_row, words_of
from .simd import LANES, load, splat, sqrt, store, total, where_above

TILE_ROWS = 8
_COSINE, _L2 = int(Metric.COSINE), int(Metric.L2)


def space_for(dim: int) -> int:
    """The words of work space that `score_rows` needs: a tile's rows, norms and scores."""
    return TILE_ROWS * (dim + 1 + LANES) + LANES


@inline
def _product(so_far: Any, query: Any, value: Any) -> Any:
    return so_far + query * splat(value)


@inline
def _square(so_far: Any, query: Any, value: Any) -> Any:
    gap = query - splat(value)
    return so_far + gap * gap


def _sums_by(term: Any) -> Any:
    @inline
    def sums(tile: Any, dim: int, queries: Any, first: int, out: int) -> None:
        """Eight independent sums keep the multiplier busy."""
        a = b = c = d = e = f = g = h = splat(0.0)
        size = np.uint64(dim)
        for column in range(dim):
            query, at = load(queries, first + column * LANES, LANES), np.uint64(column)
            a, at = term(a, query, tile[at]), at + size
            b, at = term(b, query, tile[at]), at + size
            c, at = term(c, query, tile[at]), at + size
            d, at = term(d, query, tile[at]), at + size
            e, at = term(e, query, tile[at]), at + size
            f, at = term(f, query, tile[at]), at + size
            g, at = term(g, query, tile[at]), at + size
            h = term(h, query, tile[at])
        store(tile, out, LANES, a)
        store(tile, out + LANES, LANES, b)
        store(tile, out + 2 * LANES, LANES, c)
        store(tile, out + 3 * LANES, LANES, d)
        store(tile, out + 4 * LANES, LANES, e)
        store(tile, out + 5 * LANES, LANES, f)
        store(tile, out + 6 * LANES, LANES, g)
        store(tile, out + 7 * LANES, LANES, h)

    return sums


_products, _squares = _sums_by(_product), _sums_by(_square)


@inline
def _norm(tile: Any, at: int, dim: int) -> Any:
    squares = splat(0.0)
    for column in range(0, dim, LANES):
        values = load(tile, at + column, dim - column)
        squares = squares + values * values
    return max(np.sqrt(total(squares)), np.float32(LEAST_NORM))


@kernel
def score_rows(
    arena: F32,
    scratch: F32,
    addresses: I64,
    queries: F32,
    dim: int,
    row_type: int,
    metric: int,
    floors: F32,
    tile: OutF32,
    hit_rows: OutI32,
    hit_queries: OutI32,
    hit_scores: OutF32,
) -> int:
    """Fill the last three arrays as `Kernels.score` would, and return how many hits there are."""
    hits, norms, scores = 0, TILE_ROWS * dim, TILE_ROWS * (dim + 1)
    for start in range(0, len(addresses), TILE_ROWS):
        rows = min(TILE_ROWS, len(addresses) - start)
        for row in range(rows):
            fetch_ahead(arena, scratch, addresses, start + row, words_of(dim, row_type))
            buffer, at = locate(arena, scratch, addresses[start + row])
            read_row(buffer, at, dim, row_type, tile, row * dim)
            if metric == _COSINE:
                tile[norms + row] = _norm(tile, row * dim, dim)
        for first in range(0, len(floors), LANES):
            count = min(LANES, len(floors) - first)
            if metric == _L2:
                _squares(tile, dim, queries, first * dim, scores)
            else:
                _products(tile, dim, queries, first * dim, scores)
            floor, passed = load(floors, first, count), splat(0.0)
            for row in range(rows):
                values = load(tile, scores + row * LANES, LANES)
                if metric == _COSINE:
                    values = values / tile[norms + row]
                elif metric == _L2:
                    values = splat(0.0) - sqrt(values)
                store(tile, scores + row * LANES, LANES, values)
                passed = passed + where_above(floor, values, 0.0, 1.0)
            # The lanes beyond the last query compare with zeros, and must not count.
            store(tile, scores + TILE_ROWS * LANES, LANES, passed)
            if total(load(tile, scores + TILE_ROWS * LANES, count)) == 0:
                continue
            for row in range(rows):
                for lane in range(count):
                    score = tile[scores + row * LANES + lane]
                    if not score < floors[first + lane]:
                        hit_rows[hits], hit_queries[hits] = start + row, first + lane
                        hit_scores[hits] = score
                        hits += 1
    return hits
