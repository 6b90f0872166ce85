"""The link between a pair's servers, and theirs to etcd, under tokens and TLS."""

import subprocess
import urllib.request

import grpc
import pytest
import torch

import rowbank as rb
from rowbank_proto.calls import PAIR_CALLS
from rowbank_proto.network import PAIR_SERVICE
from tests.pairs.support import Etcd, destroy, free_port, until
from tests.proxy import Proxy
from tests.security.certificates import Authority
from tests.servers import Server
from tests.streams import RawStream


@pytest.mark.pairs
def test_a_pair_fails_over_under_tokens_tls_and_etcds_users(tmp_path, pairs, connect):
    authority = Authority(tmp_path, "authority")
    cert, key = authority.issue("shard")
    etcd = Etcd(tmp_path / "secure", "--cert-file", cert, "--key-file", key, scheme="https")
    (tmp_path / "password").write_text("opens etcd\n")
    try:
        etcd.start(ca=authority.path)
        control = ["etcdctl", "--cacert", authority.path, f"--endpoints=127.0.0.1:{etcd.port}"]
        for words in (["user", "add", "root:opens etcd"], ["auth", "enable"]):
            subprocess.run([*control, *words], check=True, capture_output=True)
        assert etcd.record("any", ca=authority.path) is None
        pair = pairs(
            etcd=etcd,
            arbiter=f"etcd://127.0.0.1:{free_port()},127.0.0.1:{etcd.port}",  # The first is down.
            arbiter_ca=authority.path,
            arbiter_user="root",
            arbiter_password_file=tmp_path / "password",
            token="writes",
            read_token="reads",
            tls_cert=cert,
            tls_key=key,
            tls_client_ca=authority.path,
        )
        metrics = [free_port(), free_port()]
        for server, port in zip(pair.servers, metrics):
            server.flags["metrics"] = f"127.0.0.1:{port}"
        primary, standby = pair.start().roles()
        cluster = connect(pair.address, token="writes", tls=rb.TLS(authority.path, cert, key))
        rb.Embedding(cluster, "t", 2)
        cluster.table("t").write([7], torch.ones(1, 2))

        secret = grpc.ssl_channel_credentials(
            *(x.read_bytes() for x in (authority.path, key, cert))
        )
        with grpc.secure_channel(primary.address, secret, [("grpc.enable_http_proxy", 0)]) as own:
            for method in PAIR_CALLS:
                for header in ([], [("authorization", "Bearer reads")]):
                    with pytest.raises(grpc.RpcError) as refusal:
                        own.unary_unary(f"/{PAIR_SERVICE}/{method}")(b"", 10, header)
                    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED

        def gauges():
            url = f"http://127.0.0.1:{metrics[pair.servers.index(standby)]}"
            text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
            names = (f'pair_{name}{{pair="{pair.name}"}} 1.0' for name in ("primary", "in_sync"))
            return [name.encode() in text for name in names]

        assert gauges() == [False, True]
        destroy(primary)
        assert cluster.table("t").read([7]).tolist() == [[1, 1]]
        assert gauges() == [True, False]
        assert "opens etcd" not in pair.log and "writes" not in pair.log

        primary.launch(token="another")
        until(lambda: "the peer refuses this server: the token is wrong" in primary.log)
    finally:
        etcd.kill()


@pytest.mark.pairs
@pytest.mark.parametrize("stream_port", ["0", "off"])
def test_the_log_takes_the_stream_port_if_there_is_one(pairs, connect, stream_port):
    pair = pairs(stream_port=stream_port, hot_memory="64MiB", token="writes", read_token="reads")
    proxies = [Proxy(server) for server in pair.servers]  # Only the servers' gRPC goes by these.
    for server, proxy in zip(pair.servers, proxies[::-1]):
        server.flags["peer"] = proxy.address
    try:
        primary, _ = pair.start().roles()
        cluster, rows = connect(pair.address, token="writes"), torch.randn(80_000, 64)
        rb.Embedding(cluster, "t", 64)
        cluster.table("t").write(range(len(rows)), rows)
        by_grpc = sum(proxy.carried for proxy in proxies)
        assert by_grpc > rows.nbytes if stream_port == "off" else by_grpc < rows.nbytes / 10
        if stream_port != "off":
            with RawStream(cluster._connection.links[0].info, "tcp", b"Bearer reads") as stream:
                assert isinstance(stream.send("Follow", b""), rb.AccessDenied)
        destroy(primary)
        assert torch.equal(cluster.table("t").read(range(len(rows))), rows)
    finally:
        for proxy in proxies:
            proxy.close()


def test_a_lone_shard_gives_nobody_its_log(cluster):
    with RawStream(cluster._connection.links[0].info, "tcp") as stream:
        assert isinstance(stream.send("Follow", b""), rb.AccessDenied)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"arbiter": ""}, "needs all of --pair, --peer and --arbiter"),
        ({"arbiter": "http://127.0.0.1:1"}, "must be etcd://HOST:PORT"),
        ({"durability": "snapshot"}, "cannot be snapshot"),
        ({"pair": "", "peer": "", "arbiter": ""}, "belongs to a pair, and may be out of date"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, flags, words):
    good = {"pair": "one", "peer": "127.0.0.1:1", "arbiter": "etcd://127.0.0.1:1"}
    server = Server(tmp_path / "shard", **good | flags)
    server.data_dir.mkdir()
    (server.data_dir / "pair.json").write_text("{}")
    server.launch()
    assert server.process.wait(60) == 1 and words in server.log
    server.kill()


@pytest.mark.parametrize("address", ["a:1+a:1", "a:1+b:1+c:1", "a:1+", "a+b:1"])
def test_an_address_that_is_no_pair_is_refused(address):
    with pytest.raises(rb.InvalidInput, match="a:7400\\+b:7400|HOST:PORT"):
        rb.connect(address)
