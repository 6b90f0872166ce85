"""One backward pass is one update, whatever autograd is made to do."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rowbank as rb
from rowbank.exchange.route import Route
from tests.training.pushes import IDS, counter, value
from tests.training.twins import (
    batch,
    collection,
    factors,
    is_staged,
    loss,
    pair,
    samples,
)

both_modes = pytest.mark.parametrize("fused", [True, False], ids=["fused", "stepped"])


@pytest.fixture
def routes(monkeypatch):
    """Counts the lookups that the trainer still holds, without the collector's help."""
    alive, init = weakref.WeakSet(), Route.__init__
    monkeypatch.setattr(Route, "__init__", lambda self, *args: init(self, *args) or alive.add(self))
    gc.disable()
    yield alive
    gc.enable()


def test_two_towers_and_two_modules_make_one_update(cluster):
    bags, twin = pair(cluster)
    other = collection(cluster, twin.optimizer)
    for step in range(2):
        first, second = samples(step), samples(step + 10)
        towers = [bags(batch(first), features=keys).values() for keys in (["a"], ["b", "c", "d"])]
        ((torch.cat(towers, 1) * factors(first)).sum() + loss(other, second)).backward()
        twin.train(first, second)
    twin.check(cluster)


def test_each_backward_pass_updates_for_its_own_forward(cluster):
    bags, twin = pair(cluster)
    first, second = loss(bags, samples(0)), loss(bags, samples(1))
    second.backward(retain_graph=True)
    first.backward()
    second.backward()
    for seed in 1, 0, 1:
        twin.train(samples(seed))
    out = bags(batch(samples(0))).values()
    out.backward(factors(samples(0)))
    twin.train(samples(0))
    with pytest.raises(rb.Error, match="retain_graph"):
        out.backward(factors(samples(0)))
    twin.check(cluster)


@both_modes
def test_unfinished_passes_leave_nothing(cluster, routes, fused):
    bags, twin = pair(cluster, fused=fused)
    loss(bags, samples(0))
    assert not routes

    def fail_after_delivery():
        early = torch.ones((), requires_grad=True) * 1  # Older nodes run later.
        early.register_hook(lambda _: 1 / 0)
        total = loss(bags, samples(1)) * early
        assert routes
        with pytest.raises(ZeroDivisionError):
            total.backward()

    fail_after_delivery()
    assert not is_staged(cluster) and len(cluster.table("ab")) == 0
    loss(bags, samples(2)).backward()
    rb.optim.SparseOptimizer(bags).step()
    twin.train(samples(2))
    twin.check(cluster)
    assert not routes


@both_modes
def test_partial_derivatives_never_update(cluster, fused):
    bags, twin = pair(cluster, fused=fused)
    scale = torch.ones((), requires_grad=True)
    out = bags(batch(samples(0))).values()
    total = (out * factors(samples(0))).sum() * scale
    assert torch.equal(torch.autograd.grad(total, out, retain_graph=True)[0], factors(samples(0)))
    torch.autograd.grad(total, scale, create_graph=True)
    total.backward(inputs=[scale], retain_graph=True)
    rb.optim.SparseOptimizer(bags).step()
    twin.check(cluster)
    total.backward()
    rb.optim.SparseOptimizer(bags).step()
    twin.train(samples(0))
    twin.check(cluster)


@pytest.mark.parametrize(("fused", "reentrant"), [(True, False), (False, False), (False, True)])
def test_activation_checkpointing(cluster, fused, reentrant):
    bags, twin = pair(cluster, fused=fused)
    scale = torch.ones((), requires_grad=True)
    parts = [
        checkpoint(lambda s, n=n: loss(bags, samples(n)) * s, scale, use_reentrant=reentrant)
        for n in range(2)
    ]
    sum(parts).backward()
    rb.optim.SparseOptimizer(bags).step()
    twin.train(samples(0), samples(1))
    twin.check(cluster)


def test_reentrant_checkpointing_is_refused_only_around_a_fused_module(cluster):
    bags, twin = pair(cluster)
    scale = torch.ones((), requires_grad=True)
    with pytest.raises(rb.InvalidInput, match="use_reentrant=False"):
        checkpoint(lambda s: loss(bags, samples(0)) * s, scale, use_reentrant=True).backward()
    sum(
        checkpoint(torch.clone, loss(bags, samples(n)), use_reentrant=True) for n in (0, 1)
    ).backward()
    twin.train(samples(0), samples(1))
    twin.check(cluster)


@both_modes
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_bad_gradient_on_one_shard_changes_no_shard(cluster, fused, value):
    bags, twin = pair(cluster, fused=fused)
    sparse, bad = rb.optim.SparseOptimizer(bags), samples(0)
    bad[0]["c"], bad[0]["x"][16] = [3], value  # All of table c is on the first shard.
    with pytest.raises(rb.NonFiniteGradient, match="table 'c' has"):
        loss(bags, bad).backward()
        sparse.step()
    twin.check(cluster)
    assert not is_staged(cluster)
    loss(bags, samples(1)).backward()
    sparse.step()
    twin.train(samples(1))
    twin.check(cluster)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_clipping_elements_hides_no_bad_gradient(cluster, value):
    rows = rb.Embedding(cluster, "t", 3, optimizer=rb.optim.SGD(max_gradient=1))
    with pytest.raises(rb.NonFiniteGradient):
        rows(torch.tensor([1])).backward(torch.tensor([[0, value, 0]]))


def test_a_sum_that_overflows_is_refused(cluster):
    rows = rb.Embedding(cluster, "t", 3, optimizer=rb.optim.SGD())
    with pytest.raises(rb.NonFiniteGradient):
        ((rows(torch.tensor([1])) + rows(torch.tensor([1]))) * 3e38).sum().backward()
    assert len(cluster.table("t")) == 0


@pytest.mark.parametrize(("method", "applied"), [("Stage", []), ("Finish", [0])])
def test_an_interrupted_step_reaches_all_shards_or_none(cluster, monkeypatch, method, applied):
    bags, twin = pair(cluster)
    link = cluster._connection.links[1]
    start = link.start

    def interrupted(name, *args, **options):
        if name == method:
            raise KeyboardInterrupt
        return start(name, *args, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(link, "start", interrupted)
        loss(bags, samples(0)).backward()
    loss(bags, samples(1)).backward()
    for seed in *applied, 1:
        twin.train(samples(seed))
    twin.check(cluster)


@both_modes
def test_compile(cluster, fused):
    bags, twin = pair(cluster, fused=fused)
    sparse, graphs = rb.optim.SparseOptimizer(bags), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(lambda b, x: (bags(b).values() * x).sum(), backend=backend)
    for step in range(4):
        compiled(batch(samples(step)), factors(samples(step))).backward()
        sparse.step()
        twin.train(samples(step))
    assert len(graphs) == 1
    twin.check(cluster)


@both_modes
def test_autocast(cluster, fused):
    rows = rb.Embedding(cluster, "t", 4, 9, optimizer=rb.optim.SGD(0.5), fused=fused)
    local = torch.nn.Embedding.from_pretrained(cluster.table("t").read(range(9)), freeze=False)
    head = torch.nn.Linear(4, 2)
    with torch.autocast("cpu", torch.bfloat16):
        outs = [head(module(torch.tensor([1, 5, 1]))) for module in (rows, local)]
        (outs[0].square().sum() + outs[1].square().sum()).backward()
    rb.optim.SparseOptimizer(rows).step()
    assert outs[0].dtype == torch.bfloat16
    expected = local.weight - 0.5 * local.weight.grad
    torch.testing.assert_close(cluster.table("t").read(range(9)), expected)


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("prefetching", [False, True])
@pytest.mark.parametrize("wire", [torch.float32, torch.float16], ids=str)
def test_a_gradient_that_a_parameter_shares_and_changes(connect, roomy, calls, prefetching, wire):
    """With a batch of one, autograd hands the same memory to the rows and to `position.grad`."""
    cluster = connect(roomy[:2], wire_dtype=wire)
    rows, position = counter(cluster), torch.nn.Parameter(torch.zeros(len(IDS), 1))

    def spoil(parameter):
        parameter.grad.fill_(1000)
        parameter.grad = None

    position.register_post_accumulate_grad_hook(spoil)
    loader = [IDS[None]] * 2
    for ids in rb.prefetch(loader, rows) if prefetching else loader:
        total = position.unsqueeze(0)
        for _ in range(calls):
            total = total + rows(ids)
        (total * torch.full_like(total, -3)).sum().backward()
    assert value(cluster) == 6 * calls
