import os
import sys
import uuid

if not os.environ.get("ROWBANK_TEST_DEVICE"):
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")  # Inherited by the servers that tests start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every new process would compile the source.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # No test may look for credentials elsewhere.

import pytest
import torch

import rowbank as rb
from rowbank.parameters.lookups import PlannedLookup
from tests.recovery.forked import Forked, ForkedServer, quick_server, run_command
from tests.servers import DOUBLES, start_all


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=DOUBLES, scope="session")
def doubled_trainer():
    from tests.devices import everywhere

    with pytest.MonkeyPatch.context() as patch:
        everywhere.pool_as_on_a_gpu(patch)
        everywhere.default_to_no_device(patch)
        yield


def shared_shards(tmp_path_factory, **flags):
    root = tmp_path_factory.mktemp("shards")
    servers = [quick_server(root / str(i), host_label=f"host{i // 2}", **flags) for i in range(4)]
    try:
        yield start_all(servers)
    finally:
        for server in servers:
            server.kill()


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """The addresses of four shards on two hosts, whose hot tiers hold everything."""
    yield from shared_shards(tmp_path_factory, hot_memory="256MiB")


@pytest.fixture(scope="session")
def cramped(tmp_path_factory):
    """The same with hot tiers of 4 KiB, so that nearly every row is in RocksDB."""
    yield from shared_shards(tmp_path_factory, hot_memory="4KiB")


@pytest.fixture
def namespace():
    return uuid.uuid4().hex


@pytest.fixture
def connect(namespace):
    """rb.connect, by default to this test's own namespace. Closed afterwards."""
    clusters = []

    def connect(addresses, **options):
        clusters.append(rb.connect(addresses, **{"namespace": namespace, "timeout": 60} | options))
        return clusters[-1]

    yield connect
    for cluster in clusters:
        cluster.close()


@pytest.fixture
def elsewhere(connect):
    """Connects to a new namespace."""
    return lambda addresses, **options: connect(addresses, namespace=uuid.uuid4().hex, **options)


@pytest.fixture
def cluster(connect, roomy):
    """Two roomy shards."""
    return connect(roomy[:2])


@pytest.fixture
def servers(tmp_path):
    """servers(count, **flags) starts shards of the test's own, which it may stop and restart."""
    started = []

    def servers(count=1, **flags):
        new = [quick_server(tmp_path / f"shard{len(started) + i}", **flags) for i in range(count)]
        started.extend(new)
        start_all(new)
        return new

    yield servers
    for server in started:
        server.kill()


@pytest.fixture
def forked_shards(tmp_path):
    """Like `servers`, for shards that are always forked. Most of their rows spill."""
    started = []

    def forked_shards(count, **flags):
        flags = {"hot_memory": "8KiB"} | flags
        new = [ForkedServer(tmp_path / f"s{len(started) + i}", **flags) for i in range(count)]
        started.extend(new)
        start_all(new)
        return new

    yield forked_shards
    for server in started:
        server.kill()


@pytest.fixture
def command(tmp_path):
    """Starts `rowbank` with arguments. `prepare` runs first there, and the output goes to "log"."""
    started = []

    def command(*arguments, prepare=None):
        started.append(Forked(tmp_path / "log", run_command, prepare, *arguments))
        return started[-1]

    yield command
    for process in started:
        process.kill()


@pytest.fixture
def plain_lookups(monkeypatch):
    """Counts the lookups that no prefetch served."""
    calls, make = [], PlannedLookup._lookup

    def counted(*args):
        if sys._getframe(1).f_code.co_name == "attempt":
            calls.append(1)
        return make(*args)

    monkeypatch.setattr(PlannedLookup, "_lookup", counted)
    return calls
