"""`make test-faults`: every allocation, device copy, file write and RocksDB call fails in turn.

One of two shards has the failure. It has three tiers, and takes recovery points. Two ranks train
on both; each is a thread with a connection of its own, since they start a thousand times.
"""

import collections
import contextlib
import functools
import itertools
import random
import shutil
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank.job.team import Team
from tests.failures import injection
from tests.recovery.forked import ForkedServer
from tests.recovery.workload import assert_same, contents, loss_of

STEPS = 4
TIERS = {"hot_memory": "3KiB", "warm_memory": "2KiB", "log_size": "16KiB", "durability": "fsync"}
TABLES = [
    rb.Table("adam", 8, sharding=rb.sharding.RowWise(), optimizer=rb.optim.Adam(lr=0.05)),
    rb.Table(
        "fading", 6, dtype=torch.bfloat16, sharding=rb.sharding.RowWise(), expire_after_steps=2
    ),
]


def persist(action, errors):
    """What a careful user does: repeat a call that says that it changed nothing."""
    for _ in range(40):
        try:
            return action()
        except rb.Error as error:
            if isinstance(error, rb.DataLost | rb.ShardUnavailable | rb.RankLost | rb.Fenced):
                raise
            errors.append(error)
            threading.Event().wait(0.02)
    raise errors[-1]


def train(addresses, namespace):
    """Returns the errors that the ranks saw."""
    errors, meeting = [], threading.Barrier(2, timeout=120)

    def step(bags, rank, number):
        loss_of(bags, ["adam", "fading"], np.random.default_rng([rank, number])).backward()

    def run(rank):
        with rb.connect(addresses, namespace, timeout=60) as cluster:
            cluster._job._team = Team(namespace, rank, 2)
            if rank:  # A fixed order makes the same calls in every run.
                meeting.wait()
            bags = persist(lambda: rb.EmbeddingBagCollection(cluster, TABLES), errors)
            if not rank:
                meeting.wait()
            table = cluster.table("adam")
            for number in range(STEPS):
                persist(functools.partial(step, bags, rank, number), errors)
                if rank == 0 and number == 1:
                    for ids in torch.arange(120).split(30):  # Each reads cold rows mid-change.
                        persist(functools.partial(table.write, ids, torch.ones(30, 8)), errors)
                    persist(lambda: table.delete(range(20, 200, 3)), errors)
                if rank == 0 and number == 2:
                    persist(lambda: contents(cluster), errors)  # This scans, and sweeps.
                meeting.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    return errors


@contextlib.contextmanager
def supervised(server, prepare):
    """Starts the server again if it stops. Gives the list of its exit statuses."""
    exits, finished = [], threading.Event()

    def supervise():
        while not finished.wait(0.01):
            if (status := server.process.poll()) is not None:
                exits.append(status)
                server.launch()

    server.launch(prepare=prepare)
    supervisor = threading.Thread(target=supervise)
    supervisor.start()
    try:
        yield exits
    finally:
        finished.set()
        supervisor.join()
        server.kill()


def look(addresses, namespace):
    with rb.connect(addresses, namespace, timeout=60, read_only=True) as reader:
        return persist(lambda: (contents(reader), reader.stats()["shards"][0]), [])


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("first", "stride"),
    [
        pytest.param(1, 2, id="odd", marks=pytest.mark.faults),  # Halves, to share among workers.
        pytest.param(2, 2, id="even", marks=pytest.mark.faults),
        pytest.param(random.Random(5).randint(1, 19), 19, id="sample", marks=pytest.mark.sample),
    ],
)
@pytest.mark.parametrize("kind", injection.KINDS)
def test_no_failure_changes_the_result(kind, first, stride, tmp_path, servers):
    (steady,), marker = servers(), tmp_path / "fired"
    server = ForkedServer(tmp_path / "faulty", **TIERS)
    with socket.create_server(("127.0.0.1", 0)) as probe:  # Its first start may fail.
        server.port = probe.getsockname()[1]
    addresses, outcomes, expected = [server.address, steady.address], collections.Counter(), None
    # There is no operation 0, so that run is undisturbed.
    for nth in itertools.chain([0], itertools.count(first, stride)):
        namespace = uuid.uuid4().hex
        shutil.rmtree(server.data_dir, ignore_errors=True)
        server.log_path.write_text("")
        marker.unlink(missing_ok=True)
        with supervised(server, functools.partial(injection.arm, kind, nth, marker)) as exits:
            errors = train(addresses, namespace)
            found, figures = look(addresses, namespace)
        if not nth:
            expected = found
            assert (errors, exits, found["adam", "step"]) == ([], [], STEPS)
            assert all(
                figures[f] for f in ("hot_rows", "warm_hits", "cold_reads", "recovery_points")
            )
        recovered, later_exits = found, []
        if kind in ("file write", "RocksDB call") and not exits:  # The disk must have them too.
            with supervised(server, None) as later_exits:
                recovered = look(addresses, namespace)[0]
        try:
            assert_same(found, expected)
            assert_same(recovered, expected)
            assert (exits, later_exits) in (([], []), ([1], []))
        except AssertionError as error:
            pytest.fail(f"{kind} {nth}: {error}\n{errors}\n{server.log}")
        if nth and not marker.exists():
            break
        outcomes["stopped and recovered" if exits else "carried on"] += nth > 0
    print(f"\n{kind}: {outcomes.total()} failures; {dict(outcomes)}")
    assert len(+outcomes) >= (2 if stride == 2 else 1)  # A sample may miss the rarer outcome.
