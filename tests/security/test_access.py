"""Tokens, TLS, and the rule about listening beyond loopback.

Refusals are asked for with a timeout far beyond the test's own, so one that was retried fails.
"""

import ast
import hmac
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
import torch
from typer.testing import CliRunner

import rowbank as rb
from rowbank.cli import app
from rowbank_proto.network import SERVICE
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.rpc.access import Access
from tests.operations.support import (
    ROOT,
    Scrape,
    clean_environment,
    logged_address,
    probe,
    refusal,
    run,
    train,
)
from tests.security.certificates import Authority
from tests.servers import Server, start_all

WRITER, READER, WRONG = "hush-writer", "hush-reader", "hush-wrong"
FOR_EVER = 1e6
METHODS = [method.name for method in pb.DESCRIPTOR.services_by_name["Shard"].methods]
READS = {"Hello", "List", "Stats", "Lookup", "Hold", "Snapshot", "Scan", "Rank", "Release", "Renew"}
READS |= {"Saved"}


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    ours, theirs = Authority(folder, "ours"), Authority(folder, "theirs")
    return SimpleNamespace(
        ours=ours,
        ca=ours.path,
        other_ca=theirs.path,
        shard=ours.issue("shard"),
        client=ours.issue("client"),
        expired=ours.issue("expired", days=-1),
        stranger=theirs.issue("client"),
    )


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, pki):
    """One shard with tokens, one with TLS and a token, and one with mutual TLS."""
    root = tmp_path_factory.mktemp("guarded")
    (root / "token").write_text(f"\ufeff{WRITER}\r\n", newline="")  # As Notepad saves it.
    tls = {"tls_cert": pki.shard[0], "tls_key": pki.shard[1], "health": "127.0.0.1:0"}
    tokens = {"token_file": root / "token", "metrics": "127.0.0.1:0"}
    shards = SimpleNamespace(
        tokens=Server(root / "tokens", {"ROWBANK_READ_TOKEN": READER}, **tokens),
        tls=Server(root / "tls", token=WRITER, **tls),
        mutual=Server(root / "mutual", tls_client_ca=pki.ca, **tls),
    )
    try:
        start_all(list(vars(shards).values()))
        yield shards
    finally:
        for server in vars(shards).values():
            server.kill()


def raw_call(server, method, authorization):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [("authorization", authorization)] if authorization else []
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(f"/{SERVICE}/{method}")(b"", 60, metadata)
    return caught.value.code(), caught.value.details()


@pytest.mark.parametrize(
    ("token", "message"),
    [(None, "missing"), (WRONG, "wrong"), (WRITER[:-1], "wrong"), (WRITER + "s", "wrong")],
)
def test_a_missing_or_wrong_token_is_refused(guarded, connect, token, message):
    address = guarded.tokens.address
    with pytest.raises(rb.AccessDenied, match=f"{address}: the token is {message}") as caught:
        connect([address], token=token, timeout=FOR_EVER)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_checks_the_token(guarded, method):
    denied = grpc.StatusCode.PERMISSION_DENIED
    for header, message in [(None, "missing"), (WRITER, "missing"), (f"Bearer {WRONG}", "wrong")]:
        code, details = raw_call(guarded.tokens, method, header)
        assert code == denied and message in details
    # An empty request is invalid, which only a caller who may make it gets to hear.
    assert raw_call(guarded.tokens, method, f"bearer {WRITER}")[0] != denied
    assert (raw_call(guarded.tokens, method, f"Bearer {READER}")[0] != denied) == (method in READS)


def test_a_read_only_token_reads_and_changes_nothing(guarded, connect):
    writer = connect([guarded.tokens.address], token=WRITER)
    module, ids = train(writer), torch.arange(100)
    rows = writer.table("items").read(ids)
    reader = connect([guarded.tokens.address], token=READER, timeout=FOR_EVER)
    table = reader.table("items")

    for change in (
        lambda: table.write(ids, torch.zeros(100, 8)),
        lambda: table.delete(ids),
        lambda: reader.drop_table("items"),
        lambda: reader.drop_namespace(reader.namespace),
        lambda: train(reader),
        lambda: train(reader, "new"),
    ):
        with pytest.raises(rb.AccessDenied, match="the token is read-only"):
            change()

    assert torch.equal(table.read(ids), rows) and reader.tables() == ["items"]
    assert sum(len(ids) for ids, _ in table.scan()) == 100
    module(ids).sum().backward()  # The writer was not fenced.
    assert torch.equal(table.read(ids), rows - 1)


def test_clients_take_the_token_from_the_environment(guarded, connect, tmp_path, monkeypatch):
    address, file = guarded.tokens.address, tmp_path / "token"
    monkeypatch.setenv("ROWBANK_TOKEN", WRITER)
    train(connect([address]))

    monkeypatch.setenv("ROWBANK_TOKEN_FILE", str(file))
    with pytest.raises(rb.InvalidInput, match=f"cannot read the token in {file}: No such file"):
        connect([address])
    file.write_text(READER + "\n")
    with pytest.raises(rb.InvalidInput, match="ROWBANK_TOKEN_FILE give different tokens"):
        connect([address])
    monkeypatch.setenv("ROWBANK_TOKEN", "")
    with pytest.raises(rb.AccessDenied, match="read-only"):
        connect([address]).drop_table("items")
    connect([address], token=WRITER).drop_table("items")  # The argument wins.


def test_status_says_why_it_was_refused(guarded):
    command = ["status", "--shards", guarded.tokens.address]
    refused = CliRunner().invoke(app, command, env={"ROWBANK_TOKEN": WRONG})
    assert refused.exit_code == 1 and "the token is wrong" in refused.output
    assert CliRunner().invoke(app, command, env={"ROWBANK_TOKEN": READER}).exit_code == 0


def test_tokens_reach_no_log_file_or_metric(guarded, connect, caplog):
    server = guarded.tokens
    with caplog.at_level("DEBUG", "rowbank"):
        train(cluster := connect([server.address], token=WRITER))
        with pytest.raises(rb.AccessDenied):
            connect([server.address], token=WRONG)
    metric = Scrape(logged_address(server, "metrics"))

    assert metric("rowbank_call_errors_total", method="Hello", error="AccessDenied") >= 1
    assert "serving on" in server.log and "serving on" in guarded.tls.log
    shown = (server.log, guarded.tls.log, caplog.text, metric.samples, cluster, cluster.stats())
    assert "hush" not in repr((*shown, Access(WRITER, READER)))
    files = [path for path in server.data_dir.rglob("*") if path.is_file()]
    assert files and not any(b"hush" in path.read_bytes() for path in files)


def test_tokens_are_compared_in_constant_time(monkeypatch):
    compared, compare = [], hmac.compare_digest
    monkeypatch.setattr(hmac, "compare_digest", lambda *v: compared.extend(v) or compare(*v))
    access = Access(WRITER, READER + " and a longer one")
    assert access.may_write(f"Bearer {WRITER}")
    assert [len(value) for value in compared] == [32] * 4


def test_training_over_tls_and_mutual_tls(guarded, connect, pki):
    addresses = [guarded.tls.address, guarded.mutual.address]
    cluster = connect(addresses, token=WRITER, tls=rb.TLS(pki.ca, *pki.client))
    before = train(cluster, steps=0)(torch.arange(100)).detach()
    train(cluster)
    assert torch.equal(cluster.table("items").read(torch.arange(100)), before - 1)
    assert all(shard["hot_rows"] for shard in cluster.stats()["shards"])
    assert not any(link.info.HasField("streams") for link in cluster._connection.links)


def test_clients_take_tls_from_the_environment(guarded, connect, pki, monkeypatch):
    address = f"localhost:{guarded.mutual.port}"  # Not a name in its certificate.
    for name, path in zip(("CA", "CLIENT_CERT", "CLIENT_KEY"), (pki.ca, *pki.client)):
        monkeypatch.setenv(f"ROWBANK_TLS_{name}", str(path))
    with pytest.raises(rb.AccessDenied, match=r"not trusted.*mismatch.*localhost"):
        connect([address], timeout=FOR_EVER)
    monkeypatch.setenv("ROWBANK_TLS_SERVER_NAME", "shard")
    assert connect([address]).tables() == connect([address], tls=True).tables() == []
    assert CliRunner().invoke(app, ["status", "--shards", address]).exit_code == 0


@pytest.mark.parametrize(
    ("shard", "tls", "message"),
    [
        ("tls", lambda pki: None, "it requires TLS"),
        ("mutual", lambda pki: None, "it requires TLS"),
        ("tokens", lambda pki: rb.TLS(pki.ca), "it does not use TLS"),
        ("tls", lambda pki: rb.TLS(pki.other_ca), "its certificate is not trusted"),
        ("tls", lambda pki: True, "its certificate is not trusted"),
        ("tls", lambda pki: rb.TLS(pki.ca), "the token is missing"),
        ("mutual", lambda pki: rb.TLS(pki.ca), "it requires a client certificate"),
        ("mutual", lambda pki: rb.TLS(pki.ca, *pki.stranger), "it does not trust this client's"),
        ("mutual", lambda pki: rb.TLS(pki.ca, *pki.expired), "it does not trust this client's"),
    ],
)
def test_each_refused_handshake_says_which(guarded, connect, pki, shard, tls, message):
    address = getattr(guarded, shard).address
    with pytest.raises(rb.AccessDenied, match=f"shard {address}: {message}"):
        connect([address], tls=tls(pki), timeout=FOR_EVER)


@pytest.mark.parametrize("kind", ["Ed25519", "P-521", "Ed448", "uncommon elliptic-curve"])
def test_a_key_that_grpc_cannot_use_is_named_at_both_ends(guarded, connect, pki, tmp_path, kind):
    cert, key = pki.ours.issue("odd", kind=kind)
    message = f"has a type of key that gRPC cannot use ({kind}); issue one with RSA"
    assert f"{cert} {message}" in refusal(tmp_path, f"--tls-cert={cert}", f"--tls-key={key}")
    with pytest.raises((rb.AccessDenied, rb.InvalidInput)) as caught:
        connect([guarded.mutual.address], tls=rb.TLS(pki.ca, cert, key), timeout=FOR_EVER)
    assert message in str(caught.value)


@pytest.fixture
def bare_tls_server():
    """Starts gRPC servers that have no service, and returns their addresses."""
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)

        def start(credentials):
            port = server.add_secure_port("127.0.0.1:0", credentials)
            server.start()
            return f"127.0.0.1:{port}"

        yield start
        server.stop(0).wait()


@pytest.mark.parametrize(("signer", "kind"), [("Ed25519", "RSA"), ("P-521", "P-384")])
def test_the_other_documented_keys_shake_hands(bare_tls_server, connect, tmp_path, signer, kind):
    authority = Authority(tmp_path, "odd", signer)
    files = authority.issue("both", kind=kind)
    address = bare_tls_server(Access(None, None, *files, authority.path).credentials())
    with pytest.raises(rb.Error, match="is not a rowbank shard"):  # So the call arrived.
        connect([address], tls=rb.TLS(authority.path, *files), timeout=FOR_EVER)


def test_an_unusable_key_does_no_harm_where_nothing_needs_it(guarded, connect, pki, tmp_path):
    bundle = tmp_path / "bundle.pem"
    bundle.write_bytes(Authority(tmp_path, "odd", "Ed448").path.read_bytes() + pki.ca.read_bytes())
    tls = rb.TLS(bundle, *pki.ours.issue("odd", kind="Ed25519"))
    assert connect([guarded.tls.address], token=WRITER, tls=tls).tables() == []


def test_an_authority_that_grpc_cannot_use_is_named(guarded, connect, pki, tmp_path):
    path = Authority(tmp_path, "odd", "Ed448").path
    with pytest.raises(rb.InvalidInput, match=rf"the authority {path} has .* \(Ed448\)"):
        connect([guarded.tls.address], tls=rb.TLS(path), timeout=FOR_EVER)
    with pytest.raises(rb.InvalidInput, match=rf"the authority {path} has .* \(Ed448\)"):
        Access(None, None, *pki.shard, path).credentials()


def test_an_authority_known_only_to_the_system_is_named(guarded, pki):
    # gRPC reads its authorities once, so this needs a process of its own.
    environment = clean_environment(SSL_CERT_FILE=str(pki.ca), ROWBANK_TLS_SERVER_NAME="shard")
    environment.pop("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", None)
    script = f"import rowbank; rowbank.connect([{guarded.tls.address!r}], timeout={FOR_EVER})"
    said = run(sys.executable, "-c", script, env=environment, exit_code=1).stderr.splitlines()[-1]
    assert "its certificate is not trusted" in said and "not this system's store" in said


def test_unusable_client_files_are_named(guarded, connect, pki, tmp_path):
    for tls, message in [
        (rb.TLS(tmp_path / "absent.pem"), "absent.pem"),
        (rb.TLS(pki.client[1]), "ours-client.key"),
        (rb.TLS(pki.ca, pki.client[0]), "both cert and key"),
        (rb.TLS(pki.ca, pki.client[0], pki.stranger[1]), "theirs-client.key"),
    ]:
        with pytest.raises(rb.InvalidInput, match=message):
            connect([guarded.mutual.address], tls=tls)


def test_the_probe_needs_no_token_and_no_certificate(guarded, pki):
    assert probe(ROWBANK_LISTEN=guarded.tokens.address) == "serving\n"
    variables = {"ROWBANK_LISTEN": guarded.mutual.address, "ROWBANK_TLS_CERT": str(pki.shard[0])}
    assert "set ROWBANK_HEALTH" in probe(exit_code=1, **variables)
    health = logged_address(guarded.mutual, "health")
    assert probe(ROWBANK_HEALTH=health, **variables) == "serving\n"


def test_the_health_port_serves_no_tables(guarded, connect):
    with pytest.raises(rb.Error, match="is not a rowbank shard"):
        connect([logged_address(guarded.mutual, "health")], timeout=FOR_EVER)


def test_a_server_with_unusable_credentials_does_not_start(tmp_path, pki):
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "token").write_text(WRITER)
    cert, key = f"--tls-cert={pki.shard[0]}", f"--tls-key={pki.shard[1]}"
    for flags, message in [
        (["--token-file=absent"], "cannot read the token in absent"),
        (["--token-file=empty"], "the token in empty must be 1 to 4096 printable"),
        (["--token=hush\thush"], "--token (ROWBANK_TOKEN) must be 1 to 4096 printable"),
        (["--token-file=token", f"--token={WRONG}"], "give different tokens"),
        (["--token-file=token", f"--read-token={WRITER}"], "tokens must differ"),
        ([f"--tls-client-ca={pki.ca}"], "TLS needs both --tls-cert and --tls-key"),
        ([cert, key, "--tls-client-ca=absent"], "the TLS file absent is missing"),
        ([cert, f"--tls-key={pki.client[1]}"], "the key must be the certificate's"),
    ]:
        line = refusal(tmp_path, *flags)
        assert message in line and "hush" not in line


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0", "192.0.2.1", "[2001:db8::1]"])
def test_listening_beyond_loopback_needs_credentials_or_consent(host, pki):
    # Only the rule is asked; nothing listens.
    tls = {"cert": pki.shard[0], "key": pki.shard[1]}
    for settings in ({}, tls):
        with pytest.raises(rb.InvalidInput, match="--insecure"):
            Access(**settings).check_exposure(host)
        Access(**settings, insecure=True).check_exposure(host)
    for access in (Access(WRITER), Access(read_token=READER), Access(client_ca=pki.ca, **tls)):
        access.check_exposure(host)


@pytest.mark.parametrize("variables", [{}, {"ROWBANK_INSECURE": "false", "ROWBANK_TOKEN": ""}])
def test_an_open_server_refuses_to_start(tmp_path, variables):
    # Were the rule broken, the unusable TLS files would still stop it before it binds anything.
    flags = ("--listen=0.0.0.0:0", "--tls-cert=absent", "--tls-key=absent")
    assert "or pass --insecure" in refusal(tmp_path, *flags, **variables)


def test_the_server_has_no_way_to_unpickle():
    sources = [*(ROOT / "server").rglob("*.py"), *(ROOT / "proto").rglob("*.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    used |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    used |= {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.keyword)}
    assert "raw_mode=True" in used  # Without which rocksdict pickles.
    banned = {"pickle", "marshal", "shelve", "eval", "exec", "torch.load", "allow_pickle=True"}
    assert not used & banned
