"""How the newest stored sample was made. Never make one again: a new format gets its own.

RocksDB writes the host's name into its files, so run this under a neutral one:

    unshare -ru sh -c 'hostname sample && python -m tests.recovery.sample_maker'
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import torch

import rowbank as rb
from tests.recovery.wire import Wire
from tests.recovery.workload import contents
from tests.servers import Server

SAMPLES = {n: Path(__file__).with_name(f"sample{end}") for n, end in {1: "", 2: 2, 3: 3}.items()}
SAMPLE = SAMPLES[3]
ADAGRAD_IDS = range(-30, 30)


def describe(cluster):
    return {
        " ".join(key): hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else value
        for key, value in contents(cluster).items()
    }


def fill(cluster, name, ids, optimizer, **settings):
    """With numbers whose arithmetic is exact, so that any processor replays them alike."""
    rb.Embedding(cluster, name, 3, optimizer=optimizer, init=rb.init.Constant(0), **settings)
    cluster.table(name).apply_gradients(ids, torch.full((len(ids), 3), 2.0))


def main(folder):
    server = Server(folder, hot_memory="2KiB")
    try:
        with rb.connect(server.start().address) as cluster, Wire(server.address, "other") as wire:
            fill(cluster, "adam", range(40), rb.optim.Adam(), dtype=torch.float16)
            fill(cluster, "counted", range(10), rb.optim.SGD(lr=0.5), admit_after=2)
            fill(cluster, "adagrad", ADAGRAD_IDS, rb.optim.Adagrad(lr=1.0))
            table = wire.table(1)
            wire.create(table)
            wire.call("Stage", *wire.stage(table, [1, 2]))
            server.stop()
        with rb.connect(server.start().address) as cluster:
            fill(cluster, "counted", range(5, 15), rb.optim.SGD(lr=0.5), admit_after=2)
            fill(cluster, "late", range(5), rb.optim.SGD(lr=0.25), dtype=torch.bfloat16)
            cluster.table("adam").write([1, 2**63 - 1], torch.ones(2, 3))
            cluster.table("adam").delete([2, 3])
            server.stop()
        with rb.connect(server.start(hot_memory="64KiB").address) as cluster:
            fill(cluster, "large", range(300), rb.optim.SGD(lr=0.5))
            server.stop()
        with rb.connect(server.start().address) as cluster:  # The last point gets a second layer.
            fill(cluster, "large", range(295, 305), rb.optim.SGD(lr=0.5))
            cluster.table("large").delete([7])
            server.stop()
        with rb.connect(server.start().address) as cluster:
            fill(cluster, "large", range(3), rb.optim.SGD(lr=0.5))
            SAMPLE.with_suffix(".json").write_text(json.dumps(describe(cluster), indent=1) + "\n")
    finally:
        server.kill()
    shutil.copytree(
        folder, SAMPLE, ignore=shutil.ignore_patterns("live", "LOCK", "UNFLUSHED", "ballast")
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        main(Path(root, "shard"))
