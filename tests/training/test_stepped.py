"""Accumulation, clipping by norm and loss scaling."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import rowbank as rb
from rowbank.optim import SparseOptimizer, clip_grad_norm_
from tests.training.pushes import IDS, counter, value
from tests.training.twins import (
    ROWS,
    Twin,
    batch,
    collection,
    factors,
    is_staged,
    loss,
    pair,
    read,
    same,
    samples,
)


@pytest.mark.parametrize("optimizer", [rb.optim.Adagrad(0.1), rb.optim.Adam(0.1)])
def test_micro_batches_equal_one_large_batch(connect, roomy, namespace, optimizer):
    small, large = connect(roomy[:2]), connect(roomy[:2], namespace=f"{namespace}-large")
    stepped, fused = collection(small, optimizer, fused=False), collection(large, optimizer)
    sparse = SparseOptimizer(stepped)
    for step in range(3):
        some, before = samples(step, 32), read(small)
        for start in range(0, 32, 8):
            loss(stepped, some[start : start + 8]).backward()
        assert same(read(small), before)
        sparse.step()
        loss(fused, some).backward()
        assert not same(read(small), before)
    torch.testing.assert_close(read(small), read(large), atol=1e-5, rtol=0)


def test_what_drops_gradients(cluster):
    bags, twin = pair(cluster, fused=False)
    model = nn.Sequential(nn.ModuleList([bags]), nn.Linear(1, 1))
    sparse, dense = SparseOptimizer(model), torch.optim.SGD(model.parameters())
    for drop in sparse.zero_grad, model.zero_grad, bags.zero_grad, lambda: model.zero_grad(False):
        loss(bags, samples(0)).backward()
        drop()
        sparse.step()
        twin.check(cluster)
    loss(bags, samples(1)).backward()
    dense.zero_grad()
    model.train().state_dict()
    sparse.step()
    sparse.step()
    twin.train(samples(1))
    twin.check(cluster)


def test_a_closure_and_a_reused_gradient_buffer(cluster):
    bags, twin = pair(cluster, fused=False)
    buffer = factors(samples(0))

    def closure():
        bags(batch(samples(0))).values().backward(buffer)
        buffer.zero_()
        return 7

    with torch.no_grad():
        assert SparseOptimizer(bags).step(closure) == 7
    twin.train(samples(0))
    twin.check(cluster)


@pytest.mark.parametrize("variable", [False, True])
def test_sparse_grads(cluster, variable):
    bags, twin = pair(cluster, fused=False)
    assert [rows.shape for _, rows in bags.sparse_grads().values()] == [(0, 8), (0, 5), (0, 12)]
    for seed in range(2):
        loss(bags, samples(seed) * 2, variable).backward()
        loss(twin, samples(seed) * 2).backward()
        clip_grad_norm_(bags, 3.0)
        nn.utils.clip_grad_norm_(twin.rows.values(), 3.0)
    for name, (ids, rows) in bags.sparse_grads().items():
        assert ids.tolist() == sorted(twin.touched[name])
        torch.testing.assert_close(rows, twin.rows[name].grad[ids].float())
        cluster.table(name).apply_gradients(ids, rows)
    twin.step()
    twin.check(cluster)
    with pytest.raises(rb.InvalidInput, match="fused=False"):
        collection(cluster, twin.optimizer).sparse_grads()


def test_sparse_grads_of_weighted_column_slices(cluster):
    options = {"sharding": rb.sharding.ColumnWise(2), "fused": False}
    bag = rb.EmbeddingBag(cluster, "t", 8, ROWS, "sum", **options)
    local = nn.EmbeddingBag(ROWS, 8, mode="sum")
    ids, weights, gradient = torch.randint(ROWS, (3, 20)), torch.randn(3, 20), torch.randn(3, 8)
    for module in bag, local:
        module(ids, per_sample_weights=weights).backward(gradient)
    found, rows = bag.sparse_grads()["t"]
    torch.testing.assert_close(rows, local.weight.grad[found])
    torch.testing.assert_close(clip_grad_norm_(bag, math.inf), local.weight.grad.norm())


class Both:
    """Two modules and a dense parameter, driven beside their twin by the words of a script."""

    def __init__(self, cluster, optimizer):
        self.cluster = cluster
        self.modules = [collection(cluster, optimizer, n, fused=False) for n in (["ab"], "cd")]
        self.twin = Twin(cluster, optimizer)
        self.dense, self.twin_dense = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
        self.model = nn.ModuleList([*self.modules, nn.ParameterList([self.dense])])
        self.sparse = SparseOptimizer(self.model)
        self.seed = 0

    def run(self, script):
        for word in script.split():
            getattr(self, word)()
        self.twin.check(self.cluster)
        assert not is_staged(self.cluster)

    def backward(self):
        self.seed += 1
        some = samples(self.seed)
        out = torch.cat([module(batch(some)).values() for module in self.modules], 1)
        ((out * factors(some)).sum() + 9 * self.dense).backward()
        (loss(self.twin, some) + 9 * self.twin_dense).backward()

    def clip(self, model=None, parameters=None, most=4.0):
        parameters = parameters or [*self.twin.rows.values(), self.twin_dense]
        norm = nn.utils.clip_grad_norm_(parameters, most)
        assert float(clip_grad_norm_(model or self.model, most)) == pytest.approx(float(norm), 1e-5)
        torch.testing.assert_close(self.dense.grad, self.twin_dense.grad)

    def clip_harder(self):
        self.clip(most=1.0)

    def clip_to_zero(self):
        self.clip(most=0.0)

    def clip_first(self):
        self.clip(self.modules[0], [self.twin.rows["ab"]], 0.5)

    def clip_second(self):
        self.clip(self.modules[1:], [self.twin.rows["c"], self.twin.rows["d"]], 2.0)

    def new_lr(self):
        self.twin.optimizer = replace(self.twin.optimizer, lr=self.twin.optimizer.lr * 2)
        for group in self.sparse.param_groups:
            group["lr"] *= 2

    def zero(self):
        self.model.zero_grad()
        self.twin.touched.clear()
        for parameter in *self.twin.rows.values(), self.twin_dense:
            parameter.grad = None

    def step(self):
        self.sparse.step()
        self.twin.step()

    def step_each(self):
        for module in self.modules:
            SparseOptimizer(module).step()
        self.twin.step()

    def write(self):
        self.cluster.table("d").write([1], torch.ones(1, 12))
        self.twin.rows["d"].data[1] = 1

    def scan(self):
        assert len(list(self.cluster.table("d").scan())) == min(self.twin.t, 1)


@pytest.mark.parametrize("max_gradient", [None, 0.7])
@pytest.mark.parametrize(
    "script",
    [
        "backward backward clip step backward clip step",
        "backward clip clip_harder clip step",
        "backward clip backward step",
        "backward clip backward clip_harder step",
        "backward clip_to_zero backward step",
        "backward clip zero",
        "backward clip zero backward step",
        "backward clip new_lr step backward new_lr step",
        "backward clip_first step",
        "backward clip_first clip_second clip_harder new_lr step",
        "backward clip step_each backward clip_second step_each",
        "backward clip scan write step",
    ],
)
def test_clipping_by_norm_matches_torch(cluster, script, max_gradient):
    Both(cluster, rb.optim.SGD(0.5, max_gradient=max_gradient)).run(script)


def test_a_clip_gives_the_same_bits_however_the_columns_are_cut(cluster):
    """Squares that were summed in FP32 would change the factor's last bit every few steps."""
    rows = []
    for name, sharding in ("whole", rb.sharding.TableWise()), ("cut", rb.sharding.ColumnWise(2)):
        module = rb.Embedding(
            cluster, name, 22, optimizer=rb.optim.SGD(1.0), fused=False, sharding=sharding
        )
        ids, random = torch.arange(3), torch.Generator().manual_seed(0)
        cluster.table(name).write(ids, torch.zeros(3, 22))
        optimizer = SparseOptimizer(module)
        for _ in range(60):
            module(ids).backward(torch.randn(3, 22, generator=random))
            assert clip_grad_norm_(module, 1.0) > 2
            optimizer.step()
        rows.append(cluster.table(name).read(ids))
    assert rows[0].all() and torch.equal(*rows)


def test_a_clipped_gradient_travels_once(cluster):
    both = Both(cluster, rb.optim.SGD(0.5))
    both.backward()
    both.clip()
    assert is_staged(cluster)
    links = cluster._connection.links
    calls = [link.calls for link in links]
    both.clip_harder()
    both.new_lr()
    both.step()
    cluster._job.drain()
    assert [link.calls - 1 for link in links] == calls


def test_clipping_refuses_what_it_cannot_clip(cluster):
    bags, twin = pair(cluster, fused=False)
    (loss(bags, samples(0)) * math.nan).backward()
    for call in lambda: clip_grad_norm_(bags, 1), SparseOptimizer(bags).step:
        with pytest.raises(rb.NonFiniteGradient, match="tables 'ab', 'c', 'd'"):
            call()
    twin.check(cluster)
    assert clip_grad_norm_(bags, 1) == 0
    with pytest.raises(rb.InvalidInput, match="max_norm"):
        clip_grad_norm_(bags, -1)
    with pytest.raises(rb.InvalidInput, match="fused=False"):
        clip_grad_norm_(collection(cluster, twin.optimizer), 1)


@pytest.mark.parametrize("clipping", [False, True])
def test_a_scaler_unscales_and_skips_overflows(cluster, clipping):
    bags, twin = pair(cluster, rb.optim.Adam(0.1, eps=1e-3, max_gradient=0.8), fused=False)
    sparse, scaler = SparseOptimizer(bags), torch.amp.GradScaler("cpu", 1024.0)
    for step, factor in enumerate([1, 1e38, 1e38, 1, 1]):  # Nothing calls zero_grad.
        for seed in step, step + 10:
            scaler.scale(loss(bags, samples(seed)) * factor).backward()
            if factor == 1:
                loss(twin, samples(seed)).backward()
        if clipping:
            scaler.unscale_(sparse)
            norm = nn.utils.clip_grad_norm_(twin.rows.values(), 2) if factor == 1 else math.inf
            assert float(clip_grad_norm_(bags, 2)) == pytest.approx(float(norm), 1e-5)
        scaler.step(sparse)
        scaler.update()
        if factor == 1:
            twin.step()
        twin.check(cluster)
    assert scaler.get_scale() == 256


def test_a_dense_overflow_that_clipping_meets_skips_the_sparse_step(cluster):
    both, scaler = Both(cluster, rb.optim.Adam()), torch.amp.GradScaler("cpu")
    dense = torch.optim.SGD([both.dense])
    scaler.scale(both.modules[0](batch(samples(0))).values().sum() + both.dense * 1e38).backward()
    scaler.unscale_(dense)
    scaler.unscale_(both.sparse)
    assert clip_grad_norm_(both.model, 1) == math.inf
    scaler.step(dense)
    scaler.step(both.sparse)
    both.run("")


def test_a_scaler_tells_optimizers_of_the_same_tables_apart(cluster):
    both, scaler = Both(cluster, rb.optim.SGD(0.5)), torch.amp.GradScaler("cpu")
    each = list(map(SparseOptimizer, both.modules))
    SparseOptimizer(both.model)
    for optimizers in [both.sparse], each:
        some = samples(len(optimizers))
        out = torch.cat([module(batch(some)).values() for module in both.modules], 1)
        scaler.scale((out * factors(some)).sum()).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        both.twin.train(some)
        both.run("")


def test_a_scaler_keeps_gradients_within_the_range_of_an_fp16_wire(connect, roomy):
    cluster = connect(roomy[:2], wire_dtype=torch.float16)
    rows = counter(cluster, fused=False)
    sparse, scaler = SparseOptimizer(rows), torch.amp.GradScaler("cpu", 2.0**16)
    for gradient in (2.0**-28, 2.0):  # Unscaled, the first would vanish. The second overflows.
        scaler.scale(-gradient * rows(IDS).sum()).backward()
        scaler.step(sparse)
        scaler.update()
    assert (value(cluster), scaler.get_scale()) == (2.0**-28, 2.0**15)
