"""rowbank as a contender: the whole remote step."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import rowbank as rb
from benchmarks.peers.contender import time_steps
from benchmarks.workloads import Workload
from rowbank.net.transports import Transports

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


class Columns(nn.ModuleDict):
    @staticmethod
    def batch_of(workload: Workload, step: int) -> torch.Tensor:
        return workload.batch_at(step)[0].view(workload.tables, -1).T.contiguous()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.cat([table(ids[:, at]) for at, table in enumerate(self.values())], 1)


@contextlib.contextmanager
def over(cluster: rb.Cluster, transport: str) -> Iterator[None]:
    """Reach the same tables through another transport, for a while."""
    connection = cluster._connection
    options = replace(connection.options, transport=transport)
    usual = [link.transports for link in connection.links]
    for link in connection.links:
        link.transports = Transports(link.address, options, connection.workers)
        # Its own greeting gets it the ticket, without which a shard checks the user at each call.
        link.transports.negotiate(link.transports.hello(options.timeout))
    try:
        yield
    finally:
        cluster._job.drain()
        for link, own in zip(connection.links, usual):
            link.transports.close()
            link.transports = own


class Remote:
    """A trainer and its local shards, table-wise. By default every row is hot."""

    def __init__(
        self,
        workload: Workload,
        shards: int = 2,
        filled: bool = True,
        row_wise: bool = False,
        **flags: Any,
    ) -> None:
        torch.set_num_threads(1)
        self._workload, self._gradient = workload, workload.gradient()
        flags = {"hot_memory": "4GiB", "durability": "snapshot", "device": "cpu"} | flags
        self._cluster = rb.local_cluster(shards, **flags)
        optimizer = rb.optim.RowWiseAdagrad(lr=workload.lr, eps=workload.eps)
        tables = tables_of(workload, shards)
        tables = (
            [replace(own, sharding=rb.sharding.RowWise()) for own in tables] if row_wise else tables
        )
        self._fused, self._stepped = (
            rb.EmbeddingBagCollection(self._cluster, tables, optimizer, fused)
            for fused in (True, False)
        )
        self._optimizer = rb.optim.SparseOptimizer(self._stepped)
        if filled:
            fill(self._cluster, workload)

    def run(self, first_step: int, steps: int) -> list[float]:
        return time_steps(self._batch, self._step, first_step, steps)

    def run_over(self, first_step: int, steps: int, transport: str) -> list[float]:
        with over(self._cluster, transport):
            return self.run(first_step, steps)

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
        # Each step gets a gradient of its own, which nothing else holds, as from a dense model.
        gradients = [self._gradient.clone() for _ in loader]
        if staleness is not None:
            loader = rb.prefetch(loader, self._fused, staleness=staleness)
        marks, slept = [], 0.0
        for batch in loader:
            out = self._fused(batch).values()
            out.register_hook(lambda _: gradients.pop())
            start = time.perf_counter()
            time.sleep(dense)
            # Oversleeping is not excused: the background threads may be its cause.
            slept += min(time.perf_counter() - start, dense)
            out.backward(self._gradient)
            marks.append(time.perf_counter() - slept)
        return [after - before for before, after in itertools.pairwise(marks[2:-1])]

    def run_through_points(self, count: int) -> dict[str, float]:
        """Train from the start of one recovery point to the start of the `count`th after it."""
        steps, first = itertools.count(10_000, 10), self._shard_stats()
        between, seconds, busy, started, longest = [], [], True, False, 0.0
        while True:
            own, asked = self.run(next(steps), 10), time.perf_counter()
            shards = self._shard_stats()
            waited = time.perf_counter() - asked  # A pause may hold up this call, and no step.
            taken = min(a["recovery_points"] - b["recovery_points"] for a, b in zip(shards, first))
            was_busy, busy = busy, any(shard.get("recovery_point_running") for shard in shards)
            if started := started or taken > 0:
                seconds, longest = seconds + own, max(longest, waited, *own)
                between += [] if busy or was_busy else own
            if taken > count:
                speed = statistics.mean(between or seconds) / statistics.mean(seconds)
                return {
                    "steps from one point to the next": len(seconds) / count,
                    "ms of the longest step during a point": 1000 * longest,
                    "speed over all steps against those between points": speed,
                }

    def run_until(self, path: Path) -> list[float]:
        """Train until the file exists."""
        seconds = self.run(0, 5)
        while not path.exists():
            seconds += self.run(len(seconds), 5)
        return seconds

    def addresses(self) -> list[str]:
        return self._cluster.addresses

    def stats(self) -> dict[str, Any]:
        return self._cluster.stats()

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        return self._cluster.table(self._workload.table_names[table]).read(ids)

    def close(self) -> None:
        self._cluster.close()

    def _shard_stats(self) -> list[dict[str, Any]]:
        """`stats` gives up on a shard that pauses for long."""
        for _ in range(20):
            shards = self.stats()["shards"]
            if all("recovery_points" in shard for shard in shards):
                return shards
        raise RuntimeError(f"a shard does not answer: {shards}")

    def _batch(self, step: int) -> rb.JaggedBatch:
        return rb.JaggedBatch(self._workload.table_names, *self._workload.batch_at(step))

    def _step(self, batch: rb.JaggedBatch) -> None:
        self._fused(batch).values().backward(self._gradient)
