"""By default a shard, and its files, are for the user who started it."""

import os
import socket
import stat

import pytest
import torch

import rowbank as rb
from rowbank_server.rpc.peers import users_at
from tests.recovery.forked import Forked
from tests.streams import RawStream
from tests.training.pushes import counter, push, value

NOBODY = 65534


def push_as_nobody(address, namespace, token):
    with rb.connect(address, namespace, token=token) as cluster:
        push(counter(cluster))  # This loads all that the other user may be unable to read.
    os.setuid(NOBODY)
    with rb.connect(address, namespace, token=token) as cluster:
        push(counter(cluster))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(
    ("flags", "token", "admitted"),
    [
        ({}, None, False),
        ({}, "guess", False),
        ({"insecure": True}, None, True),
        ({"token": "t"}, "t", True),
    ],
)
def test_another_user_needs_a_token_or_insecure(
    servers, connect, namespace, tmp_path, flags, token, admitted
):
    (server,) = servers(**flags)
    status = Forked(log := tmp_path / "log", push_as_nobody, server.address, namespace, token).wait(
        90
    )
    assert (status == 0) == admitted, log.read_text()
    assert ("admits only the user who started it" in log.read_text()) != admitted
    assert value(connect(server.address, token=token)) == 1 + admitted


def test_a_stream_needs_the_ticket_of_this_run(servers, connect):
    (server,) = servers()
    push(rows := counter(cluster := connect(server.address)))
    old = cluster._connection.links[0].info
    server.start()
    push(rows)
    info = connect(server.address)._connection.links[0].info
    for transport in ("shm", "tcp"):
        for given in (b"", b"Bearer ", f"Bearer {old.ticket}".encode()):
            with RawStream(info, transport, given) as stream:
                assert isinstance(stream.greeting, rb.AccessDenied)
    assert value(cluster) == 2 and cluster.stats()["shards"][0]["transport"] != "grpc"


@pytest.mark.parametrize(
    ("host", "source", "peer"),
    [
        ("127.0.0.1", "127.0.0.1", "ipv4:127.0.0.1"),
        ("127.0.0.1", "::ffff:127.0.0.1", "ipv4:127.0.0.1"),
        ("::1", "::1", "ipv6:%5B::1%5D"),
    ],
)
def test_only_an_open_connection_to_the_shard_names_a_user(host, source, peer):
    if ":" in source and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        port = listener.getsockname()[1]
        with socket.create_connection((source, port)) as caller:
            peer = f"{peer}:{caller.getsockname()[1]}"
            assert users_at(peer, port) == {os.geteuid()}
            assert users_at(peer, port - 1) == set()
        assert users_at(peer, port) == set()  # Linux would give root.


def is_private(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_a_data_directory_is_private(servers, connect):
    (server,) = servers(hot_memory="1KiB")
    counter(connect(server.address))(torch.arange(2000)).sum().backward()
    server.stop()
    paths = [server.data_dir, *server.data_dir.rglob("*")]
    assert any(path.suffix == ".sst" for path in paths) and all(map(is_private, paths))

    for is_shared in (False, True):  # As an earlier format's may be, or one such as /tmp.
        for folder in (server.data_dir, *filter(lambda path: path.is_dir(), paths)):
            folder.chmod(0o755)
        if is_shared:
            (server.data_dir / "someone else's").touch()
        server.start().stop()
        assert is_private(server.data_dir) != is_shared
        assert all(is_private(server.data_dir / name) for name in ("log", "points", "live"))
