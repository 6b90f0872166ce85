"""A trainer on a GPU, or on the stand-in for one. They run apart, since that changes torch."""

import contextlib

import pytest
import torch

import rowbank as rb
from tests.core.common import random_batch, total
from tests.devices import stand_in
from tests.devices.stand_in import ON_GPU, counted

pytestmark = pytest.mark.trainer
KEYS = ["a", "b", "c"]
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def mixed_bags(cluster, fused=True, **optimizer):
    tables = [
        rb.Table("a", 8, sharding=rb.sharding.RowWise()),
        rb.Table("b", 12, pooling="mean", sharding=rb.sharding.Grid()),
        rb.Table("c", 1, frozen=not fused),
    ]
    return rb.EmbeddingBagCollection(cluster, tables, rb.optim.SGD(0.1, **optimizer), fused)


def batch_of(kind, step):
    generator = torch.Generator().manual_seed(step)
    batch = random_batch(
        KEYS, 20, 1 + step % 2 * 30, 300, generator, kind in ("weighted", "learned")
    )
    if kind == "learned":
        batch.weights_or_none().requires_grad_()
    if kind != "variable":
        return batch
    inverse = (KEYS, torch.randint(10, (3, 50), generator=generator))
    strides = [[10], [20], [30]]
    return rb.JaggedBatch(
        KEYS,
        batch.values(),
        batch.lengths(),
        stride_per_key_per_rank=strides,
        inverse_indices=inverse,
    )


def rows_of(cluster):
    return [cluster.table(name).read(torch.arange(300)) for name in KEYS]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ["plain", "weighted", "learned", "variable"])
def test_it_trains_as_on_the_host_and_repeats_its_bits(
    connect, roomy, device, namespace, kind, fused
):
    results = []
    for run, where in enumerate(["cpu", device, device]):
        cluster, seen = connect(roomy, namespace=f"{namespace}{run}"), []
        bags = mixed_bags(cluster, fused, max_gradient=0.7).to(where)
        optimizer = None if fused else rb.optim.SparseOptimizer(bags)
        for step in range(4):
            batch = batch_of(kind, step)
            out = bags(batch).values()
            assert out.device == torch.device(where)
            out.mul_(2).sin().sum().backward()
            seen += [
                out.detach().cpu(),
                *([batch.weights_or_none().grad] if kind == "learned" else []),
            ]
            if optimizer:
                rb.optim.clip_grad_norm_(bags, 5.0)
                optimizer.step()
        results.append(seen + rows_of(cluster))
    torch.testing.assert_close(results[1], results[0], **CLOSE)
    assert all(map(torch.equal, results[1], results[2]))


def test_spilling_shards_agree_with_plain_torch_through_a_kill(servers, connect, device):
    (server,) = servers(hot_memory="16KiB", warm_memory="16KiB", log_size="64KiB")
    cluster, plain = (
        connect(server.address, timeout=240),
        torch.nn.EmbeddingBag(2000, 16, mode="sum"),
    )
    rows = rb.EmbeddingBag(cluster, "t", 16, 2000, "sum", rb.optim.SGD(0.1)).to(device)
    cluster.table("t").write(torch.arange(2000), plain.weight.detach())
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step in range(8):
        if step == 5:
            server.start()
        ids = (torch.rand(150, 4) ** 6 * 2000).long()  # Id 0 is popular enough to go in chunks.
        optimizer.zero_grad()
        for module in (rows, plain):
            module(ids).sin().mean(0).sum().backward()
        optimizer.step()
    assert "replayed" in server.log and total(cluster, "cold_rows") > 1000
    torch.testing.assert_close(cluster.table("t").read(torch.arange(2000)), plain.weight, **CLOSE)


def test_the_output_goes_where_the_module_was_moved_or_else_follows_the_input(cluster, device):
    rows, ids = rb.Embedding(cluster, "t", 4), torch.tensor([[1, 2]])
    sequences = rb.EmbeddingCollection(cluster, [rb.Table("a", 4)])
    assert (rows(ids).device.type, rows(ids.to(device)).device) == ("cpu", device)
    model = torch.nn.ModuleList([rows, sequences]).to(device).double()
    out = sequences(rb.JaggedBatch(["a"], [1, 2], [2]))["a"]
    assert rows(ids).device == out.values().device == out.lengths().device == device
    assert rows(ids[:0]).shape == (0, 2, 4) and rows(ids).dtype == torch.float64
    model.cpu()
    assert rows(ids).is_cpu and cluster.table("t").read(ids.to(device)).device == device


@pytest.mark.parametrize("staleness", [0, 1])
def test_prefetch_keeps_off_the_callers_stream(connect, roomy, device, namespace, staleness):
    module, results = torch.get_device_module(device), []

    def batches(where):
        for step in range(6):
            batch = batch_of("weighted", step)
            weights = (
                batch.weights_or_none().to(where) * 2
            )  # These are computed on the caller's stream.
            yield rb.JaggedBatch(KEYS, batch.values(), batch.lengths(), weights)

    for run, where in enumerate(["cpu", device]):
        cluster = connect(roomy, namespace=f"{namespace}{run}")
        bags, seen = mixed_bags(cluster).to(where), []
        # The stand-in has no way to tell autograd's thread of the stream.
        with (
            module.stream(module.Stream(device)),
            torch.autograd.set_multithreading_enabled(ON_GPU),
        ):
            for batch in rb.prefetch(batches(where), bags, staleness=staleness):
                out = bags(batch).values()
                out.sin().sum().backward()
                seen.append(out.detach().cpu())
        results.append(seen + rows_of(cluster))
    torch.testing.assert_close(results[1], results[0], **CLOSE)


def test_a_default_device_changes_nothing(cluster, device, tmp_path):
    with torch.device(device):
        rows = rb.Embedding(cluster, "t", 4, 10, optimizer=rb.optim.Adam(), fused=False)
        optimizer = rb.optim.SparseOptimizer(rows)
        rows(torch.arange(3)).sum().backward()
        assert rows.sparse_grads()["t"][0].tolist() == [0, 1, 2]
        optimizer.step()
        cluster.save(tmp_path / "saved")
        cluster.load(tmp_path / "saved")
        ((ids, weights),) = cluster.table("t").scan()
        assert torch.equal(rows.state_dict()["weight"].full_tensor()[:3], weights)
    assert ids.tolist() == [0, 1, 2]


@contextlib.contextmanager
def counting():
    stand_in.counts.clear()
    yield stand_in.counts


@counted
def test_backward_waits_once_and_every_copy_is_pinned_and_aside(cluster, device):
    bags = mixed_bags(cluster).to(device)
    with counting() as counts:
        loss = sum(bags(batch_of("plain", step)).values().sum() for step in range(3))
        assert counts["syncs"] == 0
        loss.backward()
    assert counts["syncs"] == 1 and counts["bytes down"] > 0
    assert counts["pageable bytes"] == counts["copies on the default stream"] == 0


@counted
def test_a_fifth_of_a_variable_batchs_bytes_cross(cluster, device):
    """The benchmark's workload: 8 tables, 2,048 samples, and bags of 20 ids that occur 8 times."""
    names = [f"t{n}" for n in range(8)]
    tables = [
        rb.Table(name, 64, sharding=rb.sharding.TableWise(n % 2)) for n, name in enumerate(names)
    ]
    batch = rb.JaggedBatch(
        names,
        torch.randint(10**6, (8 * 256 * 20,)),
        torch.full((8 * 256,), 20),
        stride_per_key_per_rank=[[256]] * 8,
        inverse_indices=(names, (torch.arange(2048) // 8).repeat(8, 1)),
    )
    bags = rb.EmbeddingBagCollection(cluster, tables).to(device)
    with counting() as counts:
        out = bags(batch).values()
        out.sum().backward()
    print(dict(counts), "for an output of", out.nbytes)
    assert 0 < counts["bytes down"] <= counts["bytes up"] <= out.nbytes / 5


@counted
def test_a_device_error_is_reported_as_itself(cluster, device, monkeypatch):
    rows = rb.Embedding(cluster, "t", 4).to(device)
    out, gradient = rows(torch.arange(3)), torch.ones(3, 4).to(device)
    monkeypatch.setattr(stand_in.state, "is_lost", True)
    for attempt in (out.backward, lambda own: cluster.table("t").apply_gradients([1, 2, 3], own)):
        with pytest.raises(RuntimeError, match=f"^{stand_in.LOST}"):
            attempt(gradient)
    assert cluster.table("t").step == 0
