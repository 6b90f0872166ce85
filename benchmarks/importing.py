"""Importing a table from other formats, against loading it from a checkpoint."""

from __future__ import annotations

import functools
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import rowbank as rb
from benchmarks.harness import Report, Scale
from benchmarks.tiers import PeakMemory

ROWS, DIM = 1 << 22, 128  # 2 GiB.


def imports(report: Report, scale: Scale) -> None:
    """All take turns to bring in the same rows, from files that the page cache holds."""
    rows = torch.randn(ROWS // scale.shrink**2, DIM, generator=torch.Generator().manual_seed(0))
    sample, size = torch.arange(0, len(rows), 61), rows.nbytes / 1e6
    flags = {"hot_memory": "4GiB", "device": "cpu"}
    with tempfile.TemporaryDirectory() as name, rb.local_cluster(2, **flags) as cluster:
        folder = Path(name)
        np.save(folder / "rows.npy", rows.numpy())
        save_file({"weight": rows}, folder / "rows.safetensors")
        cluster.import_table("t", folder / "rows.npy")
        cluster.save(folder / "checkpoint")
        started = time.perf_counter()
        cluster.export(folder / "export", format="parquet")
        exported = size / (time.perf_counter() - started)
        for path in filter(Path.is_file, folder.rglob("*")):  # Saving drops them from the cache.
            path.read_bytes()
        sources = {".npy": "rows.npy", "safetensors": "rows.safetensors", "Parquet": "export/t"}
        runs = {"load": functools.partial(cluster.load, folder / "checkpoint")} | {
            f"import {kind}": functools.partial(cluster.import_table, "t", folder / path)
            for kind, path in sources.items()
        }
        seconds: dict[str, list[float]] = {action: [] for action in runs}
        growth = 0.0
        for _ in range(min(scale.rounds, 3)):
            for action, run in runs.items():
                cluster.drop_table("t")
                os.sync()
                watch, started = PeakMemory(os.getpid()), time.perf_counter()
                run()
                seconds[action].append(time.perf_counter() - started)
                watch.stop()
                growth = max(growth, (action != "load") * (watch.peak - watch.first))
                table = cluster.table("t")
                if len(table) != len(rows) or not torch.equal(table.read(sample), rows[sample]):
                    raise SystemExit(f"{action} gave other rows")
    rates = {action: size / statistics.median(own) for action, own in seconds.items()}
    figures = {f"MB/s to {action}": rate for action, rate in rates.items()}
    figures |= {"MB/s to export Parquet": exported, "MiB of client memory to import": growth}
    report.show("one table into two shards", {"MB": size} | figures)
    for action in list(runs)[1:]:
        report.at_least(f"{action}, against load", rates[action] / rates["load"], 0.8)
