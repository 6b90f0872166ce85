"""Comparing a model whose tables are on the shards with its plain twin."""

import pytest
import torch
from torch import nn

import rowbank as rb
from rowbank.parameters import is_remote

TOLERANCE = 1e-5


def built(build, cluster=None, seed=0, **options):
    """A seeded model, which is offloaded if there is a cluster."""
    torch.manual_seed(seed)
    model = build()
    return rb.offload(model, cluster, **options) if cluster else model


def values(model):
    """A plain copy of every parameter and buffer."""
    with torch.no_grad():
        return {
            key: torch.empty(value.shape, dtype=value.dtype).copy_(value)
            for key, value in model.state_dict().items()
        }


def table_keys(model):
    return [
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)


def assert_spilled(cluster):
    largest = max(cluster.stats()["tables"].values(), key=lambda table: table["rows"])
    assert largest["cold_rows"] > largest["rows"] / 4


def assert_twins(model, plain, start, cluster):
    """The tables are on the shards and in RocksDB, they trained, and everything agrees."""
    found, state = values(model), model.state_dict()
    assert table_keys(model) == table_keys(plain) != []
    for key in table_keys(model):
        assert is_remote(state[key]), key
        assert (found[key] - start[key]).abs().max() > 100 * TOLERANCE, f"{key} did not train"
    assert_close(found, values(plain))
    assert_spilled(cluster)


def train(model, loss_of, optimizer, steps=range(6)):
    """Returns the losses. The seed of each step decides its batch and its dropout."""
    losses = []
    for step in steps:
        torch.manual_seed(100 + step)
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_trains_alike(cluster, build, loss_of, optimizer_of):
    plain, model = built(build), built(build, cluster)
    start = values(plain)
    expected = train(plain, loss_of, optimizer_of(plain.parameters()))
    assert_close(train(model, loss_of, optimizer_of(model.parameters())), expected)
    assert all(table["step"] == len(expected) for table in cluster.stats()["tables"].values())
    assert_twins(model, plain, start, cluster)
    return model, plain


def assert_trains_under_adamw(cluster, build, loss_of):
    def dense():  # torch's AdamW takes no sparse gradient.
        model = build()
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        return model

    assert_trains_alike(cluster, dense, loss_of, adamw)


every_rule_mode = pytest.mark.parametrize("fused", [True, False], ids=["in backward", "stepped"])


def assert_trains_alike_under_a_rule(cluster, build, loss_of, fused):
    """The tables have rowbank's Adagrad, and torch's trains the rest of the model."""
    rule = rb.optim.Adagrad(0.01, eps=1e-3)
    plain, model = built(build), built(build, cluster, optimizer=rule, fused=fused)
    start, dense = values(plain), adagrad(model.parameters())
    if not fused:
        sparse = rb.optim.SparseOptimizer(model)
        dense.register_step_post_hook(lambda *_: sparse.step())
    assert_close(train(model, loss_of, dense), train(plain, loss_of, adagrad(plain.parameters())))
    assert_twins(model, plain, start, cluster)


# Adaptive optimizers get a large eps, since the default turns rounding errors into whole steps.
def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.3)


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.01, eps=1e-3)


def sparse_adam(parameters):
    return torch.optim.SparseAdam(list(parameters), lr=0.01, eps=1e-3)


# These also move the rows that a step did not use.
def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.003, eps=1e-3)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.003, eps=1e-3, weight_decay=0.1)


def rmsprop(parameters):
    return torch.optim.RMSprop(parameters, lr=0.001, eps=1e-3)
