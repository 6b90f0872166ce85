"""What the benchmark asks of a system, and how a system times its steps."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

Batch = TypeVar("Batch")


class Contender(Protocol):
    """A system that holds a workload's tables, starting from its initial rows."""

    def run(self, first_step: int, steps: int) -> list[float]:
        """Train on the workload's batches from `first_step` on; return each step's seconds.

        A step is lookup, backward and update, until the update is applied. Batches are made
        outside that time. Between calls the system uses no processor.
        """

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        """The current weights [len(ids), dim]."""

    def close(self) -> None:
        """Stop every process that the system started."""


def time_steps(
    prepare: Callable[[int], Batch],
    step: Callable[[Batch], object],
    first_step: int,
    steps: int,
    before_each: Callable[[], object] = lambda: None,
) -> list[float]:
    """The seconds of each `step(prepare(n))`, not counting `prepare` or `before_each`."""
    # All are made first, so that making one does not evict what the last step left in cache.
    batches = [prepare(n) for n in range(first_step, first_step + steps)]
    seconds = []
    for batch in batches:
        before_each()
        start = time.perf_counter()
        step(batch)
        seconds.append(time.perf_counter() - start)
    return seconds


def cores_each(processes: int) -> int:
    """An equal share of the cores; more threads than cores would only spin against each other."""
    return max(1, len(os.sched_getaffinity(0)) // processes)
