"""Disk use stays bounded, and a disk that takes no more loses nothing."""

import contextlib
import resource
from unittest import mock

import pytest
import torch

import rowbank as rb
from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_proto.errors import Busy
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.recovery import log
from rowbank_server.recovery.directory import DataDirectory
from rowbank_server.recovery.records import Kind, read_records
from rowbank_server.settings import Settings
from rowbank_server.shard.handlers import Shard
from tests.recovery.wire import Wire
from tests.recovery.workload import assert_same, contents, train
from tests.servers import disk_bytes


@contextlib.contextmanager
def room_for(server, size):
    """Let the server's log grow by only so much."""
    (segment,) = (server.data_dir / "log").iterdir()
    pid, kind = server.process.pid, resource.RLIMIT_FSIZE
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (segment.stat().st_size + size, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


def test_points_bound_the_disk_and_report_their_pause(servers, connect):
    (server,) = servers(log_size="1MiB")
    cluster = connect(server.address)
    rb.Embedding(cluster, "t", 64, optimizer=rb.optim.SGD(lr=0.1))
    peak = 0
    for _ in range(200):  # 50 MB of updates to 256 kB of rows.
        cluster.table("t").apply_gradients(range(1000), torch.ones(1000, 64))
        peak = max(peak, disk_bytes(server.data_dir))
    shard = cluster.stats()["shards"][0]
    assert peak < 7 << 20
    assert shard["recovery_points"] >= 20
    assert shard["recovery_point_pause_seconds"] > 0
    assert "paused for" in server.log


def test_a_full_disk_refuses_updates_and_loses_nothing(servers, connect):
    (server,) = servers()
    calm, cluster = connect(server.address, namespace="calm"), connect(server.address)
    train(calm, range(6))
    train(cluster, range(3))
    table, before = cluster.table("adam"), contents(cluster)
    ids, ones = range(100), torch.ones(100, 8)
    for room in (0, 1000):  # With the second, part of a record is written.
        with room_for(server, room):
            with pytest.raises(rb.StorageError, match=r"refused.*\.log cannot be written.*full"):
                table.write(ids, ones)
            assert table.read(ids).shape == (100, 8)
            with pytest.raises(rb.StorageError, match="refused"):
                table.apply_gradients(ids, ones)
        assert_same(contents(cluster), before)
    train(cluster, range(3, 6))

    # A commit may already hold on other shards, so it is put off and not refused.
    with Wire(server.address, "raw") as wire:
        record = wire.table(1)
        wire.create(record)
        wire.call("Stage", *wire.stage(record, [1]))
        with room_for(server, 10), pytest.raises(Busy, match=r"commit is waiting.*full"):
            wire.call("Finish", wire.finish())
        assert wire.call("Finish", wire.finish()).state == pb.Verdict.COMMITTED

    server.start()
    assert "torn" not in server.log
    assert_same(contents(cluster), contents(calm))


def test_updates_are_refused_while_there_is_still_room_to_recover(tmp_path):
    directory = DataDirectory(tmp_path)
    directory.check_space(1000)
    with pytest.raises(rb.StorageError, match=rf"disk of {tmp_path} is full"):
        directory.check_space(2**60)
    directory.close()


def pad_nothing():
    log._PAGE_BYTES = 1


def test_a_reused_log_file_replays_only_its_new_records(forked_shards, connect):
    """Unpadded writes of one size make an old, whole record start just where the new ones end."""
    (server,) = forked_shards(1, log_size="64KiB", hot_memory="1MiB")
    server.start(prepare=pad_nothing)
    cluster, ids = connect(server.address), range(100)
    rb.Embedding(cluster, "t", 8)
    table, value = cluster.table("t"), 0

    def ends_in_an_old_record():
        *_, path = sorted((server.data_dir / "log").iterdir())
        with contextlib.suppress(rb.StorageError):
            numbers = [record.sequence for record in read_records(path)]
            return numbers != sorted(numbers)

    for _ in range(2):
        for _ in range(1000):
            value += 1
            table.write(ids, torch.full((100, 8), value))
            if cluster.stats() and ends_in_an_old_record():  # By then any point has begun.
                break
        else:
            pytest.fail("no log file was reused")
        server.start(prepare=pad_nothing)
        assert table.read(ids).unique().tolist() == [value]
    assert server.log.count("unused space") == 2
    server.stop()
    assert not (server.data_dir / "points/spare").exists()


def test_a_reused_log_file_is_written_in_whole_pages_and_never_cut(tmp_path):
    directory = DataDirectory(tmp_path)
    journal = Shard(directory, Settings(tmp_path, hot_bytes=8192), CpuKernels())._journal
    (tmp_path / "old").write_bytes(b"x" * 350_000)
    directory.spares.keep(tmp_path / "old", "log", 200_000)
    journal.log.start_file(0, durable=False, reuse=True)
    path, written = directory.log_file(journal.log.number), []
    for sequence, size in enumerate((10, 5000, 30, 9000), 1):
        written.append(bytes([sequence]) * size)
        journal.log.append(Kind.WRITE, sequence, written[-1], durable=False)
        records = list(read_records(path, open_since=1))
        assert [record.data for record in records] == written
        assert path.read_bytes().index(b"x" * 100, records[-1].end) % log._PAGE_BYTES == 0
    with mock.patch.object(journal.log, "_open", side_effect=OSError), pytest.raises(OSError):
        journal.log.start_file(4, durable=False, reuse=False)
    journal.log.append(Kind.WRITE, 5, b"over the end", durable=False)
    journal.log.start_file(5, durable=False, reuse=False)
    journal.log.append(Kind.WRITE, 6, b"in the next file", durable=False)
    journal.close()
    assert path.stat().st_size == 350_000

    def replayed(since):
        with contextlib.closing(log.Log(directory, 1)) as again:
            return [record.data for _, record in again.replay(since)]

    assert replayed(0) == [*written, b"over the end", b"in the next file"]
    directory.log_file(2).unlink()  # As after a crash just before it was made.
    assert replayed(0) == [*written, b"over the end"]
    directory.close()


@pytest.mark.parametrize("log_bytes", [None, 1 << 30])
def test_a_slow_replay_makes_a_point_due_unless_the_log_has_a_size(tmp_path, log_bytes):
    directory = DataDirectory(tmp_path)
    settings = Settings(tmp_path, hot_bytes=8192, log_bytes=log_bytes)
    journal = Shard(directory, settings, CpuKernels())._journal
    for seconds, due in ((7, False), (2, log_bytes is None)):
        with mock.patch("rowbank_server.recovery.journal.time") as time:
            time.monotonic.side_effect = [0, seconds]
            with journal.timing():
                pass
        assert journal.is_point_due() == due
    journal.close()
    directory.close()


def test_a_point_gets_its_share_of_the_time_however_long_the_calls_are(tmp_path, monkeypatch):
    monkeypatch.setattr("rowbank_server.recovery.drafts._SLICE_SECONDS", -1)
    monkeypatch.setattr("rowbank_server.tiers.captures._MOST_STRIPES", 1)
    directory = DataDirectory(tmp_path)
    shard = Shard(directory, Settings(tmp_path, hot_bytes=8192), CpuKernels())
    shard._journal.state.store.stripes.ends[:] = 1
    shard._journal.take_point()
    shard.upkeep.do_urgent()
    assert shard._journal.advance_point()
    shard._journal._seconds += 1000  # As after a very long call.
    shard.upkeep.do_urgent()
    assert not shard._journal.advance_point()
    shard.close()
    directory.close()
