import random

import pytest
import torch

import rowbank as rb
from tests.models.plain import batch_of, close, rows_of

OPTIMIZERS = [
    name for name in rb.optim.__all__ if name not in ("SparseOptimizer", "clip_grad_norm_")
]


def repeated(rng, distinct, repeats, length, rows):
    """A variable batch, and the plain one that it stands for."""
    bags = {key: [rng.sample(range(rows), length) for _ in range(distinct)] for key in "ab"}
    samples = list(range(distinct)) * repeats
    inverse = {key: rng.sample(samples, len(samples)) for key in bags}
    expanded = {key: [bags[key][at] for at in inverse[key]] for key in bags}
    return batch_of(bags, inverse=inverse), batch_of(expanded), batch_of(bags)


def test_it_costs_no_extra_call_and_sends_only_distinct_bags(cluster):
    tables = [rb.Table("a", 64), rb.Table("b", 32, pooling="mean", dtype=torch.float16)]
    model = rb.EmbeddingBagCollection(cluster, tables)

    def cost(batch):
        counts = [cluster.stats()["client"] for _ in range(2)]
        model(batch).values().sum().backward()
        counts.append(cluster.stats()["client"])
        # Less what asking for the figures costs.
        spent = {
            name: counts[2][name] - 2 * counts[1][name] + counts[0][name] for name in counts[0]
        }
        return spent["calls"], spent["bytes_sent"] + spent["bytes_received"]

    variable, expanded, distinct = map(cost, repeated(random.Random(0), 128, 8, 20, 10**9))
    assert variable[0] == expanded[0] == distinct[0] > 0
    assert variable[1] == pytest.approx(distinct[1], rel=0.01)
    assert variable[1] < expanded[1] / 5


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_trains_as_the_expanded_batch_does(optimizer, connect, cramped, namespace):
    rule, results = getattr(rb.optim, optimizer)(lr=0.01, max_gradient=0.75), []
    for form in (0, 1):
        cluster, rng = connect(cramped[:3], namespace=f"{namespace}{form}"), random.Random(0)
        tables = [
            rb.Table("a", 16, num_embeddings=400, sharding=rb.sharding.RowWise()),
            rb.Table("b", 7, num_embeddings=400, pooling="mean"),
        ]
        model = rb.EmbeddingBagCollection(cluster, tables, rule)
        torch.manual_seed(0)
        for _ in range(3):
            out = model(repeated(rng, 16, 3, 8, 400)[form]).values()
            out.backward(torch.rand_like(out) + 0.25)
        results.append([out.detach(), *(rows_of(cluster, name, 400) for name in "ab")])
        assert cluster.stats()["tables"]["a"]["cold_rows"] > 0
    close(*results)


def test_without_inverse_indices_each_feature_has_its_own_size(cluster):
    model = rb.EmbeddingBagCollection(cluster, [rb.Table(name, 4) for name in "abc"])
    out = model(batch_of({"a": [[1], [2], [3]], "b": [], "c": [[4, 5]]}, variable=True))
    assert [out[key].shape for key in "abc"] == [(3, 4), (0, 4), (1, 4)]
    with pytest.raises(rb.InvalidInput, match="different batch sizes"):
        out.values()


@pytest.mark.parametrize("kind", [rb.EmbeddingBagCollection, rb.EmbeddingCollection])
@pytest.mark.parametrize(
    ("inverse", "message"),
    [
        ({"a": [0, 2], "b": [0, 0]}, "'a' has 2 bags"),
        ({"a": [0, 1], "b": [0, -1]}, "'b' has 1 bags"),
        ({"a": [0, 1]}, "inverse_indices has no feature 'b'"),
    ],
)
def test_bad_inverse_indices_are_refused(kind, inverse, message, cluster):
    model = kind(cluster, [rb.Table(name, 4) for name in "ab"])
    with pytest.raises(rb.InvalidInput, match=message):
        model(batch_of({"a": [[1], [2]], "b": [[3]]}, inverse=inverse))


def test_one_tower_runs_alone(cluster):
    model = rb.EmbeddingBagCollection(cluster, [rb.Table("t", 4, ["a", "b"]), rb.Table("c", 4)])
    batch = batch_of({"b": [[1], [2, 3]]}, inverse={"b": [1, 1, 0]})
    out = model(batch, features=["b"])
    rows = cluster.table("t").read([1, 2, 3])
    assert out.keys() == ["b"]
    close(out.values(), torch.stack([rows[1:].sum(0), rows[1:].sum(0), rows[0]]))
    out.values().sum().backward()
    assert (cluster.table("t").step, cluster.table("c").step) == (1, 0)
    for wrong in (["z"], [], "b", 3):
        with pytest.raises(rb.InvalidInput, match="features must be"):
            model(batch, features=wrong)
