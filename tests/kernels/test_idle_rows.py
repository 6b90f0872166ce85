"""Idle rows that are caught up in one go, against FP64 torch stepping them without a gradient."""

import numpy as np
import pytest
import torch
from torch import optim

from rowbank_kernels.idle import effects
from rowbank_kernels.idle.history import SettingsHistory
from rowbank_kernels.idle.settings import IDLE_SETTINGS, IdleRows, idle_rows_under
from rowbank_kernels.interface import KERNEL_SEGMENT, KERNEL_SPAN, SKIP, Spans, Store
from rowbank_kernels.layout import STATE, Rule, record_words, state_columns, weight_words
from rowbank_kernels.reference import ReferenceKernels

STEPS, DIM, NO_NOISE = 900, 21, np.empty(0, np.uint32)
LAST_STEPS = np.array([1, 2, 5, 60, 127, 128, 129, 300, 560, 640, 700, 850, 897, 898, 899, 900])


def adam(beta1, beta2, eps=1e-8, decay=0.1):
    return lambda wave: {"beta1": beta1, "beta2": beta2, "eps": eps, "decay": decay}


# Each has a rule, and its settings as a function of a number that swings between 0 and 1.
CASES = {
    "decay": (Rule.SGD, lambda wave: {"l2": 0.1 * wave}),
    "momentum": (Rule.MOMENTUM, lambda wave: {"momentum": 0.9, "dampening": wave, "l2": 0.05}),
    "nesterov": (Rule.MOMENTUM, lambda wave: {"momentum": 0.99 * wave, "nesterov": 1, "l2": 0.1}),
    "paused momentum": (Rule.MOMENTUM, lambda wave: {"momentum": 0.99 * (wave > 0.5), "l2": 0.1}),
    "adamw": (Rule.ADAM, adam(0.9, 0.999)),
    "short memory": (Rule.ADAM, adam(0.9, 0.95, 1e-3)),
    "equal betas": (Rule.ADAM, adam(0.9, 0.9, 1e-4)),
    "long momentum": (Rule.ADAM, adam(0.99, 0.999, 1e-5)),
    "no momentum": (Rule.ADAM, adam(0.0, 0.0)),
    "betas that swing": (Rule.ADAM, lambda w: adam(0.95 * w, 0.999 - 0.04 * w, 1e-4)(w)),
    "eps that swings": (Rule.ADAM, lambda w: adam(0.9, 0.99, 10 ** (-8 + 6 * w))(w)),
    "eps that jumps": (Rule.ADAM, lambda w: adam(0.9, 0.99, 1e-3 if w > 0.5 else 1e-37)(w)),
    "decay to nothing": (
        Rule.ADAM,
        lambda w: {**adam(0.9, 0.999)(w), "lr": 1 / 64, "decay": 64 * (w > 0.9999)},
    ),
    "amsgrad": (Rule.AMSGRAD, adam(0.95, 0.8, 1e-4)),
    "rmsprop": (Rule.RMSPROP, lambda wave: {"alpha": 0.999 - 0.01 * wave}),
    "rmsprop momentum": (Rule.RMSPROP_MOMENTUM, lambda wave: {"alpha": 0.99, "momentum": 0.9}),
    "centered": (Rule.RMSPROP_CENTERED, lambda wave: {"alpha": 0.99, "momentum": 0.9 * wave}),
}


def settings_at(case, step):
    given = {"moves_idle_rows": 1, "lr": 0.02 * min(step / 50, 1) * (1 - step / 2000), "eps": 1e-8}
    return dict.fromkeys(IDLE_SETTINGS, 0.0) | given | CASES[case][1]((1 + np.cos(step / 7)) / 2)


def history_of(case, steps=STEPS, reading=False):
    history = SettingsHistory(CASES[case][0])
    for step in range(1, steps + 1):
        assert idle_rows_under(history.rule, settings_at(case, step)) is IdleRows.CATCH_UP
        history = history.after(step, list(settings_at(case, step).values()))
        if reading:
            history.present()
    return history


def records_for(rule, row_type=0):
    """Each column has had gradients of another size, from 1 down to 1e-10."""
    rng, sizes = np.random.default_rng(0), np.logspace(0, -10, DIM)
    records = np.zeros((len(LAST_STEPS), record_words(DIM, row_type, rule)), np.float32)
    weights = torch.from_numpy(records).view([torch.float32, torch.half, torch.bfloat16][row_type])
    weights[:, :DIM] = torch.from_numpy(rng.uniform(-1, 1, (len(records), DIM)))
    for name, columns in state_columns(DIM, row_type, rule).items():
        values = (rng.uniform(0.5, 1, (len(records), DIM)) * sizes)[
            :, : columns.stop - columns.start
        ]
        records[:, columns] = (
            values**2 if "sq" in name else values * (0.1 if name == "grad_avg" else 1)
        )
    return records


def stepped_by_torch(case, records):
    rule, rows = CASES[case][0], [torch.tensor(row[:DIM], dtype=torch.float64) for row in records]
    kind = optim.SGD if rule in (Rule.SGD, Rule.MOMENTUM) else optim.RMSprop
    optimizer = (optim.AdamW if rule in (Rule.ADAM, Rule.AMSGRAD) else kind)(rows, foreach=True)
    columns = state_columns(DIM, 0, rule)
    for row, record, last in zip(rows, records, LAST_STEPS):
        optimizer.state[row] = {n: torch.tensor(record[own]).double() for n, own in columns.items()}
        optimizer.state[row]["step"] = torch.tensor(float(last), dtype=torch.float64)
    for step in range(1, STEPS + 1):
        own = settings_at(case, step)
        own |= {"betas": (own["beta1"], own["beta2"]), "weight_decay": own["l2"] + own["decay"]}
        own |= {"amsgrad": rule == Rule.AMSGRAD, "centered": rule == Rule.RMSPROP_CENTERED}
        optimizer.param_groups[0].update(own)
        for row, last in zip(rows, LAST_STEPS):
            row.grad = torch.zeros_like(row) if step > last else None
        optimizer.step()
    state = {name: np.stack([optimizer.state[row][name] for row in rows]) for name in columns}
    return np.stack(rows), state


def caught_up(kernels, rule, records, spans, row_type=0, noise=NO_NOISE, apart=False):
    """Every other row is in the scratch buffer, and the last is skipped."""
    count, words = records.shape
    places = np.arange(count) * words
    addresses = np.append(np.where(places % (2 * words), ~places, places)[:-1], SKIP)
    arena, scratch, out = (kernels.upload(records.reshape(-1).copy()) for _ in range(3))
    segments = np.array([(DIM, row_type, rule, 0, count, 0)], KERNEL_SEGMENT)
    target = (out, places) if apart else None
    kernels.catch_up(Store(arena, scratch), addresses, segments, spans, noise, target)
    arena, scratch, out = (
        kernels.download(own).reshape(count, -1) for own in (arena, scratch, out)
    )
    arena[1::2] = scratch[1::2]
    assert not apart or arena.tobytes() == records.tobytes()
    return out if apart else arena


def spans_of(history):
    kinds = np.full(len(LAST_STEPS), effects.WHOLE, np.uint8)
    return history.spans(LAST_STEPS, LAST_STEPS, kinds)


@pytest.mark.parametrize("case", CASES)
def test_rows_are_where_torch_would_have_moved_them(kernels, case):
    rule = CASES[case][0]
    records, spans = records_for(rule), spans_of(history_of(case))
    weights, state = stepped_by_torch(case, records)
    found = caught_up(kernels, rule, records, spans)
    np.testing.assert_allclose(
        found[:, :DIM], weights, rtol=0, atol=2e-7 * max(abs(weights).max(), 1)
    )
    for name, columns in state_columns(DIM, 0, rule).items():
        np.testing.assert_allclose(found[:, columns], state[name], rtol=1e-5, atol=1e-7)
    shown = caught_up(kernels, rule, records, spans, apart=True)
    assert shown[:, :DIM].tobytes() == found[:, :DIM].tobytes()
    assert abs(found - records).max() > 0.1


@pytest.mark.parametrize("case", ["adamw", "eps that swings", "nesterov"])
def test_the_figures_do_not_depend_on_when_they_were_worked_out(case):
    history = history_of(case, reading=True)
    expected, changes = [own.tobytes() for own in spans_of(history)], history.changes.copy()
    assert len(history.present().final) >= 512
    del history
    earlier = history_of(case, 500)
    earlier.present()
    branch = earlier.after(501, [0.0] * len(IDLE_SETTINGS))
    assert branch.present() and branch.moving_steps == 500
    for start, first in ((SettingsHistory(earlier.rule), 0), (earlier, 400), (earlier, 500)):
        again = start.spliced(changes[changes["step"] > first], STEPS)
        assert [own.tobytes() for own in spans_of(again)] == expected
        del again


def test_usual_settings_need_few_nodes_and_little_room():
    history = history_of("adamw")
    assert spans_of(history).rows["nodes"][LAST_STEPS > 100].max() <= 3
    assert history.changes.nbytes <= 16 * (STEPS + len(IDLE_SETTINGS))
    assert history_of("adamw") is history


@pytest.mark.parametrize("row_type", [0, 1, 2])
@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
def test_the_kernels_agree_with_the_reference(kernels, rule, row_type):
    rng, records = np.random.default_rng(rule), records_for(rule, row_type)
    rows = np.zeros(len(records), KERNEL_SPAN)
    for name in ("keep", "shrink", "pull", "leak", "first", "second", "peak"):
        rows[name] = rng.uniform(0, 1, len(rows))
    rows["has_state"], rows["first_node"] = (
        rng.random(len(rows)) < 0.7,
        rng.integers(0, 5, len(rows)),
    )
    rows["nodes"] = (
        rng.integers(0, 4, len(rows)) * rows["has_state"] * (rule in (Rule.ADAM, Rule.AMSGRAD))
    )
    spans = Spans(rows, rng.uniform(0.01, 0.1, 16).astype(np.float32))
    dtype, words = (
        [torch.float32, torch.half, torch.bfloat16][row_type],
        weight_words(DIM, row_type),
    )
    results = []
    for noise in (NO_NOISE, rng.integers(0, 2**32, len(rows), np.uint32)):
        found, expected = (
            torch.from_numpy(caught_up(own, rule, records, spans, row_type, noise))
            for own in (kernels, ReferenceKernels())
        )
        weights = [own[:, :words].view(dtype).float() for own in (found, expected)]
        assert ((weights[0] - weights[1]).abs() > 1e-6).sum() <= 2 * bool(row_type)  # By rounding.
        torch.testing.assert_close(found[:, words:], expected[:, words:])
        results.append(weights[0])
    assert torch.equal(*results) == (row_type == 0)
    if (
        any(STATE[rule])
        and "momentum_buffer" not in STATE[rule].vectors
        and "exp_avg" not in STATE[rule].vectors
    ):
        assert not found[:-1][rows["has_state"][:-1] == 0, words:].any()


@pytest.mark.parametrize(
    "settings",
    [{"l2": 0.1}, {"beta2": 0.8}, {"beta2": 0.85}, {"beta2": 0}, {"lr": 2, "decay": 0.6}],
    ids=str,
)
def test_settings_without_a_formula_step_every_row(settings):
    assert idle_rows_under(Rule.ADAM, settings_at("adamw", 1) | settings) is IdleRows.STEP
