"""Random optimizers, settings, schedules and rare ids, against torch in FP64.

The rows wait in RocksDB, and meet a kill, a checkpoint and a reshard on the way.
"""

import math
import random

import pytest
import torch
from torch import nn, optim

import rowbank as rb
from tests.servers import addresses

ROWS, DIM, TABLES = 200, 8, 4
KINDS = [optim.AdamW, optim.SGD, optim.Adam, optim.RMSprop, optim.Adagrad]


def random_settings(rng, kind, steps):
    """The constructor's arguments, and those that then swing between two values."""
    lr = rng.choice([1e-3, 1e-2]) * (1 if kind is optim.Adagrad else min(1, 1000 / steps))
    settings = {
        "lr": lr,
        "weight_decay": rng.choice([0, 0, 0.01, 0.1]),
        "maximize": rng.random() < 0.2,
    }
    ranges = {"lr": (0, lr), "weight_decay": (0, settings["weight_decay"])}
    if kind is not optim.SGD:
        settings["eps"], ranges["eps"] = rng.choice([1e-8, 1e-6, 1e-3]), (1e-6, 1e-3)
    if kind is not optim.AdamW and kind is not optim.SGD and settings["weight_decay"]:
        settings["eps"] = 1e-3  # Or rounding would decide where weights near zero go.
    if kind is optim.SGD:
        settings["momentum"], ranges["momentum"] = rng.choice([0.5, 0.9, 0.99]), (0, 0.95)
        settings |= rng.choice([{"nesterov": True}, {"dampening": 0.3}, {}])
    elif kind is optim.RMSprop:
        settings |= {"momentum": rng.choice([0, 0.9]), "centered": rng.random() < 0.5}
        ranges |= {"alpha": (0.9, 0.999), "momentum": (0, settings["momentum"])}
    elif kind is optim.Adagrad:
        settings["lr_decay"] = rng.choice([0, 0.01])
    else:
        choices = [(0.9, 0.999), (0.9, 0.95), (0.5, 0.9), (0.98, 0.99), (0.9, 0.7)]
        settings |= {"betas": rng.choice(choices), "amsgrad": rng.random() < 0.3}
        ranges["betas"] = ((0.85, 0.999), (0.95, 0.97))
    swinging = {
        name: (ends, rng.uniform(3, 300)) for name, ends in ranges.items() if rng.random() < 0.4
    }
    return settings, swinging


def swing(ends, period, step):
    share = min(max(0.5 + 0.6 * math.sin(step / period), 0), 1)  # It rests at each end.
    low, high = (torch.tensor(end, dtype=torch.float64) for end in ends)
    value = low.lerp(high, share).tolist()
    return tuple(value) if isinstance(value, list) else value


def run(seed, steps, shards, connect, folder):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    drawn = [random_settings(rng, kind, steps) for _ in range(TABLES)]
    initial = torch.randn(TABLES, ROWS, DIM, generator=torch.Generator().manual_seed(seed)) / 4
    models = [
        nn.ModuleList(
            nn.Embedding.from_pretrained(own.to(dtype, copy=True), False) for own in initial
        )
        for dtype in (torch.float32, torch.float32, torch.float64)
    ]
    cluster = connect(addresses(shards[:2]))
    rb.offload(models[0], cluster, overrides={"[01]": {"sharding": rb.sharding.RowWise()}})
    optimizers = [
        kind([{"params": [table.weight], **own[0]} for table, own in zip(model, drawn)])
        for model in models
    ]
    events = dict(zip(rng.sample(range(10, steps), 3), ("kill", "checkpoint", "reshard")))
    sizes = torch.logspace(0, -7, DIM)  # Some gradients are as small as eps.
    for step in range(steps):
        generator = torch.Generator().manual_seed(seed << 20 | step)
        # Half of the ids come only in the first and the last steps, and some never.
        most = ROWS - 20 if min(step, steps - step) < 10 else ROWS // 2
        ids = (
            torch.rand(TABLES, 3 if most < ROWS - 20 else 30, generator=generator) ** 3 * most
        ).long()
        gradients = torch.randn(*ids.shape, DIM, generator=generator) * sizes
        used = [at for at in range(TABLES) if at < 2 or rng.random() < 0.9]
        for model, optimizer in zip(models, optimizers):
            for group, (_, swinging) in zip(optimizer.param_groups, drawn):
                group.update({name: swing(*own, step) for name, own in swinging.items()})
            sum((model[at](ids[at]) * gradients[at]).sum() for at in used).backward()
            optimizer.step(), optimizer.zero_grad()
        if step in events:
            before = [table.weight.detach().clone() for table in models[0]]
            if events[step] == "kill":
                shards[0].kill(), shards[0].start()
            elif events[step] == "checkpoint":
                cluster.save(folder / "saved"), cluster.load(folder / "saved")
            else:
                cluster.reshard(addresses(shards[1:]))
            assert all(table.weight.equal(rows) for table, rows in zip(models[0], before))
    assert all(table["cold_rows"] > ROWS / 4 for table in cluster.stats()["tables"].values())
    for at, (ours, single, double) in enumerate(zip(*models)):
        error, theirs = (
            (own.weight.detach() - double.weight).abs().max().item() for own in (ours, single)
        )
        print(f"{kind.__name__}: off by {error:.1e}, and FP32 torch by {theirs:.1e}")
        assert error <= max(1e-6, 4 * theirs), drawn[at]
        assert (double.weight - initial[at]).abs().max() > 1e-3


@pytest.mark.programs
@pytest.mark.parametrize("seed", range(5))
def test_a_short_run(seed, forked_shards, connect, tmp_path):
    run(seed, 400, forked_shards(3), connect, tmp_path)


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", [pytest.param(10, marks=pytest.mark.sample), *range(11, 20)])
def test_rows_that_are_idle_for_five_thousand_steps(seed, forked_shards, connect, tmp_path):
    run(seed, 5020, forked_shards(3), connect, tmp_path)
