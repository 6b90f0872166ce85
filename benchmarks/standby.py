"""A pair against a lone shard: a step's cost, and how long each change of roles pauses training."""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import rowbank as rb
from benchmarks.harness import Report, Scale, scaled
from benchmarks.ours import fill, tables_of
from benchmarks.workloads import MULTI_HOT, ONE_HOT, Workload
from tests.pairs.support import Etcd, Pair, destroy
from tests.servers import Server

FLAGS = {"hot_memory": "4GiB", "threads": 1}


class Training:
    def __init__(self, address: str, workload: Workload) -> None:
        self.cluster, self._gradient = rb.connect(address), workload.gradient()
        tables, rule = tables_of(workload, 1), rb.optim.RowWiseAdagrad()
        self._bags, self.steps = rb.EmbeddingBagCollection(self.cluster, tables, rule), 0
        fill(self.cluster, workload)
        batches = (rb.JaggedBatch(workload.table_names, *workload.batch_at(n)) for n in range(50))
        self._batches = itertools.cycle(list(batches))

    def step(self) -> float:
        started, self.steps = time.perf_counter(), self.steps + 1
        self._bags(next(self._batches)).values().backward(self._gradient)
        return time.perf_counter() - started

    def during(self, action: Callable[[], object]) -> tuple[float, float]:
        """The longest step from the action's start until just after it, and how long it took."""
        with ThreadPoolExecutor() as pool:
            started, acting, longest = time.perf_counter(), pool.submit(action), 0.0
            while not acting.done():
                longest = max(longest, self.step())
        acting.result()
        seconds = time.perf_counter() - started
        return max(longest, *(self.step() for _ in range(5))), seconds


def _processor_seconds(server: Server) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _pair(stack: contextlib.ExitStack) -> tuple[Pair, Path]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    stack.callback((etcd := Etcd(folder / "etcd")).kill)
    stack.callback((pair := Pair(folder, etcd.start(), **FLAGS)).kill)
    return pair.start(), folder


def standby_steps(report: Report, scale: Scale) -> None:
    """It needs etcd on the PATH, as `failover` does."""
    for name, workload in (("one-hot", ONE_HOT), ("multi-hot", MULTI_HOT)):
        with contextlib.ExitStack() as stack:
            pair, folder = _pair(stack)
            stack.callback((lone := Server(folder / "lone", **FLAGS)).kill)
            shards = {"lone": (lone.start(), lone.address), "pair": (pair.roles()[0], pair.address)}
            jobs = {k: Training(own[1], scaled(workload, scale)) for k, own in shards.items()}
            rounds: dict[str, list[tuple[float, float]]] = {kind: [] for kind in jobs}
            for _ in range(scale.rounds + 1):
                for kind, job in jobs.items():
                    os.sync()
                    before = _processor_seconds(shards[kind][0])
                    times = [job.step() for _ in range(2 * scale.steps)]
                    used = (_processor_seconds(shards[kind][0]) - before) / len(times)
                    rounds[kind].append((1000 * statistics.median(times), 1000 * used))
            for job in jobs.values():
                job.cluster.close()
        figures = {
            f"{measure}, {kind}": statistics.median(own[at] for own in rounds[kind][1:])
            for at, measure in enumerate(["ms a step", "ms of the serving processor"])
            for kind in rounds
        }
        report.show(f"a pair against a lone shard, {name}", figures)
        *_, alone, primary = figures.values()
        report.at_most(f"a primary's processor time, {name}", primary / max(alone, 1e-9), 1.5)


def failover(report: Report, scale: Scale) -> None:
    for size, rows in (("200 MB", 100_000), ("2 GB", 1_000_000)):
        with contextlib.ExitStack() as stack:
            figures = _changes_of_roles(
                _pair(stack)[0], scaled(replace(MULTI_HOT, rows=rows), scale)
            )
        report.show(f"changes of roles, with {size} hot", figures)
        for event, target in (("a switch", 1), ("a kill", 5), ("a freeze", 15)):
            report.at_most(
                f"pause for {event}, {size}", figures[f"s of pause for {event}"], target, "s"
            )


def _changes_of_roles(pair: Pair, workload: Workload) -> dict[str, float]:
    job, figures = Training(pair.address, workload), {}
    job.during(lambda: time.sleep(5))
    switch = [sys.executable, "-m", "rowbank", "switch", pair.name, "--shards", pair.address]
    figures["s of pause for a switch"] = job.during(lambda: subprocess.check_output(switch))[0]
    primary, standby = pair.roles()
    figures["s of pause for a kill"] = job.during(lambda: destroy(primary))[0]
    longest, seconds = job.during(lambda: (primary.launch(), pair.synced()))
    figures |= {"s for an empty server to rejoin": seconds, "s of the longest step then": longest}
    figures["s of pause for a freeze"] = job.during(standby.freeze)[0]
    if job.cluster.table(workload.table_names[0]).step != job.steps:
        raise SystemExit("the pair lost a step, or applied one twice")
    job.cluster.close()
    return figures
