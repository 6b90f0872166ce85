"""The program behind test_chaos.py: a job, a reader and a mirror on two pairs, under faults.

Run as `python -m tests.pairs.chaos FOLDER FAULTS SEED hosts|loopback`. It leaves report.json there.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

import rowbank as rb
from tests.checkpoints import support as checkpoints
from tests.moving.support import assert_alike, tensors
from tests.pairs.faults import KINDS, PARTITIONS, RESHARD, Faults, deal
from tests.pairs.hosts import HostedEtcd, HostedPair, Network
from tests.pairs.support import until
from tests.pairs.work import TIMEOUT, Work
from tests.recovery.forked import ForkedServer
from tests.recovery.job import PATIENCE, Job
from tests.recovery.workload import assert_same, contents
from tests.servers import start_all

_FLAGS = {"hot_memory": "8KiB", "log_size": "256KiB"}


def main(folder, count, seed, has_hosts):
    os.environ["ROWBANK_TOKEN"] = "hush"
    torch.set_num_threads(1)
    kinds = deal([kind for kind in KINDS if has_hosts or kind not in PARTITIONS], count, seed)
    # Rounding depends on where the rows are, so the reshards come last, under a job of their own.
    # It also meets every fault that was dealt after the first two thirds.
    late = {n for n, kind in enumerate(kinds) if kind == RESHARD or n >= max(count * 2 / 3, 20)}
    phases = {
        "exact": [own for own in enumerate(kinds) if own[0] not in late],
        "moved": _spread([own for own in enumerate(kinds) if own[0] in late]),
    }
    with contextlib.ExitStack() as stack:
        network = Network() if has_hosts else None
        stack.callback((etcd := HostedEtcd(folder / "etcd", network)).kill)
        etcd.start()
        pairs = [HostedPair(folder, name, etcd, network, **_FLAGS) for name in ("one", "two")]
        for pair in pairs:
            stack.callback(pair.kill)
            for server in pair.servers:
                server.launch()
        lone = [ForkedServer(folder / f"lone-{number}", **_FLAGS) for number in range(2)]
        for server in lone:
            stack.callback(server.kill)
        calm, addresses = start_all(lone), [pair.synced().address for pair in pairs]
        faults, report = Faults(folder, pairs, network, seed), {"phases": {}}
        for name, numbered in phases.items():
            if not numbered:
                continue
            with contextlib.closing(Work(folder, addresses, name, name == "moved")) as work:
                work.start()
                started, saved = time.monotonic(), len(faults.checkpoints)
                faults.run(work, numbered)
                seconds = time.monotonic() - started
                work.finish()
                _compare(folder, work, calm, faults.checkpoints[saved:])
            report["phases"][name] = work.figures | {"faults": len(numbered), "seconds": seconds}
        logs = "".join(pair.log for pair in pairs)
        assert "rolled back" not in logs and "Traceback" not in logs, f"see the logs in {folder}"
    report |= {"counts": faults.counts, "failovers": faults.failovers}
    report |= {"checkpoints": len(faults.checkpoints), "reshards": faults.reshards}
    report |= {"fetches": logs.count("fetched")}
    (folder / "report.json").write_text(json.dumps(report))


def _spread(numbered):
    """Put the reshards at even distances among the other faults."""
    groups = ([own for own in numbered if (own[1] == RESHARD) == is_it] for is_it in (True, False))
    places = {own: place / len(group) for group in groups for place, own in enumerate(group)}
    return sorted(numbered, key=places.get)


def _compare(folder, work, shards, saved):
    """The rows, the mirror's and each checkpoint's must be those of a run on two lone shards."""
    name = work.namespace
    job = Job(folder / f"calm-{name}", shards, name, gentle=work.is_gentle)
    tolerance = 1e-5 * work.is_gentle

    def train_until(rounds):
        job.rounds.value = rounds
        job.start()
        seconds = PATIENCE + rounds
        assert [rank.wait(seconds) for rank in job.ranks] == [0, 0], job.log[-5000:]

    with contextlib.ExitStack() as stack:
        stack.callback(job.kill)
        calm = stack.enter_context(rb.connect(shards, name, TIMEOUT, read_only=True))
        # A checkpoint may be from within a round, and this table changes only as a round ends.
        tables = [checkpoints.contents(path)["sliced"] for path in saved]
        for number, table in enumerate(sorted(tables, key=lambda own: int(own["counters"][0]))):
            train_until(int(table["counters"][0]))
            expected = checkpoints.everything(calm, folder / f"calm-{name}" / str(number))["sliced"]
            torch.testing.assert_close(table, expected, rtol=tolerance, atol=tolerance)
        train_until(rounds := work.job.progress.value)
        found, mirrored = (stack.enter_context(work.connect(own)) for own in (name, work.mirrored))
        assert found.table("adam").step == found.table("sliced").step == rounds
        until(lambda: work.check() or mirrored.table("sliced").step == rounds, PATIENCE)
        for cluster in (found, mirrored):
            if work.is_gentle:
                assert_alike(tensors(cluster), tensors(calm))
            else:
                assert_same(contents(cluster), contents(calm))


def _end_with_the_test():
    """Its end closes standard input. A namespace's first process cannot be sent a signal."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_the_test, daemon=True).start()
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "hosts")
