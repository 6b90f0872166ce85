"""A small model, and a way to run one program on it both plain and followed."""

import copy

import torch
from torch import nn

import rowbank as rb

ROWS, DIM = 120, 16


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.users = nn.Embedding(ROWS, DIM, sparse=sparse)
        self.items = nn.EmbeddingBag(ROWS, DIM, mode="mean", sparse=sparse)
        self.head = nn.Linear(DIM, 1)

    def forward(self, ids):
        return self.head(self.users(ids[:, 0]) * self.items(ids[:, 1:])).sub(1).square().mean()


def batch(seed):
    """It leaves most rows idle."""
    return torch.randint(ROWS, (24, 3), generator=torch.Generator().manual_seed(seed))


def train(model, optimizer, steps=range(4)):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).backward()
        optimizer.step()


def follow(model, cluster, **options):
    assert rb.offload(model, cluster, **options) is model
    return model


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_twins(cluster, program, model=None, moves=True):
    """`program(model)` gives the same result, and leaves the same weights, plain and followed."""
    plain = model or Model()
    ours, before = follow(copy.deepcopy(plain), cluster), weights(plain)
    results = []
    for own in (ours, plain):
        torch.manual_seed(1)
        results.append(program(own))
    assert_close(*results)
    assert_close(weights(ours), weights(plain))
    if moves:
        name = cluster.tables()[0]
        assert (weights(plain)[f"{name}.weight"] - before[f"{name}.weight"]).abs().max() > 1e-4
    return ours
