"""The server's flags, logs, health and refusals to start."""

import json
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
import typer.main
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import rowbank as rb
from rowbank.net import link
from rowbank_proto import limits
from rowbank_proto.network import SERVICE
from rowbank_proto.sizes import parse_size
from rowbank_server.process.command import app
from tests.operations.support import (
    ROOT,
    Scrape,
    clean_environment,
    eventually,
    logged_address,
    probe,
    refusal,
    run,
    train,
)
from tests.servers import Server

Health = health_pb2.HealthCheckResponse
MANUAL = (ROOT / "docs/operations.md").read_text()


def health(address, service=""):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=60).status


def test_every_flag_has_a_variable_in_the_help_and_the_manual():
    environment = clean_environment(COLUMNS="200", ROWBANK_TOKEN="hush", ROWBANK_READ_TOKEN="hush")
    text = run(sys.executable, "-m", "rowbank_server", "--help", env=environment).stdout
    flags = [p.name for p in typer.main.get_command(app).params if not p.hidden]

    assert len(flags) > 15 and "hush" not in text
    for name in flags:
        assert f"ROWBANK_{name.upper()}]" in text
        assert f"`--{name.replace('_', '-')}`" in MANUAL


def test_the_manual_states_every_limit():
    found = re.findall(r"\| ([\d,]+(?: [KMG]iB| bytes)?) \| `(MAX_\w+)` \|", MANUAL)
    rows = {name: parse_size(text.replace(",", "")) for text, name in found}
    assert rows == {k: v for k, v in vars(limits).items() if k.startswith("MAX_")}


def test_variables_configure_a_shard_and_flags_beat_them(tmp_path, connect):
    variables = {
        "ROWBANK_HOT_MEMORY": "1 GB",
        "ROWBANK_WARM_MEMORY": "2m",
        "ROWBANK_DURABILITY": "fsync",
        "ROWBANK_HOST_LABEL": "rack 7",
        "ROWBANK_LOG_FORMAT": "json",
        # Compose passes unset variables as empty ones.
        **dict.fromkeys(["ROWBANK_TOKEN", "ROWBANK_TLS_CERT", "ROWBANK_METRICS"], ""),
        # Kubernetes adds these for services named rowbank and rowbank-metrics.
        **dict.fromkeys(["ROWBANK_PORT", "ROWBANK_METRICS_PORT"], "tcp://127.0.0.1:1"),
        "ROWBANK_SERVICE_HOST": "127.0.0.1",
    }
    server = Server(tmp_path / "shard", variables, hot_memory="3MiB", device="auto")
    try:
        cluster = connect([server.start().address])
        train(cluster)
        (shard,) = cluster.stats()["shards"]
        server.stop()
    finally:
        server.kill()

    assert (shard["hot_budget_bytes"], shard["warm_budget_bytes"]) == (3 << 20, 2 << 20)
    assert (shard["durability"], shard["host"]) == ("fsync", "rack 7")
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all(line.keys() == {"time", "level", "message"} for line in lines)
    assert lines[0]["message"].startswith(f"--device auto chose {shard['device']}: ")
    assert lines[-1]["message"] == "stopped"


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("8g", 8 << 30), ("8 GB", 8 * 10**9), ("4Gi", 4 << 30), ("1.5k", 1536)],
)
def test_sizes_are_written_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--hot-memory=lots", "--hot-memory: 'lots' is not a size"),
        ("--hot-memory=0", "--hot-memory cannot be 0"),
        ("--listen=7400", "--listen '7400' is not HOST:PORT"),
        ("--device=gpu", "--device must be auto, cpu, cuda or cuda:N, not 'gpu'"),
        ("--device=cuda", "--device cuda needs a GPU that is not here"),
        ("--data-dir=file/shard", "cannot use the data directory file/shard"),
    ],
)
def test_a_bad_flag_gets_one_line(tmp_path, flag, message):
    (tmp_path / "file").touch()
    assert message in refusal(tmp_path, flag, CUDA_VISIBLE_DEVICES="")


def test_a_second_server_on_a_used_port_or_directory_gets_one_line(tmp_path, servers, connect):
    (first,) = servers(metrics="127.0.0.1:0")
    metrics = logged_address(first, "metrics")

    for flag, address in [
        ("listen", first.address),
        ("listen", f"localhost:{first.port}"),
        ("metrics", metrics),
        ("health", first.address),
    ]:
        line = refusal(tmp_path, f"--{flag}={address}")
        assert line.endswith(f"error cannot listen on {address}: the port is already in use")
    line = refusal(tmp_path, f"--data-dir={first.data_dir}", "--log-format=json")
    assert f"{first.data_dir} is in use by another server" in json.loads(line)["message"]

    assert not (tmp_path / "rowbank-data").exists()
    train(cluster := connect([first.address]))
    assert len(cluster.table("items")) == 100


def test_a_shard_is_not_serving_until_it_has_recovered(tmp_path, connect):
    # The server waits at the gate when it is about to open its directory.
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def hook(event, args):\n"
        "    if event == 'import' and args[0] == 'rowbank_server.shard':\n"
        f"        open({str(gate)!r}).read()\n"
        "sys.addaudithook(hook)\n"
    )
    variables = {"PYTHONPATH": str(tmp_path), "NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}
    server = Server(
        tmp_path / "shard", variables, metrics="127.0.0.1:0", health="127.0.0.1:0", hot_memory="4k"
    )
    try:
        server.launch()
        address, side = logged_address(server, "listening"), logged_address(server, "health")
        metrics = logged_address(server, "metrics")

        assert health(address) == health(address, SERVICE) == health(side) == Health.NOT_SERVING
        assert "recovering" in probe(ROWBANK_LISTEN=address, exit_code=1)
        assert Scrape(metrics)("rowbank_serving") == 0

        with ThreadPoolExecutor(1) as pool:
            patient = pool.submit(connect, [address], timeout=240)
            eventually(lambda: any("Busy" in s.labels.values() for s in Scrape(metrics).samples))
            gate.write_text("")
            assert server.came_up()
            cluster = patient.result()
        assert health(address) == health(address, SERVICE) == health(side) == Health.SERVING
        assert probe(address) == "serving\n"
        assert Scrape(metrics)("rowbank_serving") == 1

        # Numba reports each kernel that it loads or compiles. Once a table exists, none is left.
        train(cluster, steps=0)
        before = server.log
        train(cluster, rows=1000, steps=2)
        assert cluster.stats()["tables"]["items"]["cold_rows"] > 0
        assert "[cache]" in before and server.log == before
    finally:
        server.kill()
    assert "did not answer" in probe(address, exit_code=1)


def test_the_probe_is_light_and_finds_a_shard_that_listens_everywhere(roomy):
    port = roomy[0].rpartition(":")[2]
    said = probe(ROWBANK_LISTEN=f"0.0.0.0:{port}", PYTHONPROFILEIMPORTTIME="1")

    imported = set(re.findall(r"\| +(\w+)", said))
    assert said.startswith("serving\n") and "grpc" in imported
    assert not imported & {"torch", "numba", "numpy", "rocksdict", "rowbank"}


def test_reflection_lists_and_describes_the_services(roomy):
    Request = reflection_pb2.ServerReflectionRequest
    requests = [Request(list_services=""), Request(file_containing_symbol=SERVICE)]
    with grpc.insecure_channel(roomy[0], [("grpc.enable_http_proxy", 0)]) as channel:
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        listed, described = stub.ServerReflectionInfo(iter(requests), timeout=60)

    names = {service.name for service in listed.list_services_response.service}
    assert {SERVICE, "grpc.health.v1.Health"} <= names
    assert b"LookupRequest" in described.file_descriptor_response.file_descriptor_proto[0]


@pytest.mark.parametrize(("version", "older"), [(1, "this client"), (99, "the shards")])
def test_another_protocol_is_refused_and_the_older_side_named(
    roomy, connect, monkeypatch, version, older
):
    running = connect(roomy[:1])
    monkeypatch.setattr(link, "PROTOCOL_VERSION", version)
    for call in (lambda: connect(roomy[:1]), running.tables):
        with pytest.raises(rb.Error, match=rf"version {version} .* upgrade rowbank on {older}$"):
            call()


def test_a_client_refuses_a_server_that_is_no_shard(connect):
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with pytest.raises(rb.Error, match="is not a rowbank shard"):
                connect([f"127.0.0.1:{port}"])
        finally:
            server.stop(0).wait()


def test_a_silent_port_is_named_when_the_deadline_passes(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(rb.ShardUnavailable, match=f"{address} did not answer within 0.2 s"):
            connect([address], timeout=0.2)


def test_the_phases_of_a_step_show_in_the_profiler(cluster):
    module = train(cluster)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(torch.arange(100)).sum().backward()

    names = {event.key for event in profile.key_averages() if event.key.startswith("rowbank::")}
    assert len(names) >= 5
    assert names == set(re.findall(r"`(rowbank::\w+)`", MANUAL))
