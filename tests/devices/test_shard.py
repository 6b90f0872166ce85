"""What a shard asks of its device, counted on the strict one."""

import copy
import json

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.tiers.device import Device
from tests.core.common import random_batch, total, train_on
from tests.devices.strict import LOST, StrictKernels
from tests.direct import Direct

IDS = np.arange(500)


@pytest.fixture
def wire(tmp_path):
    """A hot tier of about a thousand rows of width 64."""
    wire = Direct(tmp_path, 320_000, 0, StrictKernels())
    wire.claim()
    wire.record = wire.table(1, dim=64, rule="SGD")
    wire.create(wire.record)
    wire.call("Write", *wire.write(wire.record, IDS, 1))
    yield wire
    wire.close()


def cost(wire, *call):
    """The counts of a call, with the work that follows its reply."""
    counts = wire.shard.kernels.counts
    counts.clear()
    wire.call(*call)
    wire.journal.settle()
    return counts.copy()


def test_a_hot_step_waits_once_and_uploads_its_gradient_when_it_is_staged(wire):
    lookup = cost(wire, "Lookup", *wire.lookup(wire.record, IDS))
    stage = cost(wire, "Stage", *wire.stage(wire.record, IDS))
    finish = cost(wire, "Finish", wire.finish())
    assert [own["syncs"] for own in (lookup, stage, finish)] == [1, 0, 0]
    assert [own["bytes up"] for own in (lookup, stage, finish)] == [0, 500 * 256, 0]


def test_catching_up_idle_rows_adds_no_wait(servers, connect):
    """Each step meets rows that were uploaded under another rule, and rows that have been idle."""
    (server,) = servers(strict=True, device="cpu")
    cluster, counts = connect(server.address), server.data_dir.with_suffix(".counts")
    plain = torch.nn.Embedding(500, 16)
    model = rb.offload(copy.deepcopy(plain), cluster)
    assert model(torch.tensor(3)).equal(plain.weight[3])
    before = json.loads(counts.read_text())["syncs"]
    for each in (plain, model):
        optimizer = torch.optim.AdamW(each.parameters(), 0.1)
        for step in range(10):
            each(torch.arange(step % 7, 500, 9)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(model(torch.arange(500)), plain.weight)
    assert json.loads(counts.read_text())["syncs"] - before == 11  # One for each lookup.


def test_a_reply_is_narrowed_before_it_leaves_the_device(wire):
    request, arrays = wire.lookup(wire.record, IDS)
    request.wire_type = 1
    assert cost(wire, "Lookup", request, arrays)["bytes down"] == 500 * 128


def test_all_the_rows_that_a_call_displaces_leave_with_one_wait(wire):
    hot = wire.journal.state.store.hot
    wire.call("Stage", *wire.stage(wire.record, np.arange(1000, 4000)))
    counts = cost(wire, "Finish", wire.finish())
    assert hot.evictions and hot.index.count < 3000  # Some were evicted, and some turned away.
    assert counts["syncs"] == 1


def test_the_written_rows_that_do_not_fit_leave_with_one_wait(wire):
    store = wire.journal.state.store
    counts = cost(wire, "Write", *wire.write(wire.record, np.arange(1000, 4000), 2, number=1))
    assert store.cold.writes > 2000 and not store.hot.evictions
    assert counts["syncs"] == 1


def test_a_table_that_cannot_be_compiled_is_refused_before_it_is_logged(wire):
    before = wire.listing().position.sequence
    with pytest.raises(rb.Error, match="table 'table 2', of width 169, cannot be compiled.*ptxas"):
        wire.create(wire.table(2, dim=169))
    listing = wire.call("List", pb.ListRequest(header=wire.header))
    assert (listing.position.sequence, len(listing.tables)) == (before, 1)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_rows_and_gradients_cross_in_pinned_memory(servers, connect, transport):
    (server,) = servers(strict=True, device="cpu")
    rows = rb.Embedding(connect(server.address, transport=transport), "t", 64)
    for _ in range(3):
        train_on(rows, IDS)
    counts = json.loads(server.data_dir.with_suffix(".counts").read_text())
    assert counts["bytes down"] == 3 * 500 * 256 < counts["bytes up"] + 1
    assert counts["pageable bytes"] == 0


def test_the_reserved_memory_is_enough_for_every_batch_that_is_let_in(servers, connect):
    """A neighbour has taken the rest. A step of several calls is far more than the reserve."""
    (small,) = servers(strict=True, device="cpu", hot_memory="256KiB", work_memory="2MiB")
    (plain,) = servers(strict=False, device="cpu")
    results = []
    for server in (plain, small):
        cluster, generator = connect(server.address, timeout=10), torch.Generator().manual_seed(0)
        bags = rb.EmbeddingBagCollection(cluster, [rb.Table("t", 30)], rb.optim.Adam(0.1))
        for calls in (1, 40, 3):
            batches = [random_batch(["t"], 300, 5, 50_000, generator, True) for _ in range(calls)]
            sum(bags(batch).values().sin().sum() for batch in batches).backward()
        results.append(torch.cat([rows for _, rows in cluster.table("t").scan()]))
    assert torch.equal(*results) and results[0].nbytes > 2 << 20 and total(cluster, "cold_rows")
    with pytest.raises(rb.Error, match="a lookup may need .* --work-memory"):
        cluster.table("t").read(torch.arange(20_000))
    assert "out of memory" not in small.log


@pytest.mark.parametrize(("free", "reserved"), [(80 << 30, 4 << 30), (6 << 30, 3 << 29)])
def test_by_default_a_small_device_is_mostly_left_to_others(free, reserved):
    kernels = StrictKernels(greedy_neighbour=True)
    kernels._capacity = free
    Device(kernels, None)
    assert kernels.free_bytes() == reserved


@pytest.mark.parametrize("busy", [True, False])
def test_a_lasting_error_stops_the_shard_and_a_restart_loses_nothing(servers, connect, busy):
    (server,) = servers(strict=True, device="cpu")
    cluster = connect(server.address)
    train_on(
        rb.Embedding(cluster, "t", 4, optimizer=rb.optim.SGD(1), init=rb.init.Constant(0)), [1]
    )
    table = connect(server.address, timeout=1, read_only=True).table("t")
    server.data_dir.with_suffix(".fail").touch()
    if busy:
        with pytest.raises(rb.ShardUnavailable):
            table.read([1])
    assert server.process.wait(60) == 1 and LOST in server.log
    server.data_dir.with_suffix(".fail").unlink()
    server.start()
    assert cluster.table("t").read([1]).tolist() == [[-1] * 4]
