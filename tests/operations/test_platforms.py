"""What a shard needs of its machine: signals, open files, memory and RocksDB's format."""

import fcntl
import os
import re
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rowbank as rb
from tests.operations.support import Scrape, clean_environment, run, train
from tests.servers import Server

MODULE = [sys.executable, "-m", "rowbank_server"]
SCRIPT = [str(Path(sys.executable).with_name("rowbank-server"))]
AS_FIRST_PROCESS = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]


def at_start(folder, code):
    """The variables that make Python run `code` before anything else."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("first_process", [False, True])
@pytest.mark.parametrize(
    ("command", "number", "importing"),
    [
        (SCRIPT, signal.SIGTERM, "typer"),
        (MODULE, signal.SIGINT, "typer"),
        (MODULE, signal.SIGTERM, "grpc"),
    ],
)
def test_a_signal_during_the_imports_stops_it(tmp_path, command, number, importing, first_process):
    prefix = AS_FIRST_PROCESS if first_process else []
    if prefix and (not shutil.which("unshare") or subprocess.call([*prefix, "true"])):
        pytest.skip("this user may not make a PID namespace")
    variables = at_start(
        tmp_path,
        "import os, sys, time\n"
        "def hook(event, args):\n"
        f"    if event == 'import' and args[0] == {importing!r}:\n"
        "        print(os.getpid(), flush=True)\n"
        "        while True:\n"
        "            time.sleep(0.01)\n"
        "sys.addaudithook(hook)\n",
    )
    with subprocess.Popen(
        [*prefix, *command, "--listen=127.0.0.1:0"],
        cwd=tmp_path,
        env=clean_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            pid = process.pid
            assert int(process.stdout.readline()) == (1 if first_process else pid)
            if first_process:
                pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
            os.kill(pid, number)
            assert process.wait(60) == 0 and process.stdout.read() == b""
        finally:
            process.kill()


@pytest.fixture(scope="module")
def modest(tmp_path_factory):
    """A CPU shard started with few open files, whose rows mostly spill."""
    folder = tmp_path_factory.mktemp("modest")
    variables = at_start(folder, "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (128, 512))")
    server = Server(folder / "shard", variables, device="cpu", hot_memory="4k", log_size=1)
    try:
        yield server.start()
    finally:
        server.kill()


def test_a_shard_raises_its_limit_on_open_files(modest):
    assert resource.prlimit(modest.process.pid, resource.RLIMIT_NOFILE) == (512, 512)


def test_a_shard_writes_rocksdb_format_6(modest, connect):
    train(connect([modest.address]), rows=1000)
    modest.stop()
    files = list(modest.data_dir.glob("points/0*/rocks/*.sst"))
    # A block-based table ends with its format version and then a magic number.
    assert {struct.unpack("<IQ", f.read_bytes()[-12:]) for f in files} == {(6, 0x88E241B785F4CFF7)}


MANY_FILES = """
import resource
from pathlib import Path
from rowbank_server.tiers.rocks import Rocks

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
keys = [number.to_bytes(16, "big") for number in range(150)]
rocks = Rocks(Path("live"))
for key in keys:  # Files whose keys do not overlap are never merged.
    rocks.replace({key: key * 100}, [])
    rocks._db.flush(True)
rocks.checkpoint(Path("point"))
rocks.close()
rocks = Rocks(Path("point"))
assert rocks._db.get(keys) == list(rocks._db.values()) == [key * 100 for key in keys]
rocks.close()
"""


def test_rocksdb_works_with_more_files_than_may_be_open(tmp_path):
    run(sys.executable, "-c", MANY_FILES, cwd=tmp_path)
    assert len(list(tmp_path.glob("point/*.sst"))) > 2 * 64


def test_the_memory_metric_leaves_out_mapped_files(watched):
    def kernel_says(field):
        status = Path(f"/proc/{watched.process.pid}/status").read_text()
        return 1024 * int(status.partition(f"{field}:")[2].split()[0])

    exported = Scrape(watched.metrics)("rowbank_anonymous_memory_bytes")
    # The shard's libraries alone are tens of MiB of mapped files.
    anonymous = kernel_says("RssAnon") + kernel_says("RssShmem")
    assert abs(exported - anonymous) < kernel_says("RssFile") / 4


def test_shared_memory_needs_none_of_pythons_names_for_it(tmp_path, connect, monkeypatch):
    """A Python that was built for an old C library lacks them."""
    names = {os: ["memfd_create", "MFD_CLOEXEC"], fcntl: ["F_ADD_SEALS", "F_GET_SEALS"]}
    code = "import os, fcntl\n"
    for module, lacking in names.items():
        for name in lacking:
            monkeypatch.delattr(module, name, raising=False)
            code += f"vars({module.__name__}).pop({name!r}, None)\n"
    server = Server(tmp_path / "shard", env=at_start(tmp_path, code))
    try:
        cluster = connect(server.start().address, transport="shm")
        rows = rb.Embedding(cluster, "t", 64, init=rb.init.Constant(1))
        assert rows(torch.arange(5000)).sum() == 5000 * 64
        assert "/memfd:rowbank" in Path(f"/proc/{server.process.pid}/maps").read_text()
    finally:
        server.kill()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_the_ipv4_wildcard_takes_ipv6_on_every_port(servers, connect):
    (server,) = servers(listen="0.0.0.0:0", metrics="0.0.0.0:0", health="0.0.0.0:0", token="secret")
    ports = dict(re.findall(r"(serving|streams|metrics|health) on 0.0.0.0:(\d+)", server.log))
    assert len(ports) == 4
    for host in ("127.0.0.1", "::1"):
        for port in ports.values():
            socket.create_connection((host, int(port))).close()
    train(connect(f"[::1]:{ports['serving']}", token="secret", transport="tcp"))


def test_local_shards_leave_the_gpu_alone_unless_asked(tmp_path):
    for flags, chooses in (({}, False), ({"device": "auto"}, True)):
        with rb.local_cluster(1, folder := tmp_path / str(chooses), "8MiB", **flags) as cluster:
            assert chooses or cluster.stats()["shards"][0]["device"] == "cpu"
        assert ("--device auto chose" in (folder / "shard-0.log").read_text()) == chooses
