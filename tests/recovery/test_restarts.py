"""What clients see of a restart: each durability, other budgets, and the wrong directory."""

import logging
import shutil
import time

import numpy as np
import pytest

import rowbank as rb
from rowbank_proto.v1 import shard_pb2 as pb
from tests.recovery.wire import Wire
from tests.recovery.workload import assert_same, contents, open_modules, train
from tests.servers import addresses


def test_durability_and_budgets_may_change_at_any_restart(servers, connect):
    (server,) = servers(hot_memory="1MiB", log_size="64KiB", durability="fsync")
    calm, cluster = connect(server.address, namespace="calm"), connect(server.address)
    train(calm, range(24))
    expected = contents(calm)
    train(cluster, range(8))
    assert cluster.stats()["shards"][0]["cold_rows"] == 0
    assert cluster.stats()["shards"][0]["recovery_points"] > 0

    server.start(hot_memory="4KiB", warm_memory="16KiB", durability="snapshot")
    train(cluster, range(8, 16))
    shard = cluster.stats()["shards"][0]
    assert min(shard["warm_rows"], shard["cold_rows"]) > 0

    server.stop()  # Which loses nothing, even without a log.
    start = len(server.log)
    server.start(hot_memory="1MiB", warm_memory="0", durability="log")
    assert "replayed" not in server.log[start:]
    train(cluster, range(16, 24))
    assert_same(contents(cluster), expected)
    assert_same(contents(calm), expected)


def test_a_point_holds_staged_steps_and_retry_records(servers):
    (server,) = servers()
    with Wire(server.address, "calm") as calm, Wire(server.address) as wire:
        tables = {calm: calm.table(1, name="t"), wire: wire.table(2, name="t")}
        for own, table in tables.items():
            own.create(table)
            own.call("Write", *own.write(table, [1, 2], 5.0))
            own.call("Stage", *own.stage(table, [1, 3]))
            own.call("Finish", own.finish())
            with pytest.raises(rb.RankLost):  # It is staged, and does not wait for rank 1.
                request, arrays = own.stage(table, [1, 4], world=2)
                request.turn.session = "pair"
                own.call("Stage", request, arrays)
            own.call("Stage", *own.stage(table, [2, 3], step=1))

        def complete(own):
            request, arrays = own.stage(tables[own], [1, 5], rank=1, world=2)
            request.turn.session = "pair"
            assert own.call("Stage", request, arrays).state == pb.Verdict.READY
            finish = own.finish()
            finish.session = "pair"
            for request in (finish, own.finish(step=1)):
                assert own.call("Finish", request).state == pb.Verdict.COMMITTED

        complete(calm)
        server.stop()
        assert [path.stat().st_size for path in (server.data_dir / "log").iterdir()] == [0]
        server.start()
        table, sequence = tables[wire], wire.listing().position.sequence
        wire.call("Write", *wire.write(table, [1, 2], 5.0))
        assert wire.call("Stage", *wire.stage(table, [1, 3])).state == pb.Verdict.COMMITTED
        assert wire.call("Finish", wire.finish()).state == pb.Verdict.COMMITTED
        assert wire.call("Stage", *wire.stage(table, [2, 3], step=1)).state == pb.Verdict.READY
        assert wire.listing().position.sequence == sequence
        complete(wire)
    with rb.connect(server.address) as cluster, rb.connect(server.address, "calm") as undisturbed:
        assert cluster.table("t").step == 3
        assert_same(contents(cluster), contents(undisturbed))


def test_a_rollback_is_never_silent(servers, connect):
    pair = servers(2, durability="snapshot")
    cluster = connect(addresses(pair))
    train(cluster, range(3))
    pair[0].stop()
    pair[0].start()
    train(cluster, range(3, 5))
    assert cluster.stats()["shards"][0]["log_bytes"] < 200

    pair[0].start()
    assert "has rolled back" in pair[0].log
    for _ in range(2):
        with pytest.raises(rb.DataLost, match=rf"{pair[0].address}.*rolled back.*checkpoint"):
            train(cluster, [5])
    with pytest.raises(rb.DataLost, match="checkpoint"):
        train(connect(addresses(pair)), [5])


def test_the_wrong_directory_is_refused(servers, connect, tmp_path):
    pair = servers(2)
    server, own = pair[0], pair[0].data_dir
    cluster = connect(addresses(pair))
    train(cluster, range(2))
    older = shutil.copytree(own, tmp_path / "older")
    train(cluster, range(2, 4))
    fused, expected = open_modules(cluster)[0], contents(cluster)
    batch = rb.JaggedBatch(["adam", "fading"], np.arange(40), [20, 20])

    server.data_dir = tmp_path / "empty"
    server.start()
    for _ in ("empty", "foreign"):
        with pytest.raises(rb.DataLost, match=rf"{server.address}.*empty or foreign"):
            fused(batch)
        for options in ({}, {"read_only": True}):
            with pytest.raises(rb.DataLost, match=rf"{server.address} has an empty or foreign"):
                open_modules(connect(addresses(pair), **options))
        train(connect(server.address, namespace="another cluster's"), [0])

    server.data_dir = older
    server.start()
    with pytest.raises(rb.DataLost, match="older copy"):
        fused(batch)

    server.data_dir = own
    server.start()
    assert_same(contents(cluster), expected)
    fused(batch).values().sum().backward()
    assert cluster.table("adam").step == 5


def test_the_client_says_that_it_waits_and_stops_at_its_deadline(servers, connect, caplog):
    (server,) = servers()
    writer = connect(server.address)
    train(writer, [0])
    table = connect(server.address, timeout=2, read_only=True).table("adam")
    server.kill()
    started = time.monotonic()
    with (
        caplog.at_level(logging.WARNING, "rowbank"),
        pytest.raises(rb.ShardUnavailable, match=rf"{server.address} did not answer within 2 s"),
    ):
        table.read([1])
    assert time.monotonic() - started > 1.5
    assert f"s for shard {server.address}" in caplog.text
    assert "waiting up to" in caplog.text
