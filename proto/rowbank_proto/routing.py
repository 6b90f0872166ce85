"""Which bucket an id belongs to. A format (docs/formats.md); the kernels have a compiled twin."""

import hashlib

import numpy as np
from numpy.typing import NDArray

BUCKETS = 4096


def buckets_of(ids: NDArray[np.int64]) -> NDArray[np.int64]:
    x = ids.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(52)).astype(np.int64)


def table_key(name: str, seed: int) -> int:
    """The 64 bits, signed, from which a table's initial values and rounding are drawn."""
    digest = hashlib.sha256(seed.to_bytes(8, "little", signed=True) + name.encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
