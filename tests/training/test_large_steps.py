"""Steps that take several messages and threads give the bits of those that take one."""

import collections
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import rowbank as rb
from rowbank.exchange import messages
from rowbank.net import buffers, workers
from rowbank.net.link import Link
from rowbank_kernels.cpu.spanning import spanning
from rowbank_kernels.routing import bucketize, gathering
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.state import checked_share, update
from tests.core.common import random_batch
from tests.devices.strict import StrictKernels
from tests.direct import Direct
from tests.servers import DOUBLES, addresses

ROWS = 700


def in_small_messages(patch):
    patch.setattr(messages, "_MESSAGE_BYTES", 6000)
    patch.setattr(workers, "_THREADED_VALUES", 1)
    patch.setattr(workers, "_own_cores", lambda: 3)


class Mixed(nn.Module):
    """Its lookups are batched, and one table is used twice."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Embedding(ROWS, 40, padding_idx=3), nn.Embedding(ROWS, 3)
        self.bags, self.weighed = nn.EmbeddingBag(ROWS, 16), nn.EmbeddingBag(ROWS, 8, mode="sum")
        self.weights = nn.Parameter(torch.rand(4))

    def forward(self, ids):
        outs = [self.wide(ids[:, 0]), self.narrow(ids[:, 1]), self.wide(ids[:, 2])]
        weights = self.weights.expand(len(ids), 4)
        outs += [self.bags(ids[:, 3:]), self.weighed(ids[:, :4], per_sample_weights=weights)]
        return torch.cat(outs, 1)


def train(cluster, layout, prefetched):
    torch.manual_seed(0)
    model = rb.offload(Mixed(), cluster, overrides={"*": {"sharding": layout}})
    optimizer, seen = torch.optim.Adagrad(model.parameters(), 0.1), []
    batches = [(torch.rand(300, 15) ** 3 * ROWS).long() for _ in range(5)]
    for step, ids in enumerate(rb.prefetch(batches, model) if prefetched else batches):
        optimizer.zero_grad()
        seen.append(model(ids))
        seen[-1].sin().sum().backward()
        if step % 2:
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 5.0))
        optimizer.step()
    return [own.detach().clone() for own in (*seen, *model.parameters())]


@pytest.mark.parametrize(
    "layout, options",
    [
        (rb.sharding.TableWise(1), {}),
        (rb.sharding.RowWise(), {"transport": "tcp"}),
        (rb.sharding.Grid(), {"transport": "grpc"}),
        (rb.sharding.RowWise(), {"wire_dtype": torch.float16}),
    ],
)
def test_messages_and_threads_change_no_bit(elsewhere, roomy, monkeypatch, layout, options):
    expected = train(few := elsewhere(roomy, **options), layout, False)
    in_small_messages(monkeypatch)
    for prefetched in (False, True):
        found = train(many := elsewhere(roomy, **options), layout, prefetched)
        assert all(map(torch.equal, found, expected))
        assert many.stats()["client"]["calls"] > 1.5 * few.stats()["client"]["calls"]


def test_two_messages_are_under_way_at_once_and_the_last_gradient_waits(cluster, monkeypatch):
    rows = rb.Embedding(cluster, "t", 64, sharding=rb.sharding.TableWise(0))
    in_small_messages(monkeypatch)
    meetings, call, start = (
        collections.defaultdict(lambda: threading.Barrier(2)),
        Link.call,
        Link.start,
    )
    counts, met = collections.Counter(), []

    def meet(method):
        """The first two calls on other threads go on only once both have begun."""
        if threading.current_thread() is not threading.main_thread():
            counts[method] += 1
            if counts[method] <= 2:
                met.append((method, meetings[method].wait(30)))

    monkeypatch.setattr(
        Link, "call", lambda k, name, *a: (name == "Stage" and meet(name), call(k, name, *a))[1]
    )
    monkeypatch.setattr(
        Link,
        "start",
        lambda k, name, *a, **b: (name == "Lookup" and meet(name), start(k, name, *a, **b))[1],
    )
    rows(torch.arange(200)).sum().backward()
    assert sorted(met) == [("Lookup", 0), ("Lookup", 1), ("Stage", 0), ("Stage", 1)]
    assert cluster.table("t").step == 1


@pytest.mark.skipif(DOUBLES, reason="the device merges and splits")
def test_routing_merging_and_splitting_use_the_cores(cluster, monkeypatch):
    names = [f"t{n}" for n in range(6)]
    tables = [rb.Table(name, 8, sharding=rb.sharding.TableWise(0)) for name in names]
    bags, threads = rb.EmbeddingBagCollection(cluster, tables), collections.defaultdict(set)
    monkeypatch.setattr(workers, "_THREADED_VALUES", 1)
    monkeypatch.setattr(workers, "_own_cores", lambda: 2)

    def watch(module, name):
        kernel, both = getattr(module, name), threading.Barrier(2)

        def noted(*arguments):
            if threading.get_ident() not in threads[name]:
                threads[name].add(threading.get_ident())
                both.wait(30)
            return kernel(*arguments)

        monkeypatch.setattr(module, name, noted)

    watch(bucketize, "choose_forms"), watch(gathering, "merge"), watch(gathering, "split")
    bags(random_batch(names, 50, 3, ROWS)).values().sum().backward()
    assert [len(own) for own in threads.values()] == [2, 2, 2]


@pytest.fixture
def wire(request, tmp_path):
    """A shard in this process, with four tables under SGD."""
    wire = Direct(tmp_path, 1 << 22, 0, **getattr(request, "param", dict)())
    wire.claim()
    wire.tables = [
        wire.table(number, dim=64, rule="SGD", name=f"t{number}") for number in range(1, 5)
    ]
    for table in wire.tables:
        wire.create(table)
    yield wire
    wire.close()


def stage(wire, table, ids, piece, more):
    request, arrays = wire.stage(table, ids)
    request.piece, request.more = piece, more
    return wire.call("Stage", request, arrays)


def test_only_the_last_message_must_wait_for_the_others(wire):
    stage(wire, wire.tables[0], [1], 1, True)
    for piece in (0, 2, 3):
        with pytest.raises(rb.InvalidInput, match="out of order"):
            stage(wire, wire.tables[0], [1], piece, False)
    stage(wire, wire.tables[0], [1], 0, True)
    assert stage(wire, wire.tables[0], [1], 2, False).state == pb.Verdict.READY


def test_a_step_of_several_messages_keeps_their_lookups_grouping(wire, monkeypatch):
    parts = list(zip([*wire.tables[:2], wire.tables[0]], np.arange(900).reshape(3, -1) % 500))
    for table, ids in parts:
        request, arrays = wire.lookup(table, ids)
        request.training = True
        wire.call("Lookup", request, arrays)
    monkeypatch.delattr(checked_share, "group")
    for piece, (table, ids) in enumerate(parts):
        stage(wire, table, ids, piece, piece < 2)
    wire.call("Finish", wire.finish())
    assert [state.rows for state in wire.listing().tables] == [400, 300, 0, 0]


def small_device():
    return {"kernels": StrictKernels(), "work_bytes": 16 * 200 * 256, "threads": 2}


@pytest.mark.parametrize("wire", [small_device], indirect=True)
@pytest.mark.parametrize("is_shared", [False, True])
def test_the_host_sums_only_what_overlaps_and_overfills_the_device(wire, monkeypatch, is_shared):
    threads, add_up = set(), update.sum_gradients
    monkeypatch.setattr(
        wire.journal.state.store.crew, "spans", lambda n: [(0, n // 2), (n // 2, n)]
    )
    monkeypatch.setattr(
        update, "sum_gradients", lambda *a: (threads.add(threading.get_ident()), add_up(*a))
    )
    for piece in range(4):
        stage(wire, wire.tables[0 if is_shared else piece], np.arange(150), piece, piece < 3)
    wire.call("Finish", wire.finish())
    assert [state.rows for state in wire.listing().tables] == [150, *[150 * (not is_shared)] * 3]
    assert len(threads) == 2 * is_shared


def test_a_cluster_that_grew_shard_by_shard_gets_one_segment_a_shard(forked_shards, connect):
    shards, plain = forked_shards(5), nn.EmbeddingBag(ROWS, 8)
    cluster, ours = (
        connect(addresses(shards[:2])),
        nn.EmbeddingBag.from_pretrained(plain.weight.detach().clone(), False),
    )
    rb.offload(ours, cluster, overrides={"*": {"sharding": rb.sharding.RowWise()}})
    optimizers = [torch.optim.AdamW(model.parameters(), 0.01) for model in (plain, ours)]
    for step in range(12):
        ids = torch.randint(ROWS, (40, 1 + step % 2 * 30))
        if step in (2, 4, 6):
            cluster.reshard(addresses(shards[: step // 2 + 2]))
        if step == 9:
            for shard in shards:
                shard.kill(), shard.start()
        for model, optimizer in zip((plain, ours), optimizers):
            optimizer.zero_grad()
            model(ids).sin().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] *= 0.9  # The commit must take this to every cell.
            optimizer.step()
    table, layouts = ours.weight._table.bound, cluster._trainer._layouts.values()
    assert len(table.record.cells) > 7 and [len(own.segments) for own in layouts] == [5]
    torch.testing.assert_close(ours.weight.detach().clone(), plain.weight, rtol=0, atol=1e-5)


def test_a_view_over_several_messages_keeps_them_alive():
    arrays = [np.zeros(4, np.float32) for _ in range(3)]
    alive, (view, _) = list(map(weakref.ref, arrays)), spanning(arrays)
    del arrays
    assert all(own() is not None for own in alive) and len(view) >= 12


def test_shared_buffers_leave_most_open_files_to_the_program(monkeypatch):
    monkeypatch.setattr(buffers, "_all", weakref.WeakSet())
    monkeypatch.setattr(buffers.resource, "getrlimit", lambda _: (256, 256))
    loans = [
        [pool.lend(1 << 15) for _ in range(99)] for pool in (buffers.BufferPool() for _ in "ab")
    ]
    assert [sum(loan is not None for loan in own) for own in loans] == [32, 16]
