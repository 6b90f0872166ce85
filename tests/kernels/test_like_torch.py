"""The rules against torch's own optimizers, from the wire's hyper-parameters onwards."""

import numpy as np
import pytest
import torch
from torch import optim

from rowbank_kernels.layout import Rule
from rowbank_proto.arrays import HYPER_NAMES, WIRE_HYPER
from rowbank_server.state.hyper import kernel_hyper
from tests.kernels.cases import TOLERANCE, Rows, Table, given_update

ADAM, ADAM_WIRE = {"betas": (0.8, 0.5), "eps": 1e-3}, {"beta1": 0.8, "beta2": 0.5, "eps": 1e-3}
RMS, RMS_WIRE = {"alpha": 0.7, "eps": 1e-3}, {"alpha": 0.7, "eps": 1e-3}
DECAY = {"lr_decay": 0.3, "initial_accumulator_value": 0.6, "eps": 1e-3}
DECAY_WIRE = {"lr_decay": 0.3, "initial_sum": 0.6, "eps": 1e-3}

# A rule and its hyper-parameters, then the optimizer of torch that they stand for.
CASES = [
    (Rule.SGD, {}, optim.SGD, {}),
    (
        Rule.MOMENTUM,
        {"momentum": 0.8, "dampening": 0.3},
        optim.SGD,
        {"momentum": 0.8, "dampening": 0.3},
    ),
    (
        Rule.MOMENTUM,
        {"momentum": 1.0, "dampening": 1.0},
        optim.SGD,
        {"momentum": 1.0, "dampening": 1.0},
    ),
    (
        Rule.MOMENTUM,
        {"momentum": 0.8, "nesterov": 1},
        optim.SGD,
        {"momentum": 0.8, "nesterov": True},
    ),
    (Rule.MOMENTUM, {"dampening": 0.3}, optim.SGD, {"dampening": 0.3}),
    (Rule.ADAGRAD, DECAY_WIRE, optim.Adagrad, DECAY),
    (Rule.ROWWISE_ADAGRAD, DECAY_WIRE, optim.Adagrad, DECAY),
    (Rule.ADAM, ADAM_WIRE, optim.Adam, ADAM),
    (Rule.AMSGRAD, ADAM_WIRE, optim.Adam, ADAM | {"amsgrad": True}),
    (Rule.AMSGRAD, ADAM_WIRE | {"l2": 0, "decay": 0.2}, optim.AdamW, ADAM | {"amsgrad": True}),
    (Rule.RMSPROP, RMS_WIRE, optim.RMSprop, RMS),
    (Rule.RMSPROP_MOMENTUM, RMS_WIRE | {"momentum": 0.8}, optim.RMSprop, RMS | {"momentum": 0.8}),
    (Rule.RMSPROP_CENTERED, RMS_WIRE, optim.RMSprop, RMS | {"centered": True}),
    (
        Rule.RMSPROP_CENTERED,
        RMS_WIRE | {"momentum": 0.8},
        optim.RMSprop,
        RMS | {"centered": True, "momentum": 0.8},
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_weights_and_state_are_those_of_torch(kernels, case):
    rule, wire, kind, settings = case
    rng = np.random.default_rng(rule)
    # With one column, a statistic for each row is one for each element.
    table = Table(1 if rule == Rule.ROWWISE_ADAGRAD else 19, rule=rule, rows=3)
    rows = Rows(rng, [table])
    twin = torch.tensor(rows.weights(0), requires_grad=True)
    optimizer = kind([twin], lr=0.1, weight_decay=0.2, **settings)
    wire = {"rule": rule, "lr": 0.1, "l2": 0.2} | wire
    given = np.array([tuple(wire.get(name, 0) for name in HYPER_NAMES)], WIRE_HYPER)
    for step in range(1, 5):
        twin.grad = torch.tensor(rng.normal(size=twin.shape) / step, dtype=torch.float32)
        hyper = kernel_hyper(given, np.array([step])).tolist()
        rows.memory = given_update(rows, hyper, [twin.grad.numpy()]).run(kernels, rows)
        optimizer.step()
    np.testing.assert_allclose(rows.weights(0), twin.detach(), **TOLERANCE)
    for name, state in rows.state(0).items():
        expected = optimizer.state[twin].get(name, torch.zeros_like(twin))
        np.testing.assert_allclose(state, expected, err_msg=name, **TOLERANCE)
