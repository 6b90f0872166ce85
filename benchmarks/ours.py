"""rowbank as a contender: the whole remote step, and the CPU kernels alone."""

from __future__ import annotations

import itertools
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import rowbank as rb
from benchmarks.peers.contender import time_steps
from benchmarks.workloads import Workload
from rowbank.net.transports import Transports
from rowbank_kernels.interface import KERNEL_HYPER, KERNEL_SEGMENT, Bags, RowGradients, Store
from rowbank_kernels.layout import RowType, Rule, record_words

REPEATS = 8  # Of each bag, in the variable-batch workload.


def tables_of(workload: Workload, shards: int) -> list[rb.Table]:
    return [
        rb.Table(name, workload.dim, num_embeddings=workload.rows, sharding=layout)
        for index, name in enumerate(workload.table_names)
        for layout in [rb.sharding.TableWise(index % shards)]
    ]


def fill(cluster: rb.Cluster, workload: Workload) -> None:
    for index, name in enumerate(workload.table_names):
        cluster.table(name).write(torch.arange(workload.rows), workload.initial_rows(index))


class Remote:
    """A trainer and its local shards, table-wise. By default every row is hot."""

    def __init__(
        self, workload: Workload, shards: int = 2, filled: bool = True, **flags: Any
    ) -> None:
        torch.set_num_threads(1)
        self._workload, self._gradient = workload, workload.gradient()
        flags = {"hot_memory": "4GiB", "durability": "snapshot", "device": "cpu"} | flags
        self._cluster = rb.local_cluster(shards, **flags)
        optimizer = rb.optim.RowWiseAdagrad(lr=workload.lr, eps=workload.eps)
        self._fused, self._stepped = (
            rb.EmbeddingBagCollection(self._cluster, tables_of(workload, shards), optimizer, fused)
            for fused in (True, False)
        )
        self._others: dict[Any, Transports] = {}
        self._optimizer = rb.optim.SparseOptimizer(self._stepped)
        if filled:
            fill(self._cluster, workload)

    def run(self, first_step: int, steps: int) -> list[float]:
        return time_steps(self._batch, self._step, first_step, steps)

    def run_over(self, first_step: int, steps: int, transport: str) -> list[float]:
        """The same tables through another transport, for a while."""
        connection = self._cluster._connection
        options = replace(connection.options, transport=transport)
        usual = [link.transports for link in connection.links]
        for link in connection.links:
            if (transport, link) not in self._others:
                self._others[transport, link] = Transports(
                    link.address, options, connection.workers
                )
                self._others[transport, link].negotiate(link.info)
            link.transports = self._others[transport, link]
        try:
            return self.run(first_step, steps)
        finally:
            for link, own in zip(connection.links, usual):
                link.transports = own

    def run_small_reads(self, first_step: int, steps: int, transport: str) -> list[float]:
        with rb.connect(self._cluster.addresses, read_only=True, transport=transport) as reader:
            read = reader.table(self._workload.table_names[0]).read
            return time_steps(lambda n: torch.arange(n, n + 20), read, first_step, 10 * steps)

    def run_stepped(self, first_step: int, steps: int) -> list[float]:
        def step(batch: rb.JaggedBatch) -> None:
            self._stepped(batch).values().backward(self._gradient)
            self._optimizer.step()

        return time_steps(self._batch, step, first_step, steps)

    def run_repeated(self, first_step: int, steps: int, variable: bool) -> list[float]:
        """Every bag occurs REPEATS times: a variable batch says so, a plain one spells it out."""
        workload, names = self._workload, self._workload.table_names
        distinct = workload.batch // REPEATS

        def prepare(step: int) -> rb.JaggedBatch:
            values, lengths = workload.batch_at(step)
            bags = values.view(workload.tables, workload.batch, -1)[:, :distinct]
            inverse = torch.arange(workload.batch) // REPEATS
            if not variable:
                return rb.JaggedBatch(names, bags[:, inverse].flatten(), lengths)
            return rb.JaggedBatch(
                names,
                bags.flatten(),
                lengths[: workload.tables * distinct],
                stride_per_key_per_rank=[[distinct]] * workload.tables,
                inverse_indices=(names, inverse.repeat(workload.tables, 1)),
            )

        return time_steps(prepare, self._step, first_step, steps)

    def run_beside_dense(
        self, first_step: int, steps: int, dense: float, staleness: int | None
    ) -> list[float]:
        """The time of each step beyond an idle dense part, all of it between forward and backward.

        With `staleness` None there is no prefetch.
        """
        loader: Any = [self._batch(step) for step in range(first_step, first_step + steps + 4)]
        if staleness is not None:
            loader = rb.prefetch(loader, self._fused, staleness=staleness)
        marks, slept = [], 0.0
        for batch in loader:
            out = self._fused(batch).values()
            start = time.perf_counter()
            time.sleep(dense)
            # Oversleeping is not excused: the background threads may be its cause.
            slept += min(time.perf_counter() - start, dense)
            out.backward(self._gradient)
            marks.append(time.perf_counter() - slept)
        return [after - before for before, after in itertools.pairwise(marks[2:-1])]

    def run_through_points(self, count: int) -> float:
        """Train through that many more recovery points.

        Returns the percentage of the time between the last two that shard 0 paused for the last.
        """
        step, seconds = 10_000, []
        points = [shard["recovery_points"] for shard in self.stats()["shards"]]
        for done in range(1, count + 1):
            seconds.append(0.0)
            while any(
                shard["recovery_points"] < before + done
                for shard, before in zip(self.stats()["shards"], points)
            ):
                seconds[-1] += sum(self.run(step, 10))
                step += 10
        return 100 * self.stats()["shards"][0]["recovery_point_pause_seconds"] / seconds[-1]

    def stats(self) -> dict[str, Any]:
        return self._cluster.stats()

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        return self._cluster.table(self._workload.table_names[table]).read(ids)

    def close(self) -> None:
        self._cluster.close()

    def _batch(self, step: int) -> rb.JaggedBatch:
        return rb.JaggedBatch(self._workload.table_names, *self._workload.batch_at(step))

    def _step(self, batch: rb.JaggedBatch) -> None:
        self._fused(batch).values().backward(self._gradient)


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
