"""What is left of the cost of cold rows, when they are asked for ahead of their step."""

from __future__ import annotations

import itertools
import statistics
import time
from dataclasses import replace
from typing import Any

import rowbank as rb
from benchmarks.following import Followed
from benchmarks.harness import Report, Scale, interleave, method, scaled, workers
from benchmarks.workloads import ONE_HOT

WAYS = ("a plain loop", "rb.prefetch", "rb.prefetch_rows")


class BesideDense(Followed):
    def run_beside(self, first_step: int, steps: int, dense: float, way: str) -> list[float]:
        """Whole steps, with an idle dense part between the lookup and its backward pass."""
        numbers, tables = range(first_step, first_step + steps + 4), self._parameters
        batches = [self.batch_of(self._workload, step) for step in numbers]
        loader: Any = rb.prefetch(batches, self._model) if way == "rb.prefetch" else batches
        marks = []
        for batch, coming in zip(loader, [*batches[1:], batches[0]], strict=True):
            self._optimizer.zero_grad()
            out = self.look_up(batch)
            if way == "rb.prefetch_rows":  # All that a model can do if it computes its ids.
                rb.prefetch_rows(dict(zip(tables, coming.values().view(len(tables), -1))))
            time.sleep(dense)
            out.backward(self._gradient)
            self._optimizer.step()
            marks.append(time.perf_counter())
        return [after - before for before, after in itertools.pairwise(marks[2:-1])]


def cold_prefetch(report: Report, scale: Scale) -> None:
    workload = scaled(ONE_HOT, scale)
    with workers() as start:
        hot = start(BesideDense, workload)
        dense = 4 * statistics.median(hot.call("run", 5_000, 2 * scale.steps))
        budget = int(0.4 * workload.tables * workload.rows * 320 / 2)
        spilling = start(BesideDense, workload, hot_memory=budget)
        spilling.call("run", 10_000, 400 // scale.shrink)
        before = spilling.call("stats")["shards"]
        spilling.call("run", 20_000, scale.steps)
        after = spilling.call("stats")["shards"]
        runs = {
            f"{rows}, {way}": method(worker, "run_beside", dense, way)
            for way in WAYS
            for rows, worker in (("all hot", hot), ("some cold", spilling))
        }
        times = interleave(runs, replace(scale, steps=scale.steps + 4), fresh=True)
    asked, hits = (
        sum(late[name] - early[name] for early, late in zip(before, after))
        for name in ("requested_rows", "hot_hits")
    )
    cold_share = {"% of a step's distinct rows that are cold": 100 - 100 * hits / asked}
    title = f"one-hot, followed, with an idle dense part of {1000 * dense:.0f} ms, ms a step"
    report.show(title, times | cold_share)
    for way, plain in zip(WAYS[1:], ("rb.prefetch", "a plain loop")):
        ratio = times[f"some cold, {way}"] / times[f"all hot, {plain}"]
        report.at_most(f"cold rows under {way} against all hot: time", ratio, 1.15)
