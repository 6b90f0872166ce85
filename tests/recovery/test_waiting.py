"""A client waits beyond its timeout for a recovery, but only while that advances."""

import functools
import time

import pytest

import rowbank as rb
from rowbank.net import link
from rowbank_proto.errors import SnapshotLost
from rowbank_server import faults
from tests.recovery.forked import ForkedServer
from tests.training.pushes import counter, push, value


def slow_replay(pauses):
    """Runs in a shard, which then pauses that long after each change that it replays."""
    pauses = iter(pauses)
    faults.reach = lambda point: time.sleep(next(pauses, 0) if point == "replay" else 0)


@pytest.fixture
def killed(tmp_path, connect):
    """A shard that has 40 changes to replay, and the rows of a trainer with a short timeout."""
    server = ForkedServer(tmp_path / "shard").start()
    counter(connect(server.address))  # Compiling its kernels may take longer than that.
    rows = counter(cluster := connect(server.address, timeout=5))
    for _ in range(20):
        push(rows)
    cluster.tables()
    yield server, cluster, rows
    server.kill()


def test_a_recovery_that_advances_is_only_a_pause(killed, caplog, monkeypatch):
    server, cluster, rows = killed
    monkeypatch.setattr(link, "_LOG_EVERY_SECONDS", 1)
    server.launch(prepare=functools.partial(slow_replay, [0.25] * 40))  # Twice the timeout.
    push(rows)
    assert value(cluster) == 21
    causes = {line.partition("has read")[2] for line in caplog.messages if "is recovering" in line}
    assert len(causes) > 2


def test_a_recovery_that_is_stuck_is_not_awaited(killed):
    server, _, rows = killed
    server.launch(prepare=functools.partial(slow_replay, [0, 0, 600]))
    with pytest.raises(rb.ShardUnavailable, match="within 5 s: the shard is recovering"):
        push(rows)


def test_a_save_outlasts_a_recovery_and_then_another_readers_turn(killed, tmp_path, monkeypatch):
    server, cluster, _ = killed
    (shard,) = cluster._connection.links
    call, refusals = shard.call, [SnapshotLost("another reader is taking a snapshot")]

    def refusing(method, *args):
        if method == "Hold" and refusals:
            raise refusals.pop()
        return call(method, *args)

    monkeypatch.setattr(shard, "call", refusing)
    server.launch(prepare=functools.partial(slow_replay, [0.25] * 40))
    cluster.save(tmp_path / "saved")
    cluster.load(tmp_path / "saved")
    assert not refusals and value(cluster) == 20
