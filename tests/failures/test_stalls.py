"""What one user of a shard does must not hold up or crowd out the others."""

import contextlib
import functools
import os
import resource
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank.tables.snapshot import Snapshot
from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_proto import limits
from rowbank_proto.v1 import shard_pb2 as pb
from tests.direct import Direct, finished
from tests.recovery.forked import ForkedServer
from tests.servers import DOUBLES, addresses
from tests.training.pushes import counter, push, value


def compile_slowly(flag):
    """Runs in a shard: compiling for width 77 lasts for as long as the file that it makes."""

    def prepare(self, dim, *rest):
        if dim == 77:
            flag.touch()
        while flag.exists():
            time.sleep(0.01)

    CpuKernels.prepare = prepare


@pytest.mark.skipif(DOUBLES, reason="the doubles compile nothing")
def test_steps_go_on_while_a_new_table_compiles(tmp_path, connect, elsewhere):
    server, flag = ForkedServer(tmp_path / "shard"), tmp_path / "compiling"
    server.launch(prepare=functools.partial(compile_slowly, flag))
    try:
        assert server.came_up()
        rows = counter(cluster := connect(server.address, timeout=10))
        with ThreadPoolExecutor(1) as pool:
            creating = pool.submit(rb.Embedding, elsewhere(server.address), "t", 77)
            while not (flag.exists() or creating.done()):
                time.sleep(0.01)
            try:
                push(rows)
                assert value(cluster) == 1 and not creating.done()
            finally:
                flag.unlink()
            assert creating.result()(torch.tensor([1])).shape == (1, 77)
    finally:
        server.kill()


def test_readers_at_their_limits_keep_out_no_save_mirror_or_move(
    servers, connect, elsewhere, tmp_path
):
    pair = servers(2)
    push(rows := counter(cluster := connect(pair[0].address, timeout=20)))
    reader = connect(pair[0].address, read_only=True, timeout=2)
    with contextlib.ExitStack() as stack:
        for lenient in [True, False] * limits.MAX_SNAPSHOTS:
            stack.enter_context(Snapshot(reader._catalog, ["counter"], lenient=lenient))
        with pytest.raises(rb.InvalidInput, match="at most 16 rankings"):
            reader.table("counter").topk([1.0], 1)
        push(rows)
        cluster.save(tmp_path / "saved")
        cluster.mirror(target := elsewhere(pair[0].address))
        cluster.reshard(addresses(pair))
    assert value(target) == value(cluster) == 2


def test_rankings_take_turns_and_pause_no_change(cluster, connect, monkeypatch):
    push(counter(cluster))
    reader, methods = connect(cluster.addresses, read_only=True), set()
    for link in reader._connection.links:
        call = link.call
        monkeypatch.setattr(link, "call", lambda m, *a, call=call: methods.add(m) or call(m, *a))
    table = reader.table("counter")
    with ThreadPoolExecutor(3 * limits.MAX_SNAPSHOTS) as pool:
        best = list(pool.map(lambda _: table.topk([1.0], 1)[1].item(), range(100)))
    assert best == [1] * 100 and "Snapshot" in methods and "Hold" not in methods


def test_open_scans_keep_their_rows_out_of_memory(tmp_path):
    """Python's tracing sees NumPy's arrays, and not mapped files."""
    shard, count, scans = Direct(tmp_path / "shard", 128 << 20, 0), 600_000, 4
    try:
        shard.claim()
        shard.create(table := shard.table(1, rule="SGD"))

        def write(value):
            for at, ids in enumerate(np.split(np.arange(count), 12)):
                shard.call("Write", *shard.write(table, ids, value, f"{value} {at}"))

        write(1.0)
        tracemalloc.start()
        for name in map(str, range(scans)):
            shard.snapshot(name, table)
            first = pb.ScanRequest(header=shard.header, name=name, cell=table.generation, limit=9)
            shard.call("Scan", first)
        write(2.0)
        for name in map(str, range(scans)):  # Reading a row that was kept waits for its writer.
            first.name = name
            shard.call("Scan", first)
        held = tracemalloc.get_traced_memory()[0]
        assert held < 8 * count * scans  # An id takes 8 bytes, and its old row's entry 46.
        assert shard.shard.readers.find("default", "0")._kept.count == count
        tracemalloc.stop()
        found = finished(shard.scan("0", table, limit=8192))
        assert len(found) == count and {value for value, _ in found.values()} == {1.0}
    finally:
        tracemalloc.stop()
        shard.close()


def test_a_shard_that_is_out_of_descriptors_is_tried_again(servers, connect, caplog):
    (server,) = servers()
    cluster, pid = connect(server.address, transport="shm"), server.process.pid
    push(rows := counter(cluster))
    cluster.tables()
    usual, used = resource.prlimit(pid, resource.RLIMIT_NOFILE), os.listdir(f"/proc/{pid}/fd")
    lowest_free = min(set(range(len(used) + 1)) - set(map(int, used)))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (lowest_free, usual[1]))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: rows(torch.arange(50_000)).sum().item())  # It needs buffers.
        while not ("waiting up to" in caplog.text or reading.done()):
            time.sleep(0.01)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
        assert reading.result() == 16 and "waiting up to" in caplog.text
