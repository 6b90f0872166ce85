"""Restarting after a kill, and saving and loading checkpoints."""

from __future__ import annotations

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

import rowbank as rb
from benchmarks.harness import Report, Scale, scaled
from benchmarks.ours import fill, tables_of
from benchmarks.tiers import PeakMemory
from benchmarks.workloads import MULTI_HOT
from rowbank.checkpoint.files import sync
from tests.servers import Server


def restart(report: Report, scale: Scale) -> None:
    """The kill comes at the worst moment: just before the next recovery point is due."""
    workload = scaled(MULTI_HOT, scale)
    gradient, names = workload.gradient(), workload.table_names
    with tempfile.TemporaryDirectory() as folder:
        log_size = "auto" if scale.shrink == 1 else "8MiB"
        server = Server(Path(folder, "shard"), hot_memory="4GiB", log_size=log_size).start()
        try:
            with rb.connect(server.address) as cluster:
                bags = rb.EmbeddingBagCollection(
                    cluster, tables_of(workload, 1), rb.optim.RowWiseAdagrad()
                )
                fill(cluster, workload)
                step, points = 0, []  # The steps at which recovery points were taken.
                taken = cluster.stats()["shards"][0]["recovery_points"]
                while len(points) < 2 or step - points[1] < 0.9 * (points[1] - points[0]) - 10:
                    for _ in range(10):
                        bags(rb.JaggedBatch(names, *workload.batch_at(step))).values().backward(
                            gradient
                        )
                        step += 1
                    shard = cluster.stats()["shards"][0]
                    if shard["recovery_points"] > taken:
                        taken, points = shard["recovery_points"], [*points[-1:], step]
                expected = cluster.table(names[0]).read(torch.arange(workload.rows))
                started = time.perf_counter()
                server.start()
                table = cluster.table(names[0])
                seconds = time.perf_counter() - started
                if table.step != step or not torch.equal(
                    table.read(torch.arange(workload.rows)), expected
                ):
                    raise SystemExit("the restarted shard lost updates")
        finally:
            server.kill()
    figures = {
        "GB of rows": 4 * (workload.dim + 1) * shard["hot_rows"] / 1e9,
        "steps between recovery points": points[1] - points[0],
        "s of pause for a recovery point": shard["recovery_point_pause_seconds"],
        "steps replayed": step - points[1],
        "s from kill -9 to serving": seconds,
    }
    report.show("restart of one shard", figures)
    report.at_most("restart of a shard with 2 GB", seconds, 20, "s")


def checkpoints(report: Report, scale: Scale) -> None:
    workload = scaled(replace(MULTI_HOT, tables=20), scale)
    flags = {"hot_memory": "8GiB", "device": "cpu"}
    with tempfile.TemporaryDirectory() as folder, rb.local_cluster(2, **flags) as cluster:
        rb.EmbeddingBagCollection(cluster, tables_of(workload, 2), rb.optim.RowWiseAdagrad())
        fill(cluster, workload)
        path, seconds, growth = Path(folder, "checkpoint"), {}, {}
        for name in ("save", "load"):
            if name == "load":
                for table in workload.table_names:
                    cluster.drop_table(table)
            os.sync()
            watch, started = PeakMemory(os.getpid()), time.perf_counter()
            getattr(cluster, name)(path)
            seconds[name] = time.perf_counter() - started
            watch.stop()
            growth[name] = (watch.peak - watch.first) * 2**20 / 1e6
        last = cluster.table(workload.table_names[-1]).read(torch.arange(workload.rows))
        if not torch.equal(last, workload.initial_rows(workload.tables - 1)):
            raise SystemExit("the loaded rows are not the saved ones")
        size = sum(part.stat().st_size for part in path.rglob("*")) / 1e6
    rates = {f"MB/s to {name}": size / time for name, time in seconds.items()}
    grown = {f"MB of client memory to {name}": value for name, value in growth.items()}
    report.show("checkpoint of hot rows on two shards", {"MB": size} | rates | grown)
    for name in seconds:
        report.at_least(f"checkpoint: {name}", size / seconds[name], 200, "MB/s")
    report.at_most("checkpoint: growth of the client's memory", max(growth.values()), 512, "MB")


def resume(report: Report, scale: Scale) -> None:
    """A restarted job goes back to a checkpoint, after 1% of a table's rows have been trained."""
    rows, flags = 10_000_000 // scale.shrink**2, {"hot_memory": "4GiB", "device": "cpu"}
    generator, figures = torch.Generator().manual_seed(0), {}
    settings = {"optimizer": rb.optim.RowWiseAdagrad(), "sharding": rb.sharding.RowWise()}

    def restart(method: str, files: str) -> tuple[float, float]:
        with rb.connect(first.addresses) as cluster:
            table = rb.Embedding(cluster, "rows", 64, rows, **settings)
            for ids in changed.chunk(20):
                table(ids).sum().backward()
        with rb.connect(first.addresses) as cluster:
            if method == "load":  # Or it would be sent only the changes too.
                cluster.drop_table("rows")
            rb.Embedding(cluster, "rows", 64, rows, **settings)
            os.sync()
            for part in Path(path).rglob("*.safetensors"):
                part.read_bytes() if files == "cached" else sync(part)  # That evicts it.
            started = time.perf_counter()
            getattr(cluster, method)(path)
            seconds, client = time.perf_counter() - started, cluster.stats()["client"]
            if not torch.equal(cluster.table("rows").read(changed), saved):
                raise SystemExit("the rows are not the saved ones")
        figures[f"seconds to {method}, files {files}"] = seconds
        figures[f"MB both ways to {method}"] = (
            client["bytes_sent"] + client["bytes_received"]
        ) / 1e6
        return seconds, figures[f"MB both ways to {method}"]

    with tempfile.TemporaryDirectory() as path, rb.local_cluster(2, **flags) as first:
        rb.Embedding(first, "rows", 64, rows, **settings)
        for ids in torch.arange(rows).split(100_000):
            first.table("rows").write(ids, torch.rand(len(ids), 64, generator=generator))
        first.save(path)
        changed = torch.randperm(rows, generator=generator)[: rows // 100]
        saved = first.table("rows").read(changed)
        for files in ("evicted", "cached"):
            (seconds, size), whole = restart("resume", files), restart("load", files)
            report.at_most(f"resume: time against a load, files {files}", seconds / whole[0], 0.25)
    report.at_most("resume: bytes against a load", 100 * size / whole[1], 3, "%")
    report.show(f"going back over 1% of {rows:,} rows, against a whole load", figures)
