"""Random collections and batches, and chosen corners, against plain torch."""

import random

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank_proto.routing import BUCKETS, buckets_of
from tests.models.plain import (
    SHARDINGS,
    Plain,
    batch_of,
    close,
    compare_and_backward,
    name_of,
    random_bags,
)

LONGEST = 9
WEIGHTS = ["none", "given", "learned", "positions"]
BATCHES = ["even", "inverse", "uneven"]


def random_tables(rng, first_sharding):
    tables = []
    for index in range(rng.randint(1, 4)):
        sharding = rng.choice([*SHARDINGS, None]) if index else first_sharding
        optimizers = [rb.optim.SGD(0.1), rb.optim.Adagrad(0.01, eps=0.1)]
        if not hasattr(sharding, "slices"):
            optimizers.append(rb.optim.RowWiseAdagrad(0.01, eps=0.1))
        table = rb.Table(
            f"t{index}",
            rng.choice([1, 2, 3, 8, 13, 33]),
            rng.sample("abcde", rng.randint(1, 2)),
            rng.choice([2, 17, 300]),
            pooling=rng.choice(["sum", "mean"]),
            sharding=sharding,
            optimizer=rng.choice(optimizers),
            frozen=index > 0 and rng.random() < 0.2,
        )
        tables.append(table)
    return tables


def random_batch(rng, tables, form, samples):
    """Every key is there, in a random order, whether or not a table reads it."""
    bags, inverse = {}, {}
    for key in rng.sample("abcde", 5):
        rows = min((t.num_embeddings for t in tables if key in t.feature_names), default=10**9)
        count = {"even": samples, "inverse": rng.randint(samples > 0, samples)}.get(form)
        count = rng.randint(0, samples) if count is None else count
        bags[key] = random_bags(rng, count, rows, rng.choice([1, LONGEST]))
        inverse[key] = [rng.randrange(count) for _ in range(samples * (form == "inverse"))]
    return bags, dict(sorted(inverse.items())) if form == "inverse" else None


@pytest.mark.parametrize("seed", range(72))
def test_random_collections_match_plain_torch(seed, connect, roomy, cramped):
    rng = random.Random(seed)
    # The seeds go through every sharding with every kind of weight and of batch.
    sharding, weighing, form = SHARDINGS[seed % 6], WEIGHTS[seed // 6 % 4], BATCHES[seed // 24]
    cluster = connect(rng.choice([roomy, cramped])[: rng.choice([1, 2, 3, 4, 4])])
    tables, fused = random_tables(rng, sharding), rng.random() < 0.7
    model = rb.EmbeddingBagCollection(cluster, tables, fused=fused)
    plain, optimizer = Plain(cluster, tables), rb.optim.SparseOptimizer(model)
    positioned, positions = tables[0].feature_names[0], torch.rand(LONGEST, requires_grad=True)
    if weighing == "positions":
        model = rb.PositionWeighted(model, {positioned: LONGEST})
        model.position_weights[positioned].data.copy_(positions)
    for samples in (12, 0, 1, 12):
        bags, inverse = random_batch(rng, tables, form, samples)
        ours = theirs = None
        if weighing == "positions":
            pieces = [
                positions[: len(bag)] if key == positioned else torch.ones(len(bag))
                for key, own in bags.items()
                for bag in own
            ]
            theirs = torch.cat([positions[:0], *pieces])
        elif weighing != "none":
            ours = torch.randn(sum(len(bag) for own in bags.values() for bag in own))
            theirs = ours.clone().requires_grad_()
            ours.requires_grad_(weighing == "learned")
        dtype = rng.choice([torch.int32, torch.int64])
        out = model(batch_of(bags, ours, inverse, form != "even", dtype))
        compare_and_backward(out.to_dict(), plain.pool(bags, theirs, inverse))
        optimizer.step()
        plain.step()
        if weighing == "learned":
            close(ours.grad, torch.zeros_like(ours) if theirs.grad is None else theirs.grad)
    plain.check()
    if weighing == "positions":
        close(model.position_weights[positioned].grad, positions.grad)


@pytest.mark.parametrize("sharding", SHARDINGS, ids=name_of)
def test_corners_on_every_sharding(sharding, connect, cramped):
    cluster, sgd = connect(cramped), rb.optim.SGD(0.1)
    tables = [
        rb.Table("two", 4, num_embeddings=2, sharding=rb.sharding.RowWise(), optimizer=sgd),
        rb.Table("mean", 8, num_embeddings=800, pooling="mean", sharding=sharding, optimizer=sgd),
        rb.Table("sum", 5, num_embeddings=50, sharding=rb.sharding.TableWise(3), optimizer=sgd),
    ]
    model, plain = rb.EmbeddingBagCollection(cluster, tables), Plain(cluster, tables)
    everything = list(range(800))
    assert len(set(buckets_of(np.array(everything)) * 4 // BUCKETS)) == 4
    for bags in (
        {"two": [[0, 1, 1], []], "mean": [everything, []], "sum": [[], [3, 4]]},
        {"two": [[]], "mean": [[7]], "sum": [[]]},  # Most shards get no ids.
        {"two": [[], []], "mean": [[], []], "sum": [[], []]},
        {"two": [], "mean": [], "sum": []},
        {"two": [[1]], "mean": [everything], "sum": [[3, 3]]},
    ):
        for weights in (None, torch.rand(len(batch_of(bags).values()))):
            compare_and_backward(
                model(batch_of(bags, weights)).to_dict(), plain.pool(bags, weights)
            )
            plain.step()
    plain.check()
    assert cluster.stats()["tables"]["mean"]["cold_rows"] > 0


def test_the_narrowest_and_widest_rows_together(connect, roomy):
    cluster, rng = connect(roomy), random.Random(0)
    tables = [
        rb.Table(f"t{dim}", dim, ["a"], 9, sharding=rb.sharding.Grid(), optimizer=rb.optim.SGD(0.1))
        for dim in (1, 4096, 4095)
    ]
    model, plain = rb.EmbeddingBagCollection(cluster, tables), Plain(cluster, tables)
    bags, inverse = {"a": random_bags(rng, 3, 9)}, {"a": [2, 0, 0, 1, 2]}
    out = model(batch_of(bags, inverse=inverse))
    assert out.values().shape == (5, 8192)
    compare_and_backward(out.to_dict(), plain.pool(bags, inverse=inverse))
    plain.step()
    plain.check()


@pytest.mark.parametrize("sharding", SHARDINGS, ids=name_of)
def test_sequences_match_indexing(sharding, connect, cramped):
    cluster, rng, sgd = connect(cramped), random.Random(1), rb.optim.SGD(0.1)
    tables = [
        rb.Table("x", 6, ["b", "a"], 300, pooling="mean", sharding=sharding, optimizer=sgd),
        rb.Table("y", 3, ["a"], 300, optimizer=sgd),
    ]
    model = rb.EmbeddingCollection(cluster, tables, need_indices=True)
    plain = Plain(cluster, tables)
    for form, samples in zip(BATCHES * 2, (9, 9, 9, 0, 0, 0)):
        bags, inverse = random_batch(rng, tables, form, samples)
        out = model(batch_of(bags, None, inverse, form != "even", torch.int32))
        expected = {}
        for name, (key, table) in plain.outputs.items():
            own = [bags[key][at] for at in inverse[key]] if inverse else bags[key]
            ids = [i for bag in own for i in bag]
            expected[name] = plain.rows[table.name][ids].float()
            assert out[name].lengths().tolist() == [len(bag) for bag in own]
            assert out[name].weights_or_none().tolist() == ids
            padded = out[name].to_padded_dense(2, -1.0)
            for rows, dense in zip(out[name].to_dense(), padded, strict=True):
                assert (
                    torch.equal(dense[: len(rows)], rows[:2]) and (dense[len(rows) :] == -1).all()
                )
        compare_and_backward({name: part.values() for name, part in out.items()}, expected)
        plain.step()
    plain.check()
