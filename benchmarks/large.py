"""One large shard: its pauses, its cold reads, its increments and its disk."""

from __future__ import annotations

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import rowbank as rb
from benchmarks.harness import Report, Scale, scaled, workers
from benchmarks.ours import Remote
from benchmarks.peers.worker import replies
from benchmarks.workloads import MULTI_HOT, Workload
from tests.servers import Server, disk_bytes

_SPREAD = 0x9E3779B97F4A7C15 - 2**64  # Multiplied by it, consecutive ids cover all 64 bits.


class Saver:
    """Saves from a process of its own, as a job beside the trainer would."""

    def __init__(self, addresses: list[str]) -> None:
        self._cluster = rb.connect(addresses, read_only=True)

    def save(self, folder: str) -> None:
        self._cluster.save(Path(folder, "checkpoint"))

    def close(self) -> None:
        self._cluster.close()


def pauses(report: Report, scale: Scale) -> None:
    small = scaled(MULTI_HOT, scale)
    flags = {"hot_memory": "12GiB", "durability": "log"}
    flags |= {} if scale.shrink == 1 else {"log_size": "16MiB"}
    for size, workload in {2: small, 8: replace(small, rows=4 * small.rows)}.items():
        with workers() as start, tempfile.TemporaryDirectory() as folder:
            ours = start(Remote, workload, 1, **flags)
            figures = ours.call("run_through_points", 3 if size == 2 else 1)
            saver = start(Saver, ours.call("addresses"))
            saver.send("save", folder)
            seconds = ours.call("run_until", Path(folder, "checkpoint", "manifest.json"))
            replies([saver])
        figures["ms of the longest step during a save"] = 1000 * max(seconds)
        report.show(f"multi-hot on one shard with {size} GB hot", figures)
        if size == 2:
            speed = figures["speed over all steps against those between points"]
            report.at_least("training through three points: speed", speed, 0.9)


class Stored:
    """One table with its own shard, whose files can be evicted from the page cache."""

    def __init__(self, rows: int, dim: int, **flags: Any) -> None:
        torch.set_num_threads(1)
        self._folder = tempfile.TemporaryDirectory()
        self._server = Server(Path(self._folder.name, "shard"), **flags).start()
        self._cluster = rb.connect(self._server.address, timeout=1800)
        self._module = rb.Embedding(self._cluster, "t", dim, optimizer=rb.optim.RowWiseAdagrad())
        self._table, self._rows, self._dim = self._cluster.table("t"), 0, dim
        self._saves = itertools.count()
        self._base: Path | None = None
        self.fill(rows)

    def fill(self, rows: int) -> None:
        block = torch.randn(min(rows, (16 << 20) // (4 * self._dim)) or 1, self._dim)
        for start in range(self._rows, rows, len(block)):
            ids = torch.arange(start, min(start + len(block), rows))
            self._table.write(ids, block[: len(ids)])
        self._rows = rows

    def restart(self, evict: bool) -> None:
        """Pages that a shard has mapped cannot be evicted, so it stops for that."""
        self._server.stop()
        os.sync()
        for path in self._server.data_dir.rglob("*.sst"):
            with open(path, "rb") as file:
                while not evict and file.read(1 << 22):
                    pass
                if evict:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._server.start()
        self._table.read([0])

    def look_up(self) -> float:
        """Microseconds for each row of a lookup of random ids."""
        count = min(8192, self._rows // 64)
        batches = torch.randint(self._rows, (3, count))
        return 1e6 * statistics.median(_timed(self._table.read, ids) for ids in batches) / count

    def save(self, changes: int | None = None) -> float:
        """Seconds for a whole save or, after that many rows are trained, an increment on it."""
        path = Path(self._folder.name, str(next(self._saves)))
        if changes is not None:
            self._module(torch.randint(self._rows, (changes,))).sum().backward()
        elif self._base:
            shutil.rmtree(self._base)
        os.sync()
        base = None if changes is None else self._base
        seconds, self._base = _timed(self._cluster.save, path, base=base), path
        return seconds

    def measure(self) -> dict[str, float]:
        """Train on ids that follow a power law, then kill the shard and start it again."""
        workload = Workload("scale", tables=1, rows=self._rows, bag=26)
        power, seconds = 1 - workload.exponent, []
        for _ in range(120):
            draws = torch.rand(workload.batch * workload.bag, dtype=torch.float64)
            ranks = ((1 + draws * ((self._rows + 1) ** power - 1)) ** (1 / power)).long() - 1
            ids = ranks * 2654435761 % self._rows
            seconds.append(_timed(lambda ids: self._module(ids).sum().backward(), ids))
        process = Path(f"/proc/{self._server.process.pid}")
        memory = (process / "status").read_text().partition("RssAnon:")[2].split()[0]
        return {
            "ms a step": 1000 * statistics.median(seconds[20:]),
            "ms of the longest step": 1000 * max(seconds[20:]),
            "MiB of anonymous memory": int(memory) / 1024,
            "open files": len(list((process / "fd").iterdir())),
            "GB of disk": disk_bytes(self._server.data_dir) / 1e9,
            "s from kill -9 to serving": _timed(self._server.start),
        }

    def close(self) -> None:
        self._cluster.close()
        self._server.kill()
        self._folder.cleanup()


def _timed(action: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    started = time.perf_counter()
    action(*args, **kwargs)
    return time.perf_counter() - started


def cold(report: Report, scale: Scale) -> None:
    rows, found = 4_000_000 // scale.shrink**2, {}
    with workers() as start:
        shard = start(Stored, rows, 64, hot_memory=16 * rows)
        for evict, where in ((True, "evicted"), (False, "cached")):
            for action, unit in (("look_up", "us a row of a lookup"), ("save", "s for a save")):
                shard.call("restart", evict)
                found[f"{unit}, files {where}"] = shard.call(action)
    report.show(f"{rows:,} cold rows of width 64", found)


def increments(report: Report, scale: Scale) -> None:
    figures = {}
    with workers() as start:
        shard = start(Stored, 0, 16, hot_memory=(256 << 20) // scale.shrink**2)
        for size, rows in (("small", 3_000_000), ("large", 30_000_000)):
            shard.call("fill", rows // scale.shrink**2)
            figures[f"{size}, whole"] = 1000 * shard.call("save")
            for evict, where in ((False, "cached"), (True, "evicted")):
                shard.call("restart", evict)
                seconds = statistics.median(shard.call("save", 1000) for _ in range(3))
                figures[f"{size}, increment, files {where}"] = 1000 * seconds
    report.show("saving 3 M (small) and 30 M (large) rows of width 16, ms", figures)
    for where in ("cached", "evicted"):
        large, small = (figures[f"{size}, increment, files {where}"] for size in ("large", "small"))
        report.at_most(f"increment at 30 M against 3 M rows, {where}: time", large / small, 2)
        share = 100 * large / figures["large, whole"]
        report.at_most(f"increment against the whole save, {where}: time", share, 2, "%")


def churn(report: Report, scale: Scale) -> None:
    """Each step trains new ids, and as many old ones expire."""
    inflow, period, steps, dim = 30_000 // scale.shrink, 20, 1000 // scale.shrink, 64
    alive, peaks = inflow * period, {"stored rows": [], "disk": [], "disk without the log": []}
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder, "shard"), hot_memory=(64 << 20) // scale.shrink).start()
        try:
            with rb.connect(server.address) as cluster:
                bags = rb.EmbeddingBag(cluster, "t", dim, expire_after_steps=period)
                started = time.perf_counter()
                for step in range(steps):
                    ids = torch.arange(step * inflow, (step + 1) * inflow) * _SPREAD
                    bags(ids.view(-1, 15)).sum().backward()
                    stats, disk = cluster.stats(), disk_bytes(server.data_dir)
                    peaks["stored rows"].append(stats["tables"]["t"]["rows"] / alive)
                    size, log = alive * (4 * dim + 16), disk_bytes(server.data_dir / "log")
                    peaks["disk"].append(disk / size)
                    peaks["disk without the log"].append((disk - log) / size)
                seconds = time.perf_counter() - started
        finally:
            server.kill()
    figures = {"ms a step": 1000 * seconds / steps}
    for name, values in peaks.items():
        half = len(values) // 2
        figures |= {f"{name}, peak of the first half": max(values[:half])}
        figures |= {f"{name}, peak of the second half": max(values[half:])}
        figures |= {f"{name}, mean of the second half": statistics.mean(values[half:])}
    report.show(f"churn with {alive:,} rows alive, as multiples of those", figures)
    for name in ("stored rows", "disk"):
        report.at_most(f"churn: {name} against what is alive", max(peaks[name]), 3)


def huge(report: Report, scale: Scale) -> None:
    """It needs much time and disk, so it runs only when it is named."""
    rows = int(os.environ.get("ROWBANK_BENCH_ROWS", "300000000")) // scale.shrink**3
    budget = (1 << 30) // scale.shrink**3
    with workers() as start:
        shard = start(Stored, 0, 16, hot_memory=budget, warm_memory=budget)
        for size in (rows // 10, rows):
            started = time.perf_counter()
            for part in range(1, 11):  # A worker must answer within ten minutes.
                if size == rows // 10 or part > 1:
                    shard.call("fill", size * part // 10)
            figures = {"s to write the new rows": time.perf_counter() - started}
            report.show(f"{size:,} rows of width 16 on one shard", figures | shard.call("measure"))
