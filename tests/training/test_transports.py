"""Every transport gives the same bits, and the choice among them is made and remade well."""

import contextlib
import logging
import socket
import time
import urllib.request
from re import findall, search

import pytest
import torch

import rowbank as rb
from rowbank.job.team import Team
from rowbank.net import buffers, stream_transport
from rowbank.net.transports import Transports
from rowbank_proto.errors import Busy
from rowbank_proto.v1 import shard_pb2 as pb
from tests.proxy import Proxy
from tests.recovery.workload import assert_same, contents, train
from tests.servers import addresses
from tests.training.pushes import counter, push, value

FAST = pytest.mark.parametrize("transport", ["shm", "tcp"])


def in_use(cluster):
    return {shard["transport"] for shard in cluster.stats()["shards"]}


def wide(cluster):
    """Its messages are large enough for shared buffers."""
    return rb.Embedding(cluster, "wide", 256, optimizer=rb.optim.Adagrad(0.1))


def train_wide(rows, steps):
    outputs = []
    for step in steps:  # The sizes rise and fall, and some lookups wait for their backward.
        outputs += [rows(torch.arange(size) * 7) for size in (50 + 400 * (step % 3), 300)]
        (outputs[-1].sin().sum() + outputs[-2].cos().sum()).backward()
    return [out.detach() for out in outputs]


def test_all_transports_give_the_same_bits(cramped, connect, namespace):
    results = {}
    for name in ("grpc", "tcp", "shm"):
        cluster = connect(cramped[:2], namespace=namespace + name, transport=name)
        train(cluster, range(4))
        results[name] = contents(cluster), train_wide(wide(cluster), range(5))
        assert in_use(cluster) == {name}
    pool = cluster._connection.links[0].transports._fast._pool._buffers
    assert 0 < len(pool) < 8  # Buffers were used, and used again.
    for stored, outputs in results.values():
        assert_same(stored, results["grpc"][0])
        assert all(map(torch.equal, outputs, results["grpc"][1]))


def test_replies_that_are_kept_outlive_the_pool(cluster, monkeypatch):
    monkeypatch.setattr(buffers, "SLOTS", 16)
    link, ids = cluster._connection.links[0], torch.arange(400)
    kept = [link.transports.allocate(1 << 15) for _ in range(20)]
    assert sum(own is not None for own in kept) == 16
    for at, own in enumerate(kept[:16]):
        own[:] = bytes([at]) * len(own)
    assert torch.equal(wide(cluster)(ids), cluster.table("wide").read(ids))
    assert all(bytes(own) == bytes([at]) * len(own) for at, own in enumerate(kept[:16]))


def test_a_buffer_of_an_unanswered_call_is_never_lent_again():
    pool = buffers.BufferPool()
    first = buffers.buffer_of(pool.lend(1 << 15))
    assert buffers.buffer_of(pool.lend(1 << 15)) is first
    first.calls += 1
    assert buffers.buffer_of(pool.lend(1 << 15)) is not first


@FAST
def test_a_restarted_shard_is_found_again_and_its_metrics_count_the_calls(
    servers, connect, transport
):
    (server,) = servers(metrics="127.0.0.1:0")
    cluster = connect(server.address, transport=transport)
    train_wide(rows := wide(cluster), range(2))
    server.start()
    found = train_wide(rows, range(2, 4))
    port = findall(r"metrics on \S+:(\d+)", server.log)[-1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as page:
        count = search(rf'calls_total{{transport="{transport}"}} (\S+)', page.read().decode())[1]
    assert float(count) >= 8
    calm = train_wide(wide(connect(server.address, namespace="calm")), range(4))
    assert all(map(torch.equal, found, calm[4:]))


def test_a_shard_without_streams_is_reached_by_grpc(servers, connect, caplog, monkeypatch):
    where = addresses(servers(stream_port="off"))
    with caplog.at_level(logging.INFO, "rowbank"):
        push(counter(cluster := connect(where)))
    assert in_use(cluster) == {"grpc"} and "offers only gRPC" in caplog.text
    monkeypatch.setenv("ROWBANK_TRANSPORT", "tcp")
    with pytest.raises(rb.Error, match=r'transport="tcp" cannot be had.*only gRPC'):
        connect(where)
    monkeypatch.setenv("ROWBANK_TRANSPORT", "udp")
    with pytest.raises(rb.InvalidInput, match="ROWBANK_TRANSPORT must be 'auto' or"):
        connect(where)


def redirect(monkeypatch, port):
    """Make shards seem to be on another host, with their streams at that port."""
    negotiate = Transports.negotiate

    def redirected(transports, info):
        info.streams.socket, info.streams.port = "rowbank-test-elsewhere", port
        negotiate(transports, info)

    monkeypatch.setattr(Transports, "negotiate", redirected)


def stream_port(cluster, shard=0):
    return cluster._connection.links[shard].info.streams.port


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("closed", "refused"), ("silent", "timed out"), ("other", "another process answers")],
)
def test_auto_falls_back_and_says_why(cluster, connect, caplog, monkeypatch, kind, cause):
    with socket.socket() as mine:
        mine.bind(("127.0.0.1", 0))
        if kind == "silent":
            mine.listen()
        redirect(monkeypatch, stream_port(cluster, 1) if kind == "other" else mine.getsockname()[1])
        push(counter(fallen := connect(cluster.addresses[0])))
    assert in_use(fallen) == {"grpc"} and value(fallen) == 1
    assert search(f"reached by grpc, as shm is out of reach.*tcp.*{cause}", caplog.text)


@FAST
def test_a_reply_may_arrive_in_any_pieces(cluster, connect, monkeypatch, transport):
    ids, rows = torch.arange(400), torch.randn(400, 256)
    wide(cluster)
    cluster.table("wide").write(ids, rows)
    table = connect(cluster.addresses, transport=transport, read_only=True).table("wide")
    pieces = []

    def recv(stream, size):
        pieces.append(socket.socket.recv(stream, min(size, most)))
        return pieces[-1]

    monkeypatch.setattr(stream_transport._ShardSocket, "recv", recv)
    for most in (1, 7, 8, 9, 1000, 1 << 20):  # A reply's head has 8 bytes.
        for count in (1, 30, 400):
            pieces.clear()
            assert torch.equal(table.read(ids[:count]), rows[:count])
            assert 0 < len(pieces[0]) <= most


def test_a_cut_stream_applies_each_step_once(cluster, connect, monkeypatch):
    server = type("Shard", (), {"port": stream_port(cluster)})
    with contextlib.closing(Proxy(server)) as proxy:
        redirect(monkeypatch, int(proxy.address.rpartition(":")[2]))
        remote = connect(cluster.addresses[0])
        rows, finish, cuts = counter(remote), stream_transport.Attempt.finish, []

        def cutting(attempt, timeout):
            """The shard has done the work, and every other reply is lost."""
            reply = finish(attempt, timeout)
            cuts.append(len(cuts) % 2 or proxy.cut())
            if len(cuts) % 2:
                time.sleep(0.01)
                raise stream_transport.NoAnswer("the reply was lost")
            return reply

        monkeypatch.setattr(stream_transport.Attempt, "finish", cutting)
        for _ in range(3):
            push(rows)
        assert in_use(remote) == {"tcp"} and sum(map(bool, cuts)) >= 18 and value(remote) == 3


def test_a_refused_stage_is_retried_while_ranks_are_awaited_on_another_shard(cluster, monkeypatch):
    cluster._job._team = Team("job", 0, 2)
    rows, links = counter(cluster), cluster._connection.links
    turn = pb.Turn(job="job", session="job/0", rank=1, world=2, rank_timeout=60)
    transports, refusals = links[1].transports, [True]
    begin = transports.begin

    class Refused:
        is_ahead = False

        def finish(self, timeout):
            raise Busy("a reader is taking a snapshot")

    def refusing(method, *arguments):
        return (
            Refused()
            if method == "Stage" and refusals and refusals.pop()
            else begin(method, *arguments)
        )

    def other_rank():
        """It comes to the first shard only after this rank has reached the second."""
        leave = pb.StageRequest.LEAVE
        while 0 in (found := links[1].call("Await", pb.AwaitRequest(turn=turn))).missing:
            assert found.state == found.WAITING
        for link in links:
            link.call("Stage", pb.StageRequest(turn=turn, kind=leave))

    monkeypatch.setattr(transports, "begin", refusing)
    cluster._job.claim("train")
    other = cluster._connection.workers.submit(other_rank)
    push(rows, 2)
    other.result()
    assert not refusals and value(cluster) == 1


def test_a_shard_that_stops_while_a_rank_waits_is_only_a_pause(servers, connect):
    (server,) = servers()
    cluster = connect(server.address)
    cluster._job._team = Team("job", 0, 2)
    rows, link = counter(cluster), cluster._connection.links[0]
    step = cluster._connection.workers.submit(push, rows, 2)
    while not link.call("Stats", pb.StatsRequest()).values["staged_bytes"]:
        assert not step.done, step.exception()
    server.stop()
    server.start()
    turn = pb.Turn(job="job", session="job/0", rank=1, world=2)
    link.call("Stage", pb.StageRequest(turn=turn, kind=pb.StageRequest.LEAVE))
    step.result()
    assert value(cluster) == 1
