"""Version 1 of the hashes behind buckets, initial values and rounding (docs/formats.md).

Stored data depends on every bit of them.
"""

from typing import Any

import numpy as np

from .jit import inline

BUCKET_BITS = 12
GOLDEN32 = np.uint32(0x9E3779B9)
MIX32_FACTORS = (np.uint32(0x7FEB352D), np.uint32(0x846CA68B))
GOLDEN64 = np.uint64(0x9E3779B97F4A7C15)


@inline
def mix64(value: Any) -> Any:
    """The SplitMix64 finaliser."""
    x = np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def mix32(value: Any) -> Any:
    # Numba widens every result to 64 bits; the casts bring it back.
    x = np.uint32(value)
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(16))) * MIX32_FACTORS[0])
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(15))) * MIX32_FACTORS[1])
    return np.uint32(x ^ (x >> np.uint32(16)))


@inline
def column_bits(key: Any, column: Any) -> Any:
    return mix32(np.uint32(key) + np.uint32(np.uint32(column) * GOLDEN32))


@inline
def bucket(row_id: Any) -> Any:
    return np.int64(mix64(np.uint64(row_id) + GOLDEN64) >> np.uint64(64 - BUCKET_BITS))


@inline
def spread(row_id: Any, bits: int) -> Any:
    """A quick hash for tables that live for one call. No stored data depends on it."""
    x = np.uint64(row_id) * GOLDEN64
    return np.int64(((x ^ (x >> np.uint64(32))) * GOLDEN64) >> np.uint64(64 - bits))
