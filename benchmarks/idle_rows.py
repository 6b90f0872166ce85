"""What it costs that rows move after their last gradient, as they do under torch's AdamW."""

from __future__ import annotations

import math
import tracemalloc
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from benchmarks.following import Followed
from benchmarks.harness import Report, Run, Scale, interleave, method, scaled, workers
from benchmarks.ours import Columns
from benchmarks.peers.contender import time_steps
from benchmarks.workloads import ONE_HOT, Workload
from rowbank_kernels.idle.history import SettingsHistory
from rowbank_kernels.idle.settings import IDLE_SETTINGS
from rowbank_kernels.layout import Rule

_AGES = (1000, 100_000)


class Aged(Followed):
    def age(self, first_step: int, steps: int) -> None:
        """Take many small steps, so that rows were last changed at steps of every age."""
        small = replace(self._workload, batch=self._workload.batch // 512 + 1, seed=1)
        gradient = small.gradient()
        for step in range(first_step, first_step + steps):
            self.step(self.batch_of(small, step), gradient)


class PlainAdamW:
    """The same tables in this process, under torch's fused AdamW on all cores."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._gradient = workload, workload.gradient()
        rows = map(workload.initial_rows, range(workload.tables))
        tables = (nn.Embedding.from_pretrained(own, freeze=False) for own in rows)
        self._model = Columns(dict(zip(workload.table_names, tables)))
        self._optimizer = torch.optim.AdamW(self._model.parameters(), fused=True)

    def run(self, first_step: int, steps: int) -> list[float]:
        def step(ids: torch.Tensor) -> None:
            self._optimizer.zero_grad()
            self._model(ids).backward(self._gradient)
            self._optimizer.step()

        return time_steps(lambda n: Columns.batch_of(self._workload, n), step, first_step, steps)

    def close(self) -> None:
        del self._model, self._optimizer


def _bytes_a_step(steps: int, scheduled: bool) -> tuple[float, float]:
    """Of a history of AdamW's settings: as it is stored, and in a shard's memory."""
    settings = dict.fromkeys(IDLE_SETTINGS, 0.0)
    settings |= {"moves_idle_rows": 1.0, "eps": 1e-8, "beta1": 0.9, "beta2": 0.999, "decay": 0.01}
    history = SettingsHistory.empty(Rule.ADAM)
    history.after(1, list(settings.values())).present()  # Compiles.
    tracemalloc.start()
    for step in range(1, steps + 1):
        settings["lr"] = 5e-4 * (1 + math.cos(scheduled * math.pi * step / steps))
        (history := history.after(step, list(settings.values()))).present()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return history.changes.nbytes / steps, held / steps


def aged(
    start: Any, workload: Workload, optimizer: str, steps: int, durability: str = "snapshot"
) -> Run:
    worker = start(Aged, workload, optimizer=optimizer, durability=durability)
    for first in range(0, steps, _AGES[0]):
        worker.call("age", first, min(steps - first, _AGES[0]))
    return method(worker)


def adamw(report: Report, scale: Scale) -> None:
    workload, young = scaled(ONE_HOT, scale), _AGES[0] // scale.shrink**2
    with workers() as start:
        runs = {name: aged(start, workload, name, young) for name in ("SparseAdam", "AdamW")}
        times = interleave(runs, scale)
    with workers() as start:
        runs = {"AdamW, with the default log": aged(start, workload, "AdamW", young, "log")}
        times |= interleave(runs, scale)
    with workers() as start:
        runs = {"plain torch's AdamW": method(start(PlainAdamW, workload))}
        times |= interleave(runs, replace(scale, steps=2))
    report.show(f"one-hot, followed, after {young:,} steps, ms a step", times)
    ratio = times["AdamW"] / times["SparseAdam"]
    report.at_most("followed AdamW against SparseAdam: time", ratio, 1.4)


def ageing(report: Report, scale: Scale) -> None:
    workload, (young, old) = scaled(ONE_HOT, scale), (age // scale.shrink**2 for age in _AGES)
    # The same rows and ids in two tables, whose small steps take a fraction of the time.
    few = replace(workload, tables=2, rows=13 * workload.rows, batch=13 * workload.batch)
    with workers() as start:
        runs = {f"after {age:,} steps": aged(start, few, "AdamW", age) for age in (young, old)}
        times = interleave(runs, scale)
    report.show("the same rows and ids in two tables, under AdamW, ms a step", times)
    first, later = times.values()
    report.at_most(f"AdamW after {old:,} steps against {young:,}: time", later / first, 1)
    sizes = {}
    for name, scheduled in (("constant settings", False), ("a cosine schedule", True)):
        sizes[f"{name}, stored"], sizes[f"{name}, in memory"] = _bytes_a_step(old // 5, scheduled)
    report.show("the history of settings, bytes a step", sizes)
