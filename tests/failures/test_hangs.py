"""Interruptions, dead readers and lost connections hold nobody up for long."""

import contextlib
import itertools
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import rowbank as rb
from rowbank.net import link
from rowbank_proto import limits
from rowbank_proto.v1 import shard_pb2 as pb
from tests.proxy import Proxy
from tests.recovery.forked import Forked, ForkedServer
from tests.recovery.wire import Wire
from tests.training.pushes import IDS, counter, push, value

# Where an interruption could strand a lock or a thread.
_DELICATE = ("threading.py", "_base.py", "queue.py", "_channel.py", "workers.py", "link.py")


def interrupted(action, nth):
    """Raise KeyboardInterrupt at the nth delicate moment. Returns whether there was one."""
    moments = itertools.count()

    def watch(frame, event, _):
        delicate = event in ("call", "c_return") and frame.f_code.co_filename.endswith(_DELICATE)
        if delicate and next(moments) == nth:
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(moments) > nth


def interrupt_everywhere(addresses, namespace, folder):
    """In a process of its own, since only a main thread gets Ctrl-C."""
    with rb.connect(addresses, namespace, timeout=30) as cluster:
        push(rows := counter(cluster))
        cluster.save(folder)
        for action in (
            lambda: cluster.save(folder),
            lambda: list(cluster.table("counter").scan()),
            lambda: cluster.load(folder),
        ):
            for nth in itertools.count(0, 5):
                if not interrupted(action, nth):
                    break
                assert rows(IDS).eq(1).all()
            assert nth > 50
        push(rows)
        assert value(cluster) == 2


def test_ctrl_c_at_any_moment_leaves_the_connection_usable(roomy, namespace, tmp_path):
    log = tmp_path / "log"
    child = Forked(log, interrupt_everywhere, roomy[:2], namespace, tmp_path / "saved")
    try:
        assert child.wait(200) == 0, log.read_text()
    finally:
        child.kill()


def scan_and_die(address, namespace):
    table = rb.connect(address, namespace, read_only=True).table("counter")
    scans = [table.scan(batch_size=1) for _ in range(limits.MAX_SNAPSHOTS - 1)]
    for scan in scans:
        next(scan)
    signal.raise_signal(signal.SIGKILL)


def test_dead_readers_lose_their_snapshots_and_slow_ones_do_not(
    servers, connect, namespace, tmp_path
):
    (server,) = servers()
    cluster = connect(server.address, timeout=20)
    rb.Embedding(cluster, "big", 1024)(torch.arange(8000)).sum().backward()  # Several pages.
    push(counter(cluster))
    slow = connect(server.address, read_only=True).table("big").scan(batch_size=1000)
    first = next(slow)
    assert Forked(tmp_path / "log", scan_and_die, server.address, namespace).wait(60) == -9
    with pytest.raises(rb.InvalidInput, match="at most 16 scans"):
        next(connect(server.address, timeout=1, read_only=True).table("counter").scan())
    assert len(next(cluster.table("counter").scan())[0]) == 16
    assert sum(len(ids) for ids, _ in [first, *slow]) == 8000


def test_a_repeated_snapshot_request_gets_the_same_answer(roomy, namespace):
    with Wire(roomy[0], namespace) as wire:
        wire.create(table := wire.table(int(namespace[:9], 16)))
        request = pb.SnapshotRequest(header=wire.header, name=namespace)
        request.tables.add(generation=table.generation)
        wire.call("Hold", request)
        first = wire.call("Snapshot", request)
        wire.call("Write", *wire.write(table, [1], 1.0))
        assert wire.call("Snapshot", request) == first != wire.listing()
        wire.call("Release", request)


def test_a_silent_connection_is_replaced(roomy, connect, caplog):
    server = type("Shard", (), {"port": int(roomy[0].rpartition(":")[2])})
    with contextlib.closing(Proxy(server)) as proxy:
        cluster = connect(proxy.address, timeout=15, transport="grpc")
        push(rows := counter(cluster))
        assert proxy.silence()
        push(rows)
        assert value(cluster) == 2 and "waiting up to" in caplog.text


def test_a_call_that_is_merely_slow_is_logged(servers, connect, caplog, monkeypatch):
    (server,) = servers()
    monkeypatch.setattr(link, "_LOG_EVERY_SECONDS", 0.1)
    rows = counter(connect(server.address))
    server.freeze()
    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(push, rows)
        while caplog.text.count("it has not answered yet") < 2 and not pushing.done():
            time.sleep(0.05)
        server.process.send_signal(signal.SIGCONT)
    assert pushing.exception() is None


class NameServer:
    """Answers every question for an IPv4 address with `host`, or with no such name."""

    def __init__(self, host):
        self.host, self.socket = host, socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind(("127.0.0.1", 0))
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                query, sender = self.socket.recvfrom(512)
                question, host = query[12 : query.index(0, 12) + 5], self.host
                known = bool(host) and question.endswith(b"\0\1\0\1")
                header = query[:2] + bytes(
                    [0x81, 0x80 if host else 0x83, 0, 1, 0, known, 0, 0, 0, 0]
                )
                answer = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(host) if known else b""
                self.socket.sendto(header + question + answer, sender)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["closed", "silent"])
def test_a_shard_is_found_at_a_new_address(tmp_path, connect, monkeypatch, ending):
    """gRPC alone would look the name up again after 30 s, which is twice the timeout here."""
    names, open_channel = NameServer("127.0.0.1"), grpc.insecure_channel
    own = "dns://{}:{}/".format(*names.socket.getsockname())
    monkeypatch.setattr(
        grpc, "insecure_channel", lambda to, *rest: open_channel(to.replace("dns:///", own), *rest)
    )
    old = ForkedServer(tmp_path / "old").start()
    new = ForkedServer(tmp_path / "new", listen=f"127.0.0.2:{old.port}")
    with contextlib.ExitStack() as stack:
        for cleanup in (old.kill, new.kill, names.socket.close):
            stack.callback(cleanup)
        cluster = connect(f"shard.test:{old.port}", timeout=15)
        push(rows := counter(cluster))
        old.freeze() if ending == signal.SIGSTOP else old.kill()
        names.host = None
        pushing = stack.enter_context(ThreadPoolExecutor(1)).submit(push, rows)
        time.sleep(2)  # The name is unknown meanwhile, as that of a pod is.
        shutil.copytree(old.data_dir, new.data_dir)
        new.start()
        names.host = "127.0.0.2"
        pushing.result()
        assert value(cluster) == 2


def test_opening_a_table_does_not_list_the_others(cluster):
    def bytes_to_open(name):
        before = cluster.stats()["client"]["bytes_received"]
        overhead = cluster.stats()["client"]["bytes_received"] - before
        rb.Embedding(cluster, name, 8)(IDS).sum().backward()
        assert len(cluster.table(name)) == len(IDS)
        return sum(k.bytes_received for k in cluster._connection.links) - before - overhead

    bytes_to_open("first")  # This one claims the namespace.
    alone = bytes_to_open("alone")
    rb.EmbeddingBagCollection(cluster, [rb.Table(f"t{i}", 8) for i in range(300)])
    assert bytes_to_open("among") < 1.2 * alone


def test_tables_opened_one_by_one_are_still_spread(servers, connect):
    cluster = connect([server.address for server in servers(2)])
    shards = [rb.Embedding(cluster, f"t{i}", 8, 100).plan[0].shard for i in range(8)]
    assert 2 <= sum(shards) <= 6
