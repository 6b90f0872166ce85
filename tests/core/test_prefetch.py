"""rb.prefetch against the plain loop."""

import itertools
import uuid

import pytest
import torch
from torch import nn

import rowbank as rb
from tests.core.common import random_batch

ROWS, KEYS = 300, ["a", "b", "c"]


def batches(kind, count=8):
    generator = torch.Generator().manual_seed(3)
    for step in range(count):
        batch = random_batch(KEYS, 12, 2 if step % 2 else 9, ROWS, generator, kind == "weights")
        if kind == "vbe":
            inverse = (KEYS, torch.randint(12, (3, 30), generator=generator))
            strides = {"stride_per_key_per_rank": [[12]] * 3, "inverse_indices": inverse}
            batch = rb.JaggedBatch(KEYS, batch.values(), batch.lengths(), **strides)
        yield batch


def train(cluster, kind, loop):
    limits = {"admit_after": 2, "expire_after_steps": 3} if kind == "expiry" else {}
    limits["sharding"] = rb.sharding.RowWise()
    tables = [
        rb.Table("ab", 12, ["a", "b"], pooling="mean", **limits),
        rb.Table("c", 6, num_embeddings=ROWS, frozen=kind == "frozen", **limits),
    ]
    fused = kind not in ("stepped", "clipped")
    model = rb.EmbeddingBagCollection(cluster, tables, rb.optim.Adam(lr=0.1), fused=fused)
    if kind == "positions":
        model = rb.PositionWeighted(model, {"a": 9, "c": 9})
    sparse = rb.optim.SparseOptimizer(model)
    dense = torch.optim.SGD([nn.Parameter(torch.ones(1)), *model.parameters()], lr=0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(sparse, 0.7)
    seen = []
    for step, batch in enumerate(loop(batches(kind), model)):
        if kind == "writes" and step % 3 == 1:
            cluster.table("ab").write(torch.arange(0, ROWS, 3), torch.full((100, 12), 1.0 * step))
            cluster.table("c").delete(torch.arange(0, ROWS, 2))
        if kind == "towers":
            out = torch.cat([model(batch, features=own).values() for own in (["a"], ["b", "c"])], 1)
        else:
            out = model(batch).values()
        seen.append(out.detach())
        out.sin().sum().backward()
        if kind == "clipped":
            rb.optim.clip_grad_norm_(model, 0.5)
        for optimizer in (dense, sparse):
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
    return seen + [cluster.table(name).read(torch.arange(ROWS)) for name in ("ab", "c")]


KINDS = ["plain", "weights", "vbe", "positions", "stepped", "clipped", "frozen", "expiry", "writes"]


@pytest.mark.parametrize("kind", [*KINDS, "towers"])
def test_exact_prefetch_changes_no_bit(connect, roomy, cramped, plain_lookups, kind):
    expected = train(connect(roomy[:2]), kind, lambda loader, model: loader)
    for shards in (roomy, cramped):
        plain_lookups.clear()
        found = train(connect(shards[:2], namespace=uuid.uuid4().hex), kind, rb.prefetch)
        assert len(found) == len(expected) and all(map(torch.equal, found, expected))
        # Which towers are called is learned from the first batch, when two are under way.
        assert len(plain_lookups) == (4 if kind == "towers" else 0)


def counter(cluster):
    """A table whose row 0 counts the updates, negated."""
    settings = {"optimizer": rb.optim.SGD(lr=1), "init": rb.init.Constant(0)}
    return rb.Embedding(cluster, "counter", 1, 10, **settings)


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_staleness_is_exactly_what_was_asked(cluster, staleness):
    rows, seen = counter(cluster), []
    for ids in rb.prefetch([torch.tensor([0])] * 8, rows, staleness=staleness):
        out = rows(ids)
        seen.append(-out.item())
        out.sum().backward()
    assert seen == [max(step - staleness, 0) for step in range(8)]
    assert cluster.table("counter").read([0]).item() == -8


def test_a_refresh_sends_only_what_the_update_touched(cluster):
    rows = rb.Embedding(cluster, "t", 256)
    loader = [torch.arange(90 * step, 90 * step + 100) for step in range(10)]
    before = sum(link.bytes_received for link in cluster._connection.links)
    for ids in rb.prefetch(loader, rows):
        rows(ids).sum().backward()
    received = sum(link.bytes_received for link in cluster._connection.links) - before
    assert received // 1024 in range(10 * 100 + 9 * 10, 10 * 100 + 9 * 10 + 4)


def test_inputs_by_module(cluster, plain_lookups):
    model = nn.ModuleList([counter(cluster), rb.EmbeddingBag(cluster, "bag", 3)])
    loader = [
        (torch.tensor([0]), torch.tensor([4, 5, step]), torch.tensor([0, 2])) for step in range(3)
    ]
    for one, *bag in rb.prefetch(loader, model, lambda b: {model[0]: b[0], model[1]: b[1:]}):
        (model[0](one).sum() + model[1](*bag).sum()).backward()
    assert not plain_lookups
    assert cluster.table("counter").step == cluster.table("bag").step == 3


def test_a_batch_that_changes_after_it_was_prefetched(cluster):
    rows = rb.Embedding(cluster, "t", 2)
    for ids in rb.prefetch([torch.tensor([step]) for step in range(3)], rows):
        ids += 10
        assert torch.equal(rows(ids), cluster.table("t").read(ids))


def test_the_gradient_tensor_may_be_reused(cluster):
    rows, gradient = counter(cluster), torch.zeros(1, 1)
    for ids in rb.prefetch([torch.tensor([0])] * 5, rows, staleness=1):
        rows(ids).backward(gradient.fill_(1))
        gradient.fill_(1000)
    assert cluster.table("counter").read([0]).item() == -5


@pytest.mark.parametrize("bad_step", [2, 4])
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_failed_update_surfaces_in_the_loop(cluster, bad_step, staleness):
    rows = counter(cluster)
    with pytest.raises(rb.NonFiniteGradient, match="'counter'"):
        for step, ids in enumerate(rb.prefetch([torch.tensor([0])] * 5, rows, staleness=staleness)):
            (rows(ids) * (torch.nan if step == bad_step else 1)).sum().backward()
    assert bad_step <= cluster.table("counter").step <= bad_step + staleness


def test_errors_come_in_their_turn(cluster):
    def failing():
        yield from [torch.tensor([0])] * 2
        raise OSError("the loader broke")

    rows = counter(cluster)
    bad_id = [torch.tensor([0])] * 2 + [torch.tensor([10])]
    for loader, error in ((failing(), OSError), (bad_id, rb.InvalidInput)):
        before = cluster.table("counter").step
        with pytest.raises(error, match="loader broke|id 10 is outside"):
            for ids in rb.prefetch(loader, rows):
                rows(ids).sum().backward()
        assert cluster.table("counter").step == before + 2


def test_leaving_the_loop_early_loses_no_update(cluster):
    rows = counter(cluster)
    for step, ids in enumerate(rb.prefetch(itertools.repeat(torch.tensor([0])), rows)):
        rows(ids).sum().backward()
        if step == 3:
            break
    assert rows(ids).item() == -4


def test_evaluation(cluster, plain_lookups):
    rows = rb.Embedding(cluster, "t", 2)
    with torch.no_grad():
        outputs = [rows(ids) for ids in rb.prefetch(torch.arange(6).view(3, 2), rows)]
    assert not plain_lookups
    assert torch.equal(torch.cat(outputs), cluster.table("t").read(torch.arange(6)))


def test_features_must_be_a_function(cluster):
    with pytest.raises(rb.InvalidInput, match=r"must be a function.*\['f'\]"):
        rb.prefetch([], counter(cluster), features=["f"])
