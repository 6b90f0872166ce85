"""Interleaved rounds, and the report that they go into."""

from __future__ import annotations

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.peers.worker import Worker, started, stop
from benchmarks.workloads import Workload

Run = Callable[[int, int], list[float]]  # From a first step and a count, to each step's seconds.


@dataclass(frozen=True)
class Scale:
    rounds: int = 5
    steps: int = 20  # In a round.
    shrink: int = 1  # Divides the tables' rows and the batches; for checking the harness.


def scaled(workload: Workload, scale: Scale) -> Workload:
    return replace(
        workload, rows=workload.rows // scale.shrink, batch=max(workload.batch // scale.shrink, 16)
    )


@contextlib.contextmanager
def workers() -> Iterator[Callable[..., Worker]]:
    """Gives a function that builds a contender in a process of its own, stopped on leaving."""
    running: list[Worker] = []

    def start(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Worker:
        running.append(Worker(build, *args, **kwargs))
        started(running[-1:])
        return running[-1]

    try:
        yield start
    finally:
        stop(running)


def method(worker: Worker, name: str = "run", *extra: Any) -> Run:
    return lambda first, steps: worker.call(name, first, steps, *extra)


def interleave(runs: dict[str, Run], scale: Scale, fresh: bool = False) -> dict[str, float]:
    """Each one's median over the rounds of its median step, in milliseconds, after a warm-up round.

    All get the same batches, unless they share tables and so need `fresh` ones.
    """
    medians: dict[str, list[float]] = {name: [] for name in runs}
    for round_ in range(scale.rounds + 1):
        for turn, (name, run) in enumerate(runs.items()):
            os.sync()  # One contender's write-back must not land in another's time.
            first = (round_ * len(runs) + turn if fresh else round_) * scale.steps
            medians[name].append(1000 * statistics.median(run(first, scale.steps)))
    return {name: statistics.median(values[1:]) for name, values in medians.items()}


@dataclass
class Report:
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    targets: list[tuple[str, str, str, bool]] = field(default_factory=list)

    def show(self, title: str, figures: dict[str, float]) -> None:
        self.figures[title] = figures
        print(f"\n{title}")
        for name, value in figures.items():
            print(f"  {name:<52}{value:>10.2f}", flush=True)

    def at_least(self, measure: str, value: float, target: float, unit: str = "x") -> None:
        self.targets.append((measure, f"{value:.2f} {unit}", f">= {target:g}", value >= target))

    def at_most(self, measure: str, value: float, target: float, unit: str = "x") -> None:
        self.targets.append((measure, f"{value:.2f} {unit}", f"<= {target:g}", value <= target))

    def conclude(self) -> None:
        print("\n| Measure | Measured | Target | Met |\n|---|---|---|---|")
        for *cells, met in self.targets:
            print("|", " | ".join([*cells, "yes" if met else "NO"]), "|")
