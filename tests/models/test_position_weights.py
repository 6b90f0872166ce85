import pytest
import torch

import rowbank as rb
from tests.models.plain import SHARDINGS, batch_of, close, name_of

KEYS = ["items", "user.city"]


def weighted(cluster, sharding=None, **options):
    table = rb.Table("t", 2, [*KEYS, "other"], 10, sharding=sharding)
    bags = rb.EmbeddingBagCollection(cluster, [table], rb.optim.SGD(1.0), **options)
    cluster.table("t").write(torch.arange(10), torch.arange(10.0)[:, None].expand(10, 2))
    return bags


@pytest.mark.parametrize("sharding", SHARDINGS, ids=name_of)
def test_a_worked_example(sharding, connect, roomy):
    cluster = connect(roomy)
    model = rb.PositionWeighted(weighted(cluster, sharding), dict.fromkeys(KEYS, 3))
    assert [own.tolist() for own in model.position_weights.parameters()] == [[1, 1, 1]] * 2
    model.position_weights["items"].data.copy_(torch.tensor([1, 0.5, 0.25]))
    bags = {"other": [[1] * 5, []], "items": [[2, 8, 4], [6]], "user.city": [[], []]}
    batch = batch_of(bags, torch.full([9], 100.0))
    out = model(batch)
    assert out["items"][:, 0].tolist() == [7, 6] and out["other"][:, 0].tolist() == [5, 0]
    out["items"][:, 0].sum().backward()
    assert [own.grad.tolist() for own in model.position_weights.parameters()] == [
        [8, 8, 4],
        [0, 0, 0],
    ]
    assert cluster.table("t").read([2, 8, 4, 6])[:, 0].tolist() == [1, 7.5, 3.75, 5]
    assert (batch.weights_or_none() == 100).all()


def test_it_prefetches_and_its_state_loads(connect, roomy, namespace, plain_lookups):
    results = []
    for ahead in (False, True):
        cluster = connect(roomy[:2], namespace=f"{namespace}{ahead}")
        model = rb.PositionWeighted(weighted(cluster), dict.fromkeys(KEYS, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batches = [batch_of({key: [[i, 9], [3]] for key in [*KEYS, "other"]}) for i in range(5)]
        plain_lookups.clear()
        for batch in rb.prefetch(batches, model) if ahead else batches:
            model(batch).values().sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert bool(plain_lookups) != ahead
        results.append([cluster.table("t").read(torch.arange(10)), rb.dense_state_dict(model)])
    close(*results, 0)
    model.reset_parameters()
    assert (model.position_weights["user.city"] == 1).all()
    rb.load_dense_state_dict(model, results[0][1])
    assert (model.position_weights["user.city"] != 1).any()


def test_bad_input(cluster):
    bags = weighted(cluster)
    for arguments, message in (
        ((torch.nn.Linear(1, 1), {"items": 3}), "not Linear"),
        ((weighted(cluster, is_weighted=False), {"items": 3}), "is_weighted=False"),
        ((bags, {"itmes": 3}), "some of.*'items'"),
        ((bags, 3), "some of.*'items'"),
        ((bags, {"items": 0}), "'items' must be at least 1"),
    ):
        with pytest.raises(rb.InvalidInput, match=message):
            rb.PositionWeighted(*arguments)
    with pytest.raises(rb.InvalidInput, match="'items' has a bag of 3 ids, but only 2"):
        rb.PositionWeighted(bags, {"items": 2})(batch_of({"items": [[1, 2, 3]]}), ["items"])
