"""The fast path has gRPC's tokens and limits, and a bad client harms only itself."""

import mmap
import os
import random
import socket
import time

import numpy as np
import pytest

import rowbank as rb
from rowbank_proto import errors, limits
from rowbank_proto.framing import unframe
from rowbank_proto.streams import INLINE, REQUEST, SLOTS, send
from rowbank_proto.v1 import shard_pb2 as pb
from tests.recovery.wire import Wire, encode
from tests.streams import RawStream, memory
from tests.training.pushes import counter, push, value

FAST = pytest.mark.parametrize("transport", ["shm", "tcp"])


def info_of(cluster):
    return cluster._connection.links[0].info


def test_tokens_are_checked(servers, connect):
    (server,) = servers(token="write", read_token="read")
    info = info_of(cluster := connect(server.address, token="write"))
    push(counter(cluster))
    for transport in ("shm", "tcp"):
        for given, cause in ((b"", "missing"), (b"Bearer other", "wrong")):
            with RawStream(info, transport, given) as stream:
                assert isinstance(stream.greeting, rb.AccessDenied) and cause in str(
                    stream.greeting
                )
                assert stream.socket.recv(1) == b""
        with RawStream(info, transport, b"Bearer read") as stream:
            for method in ("Stage", "Finish"):
                assert "read-only" in str(stream.send(method, b""))
        reader = connect(server.address, token="read", read_only=True, transport=transport)
        assert value(reader) == 1


@pytest.mark.parametrize(
    ("head", "files", "cause"),
    [
        ((0, INLINE, INLINE, 0, limits.MAX_FRAME_BYTES + 1), list, "larger than max"),
        ((9, INLINE, INLINE, 0, 0), list, "does not exist"),
        ((0, 3, INLINE, 0, 8), list, "does not exist"),
        ((0, 0, INLINE, 1, 9), lambda: [memory(bytes(8))], "does not exist"),
        ((0, 0, INLINE, 1, 8), list, "do not match"),
        ((0, SLOTS, INLINE, 1, 8), lambda: [memory(bytes(8))], "do not match"),
        ((0, 0, INLINE, 1, 8), lambda: [memory(bytes(8), seals=0)], "sealed against shrinking"),
        ((0, 0, INLINE, 1, 8), lambda: [os.open(__file__, os.O_RDONLY)], "writable memfd"),
    ],
)
def test_a_bad_head_or_buffer_ends_only_its_own_stream(cluster, head, files, cause):
    with RawStream(info_of(cluster), "shm") as stream:
        send(stream.socket, REQUEST.pack(*head), files=(sent := files()))
        list(map(os.close, sent))
        assert cause in str(stream.reply()) and stream.socket.recv(1) == b""
    push(counter(cluster))
    assert value(cluster) == 1


@FAST
def test_clients_that_stall_hold_up_nobody(cluster, transport):
    info = info_of(cluster)
    with (
        RawStream(info, transport) as stream,
        socket.create_connection(("127.0.0.1", info.streams.port)),
    ):
        send(stream.socket, REQUEST.pack(1, INLINE, INLINE, 0, 1 << 20), b"half a message")
        push(counter(cluster))
        assert value(cluster) == 1


def test_scribbling_after_a_stage_changes_nothing(cluster, namespace):
    for scribbles in (False, True):
        with (
            Wire(cluster.addresses[0], f"{namespace}{scribbles}") as wire,
            RawStream(info_of(cluster), "shm") as stream,
        ):
            wire.create(
                table := wire.table(random.SystemRandom().getrandbits(40), rule="SGD", init={})
            )
            data = encode(*wire.stage(table, [1, 2, 3]))
            with open(memory(data), "r+b") as file, mmap.mmap(file.fileno(), 0) as shared:
                send(stream.socket, REQUEST.pack(1, 0, INLINE, 1, len(data)), files=[file.fileno()])
                assert not isinstance(stream.reply(), errors.Error)
                if scribbles:
                    shared[:] = random.Random(0).randbytes(len(data))
                wire.call("Finish", wire.finish(0))
            reply = wire.send("Lookup", encode(*wire.lookup(table, [1, 2, 3])))
            assert np.frombuffer(unframe(pb.LookupReply, reply)[1], "f4", 12) == pytest.approx(-0.1)


def test_a_handshake_that_drips_is_ended(cluster):
    with socket.create_connection(("127.0.0.1", info_of(cluster).streams.port)) as stranger:
        stranger.sendall(bytes(16) + b"\xff\xff")
        with pytest.raises(ConnectionError):
            for _ in range(300):
                stranger.sendall(b"x")
                time.sleep(0.1)
