"""What a shard's work costs follows the change, and not the size of the table."""

import functools
import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rowbank as rb
from rowbank_server.recovery.records import Kind, read_records
from rowbank_server.tiers import file_chores
from tests.checkpoints.support import manifest
from tests.core.common import total, train_on
from tests.direct import Direct
from tests.recovery.forked import ForkedServer
from tests.recovery.workload import assert_same, contents
from tests.servers import disk_bytes
from tests.tiers.test_limits_on_rows import PLAIN, eventually


def filled(cluster, rows, dim=4, name="t", **settings):
    module = rb.Embedding(cluster, name, dim, **PLAIN | settings)
    for ids in torch.arange(rows).split(20_000):
        cluster.table(name).write(ids, ids[:, None].expand(-1, dim).float())
    return module


@pytest.mark.parametrize("restart", ["none", "kill", "stop"])
def test_an_increment_reads_only_what_changed(servers, connect, tmp_path, restart):
    (server,) = servers(hot_memory="64KiB")
    cluster = connect(server.address)
    rows = filled(cluster, 60_000)
    cluster.save(tmp_path / "base")
    train_on(rows, torch.arange(0, 60_000, 40))  # More than the hot tier holds.
    cluster.table("t").delete([1, 2, 3])
    if restart != "none":
        getattr(server, restart)()
        server.start()
    before = total(cluster, "scanned_rows")
    cluster.save(tmp_path / "increment", base=tmp_path / "base")
    assert total(cluster, "scanned_rows") - before <= 1503
    assert total(cluster, "cold_rows") > 58_000
    (table,) = manifest(tmp_path / "increment")["tables"]
    assert table["incremental"] and sum(part["rows"] for part in table["parts"]) == 1503
    copy = connect(server.address, namespace="copy")
    copy.load(tmp_path / "increment")
    assert_same(contents(copy), contents(cluster))


def test_a_point_writes_only_what_changed(servers, connect):
    (server,) = servers()
    cluster = connect(server.address)
    rows = filled(cluster, 50_000, dim=16)
    for round_ in range(3):
        server.stop()
        server.start()
        train_on(rows, torch.arange(100) + 50 * round_)
    expected = contents(cluster)
    server.stop()
    first, *later = (own.stat().st_size for own in sorted(server.data_dir.glob("points/*/*.rows")))
    assert first > 50_000 * 96 and len(later) == 3 and max(later) < 100 * 96 + 2000
    server.start(hot_memory="256KiB")
    assert_same(contents(cluster), expected)


def test_deleted_ids_leave_nothing_and_an_older_base_still_works(servers, connect, tmp_path):
    (server,) = servers(hot_memory="256KiB")
    cluster = connect(server.address)
    filled(cluster, 60_000), filled(cluster, 10, name="calm")
    cluster.save(tmp_path / "base")
    cluster.table("t").delete(torch.arange(5, 60_000))
    eventually(lambda: disk_bytes(server.data_dir) < 400_000)
    server.start()
    cluster.save(tmp_path / "increment", base=tmp_path / "base")
    assert total(cluster, "scanned_rows") < 100
    kinds = {
        t["spec"]["name"]: t["incremental"] for t in manifest(tmp_path / "increment")["tables"]
    }
    assert kinds == {"t": False, "calm": True}
    copy = connect(server.address, namespace="copy")
    copy.load(tmp_path / "increment")
    assert len(copy.table("t")) == 5
    assert_same(contents(copy), contents(cluster))


@pytest.mark.parametrize(
    ("what", "ending"), [("rows", "stop"), ("rows", "kill"), ("counts", "none"), ("hot", "stop")]
)
def test_a_dropped_table_gives_its_space_back(servers, connect, what, ending):
    (server,) = servers(hot_memory="64MiB" if what == "hot" else "256KiB")
    cluster = connect(server.address)
    filled(cluster, 10, name="kept")
    if what == "counts":
        train_on(rb.Embedding(cluster, "t", 1, admit_after=2), torch.arange(100_000))
    else:
        filled(cluster, 20_000, dim=64)
    server.stop()
    server.start()
    assert disk_bytes(server.data_dir) > 3e6
    cluster.drop_table("t")
    if ending != "none":
        getattr(server, ending)()
        server.start()
    eventually(lambda: disk_bytes(server.data_dir) < 400_000)
    assert len(cluster.table("kept")) == 10
    if what == "counts":  # The compaction's files were read ahead.
        eventually(lambda: total(cluster, "files_read_ahead"))


def test_expiry_keeps_up_with_new_ids(servers, connect):
    (server,) = servers(hot_memory="1MiB")
    cluster = connect(server.address)
    rows, most = rb.Embedding(cluster, "t", 4, expire_after_steps=4), 0
    for ids in torch.arange(60 * 10_000).split(10_000):
        train_on(rows, ids * (0x9E3779B97F4A7C15 - 2**64))
        most = max(most, cluster.stats()["tables"]["t"]["rows"])
    assert 40_000 < most <= 3 * 40_000 and total(cluster, "cold_writes") > 600_000
    assert len(cluster.table("t")) == 40_000

    def scanned_by_len():
        before = total(cluster, "scanned_rows")
        assert len(cluster.table("t")) == 40_000
        return total(cluster, "scanned_rows") - before

    assert 0 in (scanned_by_len() for _ in range(200))  # A sweep may still be ending.


def test_reading_unknown_ids_evicts_nothing(servers, connect):
    (server,) = servers(hot_memory="64KiB")
    cluster = connect(server.address)
    filled(cluster, 900)
    for _ in range(20):
        cluster.table("t").read(torch.arange(10_000, 12_000))
    assert (total(cluster, "hot_rows"), total(cluster, "hot_evictions")) == (900, 0)


def test_a_load_into_full_tiers_evicts_nothing_and_searches_nothing(servers, connect):
    (server,) = servers(hot_memory="64KiB", warm_memory="64KiB")
    cluster = connect(server.address)
    filled(cluster, 60_000)
    assert total(cluster, "cold_rows") > 57_000
    assert (total(cluster, "hot_evictions"), total(cluster, "cold_reads")) == (0, 0)
    assert torch.equal(cluster.table("t").read(torch.arange(60_000))[:, 0], torch.arange(60_000.0))


@pytest.mark.parametrize("restart", ["none", "kill", "stop"])
def test_rows_are_found_whatever_the_order_in_which_they_spilled(servers, connect, restart):
    (server,) = servers(hot_memory="16KiB")
    cluster = connect(server.address)
    filled(cluster, 5000, name="old")
    cluster.drop_table("old")  # The next table takes its cell's number.
    filled(cluster, 0)
    table, expected = cluster.table("t"), {}
    for value, start in enumerate([4000, 0, 4500, 2**63 - 1001, -1000, 2**62, -1500]):
        table.write(ids := torch.arange(start, start + 1000), torch.full((1000, 4), float(value)))
        expected |= dict.fromkeys(ids.tolist(), value)
        if restart != "none" and value == 2:
            getattr(server, restart)()
            server.start()
            table.write([1], torch.zeros(1, 4) + expected[1])
        assert table.read(list(expected))[:, 0].tolist() == list(expected.values())
        assert len(table) == len(expected)
    assert total(cluster, "cold_rows") > 5000


def hold_cold_reads(gate):
    """In the shard's process: a read of RocksDB waits for as long as the file exists."""
    from rowbank_server.tiers.rocks import Rocks

    get = Rocks.get

    def slow_get(*arguments):
        get(*arguments)
        while gate.exists():
            gate.with_name("reached").touch()
            time.sleep(0.01)

    Rocks.get = slow_get


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_cold_read_holds_up_nobody(connect, tmp_path, transport):
    server, gate = ForkedServer(tmp_path / "shard", hot_memory="64KiB"), tmp_path / "gate"
    try:
        server.start(prepare=functools.partial(hold_cold_reads, gate))
        cluster = connect(server.address)
        filled(cluster, 20_000)
        hot, ids = filled(cluster, 1, name="hot", resident=True), torch.arange(3000, 5000)
        server.stop()
        server.start(prepare=functools.partial(hold_cold_reads, gate))
        reader = connect(server.address, read_only=True, transport=transport).table("t")
        gate.touch()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(reader.read, ids)
            eventually((tmp_path / "reached").exists)
            train_on(hot, [0])
            assert cluster.table("hot").read([0]).tolist() == [[-1] * 4] and not reading.done()
            gate.unlink()
            assert torch.equal(reading.result()[:, 0], ids.float())
    finally:
        server.kill()


def hold_kept_rows(gate, name):
    """In the shard's process: that work on a snapshot's file waits while the gate exists."""
    from rowbank_server.tiers import kept_rows

    owner = kept_rows.KeptRows if name == "_remove" else kept_rows
    work = getattr(owner, name)

    def slow_work(*arguments):
        while gate.exists():
            gate.with_name("reached").touch()
            time.sleep(0.01)
        work(*arguments)

    setattr(owner, name, slow_work)


@pytest.mark.parametrize("work", ["copy", "_write", "_remove"])
def test_the_file_of_a_scans_old_rows_holds_up_nobody(connect, tmp_path, work):
    server, gate = ForkedServer(tmp_path / "shard"), tmp_path / "gate"
    try:
        server.start(prepare=functools.partial(hold_kept_rows, gate, work))
        cluster = connect(server.address, timeout=10)
        rows = filled(cluster, 40_000)
        pages = connect(server.address, read_only=True).table("t").scan(1000)
        first = next(pages)
        gate.touch()
        train_on(rows, torch.arange(40_000))
        with ThreadPoolExecutor(1) as pool:
            rest = pool.submit(list, pages)
            try:
                eventually((tmp_path / "reached").exists)
                train_on(rows, [0])
                assert cluster.table("t").read([0]).tolist() == [[-2] * 4]
            finally:
                gate.unlink()
            seen = torch.cat([page[1][:, 0] for page in (first, *rest.result())])
        assert torch.equal(seen, torch.arange(40_000).float())
    finally:
        server.kill()


def test_a_growing_file_is_sent_to_the_disk_in_stretches(tmp_path, monkeypatch):
    sent, real = queue.SimpleQueue(), file_chores._sync_file_range

    def noting(fd, start, size, flags):
        sent.put((start.value >> 20, size.value >> 20, real(fd, start, size, flags)))

    monkeypatch.setattr(file_chores, "_sync_file_range", noting)
    behind = file_chores.WriteBehind(start=8 << 20)
    with open(tmp_path / "file", "wb", 0) as file:
        for _ in range(5):
            file.write(bytes(8 << 20))
            behind.follow(file.fileno(), file.tell())
            if behind._writing:
                behind._writing.result()
    assert [sent.get_nowait() for _ in range(sent.qsize())] == [(8, 8, 0), (16, 16, 0)]


def test_the_log_leaves_the_page_cache_behind_its_end(tmp_path, monkeypatch):
    freed, real = [], os.posix_fadvise
    monkeypatch.setattr(os, "posix_fadvise", lambda *args: freed.append(args[1:]) or real(*args))
    shard = Direct(tmp_path, 8192, 0)
    log = shard.journal.log
    for sequence in range(1, 5):
        log.append(Kind.WRITE, sequence, bytes([sequence]) * (16 << 20), durable=False)
        log._behind._writing.result()
    assert freed == [(0, size << 20, os.POSIX_FADV_DONTNEED) for size in (16, 32, 48)]
    records = read_records(shard.directory.log_file(log.number))
    assert [record.data[-1] for record in records if record.kind == Kind.WRITE] == [1, 2, 3, 4]
    shard.close()


def test_one_wide_table_does_not_shrink_the_slices_of_a_point(servers, connect):
    (server,) = servers()
    cluster = connect(server.address)
    filled(cluster, 100_000), filled(cluster, 1, dim=4096, name="wide", optimizer=rb.optim.Adam())
    server.stop()
    (layer,) = server.data_dir.glob("points/*/*.rows")
    assert layer.stat().st_size > 100_000 * 48 and len(list(read_records(layer))) < 100
