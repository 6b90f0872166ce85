"""Failures that could lose rows, split a step, or leave a trainer guessing."""

import functools
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank.job.team import Team
from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_proto import limits
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.calls import steps
from tests.failures.injection import PanicException
from tests.recovery.forked import ForkedServer
from tests.recovery.workload import assert_same, contents, train
from tests.servers import addresses
from tests.training.pushes import IDS, counter, push, value, values


def fail_when_told(owner, name, error, trigger):
    """Runs in a shard: the function fails once for each time that the file `trigger` is made."""
    real = getattr(owner, name) if owner else steps.judge

    def call(*args):
        if trigger.exists():
            trigger.unlink()
            raise error
        return real(*args)

    setattr(owner or steps, name, call)


@pytest.fixture
def faulty(tmp_path):
    server, trigger = ForkedServer(tmp_path / "faulty"), tmp_path / "trigger"

    def start(owner, name, error, **flags):
        prepare = functools.partial(fail_when_told, owner, name, error, trigger)
        server.launch(prepare=prepare, **flags)
        assert server.came_up(), server.log
        return server, trigger

    yield start
    server.kill()


@pytest.mark.parametrize("name", ["upload", "host_empty"])
def test_a_lookup_that_runs_out_of_memory_loses_no_row(faulty, connect, name):
    """Without a log, only carrying on can keep the rows."""
    tiers = {"hot_memory": "8KiB", "warm_memory": "1MiB", "durability": "snapshot"}
    server, trigger = faulty(CpuKernels, name, MemoryError("no room"), **tiers)
    cluster, ids, rows = connect(server.address), range(2000), torch.rand(2000, 8)
    rb.Embedding(cluster, "t", 8)
    table = cluster.table("t")
    table.write(ids, rows)
    assert cluster.stats()["shards"][0]["warm_rows"] > 1800
    trigger.touch()
    for _ in range(2):
        assert torch.equal(table.read(ids), rows)
    assert "ran out of memory" in server.log and server.process.poll() is None


def test_a_base_exception_on_the_worker_stops_the_shard(faulty, connect):
    server, trigger = faulty(CpuKernels, "lookup", PanicException("a panic"))
    cluster = connect(server.address)
    push(rows := counter(cluster))
    trigger.touch()
    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(push, rows)
        assert server.process.wait(60) == 1
        server.start()
        pushing.result()
    assert "a panic" in server.log and value(cluster) == 2


def test_a_stage_that_breaks_the_shard_is_not_taken_for_a_refusal(faulty, connect, roomy):
    server, trigger = faulty(None, "judge", RuntimeError("after the log"))
    ranks = [connect([server.address, roomy[0]]) for _ in range(2)]
    for rank, cluster in enumerate(ranks):
        cluster._job._team = Team("job", rank, 2)
    modules = list(map(counter, ranks))
    trigger.touch()
    with ThreadPoolExecutor(2) as pool:
        pushing = [pool.submit(push, rows) for rows in modules]
        assert server.process.wait(60) == 1
        server.start()
        assert [task.result() for task in pushing] == [None, None]
    assert "after the log" in server.log and value(ranks[0]) == 1


def split_a_step(cluster):
    """Commit on one shard and abort on the other, as only a fault could."""
    rows = counter(cluster)
    push(rows)
    link = cluster._connection.links[1]
    start = link.start

    def aborting(method, request, *args, **options):
        if method == "Finish":
            request.commit = False
        return start(method, request, *args, **options)

    link.start = aborting
    with pytest.raises(rb.Error, match="did not apply"):
        push(rows)
        cluster.tables()  # Over shared memory, the next call brings the error.
    assert values(cluster) == {1, 2}


def test_a_split_step_is_neither_trained_on_nor_saved(connect, roomy, tmp_path):
    split_a_step(connect(roomy[:2]))
    for options in ({"read_only": True}, {}):
        with pytest.raises(rb.DataLost, match="cannot be saved.*different steps"):
            connect(roomy[:2], **options).save(tmp_path)
    cluster = connect(roomy[:2])
    with pytest.raises(rb.DataLost, match="cannot be trained.*different steps"):
        push(counter(cluster))
    rb.Embedding(cluster, "other", 1)(IDS).sum().backward()  # No shard remembers the split now.
    cluster = connect(roomy[:2])
    for use in (lambda: push(counter(cluster)), lambda: cluster.save(tmp_path)):
        with pytest.raises(rb.DataLost, match="'counter' cannot be .*different steps"):
            use()
    push(counter(cluster, if_exists="reset"))
    assert value(cluster) == 1


@pytest.mark.parametrize(
    "read",
    [
        rb.Cluster.stats,
        rb.Cluster.tables,
        value,
        lambda cluster: list(cluster.table("counter").scan()),
    ],
)
def test_a_reading_thread_leaves_the_trainer_its_error(cluster, read):
    rows = counter(cluster)
    with ThreadPoolExecutor(1) as pool, pytest.raises(rb.NonFiniteGradient):
        for _ in rb.prefetch([IDS], rows):
            push(rows, float("nan"))
            assert pool.submit(read, cluster).exception() is None


@pytest.mark.parametrize(
    ("method", "world", "applied", "words"),
    [
        ("Stage", 1, False, "was not applied"),
        ("Finish", 1, True, "do not repeat"),
        ("Stage", 2, None, r"undecided.*table\(name\).step"),
    ],
)
def test_a_timeout_says_what_became_of_its_step(servers, connect, method, world, applied, words):
    pair = servers(2)
    cluster = connect(addresses(pair), timeout=3, transport="tcp")  # Which awaits a commit.
    cluster._job._team = Team("job", 0, world)
    rows, link = counter(cluster), cluster._connection.links[1]
    start, stop = link.start, pair[1].freeze

    def stopping(name, *args, **options):
        if name == method:
            stop()
        return start(name, *args, **options)

    link.start = stopping
    if world > 1:  # The other rank's part, so that the first shard does not wait for it.
        turn = pb.Turn(job="job", session="job/0", rank=1, world=2)
        request = pb.StageRequest(turn=turn, kind=pb.StageRequest.LEAVE)
        cluster._connection.links[0].call("Stage", request)
    with pytest.raises(rb.ShardUnavailable, match=words) as caught:
        push(rows)
    assert caught.value.applied is applied
    link.start = start
    if applied:  # The next step fails on the first one's commit, and is itself not applied.
        with pytest.raises(rb.ShardUnavailable, match="was not applied") as caught:
            cluster._trainer.apply_gradients(
                rows.weight._table.bound, IDS.numpy(), np.ones((16, 1), np.float32)
            )
        assert caught.value.applied is False
    pair[1].process.send_signal(signal.SIGCONT)
    if applied is not False:
        cluster.close()
        assert value(connect(addresses(pair), read_only=True)) == bool(applied)
        cluster = connect(addresses(pair))
        counter(cluster)
    assert value(cluster) == cluster.table("counter").step == bool(applied)


def lower_the_limits():
    for name in vars(limits):
        if name.startswith("MAX_") and name not in ("MAX_CALLS", "MAX_CALL_BYTES"):
            setattr(limits, name, 1)


def test_replay_does_not_apply_todays_limits(tmp_path, connect):
    server = ForkedServer(tmp_path / "shard", log_size="1GiB").start()
    try:
        clusters = [connect(server.address, namespace=name) for name in "ab"]
        for cluster in clusters:
            train(cluster, range(3))
        expected = list(map(contents, clusters))
        server.launch(prepare=lower_the_limits)
        assert server.came_up() and "replayed" in server.log, server.log
        with pytest.raises(rb.InvalidInput, match="the limit is 1"):
            clusters[0].table("adam").read(range(5))
        server.stop()  # What it replayed is now all that the directory has.
        server.start()
        for cluster, before in zip(clusters, expected):
            assert_same(contents(cluster), before)
    finally:
        server.kill()
