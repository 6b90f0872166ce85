"""`table.topk` against plain torch. Small whole numbers make scores exact, and ties common."""

import threading

import pytest
import torch

import rowbank as rb
from rowbank_proto import limits
from tests.servers import traffic

ROWS, DIM = 700, 8
LAYOUTS = [rb.sharding.TableWise(), rb.sharding.RowWise(), rb.sharding.ColumnWise(2)]


def best(ids, rows, queries, k, metric, exclude=None):
    order = ids.argsort()
    ids, rows, queries = ids[order], rows[order].double(), queries.double()
    if metric == "cosine":
        rows, queries = (torch.nn.functional.normalize(own) for own in (rows, queries))
    scores = -(queries[:, None] - rows).norm(dim=2) if metric == "l2" else queries @ rows.T
    for query, own in enumerate(exclude or ()):
        scores[query, torch.isin(ids, torch.as_tensor(own, dtype=torch.int64))] = -torch.inf
    scores, places = scores.sort(dim=1, descending=True, stable=True)
    return ids[places[:, :k]], scores[:, :k].float() * (-1 if metric == "l2" else 1)


def filled(cluster, ids, rows, **settings):
    rb.Embedding(cluster, "t", rows.shape[1], **settings)
    cluster.table("t").write(ids, rows)
    return cluster.table("t")


@pytest.mark.parametrize("sharding", LAYOUTS, ids=lambda own: type(own).__name__)
@pytest.mark.parametrize("shards", ["roomy", "cramped"])
def test_an_open_table_is_ranked_exactly(request, connect, shards, sharding):
    cluster = connect(request.getfixturevalue(shards)[:3])
    ids, rows = (torch.randperm(ROWS) - 300) * 2**54, torch.randint(-2, 3, (ROWS, DIM)).float()
    table = filled(cluster, ids, rows, sharding=sharding, dtype=torch.float16)
    table.delete(ids[:50])
    ids, rows, queries = ids[50:], rows[50:], torch.randint(-2, 3, (19, DIM)).float()
    assert (cluster.stats()["tables"]["t"]["cold_rows"] > 300) == (shards == "cramped")
    for metric in ("dot", "l2"):
        first = best(ids, rows, queries, 30, metric)
        assert (first[1].diff() == 0).any()
        torch.testing.assert_close(table.topk(queries, 30, metric), first)
        exclude = [own[: 2 * at].flip(0).tolist() for at, own in enumerate(first[0])]
        expected = best(ids, rows, queries, 30, metric, exclude)
        torch.testing.assert_close(table.topk(queries, 30, metric, exclude), expected)


@pytest.mark.parametrize("sharding", LAYOUTS[1:], ids=lambda own: type(own).__name__)
@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_a_bounded_table_is_ranked_with_its_unstored_ids(connect, cramped, metric, sharding):
    cluster, stored = connect(cramped[:2]), torch.randperm(ROWS)[:200]
    settings = {"num_embeddings": ROWS, "init": rb.init.Normal(), "sharding": sharding}
    table = filled(cluster, stored, torch.randn(200, DIM), **settings)
    every, queries = torch.arange(ROWS), torch.randn(5, DIM)
    ids, scores = table.topk(queries, 10, metric)
    torch.testing.assert_close((ids, scores), best(every, table.read(every), queries, 10, metric))
    assert 0 < torch.isin(ids, stored).sum() < ids.numel() and len(table) == 200


def test_expired_and_waiting_ids_are_not_ranked(cluster):
    settings = {"admit_after": 2, "expire_after_steps": 3, "optimizer": rb.optim.SGD(1.0)}
    module = rb.Embedding(cluster, "t", 2, init=rb.init.Constant(1), **settings)
    for ids in ([1, 2], [1, 2], [2], [2], [2], [2, 3]):
        module(torch.tensor(ids)).sum().backward()
    ids, scores = cluster.table("t").topk([1.0, 0.0], 3)
    assert ids.tolist() == [2, -1, -1] and scores[1:].isneginf().all()


def test_only_candidates_cross_the_wire(cluster):
    table = filled(cluster, torch.arange(50_000), torch.randn(50_000, 32))
    assert traffic(cluster, lambda: table.topk(torch.randn(4, 32), 10)) < 64_000  # Of 6.4 MB.


def test_each_shard_ranks_one_step_while_training_goes_on(connect, roomy):
    cluster, ids = connect(roomy[:2]), torch.arange(3000)
    settings = {"optimizer": rb.optim.SGD(1.0), "sharding": rb.sharding.RowWise()}
    module = rb.Embedding(cluster, "t", 4, 3000, init=rb.init.Constant(0), **settings)
    table, done, seen = connect(roomy[:2], read_only=True).table("t"), threading.Event(), set()

    def train():
        while not done.is_set():
            (-module(ids).sum()).backward()

    (trainer := threading.Thread(target=train)).start()
    try:
        while len(seen) < 10:
            scores = table.topk(torch.ones(4), 3000)[1]
            assert (scores[0] - scores[-1]).item() in (
                0,
                4,
            )  # As in a lookup, a commit may be landing.
            assert min(scores.unique(return_counts=True)[1]) > 1000
            seen.add(scores[0].item())
    finally:
        done.set()
        trainer.join()


def test_more_queries_than_a_message_takes(cluster):
    ids, rows = torch.arange(40), torch.randn(40, 2)
    queries = torch.randn(2, limits.MAX_QUERIES // 2 + 3, 2)
    found, table = best(ids, rows, queries.view(-1, 2), 1, "dot")[0], filled(cluster, ids, rows)
    assert torch.equal(table.topk(queries, 1)[0], found.view(2, -1, 1))
    assert table.topk(torch.empty(0, 2), 3)[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 3), 1), "must be 2 wide"),
        ((torch.ones(2, 2), 0), "k must be at least 1"),
        ((torch.ones(2, 2), 1, "ip"), "metric must be"),
        (([[1, 1], [1, torch.nan]], 1), "query 1 has a NaN"),
        ((torch.ones(2, 2), 1, "dot", [[1]]), "a list of ids for each query"),
        ((torch.ones(2, 2), 1, "dot", [[1], [0.5]]), "excluded ids must be"),
    ],
)
def test_bad_input(cluster, arguments, message):
    with pytest.raises(rb.InvalidInput, match=message):
        filled(cluster, [1], torch.ones(1, 2)).topk(*arguments)
