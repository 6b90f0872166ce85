"""Jobs that meet in a namespace, and forks."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import rowbank as rb
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.rpc import heartbeats
from tests.training.pushes import IDS, counter, push, value
from tests.training.twins import loss, pair, samples

forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_asynchronous_trainers_lose_no_update(connect, roomy, namespace):
    command = [sys.executable, "-m", "tests.training.pushes", ",".join(roomy[:2]), namespace]
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "cwd": Path(__file__).parents[2],
    }
    with contextlib.ExitStack() as stack:
        trainers = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(4)]
        for trainer in trainers:
            stack.callback(trainer.kill)
        assert [trainer.stdout.readline() for trainer in trainers] == [b"ready\n"] * 4
        for trainer in trainers:
            trainer.stdin.close()
        assert [trainer.wait(200) for trainer in trainers] == [0] * 4
    table = connect(roomy[:2]).table("counter")
    assert (table.read(7).item(), table.step) == (-400, 400)


@pytest.mark.parametrize(("first", "second"), [("sync",) * 2, ("sync", "async"), ("async", "sync")])
def test_a_new_job_fences_the_old(connect, roomy, first, second):
    old = counter(connect(roomy[:2], mode=first))
    cluster = connect(roomy[:2], mode=second)
    assert value(cluster) == 0  # Looking fences nobody.
    push(old)
    unfinished = old(IDS).sum()
    new = counter(cluster)
    for attempt in unfinished.backward, lambda: push(old):
        with pytest.raises(rb.Fenced, match="a newer job writes"):
            attempt()
    push(new)
    assert value(cluster) == 2


def test_a_fenced_job_cannot_commit_what_it_staged(connect, roomy):
    old = counter(fenced := connect(roomy[:2]), fused=False)
    push(old, 100)
    rb.optim.clip_grad_norm_(old, 1e6)
    cluster = connect(roomy[:2])
    new = counter(cluster)
    with pytest.raises(rb.Fenced):
        rb.optim.SparseOptimizer(old).step()
        fenced.close()  # Over shared memory, the next call brings the error.
    push(new)
    assert value(cluster) == 1


def test_one_process_may_join_and_skip(cluster):
    rows = counter(cluster)
    with cluster.join(rows):
        cluster.skip_step()
        push(rows)
    assert (value(cluster), cluster.table("counter").step) == (1, 1)


def test_a_rank_that_writes_before_init_process_group_is_warned(cluster, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "2")
    counter(cluster)
    assert "call init_process_group first" in caplog.text


def test_a_stalled_shard_blames_no_rank(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(heartbeats, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    heard, turn = heartbeats.Ranks(), pb.Turn(job="job", rank_timeout=5)
    heard.hear("job", 1)
    for now[0] in 60, 61, 62:
        heard.check(turn, [1])
    now[0] = 64
    with pytest.raises(rb.RankLost, match="rank 1 is dead"):
        heard.check(turn, [1])


@forks
def test_forked_loader_workers_do_not_disturb_training(cluster):
    bags, twin = pair(cluster)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader(samples(0, 24), 8, collate_fn=list, **options)
    for _ in range(3):
        for some in loader:
            loss(bags, some).backward()
            twin.train(some)
    assert twin.t == 9
    twin.check(cluster)


@forks
def test_a_connection_refuses_to_cross_a_fork(cluster):
    rows, table = counter(cluster), cluster.table("counter")
    uses = [
        lambda: push(rows),
        lambda: table.read([1]),
        lambda: table.write([1], [[1.0]]),
        cluster.stats,
        lambda: rb.connect(cluster.addresses),
    ]

    def attempt(at):
        with pytest.raises(rb.Error) as caught:
            uses[at]()
        cluster.close()
        return str(caught.value)

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    messages = list(DataLoader(range(len(uses)), None, collate_fn=attempt, **options))
    assert ["across a fork" in message for message in messages] == [True] * len(uses)
    push(rows)
    assert value(cluster) == 1
