"""rb.prefetch with no `features`, and rb.prefetch_rows."""

import copy
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import rowbank as rb
from tests.core.common import random_batch, total
from tests.follow.twins import Model, batch

PACKINGS = {
    "tensor": (lambda ids: ids, lambda own: own),
    "list": (lambda ids: [ids.flip(0), ids, torch.ones(3)], lambda own: own[1]),
    "dict": (
        lambda ids: {"x": {"ids": ids.int()}, "name": "a"},
        lambda own: own["x"]["ids"].long(),
    ),
    "object": (lambda ids: SimpleNamespace(ids=ids), lambda own: own.ids),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_it_learns_where_a_batch_has_the_ids(elsewhere, cramped, plain_lookups, packing):
    (pack, unpack), start, results = PACKINGS[packing], Model(), []
    for loop in (lambda loader, _: loader, rb.prefetch):
        model = rb.offload(copy.deepcopy(start), elsewhere(cramped[:2]))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for step, own in enumerate(loop([pack(batch(step)) for step in range(8)], model)):
            if step == 2:  # The first two batches were under way before anything was learned.
                plain_lookups.clear()
            optimizer.zero_grad()
            model(unpack(own)).backward()
            optimizer.step()
        results.append([own.detach().clone() for own in model.parameters()])
    assert all(map(torch.equal, *results)) and not plain_lookups


def test_a_tuple_that_is_not_the_only_tables_arguments(cluster, plain_lookups):
    model = rb.offload(nn.Sequential(nn.Embedding(120, 4)), cluster)
    for step, (_, ids) in enumerate(
        rb.prefetch([(batch(-n), batch(n)) for n in range(1, 9)], model)
    ):
        if step == 3:
            plain_lookups.clear()
        assert torch.equal(model(ids), cluster.table("0").read(ids))
    assert not plain_lookups


def test_it_finds_each_collections_jagged_batch(cluster, plain_lookups):
    model = nn.ModuleList(rb.EmbeddingBagCollection(cluster, [rb.Table(name, 4)]) for name in "ab")
    loader = [
        ({key: random_batch([key], 5, 3, 99) for key in "ba"}, torch.ones(5)) for _ in range(3)
    ]
    for jagged, _ in rb.prefetch(loader, model):
        (model[0](jagged["a"]).values() * model[1](jagged["b"]).values()).sum().backward()
    assert not plain_lookups and cluster.table("b").step == 3


@pytest.fixture
def cold(servers, connect):
    """A table of which only the first rows are in memory."""
    cluster = connect(servers(hot_memory="256KiB")[0].address)
    plain = nn.EmbeddingBag(20_000, 8, mode="sum")
    return cluster, plain, rb.offload(copy.deepcopy(plain), cluster)


def wait_for_hints(cluster):
    cluster._trainer.hints._sender.submit(time.monotonic).result()


def misses(cluster):
    return total(cluster, "requested_rows") - total(cluster, "hot_hits")


@pytest.mark.parametrize("naming", ["module", "weight", "handle"])
def test_announced_rows_are_in_memory_when_they_are_wanted(cold, naming):
    cluster, plain, ours = cold
    table = cluster.table(cluster.tables()[0])
    ids, received = (
        torch.arange(15_000, 15_200).view(-1, 2),
        cluster.stats()["client"]["bytes_received"],
    )
    rb.prefetch_rows({{"module": ours, "weight": ours.weight, "handle": table}[naming]: ids})
    wait_for_hints(cluster)
    assert cluster.stats()["client"]["bytes_received"] - received < 200 * 32
    assert misses(cluster) == 200
    assert torch.equal(ours(ids), plain(ids)) and misses(cluster) == 200


def test_rows_whose_weights_are_computed_are_announced(cold):
    (cluster, plain, ours), late = cold, 0
    loader = [{"ids": torch.arange(100).view(-1, 2) + 15_000 + 100 * step} for step in range(6)]
    for step, own in enumerate(rb.prefetch(loader, ours)):
        wait_for_hints(cluster)
        before, weights = misses(cluster), own["ids"].sin()
        torch.testing.assert_close(*(m(own["ids"], None, weights) for m in (ours, plain)))
        late += (misses(cluster) - before) * (step >= 2)
    assert late < 20 and misses(cluster) >= 600


def test_what_cannot_be_announced(cluster):
    table = rb.offload(nn.Embedding(10, 2), cluster)
    for coming, message in (
        (torch.arange(3), "needs {table: ids}"),
        ({nn.Embedding(10, 2): [1]}, "Embedding that is no table on the shards"),
        ({table: [10]}, "id 10 is outside"),
        ({table: [0.5]}, "must be 64-bit integers"),
    ):
        with pytest.raises(rb.InvalidInput, match=message):
            rb.prefetch_rows(coming)


@pytest.mark.parametrize("features", [None, lambda ids: ids])
def test_a_loop_whose_body_turns_gradients_off(cluster, plain_lookups, features):
    rows = rb.Embedding(cluster, "t", 2)
    for step, ids in enumerate(rb.prefetch(torch.arange(16).view(8, 2), rows, features)):
        plain_lookups.clear()
        with torch.no_grad():
            assert torch.equal(rows(ids), cluster.table("t").read(ids))
        assert step < 3 or not plain_lookups
