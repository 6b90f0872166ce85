import numpy as np
import pytest

from rowbank_kernels.interface import SKIP
from rowbank_kernels.layout import MAX_DIM, RowType, Rule
from tests.kernels.cases import (
    REFERENCE,
    Rows,
    Table,
    assert_same_bits,
    check_update,
    frozen,
    given_update,
    hyper,
    random_update,
)

RULES = pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)

# Every field differs from the others, so a rule that reads the wrong one fails.
EVERYTHING = {
    "lr": 0.2,
    "eps": 1e-3,
    "beta1": 0.8,
    "beta2": 0.95,
    "l2": 0.05,
    "decay": 0.03,
    "l1": 0.4,
    "eta": 0.02,
    "max_norm": 3.0,
}


@RULES
def test_rule_matches_the_reference_over_several_steps(kernels, rule):
    rng = np.random.default_rng(rule)
    shapes = [(9, RowType.FP32), (13, RowType.FP32), (16, RowType.FP32)]
    shapes += [(11, RowType.FP16), (16, RowType.FP16), (20, RowType.BF16), (31, RowType.BF16)]
    rows = Rows(rng, [Table(dim, row_type, rule) for dim, row_type in shapes])
    for step in range(1, 5):
        hypers = [hyper(step, **(EVERYTHING if t % 2 else {"eta": 0.001})) for t in range(7)]
        update = random_update(rng, rows, hypers, most=2, weighted=step % 2, skip=0.2, scale=0.5)
        check_update(kernels, rows, update)


@pytest.mark.parametrize(
    "dims",
    [[1, 2, 3, 5, 63, 65, 1001, MAX_DIM - 1], [4, 8, 12, 64, 100, 128, 1024, MAX_DIM]],
    ids=["awkward", "aligned"],
)
@pytest.mark.parametrize("row_type", RowType, ids=lambda t: t.name)
def test_widths(kernels, dims, row_type):
    rng = np.random.default_rng(10)
    # Between them, these two place every kind of state.
    rules = [Rule.PARTIAL_ROWWISE_LAMB, Rule.ADAM]
    tables = [Table(dim, row_type, rules[(n + row_type) % 2], 2) for n, dim in enumerate(dims)]
    rows = Rows(rng, tables)
    for step in (1, 2):
        update = random_update(rng, rows, hyper(step, **EVERYTHING), most=1, aligned=dims[0] == 4)
        check_update(kernels, rows, update)


def test_one_call_mixes_rules_types_and_empty_segments(kernels):
    rng = np.random.default_rng(11)
    tables = [Table(4 + 3 * rule, RowType(rule % 3), rule) for rule in Rule]
    tables = [Table(8, rows=0), *tables, Table(7, RowType.FP16, Rule.ADAGRAD), Table(4, rows=0)]
    rows = Rows(rng, tables)
    hypers = [hyper(**EVERYTHING | {"lr": 0.01 * (t + 1)}) for t in range(len(tables))]
    check_update(kernels, rows, random_update(rng, rows, hypers, weighted=True, skip=0.3))


def test_segments_longer_than_a_tile(kernels):
    rng = np.random.default_rng(12)
    rule = Rule.ROWWISE_ADAGRAD
    tables = [Table(128, rule=rule, rows=70), Table(100, rule=rule, rows=131), Table(1, rows=1100)]
    rows = Rows(rng, tables)
    check_update(kernels, rows, random_update(rng, rows, hyper(), most=6, aligned=True, skip=0.1))


def test_aligned_widths_take_gradients_from_anywhere(kernels):
    rng = np.random.default_rng(13)
    rows = Rows(rng, [Table(16, rule=Rule.ADAGRAD), Table(64, RowType.BF16)])
    check_update(kernels, rows, random_update(rng, rows, hyper(), aligned=False))


def test_duplicates_are_summed_in_order(kernels):
    rng = np.random.default_rng(14)
    rows = Rows(rng, [Table(20, rows=1)])
    rows.set_weights(0, 0.0)
    parts = (rng.normal(size=(39, 20)) * 10.0 ** rng.integers(-3, 4, (39, 20))).astype(np.float32)
    order = rng.permutation(39)
    update = given_update(rows, hyper(lr=1), [0])
    gradients = update.gradients._replace(
        starts=frozen([0, 39], np.int64),
        sources=frozen(20 * order, np.int64),
        values=frozen(parts.ravel(), np.float32),
    )
    after = update._replace(gradients=gradients).run(kernels, rows)
    assert_same_bits(rows.weights(0, after)[0], -np.cumsum(parts[order], axis=0)[-1])


def test_a_row_without_contributions_still_decays(kernels):
    rng = np.random.default_rng(15)
    rows = Rows(rng, [Table(6, rule=Rule.ADAM, rows=2)])
    before = rows.weights(0)
    update = given_update(rows, hyper(decay=0.5), [1])
    gradients = update.gradients._replace(starts=frozen([1, 1, 2], np.int64))
    check_update(kernels, rows, update._replace(gradients=gradients))
    np.testing.assert_allclose(rows.weights(0)[0], 0.95 * before[0], rtol=1e-6)


@RULES
def test_zero_weights_and_zero_gradients(kernels, rule):
    rng = np.random.default_rng(16)
    rows = Rows(rng, [Table(5, row_type, rule, 4) for row_type in (RowType.FP32, RowType.FP16)] * 2)
    for t in range(4):
        rows.set_weights(t, rows.weights(t) * [[0], [0], [1], [1]])
    gradient = rng.normal(size=(4, 5)) * [[0], [1], [0], [1]]
    # With no decay and no beta, LAMB's, LARS's and FTRL's divisors are all zero.
    hypers = [hyper(beta1=0, eta=0.01)] * 2 + [hyper(**EVERYTHING)] * 2
    check_update(kernels, rows, given_update(rows, hypers, [gradient] * 4))
    assert not any(rows.weights(t)[0].any() for t in range(4))


@RULES
def test_a_zero_learning_rate_leaves_the_weights(kernels, rule):
    rng = np.random.default_rng(17)
    rows = Rows(rng, [Table(5, row_type, rule) for row_type in RowType])
    before = rows.memory
    settings = hyper(**EVERYTHING | {"lr": 0, "max_norm": 0})
    check_update(kernels, rows, random_update(rng, rows, settings, most=1))
    for t in range(3):
        assert_same_bits(rows.weights(t), rows.weights(t, before))
    if rule == Rule.FTRL:
        assert_same_bits(rows.memory, before)


def test_padding_stays_zero_when_eps_is_zero(kernels):
    rng = np.random.default_rng(18)
    rules = [Rule.ADAGRAD, Rule.ADAM, Rule.LAMB]
    rows = Rows(rng, [Table(5, RowType(n), rule) for n, rule in enumerate(rules)])
    check_update(kernels, rows, random_update(rng, rows, hyper(eps=0), most=1))


def test_skipping_every_row_or_having_none_changes_nothing(kernels):
    rng = np.random.default_rng(19)
    rows = Rows(rng, [Table(5, rule=Rule.ADAM), Table(16, RowType.FP16)])
    update = random_update(rng, rows, hyper(decay=0.5), skip=1.0)
    assert (update.addresses == SKIP).all()
    assert_same_bits(update.run(kernels, rows), rows.memory)
    nothing = update._replace(segments=update.segments[:0], hyper=update.hyper[:0])
    assert_same_bits(nothing.run(kernels, rows), rows.memory)


def test_the_same_call_gives_the_same_bits(kernels):
    rng = np.random.default_rng(20)
    rows = Rows(rng, [Table(300, rule=Rule.LAMB, rows=20), Table(64, RowType.BF16, Rule.LARS)])
    update = random_update(rng, rows, hyper(**EVERYTHING), most=5, weighted=True)
    assert_same_bits(update.run(kernels, rows), update.run(kernels, rows))


@pytest.mark.parametrize(
    ("rule", "settings", "weights", "total"),
    [
        (Rule.SGD, {}, [0.8, 2.2, 2.6, 4], None),
        (Rule.ADAGRAD, {}, [0.9, 2.1, 2.9, 4], [4, 4, 16, 0]),
        (Rule.ROWWISE_ADAGRAD, {}, [0.91835, 2.08165, 2.83670, 4], [6]),
        (Rule.ROWWISE_ADAGRAD, {"l2": 0.5}, [0.92239, 2.03105, 2.82925, 3.93791], [10.375]),
        (Rule.ROWWISE_ADAGRAD, {"decay": 0.5}, [0.86835, 1.98165, 2.68670, 3.8], [6]),
    ],
)
def test_figures_observed_from_fbgemm(kernels, rule, settings, weights, total):
    rows = Rows(np.random.default_rng(21), [Table(4, rule=rule, rows=1)])
    rows.set_weights(0, [1.0, 2, 3, 4])
    update = given_update(rows, hyper(lr=0.1, **settings), [[2, -2, 4, 0]])
    for after in (update.run(kernels, rows), update.run(REFERENCE, rows)):
        np.testing.assert_allclose(rows.weights(0, after)[0], weights, atol=1e-5, rtol=0)
        if total is not None:
            np.testing.assert_allclose(rows.state(0, after)["sum"][0], total, rtol=1e-6)
