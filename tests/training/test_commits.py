"""A trainer goes on before its commit is answered, and nobody can tell."""

import contextlib
import signal
import subprocess
import sys
import threading
import time

import pytest

import rowbank as rb
from rowbank.exchange.lookup import Lookup
from rowbank.job import job
from rowbank.net.stream_transport import Attempt
from rowbank_proto.errors import Busy
from rowbank_proto.streams import INLINE, REQUEST, STEP_CALLS
from tests.servers import addresses, start_all
from tests.training.pushes import IDS, counter, push, value, values

FAST = pytest.mark.parametrize("transport", ["shm", "tcp"])


@pytest.fixture
def deaf(monkeypatch):
    """Only the trainer's next call reads the answers to a commit."""
    monkeypatch.setattr(job, "_LISTEN_SECONDS", 600)


def before_commit(monkeypatch, link, action):
    """Act once, just before the link's next Finish, which is given to the action."""
    start, actions = link.start, [action]

    def starting(method, request, *args, **options):
        if method == "Finish" and actions:
            actions.pop()(request)
        return start(method, request, *args, **options)

    monkeypatch.setattr(link, "start", starting)


def test_backward_returns_while_a_shard_has_yet_to_read_the_commit(
    servers, connect, monkeypatch, deaf
):
    (server,) = servers()
    trainer = connect([server.address], transport="shm")
    rows = counter(trainer)
    push(rows)
    reader = connect([server.address], read_only=True, transport="shm")
    watched = rb.Embedding(reader, "counter", 1)
    for count in range(2, 30):
        assert watched(IDS).unique().tolist() == [count - 1]
        before_commit(monkeypatch, trainer._connection.links[0], lambda _: server.freeze())
        push(rows)
        # Both calls are waiting when the shard wakes, so either thread may run first.
        threading.Timer(0.01, server.process.send_signal, [signal.SIGCONT]).start()
    assert watched(IDS).unique().tolist() == [29]


@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_a_commit_that_could_be_overtaken_is_awaited(servers, connect, transport, deaf):
    pair = servers(2)
    push(counter(connect(addresses(pair), transport=transport)))
    for server in pair:
        server.kill()
    assert value(connect(start_all(pair), read_only=True)) == 1


def test_an_idle_trainer_repeats_a_commit_that_died_with_its_shards(servers, connect, monkeypatch):
    pair = servers(2)
    trainer = connect(addresses(pair), transport="shm")
    rows = counter(trainer)
    push(rows)
    assert value(trainer) == 1
    before_commit(monkeypatch, trainer._connection.links[0], lambda _: [s.freeze() for s in pair])
    push(rows)
    for server in pair:
        server.kill()
    assert value(connect(start_all(pair), read_only=True)) == 2


def test_a_shard_that_is_told_to_stop_takes_the_commit_first(servers, connect, deaf):
    (server,) = servers()
    trainer = connect([server.address], transport="shm")
    push(counter(trainer))
    server.stop()
    assert trainer._job.steps.is_unheard
    trainer.close()
    assert value(connect(start_all([server]), read_only=True)) == 1


@pytest.mark.parametrize("then", [value, rb.Cluster.close])
def test_a_failed_commit_reaches_the_trainer_and_no_reader(connect, roomy, monkeypatch, then):
    trainer = connect(roomy[:1], transport="shm")
    rows = counter(trainer)
    push(rows)
    before_commit(monkeypatch, trainer._connection.links[0], lambda end: end.ClearField("commit"))
    push(rows)
    seen = []
    reader = threading.Thread(target=lambda: seen.append(value(trainer)))
    reader.start()
    reader.join()
    assert seen == [1]
    with pytest.raises(rb.Error, match="did not apply"):
        then(trainer)


def test_a_commit_that_times_out_is_completed_later(servers, connect, monkeypatch, deaf):
    (server,) = servers()
    trainer = connect([server.address], transport="shm", timeout=1)
    rows = counter(trainer)
    before_commit(monkeypatch, trainer._connection.links[0], lambda _: server.freeze())
    push(rows)
    with pytest.raises(rb.ShardUnavailable) as caught:
        push(rows)
    assert not caught.value.applied  # It speaks of the second batch.
    server.process.send_signal(signal.SIGCONT)
    assert value(trainer) == 1


@pytest.mark.parametrize("ending", ["pass", "import os; os._exit(0)"])
def test_a_trainer_that_exits_has_committed(connect, roomy, namespace, ending):
    program = (
        "import rowbank as rb; from tests.training.pushes import counter, push;"
        f" rows = counter(rb.connect({roomy[:2]}, {namespace!r}, transport='shm'));"
        f" push(rows); push(rows); {ending}"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    assert value(connect(roomy[:2], read_only=True)) == 2


def test_a_trainer_that_stalls_inside_its_commit_holds_up_nobody(connect, roomy, monkeypatch):
    trainer = connect(roomy[:1], transport="shm")
    rows, link, seen = counter(trainer), trainer._connection.links[0], []
    push(rows)
    reader = connect(roomy[:1], read_only=True, timeout=5)

    def stall(_):
        stream = link.transports._fast._idle.pop()
        assert stream.last_call == "Stage"
        with contextlib.closing(stream):
            stream.sendall(REQUEST.pack(STEP_CALLS.index("Finish"), INLINE, INLINE, 0, 100) + b"x")
            seen.append(value(reader))

    before_commit(monkeypatch, link, stall)
    push(rows)
    assert (seen, value(reader)) == ([1], 2)


def prefetched(rows, steps):
    seen = []
    for ids in rb.prefetch([IDS] * steps, rows):
        out = rows(ids)
        seen.append(set(out.flatten().tolist()))
        (-out).sum().backward()
    return seen


@FAST
def test_a_refresh_is_sent_before_the_commit_is_answered(connect, roomy, monkeypatch, transport):
    trainer = connect(roomy[:2], transport=transport)
    rows, send, behind = counter(trainer), Lookup.send, []

    def sending(lookup):
        behind.append(trainer._job._is_unheard())
        send(lookup)

    monkeypatch.setattr(Lookup, "send", sending)
    assert prefetched(rows, 6) == [{step} for step in range(6)]
    assert sum(behind) == 5 and values(trainer) == {6}


@FAST
@pytest.mark.parametrize("plain_step_first", [False, True])
def test_a_lookup_that_overtakes_a_commit_is_repeated(
    connect, roomy, monkeypatch, deaf, transport, plain_step_first
):
    trainer = connect(roomy[:2], transport=transport)
    rows, link, lost = counter(trainer), trainer._connection.links[1], []
    push(rows)
    assert value(trainer) == 1
    fast = link.transports._fast
    begin = fast.begin

    class PutOff(Attempt):
        def __init__(self):
            self.is_ahead = transport == "shm"

        def finish(self, timeout):
            time.sleep(0.02)
            raise Busy("later")

    def put_off_every_first_try(method, *args, **options):
        if method == "Finish" and trainer._job.steps.step.number not in lost:
            lost.append(trainer._job.steps.step.number)
            return PutOff()
        return begin(method, *args, **options)

    monkeypatch.setattr(fast, "begin", put_off_every_first_try)
    if plain_step_first:
        push(rows)
    first = 1 + plain_step_first
    assert prefetched(rows, 4) == [{first + step} for step in range(4)]
    assert len(lost) == 4 + plain_step_first
