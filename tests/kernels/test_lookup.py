import numpy as np
import pytest
import torch

from rowbank_kernels.layout import MAX_DIM, RowType, Rule
from tests.kernels.cases import (
    REFERENCE,
    TOLERANCE,
    Rows,
    Table,
    assert_same_bits,
    frozen,
    random_lookup,
)

AWKWARD = [1, 2, 3, 7, 9, 13, 63, 65, 130, 1000, MAX_DIM - 1]
ALIGNED = [4, 8, 12, 16, 64, 100, 128, MAX_DIM]
WIDTHS = pytest.mark.parametrize("dims", [AWKWARD, ALIGNED], ids=["awkward", "aligned"])
ROW_TYPES = pytest.mark.parametrize("row_type", RowType, ids=lambda t: t.name)


def check_lookup(kernels, rows, lookup):
    np.testing.assert_allclose(lookup.run(kernels, rows), lookup.run(REFERENCE, rows), **TOLERANCE)


@WIDTHS
@ROW_TYPES
def test_gather_is_exact(kernels, dims, row_type):
    rng = np.random.default_rng(1)
    rows = Rows(rng, [Table(dim, row_type) for dim in dims])
    lookup = random_lookup(rng, rows, gather=9)
    assert_same_bits(lookup.run(kernels, rows), lookup.run(REFERENCE, rows))


@pytest.mark.parametrize("row_type", [RowType.FP16, RowType.BF16], ids=lambda t: t.name)
def test_every_finite_16_bit_value_widens_exactly(kernels, row_type):
    rng = np.random.default_rng(2)
    rows = Rows(rng, [Table(MAX_DIM, row_type, rows=16)])
    patterns = torch.arange(-(2**15), 2**15).short().view(rows.stored(0).dtype)
    values = patterns.float().nan_to_num(0, 0, 0).numpy()
    rows.set_weights(0, values.reshape(16, MAX_DIM))
    lookup = random_lookup(rng, rows, gather=16)._replace(addresses=rows.addresses[0])
    assert_same_bits(lookup.run(kernels, rows), values)


@WIDTHS
@ROW_TYPES
def test_pooling_matches_the_reference(kernels, dims, row_type):
    rng = np.random.default_rng(3)
    rows = Rows(rng, [Table(dim, row_type) for dim in dims])
    check_lookup(kernels, rows, random_lookup(rng, rows, bags=3, longest=5, weighted=dims[0] == 1))


@pytest.mark.parametrize("weighted", [False, True])
def test_one_call_mixes_forms_types_rules_and_empty_segments(kernels, weighted):
    rng = np.random.default_rng(4)
    tables = [
        Table(16, rows=0),
        Table(16, rule=Rule.ADAM),
        Table(3, RowType.BF16, Rule.ROWWISE_ADAGRAD),
        Table(12, rule=Rule.FTRL),  # An aligned width, at an odd place in the output.
        Table(64, RowType.FP16, rows=0),
        Table(9),
        Table(64, RowType.FP16, Rule.LARS),
        Table(5, rows=0),
    ]
    rows = Rows(rng, tables)
    check_lookup(kernels, rows, random_lookup(rng, rows, gather=5, bags=6, weighted=weighted))


def test_segments_longer_than_a_tile(kernels):
    rng = np.random.default_rng(5)
    rows = Rows(rng, [Table(128, rows=50), Table(100, rows=50), Table(2, rows=50)])
    check_lookup(kernels, rows, random_lookup(rng, rows, gather=1100, bags=131, longest=2))


def test_a_bag_is_summed_in_order(kernels):
    rng = np.random.default_rng(6)
    rows = Rows(rng, [Table(20, rows=39)])
    rows.set_weights(0, rows.weights(0) * 10.0 ** rng.integers(-3, 4, (39, 20)))
    lookup = random_lookup(rng, rows, bags=1, longest=39)._replace(addresses=rows.addresses[0])
    assert_same_bits(lookup.run(kernels, rows), np.cumsum(rows.weights(0), axis=0)[-1])


def test_bags_without_any_addresses_are_zero(kernels):
    rng = np.random.default_rng(7)
    rows = Rows(rng, [Table(5), Table(16, RowType.FP16)])
    lookup = random_lookup(rng, rows, bags=3, longest=0)
    assert len(lookup.addresses) == 0
    assert_same_bits(lookup.run(kernels, rows), np.zeros(3 * 21, np.float32))


def test_an_infinite_row_reaches_only_its_own_bags(kernels):
    rng = np.random.default_rng(8)
    rows = Rows(rng, [Table(8)])
    rows.set_weights(0, np.where(rows.addresses[0][:, None] == 0, np.inf, rows.weights(0)))
    lookup = random_lookup(rng, rows, bags=12)
    expected = lookup.run(REFERENCE, rows)
    assert 0 < np.isinf(expected).mean() < 1
    np.testing.assert_allclose(lookup.run(kernels, rows), expected, **TOLERANCE)


@pytest.mark.parametrize("count", [0, 3], ids=["no segments", "empty segments"])
def test_a_lookup_of_nothing_writes_nothing(kernels, count):
    rng = np.random.default_rng(9)
    rows = Rows(rng, [Table(4), Table(4, rows=0)])
    lookup = random_lookup(rng, rows, gather=count, bags=count)
    around = np.ones(8, np.float32)
    empty = frozen([], np.int64), lookup.gathered[1:], lookup.pooled[1:], lookup.bags
    kernels.lookup(rows.store(kernels), *empty, around[4:4])
    assert (around == 1).all()
