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
from rowbank_server.recovery.records import Kind, write_record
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


@pytest.mark.parametrize("is_last", [True, False])
def test_a_log_file_that_an_earlier_release_reused_replays_only_its_new_records(tmp_path, is_last):
    directory = DataDirectory(tmp_path)
    with open(directory.log_file(0), "wb") as file:
        end = [(Kind.END, 12)] * (not is_last)
        for kind, sequence in [(Kind.WRITE, 11), (Kind.WRITE, 12), *end, (Kind.WRITE, 3)]:
            write_record(file.fileno(), kind, sequence, b"x")
    if not is_last:
        directory.log_file(1).touch()
    with contextlib.closing(log.Log(directory, 0)) as again:
        assert [record.sequence for _, record in again.replay(10)] == [11, 12]
    directory.close()


@pytest.mark.parametrize("log_bytes", [None, 1 << 30])
def test_a_slow_replay_makes_a_point_due_unless_the_log_has_a_size(tmp_path, log_bytes):
    directory = DataDirectory(tmp_path)
    settings = Settings(tmp_path, hot_bytes=8192, log_bytes=log_bytes)
    journal = Shard(directory, settings, CpuKernels()).journal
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
    shard.journal.state.store.stripes.ends[:] = 1
    shard.journal.take_point()
    shard.upkeep.do_urgent()
    assert shard.journal.advance_point()
    shard.journal._seconds += 1000  # As after a very long call.
    shard.upkeep.do_urgent()
    assert not shard.journal.advance_point()
    shard.close()
    directory.close()
