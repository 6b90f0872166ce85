"""rowbank's kernels as a contender, with no shard around them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from benchmarks.peers.contender import time_steps
from benchmarks.workloads import Workload
from rowbank_kernels.interface import KERNEL_HYPER, KERNEL_SEGMENT, Bags, RowGradients, Store
from rowbank_kernels.layout import RowType, Rule, record_words


class KernelWork:
    """A workload as the kernels take it. Row i of table t is record `t * rows + i`."""

    def __init__(self, workload: Workload, rule: Rule = Rule.ROWWISE_ADAGRAD) -> None:
        from rowbank_kernels.cpu.grouping import CHECKED_SEGMENT

        self.workload, dim, batch = workload, workload.dim, workload.batch
        self.words = record_words(dim, RowType.FP32, rule)
        tables, ids = np.arange(workload.tables), batch * workload.bag
        self.bases = tables * workload.rows
        shapes = [(dim, RowType.FP32, rule, t * batch, batch, t * batch * dim) for t in tables]
        self.segments = np.array(shapes, KERNEL_SEGMENT)
        self.runs = np.array(
            [(t, dim, t * ids, ids, t * batch, batch, t * batch * dim) for t in tables],
            CHECKED_SEGMENT,
        )
        lengths = np.full(workload.tables * batch, workload.bag, np.int32)
        self.bags = Bags(np.arange(len(lengths)) * workload.bag, lengths, np.empty(0, np.float32))
        # The kernels' output and gradient hold one table after another.
        by_table = workload.gradient().view(batch, workload.tables, dim).transpose(0, 1)
        self.gradient = by_table.contiguous().view(-1).numpy()
        self.hyper = np.zeros(workload.tables, KERNEL_HYPER)
        self.hyper["lr"], self.hyper["eps"] = workload.lr, workload.eps
        for order, beta in (("1", 0.9), ("2", 0.999)):  # As at Adam's first step.
            self.hyper["beta" + order], self.hyper["rest" + order] = beta, 1 - beta
            self.hyper["unbias" + order] = 1 / (1 - beta)

    def lookup(self, ids: np.ndarray) -> tuple[Any, ...]:
        """The arguments of `Kernels.lookup` between its store and its output."""
        addresses = ((ids.reshape(len(self.bases), -1) + self.bases[:, None]) * self.words).ravel()
        if self.workload.bag == 1:
            return addresses, self.segments, self.segments[:0], self.bags
        return addresses, self.segments[:0], self.segments, self.bags

    def update(self, ids: np.ndarray) -> tuple[Any, ...]:
        """Group duplicates, and give the arguments of `Kernels.update` after its store."""
        from rowbank_kernels.cpu.grouping import contributions, group

        groups, segments = group(self.runs, ids), self.segments.copy()
        segments["first"], segments["count"] = groups.counts.cumsum() - groups.counts, groups.counts
        addresses = (groups.ids + np.repeat(self.bases, groups.counts)) * self.words
        gradients = RowGradients(*contributions(groups, *self.bags[1:]), self.gradient, 1.0)
        return addresses, segments, self.hyper, gradients, np.empty(0, np.uint32)


class CpuKernelsAlone:
    """Lookup, grouping of duplicates, and update, on one thread."""

    def __init__(self, workload: Workload) -> None:
        from rowbank_kernels.cpu.backend import CpuKernels

        torch.set_num_threads(1)
        self._work, self._kernels = KernelWork(workload), CpuKernels()
        arena = self._kernels.empty(workload.tables * workload.rows * self._work.words)
        self._records = arena.reshape(workload.tables, workload.rows, -1)
        self._records[:] = 0
        for table in range(workload.tables):
            self._records[table, :, : workload.dim] = workload.initial_rows(table).numpy()
        self._store = Store(arena, self._kernels.empty(4))

    def run(self, first_step: int, steps: int) -> list[float]:
        workload = self._work.workload
        return time_steps(lambda n: workload.batch_at(n)[0].numpy(), self._step, first_step, steps)

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._records[table, ids.numpy(), : self._work.workload.dim])

    def close(self) -> None:
        del self._records, self._store

    def _step(self, ids: np.ndarray) -> None:
        out = np.empty(len(self._work.gradient), np.float32)
        self._kernels.lookup(self._store, *self._work.lookup(ids), out)
        self._kernels.update(self._store, *self._work.update(ids))
