"""Tables larger than memory: the cost of a miss, the hit rate, and the server's memory."""

from __future__ import annotations

import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import rocksdict
import torch

import rowbank as rb
from benchmarks.harness import Report, Scale, interleave, method, scaled, workers
from benchmarks.ours import Remote
from benchmarks.peers.contender import time_steps
from benchmarks.workloads import Workload
from rowbank_kernels.layout import RowType, Rule, record_words
from tests.servers import Server

_SPILLING = Workload("spilling", tables=4, rows=1_000_000, bag=10)
_INDEX_BYTES = 48
_WARM_UP_STEPS = 400


def _keys(workload: Workload, step: int) -> np.ndarray:
    """A step's distinct rows, numbered through all the tables."""
    ids = workload.batch_at(step)[0].numpy().reshape(workload.tables, -1)
    return np.unique(ids + np.arange(workload.tables)[:, None] * workload.rows)


def _most_frequent(workload: Workload, count: int) -> np.ndarray:
    """Whether each row is among the most likely ones."""
    kept = np.zeros((workload.tables, workload.rows), bool)
    for table in range(workload.tables):
        kept[table, workload.ids_by_popularity(table)[: count // workload.tables]] = True
    return kept.ravel()


class BareRocks:
    """Reads and rewrites the rows that an ideal hot tier misses, in sorted batches."""

    def __init__(self, workload: Workload, hot_rows: int) -> None:
        self._workload, self._kept = workload, _most_frequent(workload, hot_rows)
        self._folder = tempfile.TemporaryDirectory()
        blocks, options = rocksdict.BlockBasedOptions(), rocksdict.Options(raw_mode=True)
        blocks.set_block_size(1024)
        blocks.set_bloom_filter(10, False)
        blocks.disable_cache()
        options.set_block_based_table_factory(blocks)
        options.set_allow_mmap_reads(True)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        self._db = rocksdict.Rdict(self._folder.name, options)
        self._writing = rocksdict.WriteOptions()
        self._writing.disable_wal = True
        row = np.random.default_rng(0).bytes(4 * workload.dim + 4)
        for rows in np.array_split(np.arange(len(self._kept)), 100):
            self._write(self._encode(rows), [row] * len(rows))

    def run(self, first_step: int, steps: int) -> list[float]:
        """Seconds for each thousand rows."""
        missed = {n: self._missed(n) for n in range(first_step, first_step + steps)}
        seconds = time_steps(missed.get, self._step, first_step, steps)
        return [1000 * time / max(len(keys), 1) for time, keys in zip(seconds, missed.values())]

    def close(self) -> None:
        self._db.close()
        self._folder.cleanup()

    def _missed(self, step: int) -> list[bytes]:
        rows = _keys(self._workload, step)
        return self._encode(rows[~self._kept[rows]])

    @staticmethod
    def _encode(rows: np.ndarray) -> list[bytes]:
        return rows.astype(">u8").view("V8").tolist()

    def _step(self, keys: list[bytes]) -> None:
        self._write(keys, self._db.get(keys))

    def _write(self, keys: list[bytes], values: list[bytes]) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in zip(keys, values):
            batch.put(key, value)
        self._db.write(batch, self._writing)


def spill(report: Report, scale: Scale) -> None:
    """On one shard, so that two shards' misses do not overlap and halve the figure."""
    workload = scaled(_SPILLING, scale)
    hot_rows = workload.tables * workload.rows // 10
    row_bytes = 4 * record_words(workload.dim, RowType.FP32, Rule.ROWWISE_ADAGRAD) + _INDEX_BYTES
    with workers() as start:
        small = start(Remote, workload, shards=1, hot_memory=hot_rows * row_bytes)
        bare = start(BareRocks, workload, hot_rows)
        for warming in (small, bare):
            warming.call("run", 10_000, _WARM_UP_STEPS // scale.shrink + 1)
        before = small.call("stats")["shards"][0]
        runs = {"all hot": method(start(Remote, workload, shards=1)), "a tenth hot": method(small)}
        times = interleave(runs | {"bare": method(bare)}, scale)
        after = small.call("stats")["shards"][0]
    steps = (scale.rounds + 1) * scale.steps
    asked, hits = (after[name] - before[name] for name in ("requested_rows", "hot_hits"))
    per_miss = 1000 * (times["a tenth hot"] - times["all hot"]) / ((asked - hits) / steps)
    kept = _most_frequent(workload, hot_rows)
    ideal = 100 * np.concatenate([kept[_keys(workload, step)] for step in range(steps)]).mean()
    figures = {
        "ms a step, all hot": times["all hot"],
        "ms a step, a tenth hot": times["a tenth hot"],
        "missed rows a step": (asked - hits) / steps,
        "us a missed row": per_miss,
        "us a bare rocksdict read plus write": times["bare"],
        "hit rate, % of each step's distinct rows": 100 * hits / asked,
        "the same, keeping the most frequent ids": ideal,
    }
    report.show(f"hot tier at 10% of {10 * hot_rows:,} stored rows", figures)
    report.at_most("missed row against bare rocksdict: time", per_miss / times["bare"], 1.25)
    report.at_most("hit rate below the most frequent ids'", ideal - 100 * hits / asked, 3, "points")


class PeakMemory:
    """The peak of a process's anonymous resident memory, in MiB, sampled every 10 ms."""

    def __init__(self, pid: int) -> None:
        self._status, self._stop = Path(f"/proc/{pid}/status"), threading.Event()
        self.first = self.peak = self._read()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _read(self) -> float:
        return int(self._status.read_text().partition("RssAnon:")[2].split()[0]) / 1024

    def _watch(self) -> None:
        while not self._stop.wait(0.01):
            self.peak = max(self.peak, self._read())


def memory(report: Report, scale: Scale) -> None:
    """Train on new ids, and on some old ones, until the table has 50 M rows."""
    budget, batch, peaks = 512 // scale.shrink + 1 * (scale.shrink > 1), 200_000 // scale.shrink, {}
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hot_memory": f"{budget}MiB", "warm_memory": f"{budget}MiB"}
        server = Server(Path(folder, "shard"), **sizes).start()
        watch, started = PeakMemory(server.process.pid), time.perf_counter()
        try:
            with rb.connect(server.address) as cluster:
                rows = rb.Embedding(cluster, "t", 16, optimizer=rb.optim.RowWiseAdagrad())
                for step in range(1, 251):
                    new = torch.arange((step - 1) * batch, step * batch)
                    ids = torch.cat([new, torch.randint(step * batch, (batch // 20,))])
                    rows(ids * 2654435761).sum().backward()
                    if step in (75, 250):
                        stored = len(cluster.table("t"))
                        peaks[f"MiB at {stored:,} rows"] = watch.peak
        finally:
            watch.stop()
            server.kill()
    early, late = peaks.values()
    rate = {"thousand new rows a second": 250 * batch / (time.perf_counter() - started) / 1000}
    report.show(f"peak anonymous RSS with hot and warm budgets of {budget} MiB", peaks | rate)
    report.at_most("50 M rows: memory beyond the budgets", late - 2 * budget, 1024, "MiB")
    report.at_most("50 M rows against 15 M: memory", late / early, 1.15)
