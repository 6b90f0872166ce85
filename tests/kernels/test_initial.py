"""The vectors that draw uniform initial values give the bits of the format."""

import numpy as np
import pytest

from rowbank_kernels.cpu.initial import initial_rows

GOLDEN = np.uint32(0x9E3779B9)


def mix(x, shifts, factors):
    for shift, factor in zip(shifts, factors):
        x = (x ^ x >> x.dtype.type(shift)) * x.dtype.type(factor)
    return x ^ x >> x.dtype.type(shifts[-1])


def mix32(x):
    return mix(x, (16, 15, 16), (0x7FEB352D, 0x846CA68B))


@pytest.mark.parametrize("dim", [1, 15, 16, 17, 64, 100])
@pytest.mark.parametrize(("a", "b"), [(-1.0, 1.0), (-0.003, 0.7), (1e-30, 3e38)])
def test_uniform_values(dim, a, b):
    ids = np.random.default_rng(dim).integers(-(2**63), 2**63 - 1, 3000)
    found = np.full(len(ids) * dim + 1, np.nan, np.float32)
    initial_rows(12345, 0, a, b, ids, dim, found[:-1])
    keys = mix(
        (ids ^ 12345).view(np.uint64), (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
    )
    low, high = keys.view(np.uint32).reshape(-1, 2, 1).transpose(1, 0, 2)
    bits = mix32(mix32(low + np.arange(dim, dtype=np.uint32) * GOLDEN) ^ high)
    expected = np.float32(a + (b - a) * ((bits + 0.5) * 2.0**-32))
    assert np.array_equal(found[:-1], expected.ravel()) and np.isnan(found[-1])
