"""Ranking on the shards, and what a mirror costs."""

from __future__ import annotations

import contextlib
import os
import statistics
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import rowbank as rb
from benchmarks.harness import Report, Scale, interleave, method, scaled, workers
from benchmarks.ours import Remote
from benchmarks.peers.contender import time_steps
from benchmarks.workloads import ONE_HOT
from rowbank.moving.mirror import Mirror

_DIM, _QUERIES, _K = 64, 256, 20


class Ranker:
    def __init__(self, rows: int, remote: bool) -> None:
        torch.manual_seed(0)
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        self._rows, self._queries = torch.randn(rows, _DIM), torch.randn(_QUERIES, _DIM)
        self._cluster = rb.local_cluster(2, hot_memory="1GiB", device="cpu") if remote else None
        if self._cluster:
            rb.Embedding(self._cluster, "t", _DIM, sharding=rb.sharding.RowWise())
            self._cluster.table("t").write(torch.arange(rows), self._rows)

    def best(self, _: Any = None) -> torch.Tensor:
        if self._cluster:
            return self._cluster.table("t").topk(self._queries, _K)[0]
        return (self._queries @ self._rows.T).topk(_K).indices

    def run(self, first: int, steps: int) -> list[float]:
        return time_steps(lambda _: None, self.best, first, steps)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()


def topk(report: Report, scale: Scale) -> None:
    rows = 1_000_000 // scale.shrink**2
    with workers() as start:
        ours, theirs = (start(Ranker, rows, remote) for remote in (True, False))
        assert (ours.call("best") == theirs.call("best")).float().mean() > 0.999
        runs = {"two shards": method(ours), "matmul and topk": method(theirs)}
        times = interleave(runs, replace(scale, steps=3))
    report.show(f"the best {_K} of {rows:,} rows for {_QUERIES} queries, ms", times)
    ratio = times["two shards"] / times["matmul and topk"]
    report.at_most("topk against matmul and topk: time", ratio, 1.5)


def _lower_sessions() -> None:
    """Give the lowest priority to the sessions that this process and its children lead.

    Linux may share the cores among sessions first, whatever their processes' own priorities.
    """
    pid = os.getpid()
    with contextlib.suppress(FileNotFoundError):
        for own in (pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            time.sleep(0.2)  # Linux allows ten such changes a second.
            Path(f"/proc/{own}/autogroup").write_text("19")


class Mirroring:
    """What `rowbank mirror` does, to a shard of its own.

    Both would be on another machine, so here they get only the time that training leaves idle.
    """

    def __init__(self, addresses: list[str]) -> None:
        os.setsid()
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        torch.set_num_threads(1)
        self._source = rb.connect(addresses, read_only=True)
        self._target = target = rb.local_cluster(1, hot_memory="6GiB", device="cpu")
        _lower_sessions()
        options = target._connection.options
        self._mirror = Mirror(self._source._catalog, target.addresses, options, False, None)
        self._stop, self._thread = threading.Event(), threading.Thread()
        self._seconds: list[float] = []

    def round(self) -> float:
        started = time.perf_counter()
        self._mirror.run_round()
        return time.perf_counter() - started

    def start(self) -> None:
        def repeat() -> None:
            while not self._stop.is_set():
                self._seconds.append(self.round())
                self._stop.wait(max(1 - self._seconds[-1], 0))

        self.round()
        self._stop.clear()
        self._thread = threading.Thread(target=repeat)
        self._thread.start()

    def stop(self) -> float:
        """Returns the seconds that a round has taken."""
        self._stop.set()
        self._thread.join()
        return statistics.median(self._seconds)

    def close(self) -> None:
        self._mirror.close()
        self._source.close()
        self._target.close()


def mirror(report: Report, scale: Scale) -> None:
    means: dict[str, list[float]] = {"no mirror": [], "a mirror every second": []}
    with workers() as start:
        ours = start(Remote, scaled(ONE_HOT, scale), durability="log")
        if scale.shrink == 1:  # A new shard's log is slower, which would lengthen the dense part.
            ours.call("run_through_points", 2)
        dense = statistics.median(ours.call("run", 5_000, 30 * scale.steps))
        copier = start(Mirroring, ours.call("addresses"))
        steps = int(3 / dense) // scale.shrink**2
        for turn in range(4 * scale.rounds):
            if turn % 2:
                copier.call("start")
            os.sync()
            added = ours.call("run_beside_dense", turn * steps, steps, dense, None)
            list(means.values())[turn % 2].append(1000 * (dense + statistics.mean(added)))
            if turn % 2:
                round_ms = {"a round of the mirror": 1000 * copier.call("stop")}
    times = {name: statistics.mean(own) for name, own in means.items()}
    report.show(
        f"one-hot with an idle dense part of {1000 * dense:.1f} ms, mean ms", times | round_ms
    )
    speed = times["no mirror"] / times["a mirror every second"]
    report.at_least("training beside a mirror: speed", speed, 0.85)

    rounds = {}
    for rows in (1_000_000 // scale.shrink**2, 10_000_000 // scale.shrink**2):
        with workers() as start, rb.local_cluster(2, hot_memory="2GiB", device="cpu") as cluster:
            module = rb.Embedding(cluster, "t", 16, sharding=rb.sharding.RowWise())
            for ids in torch.arange(rows).split(1 << 18):
                cluster.table("t").write(ids, torch.ones(len(ids), 16))
            copier, seconds = start(Mirroring, cluster.addresses), []
            rounds[f"{rows:,} rows, the first round"] = 1000 * copier.call("round")
            for _ in range(3 * scale.rounds):
                module(torch.randint(rows, (1000,))).sum().backward()
                seconds.append(copier.call("round"))
            rounds[f"{rows:,} rows, 1,000 changed"] = 1000 * statistics.median(seconds)
    report.show("a mirror's round at width 16, ms", rounds)
    _, small, _, large = rounds.values()
    report.at_most("a round at 10 M against 1 M rows: time", large / small, 2)
