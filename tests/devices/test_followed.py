"""Followed models on a trainer's GPU, or on the stand-in for one."""

import copy
import gc
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import rowbank as rb
from rowbank.exchange import repeats, sums
from rowbank.exchange.inputs import read_batch
from tests.core.common import random_batch
from tests.devices import stand_in
from tests.devices.stand_in import ON_GPU, counted
from tests.follow.twins import ROWS, Model, batch
from tests.models.test_programs import TORCHRUN, run

pytestmark = pytest.mark.trainer


def rows_of(model):
    return [own.weight.detach().to("cpu", copy=True) for own in (model.users, model.items)]


def twins(cluster, device):
    plain = Model()
    return plain, rb.offload(copy.deepcopy(plain), cluster).to(device)


@pytest.mark.parametrize("ids_move", [False, True])
def test_adamw_with_clipping_equals_plain_torch(cluster, device, ids_move):
    plain, ours = twins(cluster, device)
    before = rows_of(plain)
    for model, where in ((plain, "cpu"), (ours, device if ids_move else "cpu")):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
        for step in range(5):
            optimizer.zero_grad()
            model(batch(step).to(where)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
            optimizer.step()
    assert ours.users.weight.device == device
    assert (rows_of(plain)[0] - before[0]).abs().max() > 0.01
    torch.testing.assert_close(rows_of(ours), rows_of(plain), rtol=0, atol=1e-5)


@pytest.mark.parametrize("tables_move", [True, False])
def test_autocast_with_a_scaler_skips_an_overflow(cluster, device, tables_move):
    """A table that stays on the host gets its scale by a copy from the loss's device."""
    plain = nn.Embedding(ROWS, 4)
    ours = rb.offload(copy.deepcopy(plain), cluster).to(device if tables_move else "cpu")
    for table, where in ((plain, torch.device("cpu")), (ours, device)):
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        scaler = torch.amp.GradScaler(where.type, init_scale=1024)
        for step in range(4):
            optimizer.zero_grad()
            with torch.autocast(where.type, torch.float16):
                loss = table(batch(step)).to(where).sin().sum() * (torch.inf if step == 1 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update()
        assert scaler.get_scale() == 512
    assert cluster.table(cluster.tables()[0]).step == 3
    rows = ours.weight.detach().to("cpu", copy=True)
    torch.testing.assert_close(rows, plain.weight, rtol=0, atol=1e-5)


def test_a_lookup_on_a_side_stream_is_stepped_on_another(cluster, device):
    (plain, ours), module = twins(cluster, device), torch.get_device_module(device)
    for model in (plain, ours):
        optimizer = torch.optim.SGD([model.users.weight], 0.1)
        for step in range(3):
            optimizer.zero_grad()
            with (
                module.stream(module.Stream(device)),
                torch.autograd.set_multithreading_enabled(ON_GPU),
            ):
                model.users(batch(step)).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(rows_of(ours), rows_of(plain), rtol=0, atol=1e-5)


def test_loader_workers_outlive_an_epoch_of_prefetching(cluster, device):
    """A forked worker dies if its collector frees a buffer that is on the GPU."""
    (plain, ours), samples = twins(cluster, device), torch.cat([batch(step) for step in range(6)])
    loader = DataLoader(samples, 24, num_workers=1)
    stand_in.counts.clear()
    for model in (plain, ours):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            gc.collect(), gc.set_debug(gc.DEBUG_SAVEALL)
            try:
                for ids in rb.prefetch(loader, model) if model is ours else loader:
                    optimizer.zero_grad()
                    model(ids).backward()
                    optimizer.step()
                gc.collect()
                assert [o for o in gc.garbage if isinstance(o, torch.Tensor) and not o.is_cpu] == []
            finally:
                gc.set_debug(0), gc.garbage.clear()
    assert stand_in.counts["other devices opened"] == 0
    torch.testing.assert_close(rows_of(ours), rows_of(plain), rtol=0, atol=1e-5)


def test_the_trainer_is_the_thread_of_the_lookup(cluster, device):
    rb.Embedding(cluster, "t", 4).to(device)(torch.arange(3)).sum().backward()
    assert cluster._job.trainer_thread == threading.get_ident()


def test_topk_answers_on_the_queries_device(cluster, device):
    plain, _ = twins(cluster, device)
    queries = torch.randn(5, 16)
    ids, scores = cluster.table("users").topk(queries.to(device), 7)
    assert ids.device == device
    expected = (queries @ plain.users.weight.detach().T).topk(7)
    torch.testing.assert_close([scores.cpu(), ids.cpu()], list(expected))


@pytest.mark.parametrize("weighted", [False, True])
def test_ids_on_the_device_are_numbered_there_with_the_same_bits(
    elsewhere, roomy, device, monkeypatch, weighted
):
    monkeypatch.setattr(repeats, "_LEAST_IDS", 1)
    tables = [
        rb.Table("ab", 8, ["a", "b"], sharding=rb.sharding.RowWise()),
        rb.Table("c", 12, sharding=rb.sharding.ColumnWise(3)),
    ]
    jagged, results = random_batch(list("abc"), 400, 2, 30, weighted=weighted), []
    found = repeats.find_repeats(read_batch(jagged.to(device)))
    assert len(found) == len(jagged.values()) and np.count_nonzero(found == 0) == 90
    for where in ("cpu", device):
        bags = rb.EmbeddingBagCollection(cluster := elsewhere(roomy), tables).to(device)
        (out := bags(jagged.to(where)).values()).sin().sum().backward()
        results.append(
            [out.detach().cpu(), *(cluster.table(t.name).read(range(30)) for t in tables)]
        )
    assert all(map(torch.equal, *results))


def test_no_sum_on_the_device_walks_all_of_a_popular_ids_gradients(device, monkeypatch):
    into = torch.where(torch.rand(20_000) < 0.9, 3, torch.randint(5, 50, (20_000,))).int()
    rows, longest, bag = torch.randn(20_000, 4), [], torch.nn.functional.embedding_bag

    def noted(terms, matrix, starts, **settings):
        longest.append(max(np.diff([*starts.tolist(), len(terms)])))
        return bag(terms, matrix, starts, **settings)

    monkeypatch.setattr(torch.nn.functional, "embedding_bag", noted)
    found = sums.add_up(rows.to(device), into.to(device), 52).cpu()
    expected = torch.zeros(52, 4, dtype=torch.float64).index_add_(0, into, rows.double())
    assert max(longest) == 256
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=2e-4)


@counted
def test_mixed_widths_send_an_index_for_each_column_and_not_each_value(cluster, device):
    bags = rb.EmbeddingBagCollection(cluster, [rb.Table("a", 64), rb.Table("b", 1)]).to(device)
    stand_in.counts.clear()
    out = bags(rb.JaggedBatch(["a", "b"], [7] * 2000, [1] * 2000)).values()
    out.sum().backward()
    assert stand_in.counts["most indices"] <= 2100 and out.shape == (1000, 65)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_large_step_is_copied_straight_to_and_from_shared_memory(
    connect, roomy, device, transport
):
    plain = nn.Embedding(10**5, 128)
    cluster = connect(roomy[:2], transport=transport)
    ours = rb.offload(
        copy.deepcopy(plain), cluster, overrides={"*": {"sharding": rb.sharding.RowWise()}}
    ).to(device)
    batches = [torch.randperm(10**5)[:70_000] for _ in range(3)]  # Two messages for each shard.
    for model in (plain, ours):
        optimizer, _ = torch.optim.SGD(model.parameters(), 0.1), stand_in.counts.clear()
        for ids in rb.prefetch(batches, model) if model is ours else batches:
            optimizer.zero_grad()
            model(ids).square().sum().backward()
            optimizer.step()
    moved = 2 * 3 * 70_000 * 512 * (transport == "shm" and not ON_GPU)
    assert stand_in.counts["shared bytes"] == moved
    torch.testing.assert_close(ours.weight.detach().cpu(), plain.weight, rtol=0, atol=1e-5)


@pytest.mark.skipif(not ON_GPU, reason="the stand-in has no collectives")
def test_two_ranks_share_the_gpu(roomy, namespace):
    ran = run(*TORCHRUN, "-m", "tests.follow.ranks", namespace, "cuda", shards=roomy[:2])
    assert ran.count("ok") == 2
