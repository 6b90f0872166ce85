"""Going from two shards to three beside training, against a save and a load."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

import rowbank as rb
from benchmarks.harness import Report, Scale, scaled, workers
from benchmarks.ours import Remote
from benchmarks.peers.worker import Worker, replies
from benchmarks.workloads import MULTI_HOT
from rowbank.moving import Mover, Participants

_FLAGS = {"hot_memory": "4GiB", "durability": "log", "device": "cpu"}


class Operator:
    """Has the third shard, and does what `rowbank reshard` does."""

    def __init__(self, addresses: list[str]) -> None:
        torch.set_num_threads(1)
        self._cluster, self._third = rb.connect(addresses), rb.local_cluster(1, **_FLAGS)

    def reshard(self, done: Path) -> dict[str, float]:
        old, options = self._cluster.addresses, self._cluster._connection.options
        started = time.perf_counter()
        with contextlib.closing(
            Participants(old, options, old + self._third.addresses)
        ) as participants:
            (mover := Mover(participants)).run()
        done.touch()
        return {
            "s for the move": time.perf_counter() - started,
            "s of its pause": mover.pause,
            "MB copied in the first pass": mover.first_bytes / 1e6,
            "MB copied to catch up": (mover.bytes - mover.first_bytes) / 1e6,
        }

    def save_and_load(self, folder: Path) -> float:
        started = time.perf_counter()
        self._cluster.save(folder)
        self._cluster.load(folder)
        return time.perf_counter() - started

    def close(self) -> None:
        self._cluster.close()
        self._third.close()


def _mean_step(ours: Worker, scale: Scale) -> float:
    """Over long enough to take in recovery points, as the move does."""
    runs = (ours.call("run", 1000 * turn, 25 * scale.steps) for turn in range(1, 2 * scale.rounds))
    return statistics.mean(map(statistics.mean, runs))


def reshard(report: Report, scale: Scale) -> None:
    workload = scaled(replace(MULTI_HOT, tables=1, rows=10_000_000), scale)
    with workers() as start, tempfile.TemporaryDirectory() as folder:
        ours = start(Remote, workload, row_wise=True, **_FLAGS)
        operator, done = start(Operator, ours.call("addresses")), Path(folder, "done")
        ours.call("run", 0, 10 * scale.steps)
        before = _mean_step(ours, scale)
        operator.send("reshard", done)
        seconds = ours.call("run_until", done)
        (figures,) = replies([operator])
        after = _mean_step(ours, scale)
        figures["mean ms a step afterwards, on three shards"] = 1000 * after
        figures["s for a save and a load"] = operator.call("save_and_load", Path(folder, "saved"))
    figures["mean ms a step before"] = 1000 * before
    figures["mean ms a step during the move"] = 1000 * statistics.mean(seconds)
    figures["ms of the longest step"] = 1000 * max(seconds)
    report.show(f"moving a third of {workload.rows:,} rows of width 64", figures)
    report.at_least("training beside a move: speed", before / statistics.mean(seconds), 0.5)
    share = max(seconds) / figures["s for a save and a load"]
    report.at_most("its longest step against a save and a load: time", share, 0.05)
    least = workload.rows / 3 * (8 + 4 * workload.dim + 4) / 1e6  # Id, weights and statistic.
    report.at_most(
        "its first pass against the least: bytes",
        figures["MB copied in the first pass"] / least,
        1.3,
    )
