import random

import pytest
import torch

import rowbank as rb
from tests.models.plain import SHARDINGS, batch_of, close, random_bags, rows_of

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_spilled_half_rows_survive_zero_gradients(dtype, connect, cramped):
    cluster, rng = connect(cramped), random.Random(0)
    table = rb.Table("a", 32, num_embeddings=1500, dtype=dtype, sharding=rb.sharding.RowWise())
    model = rb.EmbeddingBagCollection(cluster, [table], rb.optim.RowWiseAdagrad(0.1, eps=1e-8))
    first = rows_of(cluster, "a", 1500)

    def train(scale):
        inverse = {"a": [rng.randrange(200) for _ in range(600)]}
        out = model(batch_of({"a": random_bags(rng, 200, 1500, 12)}, inverse=inverse)).values()
        assert out.dtype == torch.float32 and out.isfinite().all()
        (out * scale).sum().backward()
        return rows_of(cluster, "a", 1500)

    for _ in range(3):
        assert torch.equal(train(0.0), first)
    assert cluster.stats()["tables"]["a"]["cold_rows"] > 500
    # The square of 1e-6 is zero in FP16, so only FP32 state makes this a step of about lr.
    moved = first - train(1e-6)
    close(moved[moved.any(1)].mean(), torch.tensor(0.1), 2e-3)
    assert train(0.0).isfinite().all()


def test_updates_too_small_for_fp16_add_up(connect, roomy):
    cluster = connect(roomy[:1])
    one = rb.init.Constant(1.0)
    rb.Embedding(cluster, "a", 512, dtype=torch.float16, init=one, optimizer=rb.optim.SGD(1e-5))
    model = rb.EmbeddingBagCollection.open(cluster, ["a"])
    batch, gradient = batch_of({"a": [[7]]}), torch.ones(1, 512)
    out = model(batch).values()
    for _ in range(10_000):
        out.backward(gradient, retain_graph=True)
    # A column's deviation is 0.007, so that of their mean is 0.0003.
    assert float(1 - cluster.table("a").read([7]).mean()) == pytest.approx(0.1, abs=0.001)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_is_the_same_on_every_layout(dtype, connect, roomy, cramped, namespace):
    results = []
    for index, sharding in enumerate(SHARDINGS):
        cluster = connect(cramped if index % 2 else roomy[:3], namespace=f"{namespace}{index}")
        options = {"dtype": dtype, "sharding": sharding, "optimizer": rb.optim.SGD(1e-3)}
        model = rb.Embedding(cluster, "a", 13, 300, init=rb.init.Normal(), **options)
        first = rows_of(cluster, "a", 300)
        torch.manual_seed(0)
        for _ in range(4):
            out = model(torch.randperm(300)[:200])
            assert out.dtype == dtype
            out.backward(torch.randn_like(out))
        results.append(rows_of(cluster, "a", 300))
    assert not torch.equal(results[0], first)
    assert all(torch.equal(rows, results[0]) for rows in results)


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [
        (rb.init.Uniform(1, 3), 2, 3**-0.5),
        (rb.init.Normal(-1, 0.5), -1, 0.5),
        (rb.init.Constant(4), 4, 0),
        (None, 0, 3000**-0.5),
    ],
)
def test_initialisers(init, mean, deviation, cluster):
    rows = rb.Embedding(cluster, "a", 32, 1000, init=init)(torch.arange(1000)).detach()
    assert float(rows.mean()) == pytest.approx(mean, abs=deviation / 50)
    assert float(rows.std()) == pytest.approx(deviation, rel=0.02)
