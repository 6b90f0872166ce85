"""Stochastic rounding is a stored format: every kernel must give exactly these bits."""

import numpy as np
import pytest
import torch

from rowbank_kernels.layout import RowType
from rowbank_kernels.reference.rounding import random_bits
from tests.kernels.cases import REFERENCE, Rows, Table, given_update, hyper

HALVES = pytest.mark.parametrize("row_type", [RowType.FP16, RowType.BF16], ids=lambda t: t.name)


def rounded(kernels, values, row_type, noise):
    """Make a kernel round `values`: an SGD step from zero lands on them exactly."""
    values = np.asarray(values, np.float32)
    rows = Rows(np.random.default_rng(0), [Table(values.shape[1], row_type, rows=len(values))])
    rows.set_weights(0, 0.0)
    after = given_update(rows, hyper(lr=1), [-values], noise).run(kernels, rows)
    return rows.stored(0, after)[:, : values.shape[1]]


def patterns(halves):
    return halves.contiguous().view(torch.int16).numpy().view(np.uint16).tolist()


def test_generator_vectors():
    assert random_bits(0, 3).tolist() == [0x00000000, 0x01FCE552, 0x04F8D29E]
    assert random_bits(0xFFFFFFFF, 3).tolist() == [0x6768824A, 0xA4F7896C, 0x201A101C]


@pytest.mark.parametrize(
    ("row_type", "noise", "expected"),
    [
        (RowType.FP16, 1, [0x2E66, 0xAE67, 0x3555, 0x4249, 0x00A8, 0x8002, 0x0001, 0x63D1]),
        (RowType.FP16, 2**31, [0x2E67, 0xAE66, 0x3555, 0x4249, 0x00A8, 0x8002, 0x0000, 0x63D0]),
        (RowType.BF16, 1, [0x3DCD, 0xBDCD, 0x3EAA, 0x404A, 0x3728, 0xB3D7, 0x3301, 0x447A]),
        (RowType.BF16, 2**31, [0x3DCD, 0xBDCD, 0x3EAB, 0x4049, 0x3728, 0xB3D7, 0x3300, 0x447A]),
    ],
)
def test_rounding_vectors(kernels, row_type, noise, expected):
    values = [[0.1, -0.1, 1 / 3, 3.14159, 1e-5, -1e-7, 3e-8, 1000.3]]
    assert patterns(rounded(kernels, values, row_type, [noise])) == [expected]
    assert patterns(rounded(REFERENCE, values, row_type, [noise])) == [expected]


@HALVES
def test_every_exponent_matches_the_reference(kernels, row_type):
    rng = np.random.default_rng(30)
    exponents = np.concatenate([np.arange(-145, 127), np.repeat(np.arange(-27, -12), 8)])
    values = rng.uniform(1, 2, (len(exponents), 61)) * 2.0 ** exponents[:, None]
    values *= rng.choice([-1, 1], values.shape)
    noise = rng.integers(0, 2**32, len(values))
    expected = rounded(REFERENCE, values, row_type, noise)
    assert patterns(rounded(kernels, values, row_type, noise)) == patterns(expected)


@HALVES
def test_edges_match_the_reference(kernels, row_type):
    edges = np.float32([2.0**-126, 2.0**-37, 2.0**-25, 2.0**-24, 2.0**-14, 1, 65504, 65536])
    values = np.concatenate([np.nextafter(edges, np.float32(0)), edges, edges * (1 + 2.0**-23)])
    values = np.tile(np.concatenate([values, -values]), (64, 1))
    noise = 2**32 - 1 - np.arange(64)
    expected = rounded(REFERENCE, values, row_type, noise)
    assert patterns(rounded(kernels, values, row_type, noise)) == patterns(expected)


@pytest.mark.parametrize(
    ("row_type", "beyond", "largest"),
    [
        (RowType.FP16, [65505, 65535, 1e9, 3.4e38, np.inf], 0x7BFF),
        (RowType.BF16, [3.39e38, 3.4e38, np.inf], 0x7F7F),
    ],
)
def test_weights_saturate(kernels, row_type, beyond, largest):
    values = [[value] * 16 + [-value] * 16 for value in beyond]
    expected = [[largest] * 16 + [largest | 0x8000] * 16] * len(beyond)
    assert patterns(rounded(kernels, values, row_type, range(len(beyond)))) == expected


@pytest.mark.parametrize(
    ("row_type", "below", "gap"),
    [(RowType.FP16, 1, 2**-10), (RowType.FP16, 3 * 2**-24, 2**-24), (RowType.BF16, 1, 2**-7)],
)
def test_rounding_is_unbiased(kernels, row_type, below, gap):
    values = np.full((20, 1000), below + gap / 8)
    results = rounded(kernels, values, row_type, range(20)).double().numpy()
    assert set(np.unique(results)) == {below, below + gap}
    assert (results > below).mean() == pytest.approx(1 / 8, abs=0.01)  # Four standard deviations.


@pytest.mark.parametrize(
    ("row_type", "below", "gap", "used_bits"),
    [(RowType.FP16, 1, 2**-10, 13), (RowType.FP16, 0, 2**-24, 13), (RowType.BF16, 1, 2**-7, 16)],
)
def test_the_last_random_bit_decides_at_the_threshold(kernels, row_type, below, gap, used_bits):
    draws = (random_bits(7, 200) >> (32 - used_bits)).numpy()
    needed = 2**used_bits - draws
    values = below + gap * np.stack([needed - 1, needed]) / 2**used_bits
    down, up = rounded(kernels, values, row_type, [7, 7]).double()
    assert (down == below).all()
    assert (up == below + gap).all()
