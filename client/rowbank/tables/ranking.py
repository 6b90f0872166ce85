"""`table.topk`: each query's best rows."""

import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.interface import LEAST_NORM, Metric, Queries, Store
from rowbank_proto import limits
from rowbank_proto.errors import InvalidInput
from rowbank_proto.framing import frame, unpack
from rowbank_proto.specs import handle_of
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.workers import results
from ..utils.checks import float_array, integer, integer_array, one_of
from .bound import BoundTable
from .catalog import Catalog
from .rows import column_slices
from .snapshot import Snapshot, read_at_one_step

_MOST_VALUES, _MOST_EXCLUDED = 1 << 20, 1 << 22  # In one message, unless it has one query.
_LOCAL_SCORES = 1 << 21
Ids = NDArray[np.int64]


def top_k(
    catalog: Catalog, bound: BoundTable, queries: Any, k: int, metric: str, exclude: Any
) -> tuple[Ids, NDArray[np.float32]]:
    table, dim = f"table {bound.name!r}", bound.spec.dim
    k = integer(k, "k", 1, limits.MAX_CANDIDATES)
    kind = Metric(one_of(metric, "metric", "dot", "cosine", "l2"))
    given = float_array(queries, f"the queries for {table}")
    if given.shape[-1:] != (dim,):
        raise InvalidInput(
            f"the queries for {table} must be {dim} wide, not of shape {given.shape}"
        )
    matrix = given.reshape(-1, dim)
    if not np.isfinite(matrix).all():
        raise InvalidInput(f"query {np.isfinite(matrix).all(1).argmin()} has a NaN or an infinity")
    if kind == Metric.COSINE:
        norms = np.linalg.norm(matrix.astype(np.float64), axis=1, keepdims=True)
        matrix = (matrix / norms.clip(LEAST_NORM)).astype(np.float32)
    excluded = _exclusions(exclude, given.shape[:-1])
    ids, scores = np.empty((len(matrix), k), np.int64), np.empty((len(matrix), k), np.float32)
    most = min(limits.MAX_QUERIES, limits.MAX_CANDIDATES // k, _MOST_VALUES // dim)
    most = max(min(most, _MOST_EXCLUDED // max([1, *map(len, excluded)])), 1)

    def rank(snapshot: Snapshot) -> None:
        for own in (slice(at, at + most) for at in range(0, len(matrix), most)):
            ranking = _Ranking(bound.name, matrix[own], k, kind, excluded[own])
            ids[own], scores[own] = ranking.run(catalog, snapshot)

    read_at_one_step(catalog, [bound], rank, lenient=True)
    scores = np.abs(scores) if kind == Metric.L2 else scores
    return ids.reshape(*given.shape[:-1], k), scores.reshape(*given.shape[:-1], k)


def _exclusions(exclude: Any, shape: tuple[int, ...]) -> list[Ids]:
    """Each query's distinct ids, ascending."""
    count = int(np.prod(shape))
    if exclude is None:
        return [np.empty(0, np.int64)] * count
    lists = [exclude]
    for size in shape:
        if not all(_length(own) == size for own in lists):
            raise InvalidInput(
                f"exclude must have a list of ids for each query, in the shape {shape}"
            )
        lists = [inner for own in lists for inner in own]
    plain = (list(own) if isinstance(own, set | frozenset) else own for own in lists)
    return [np.unique(integer_array(own, "the excluded ids")) for own in plain]


def _length(value: Any) -> int | None:
    ordered = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray | torch.Tensor) and value.ndim
    )
    return len(value) if ordered else None


class _Ranking:
    """Ranks as many queries as one message takes."""

    def __init__(
        self, name: str, queries: NDArray[np.float32], k: int, metric: Metric, excluded: list[Ids]
    ) -> None:
        from rowbank_kernels.cpu.best import Best  # Loads Numba.

        self._name, self._queries, self._k, self._metric = name, queries, k, metric
        self._excluded = np.array(list(map(len, excluded)), np.int64), np.concatenate(excluded)
        self._best = Best(k, np.full(len(queries), -np.inf, np.float32), *self._excluded)
        self._lock = threading.Lock()

    def run(self, catalog: Catalog, snapshot: Snapshot) -> tuple[Ids, NDArray[np.float32]]:
        connection, record = catalog.connection, snapshot.tables[self._name].table
        if len(column_slices(record)) > 1:
            self._rank_here(snapshot)
            return self._best.ranked()

        def rank_cell(index: int) -> None:
            link, after = connection.by_identity[record.cells[index].shard], None
            while True:
                request = pb.RankRequest(header=link.header(), name=snapshot.name, after=after)
                request.cell, request.k = handle_of(record, index), self._k
                request.metric = int(self._metric)  # type: ignore[assignment]
                data = frame(request, [self._queries, self._best.floors, *self._excluded])[0]
                reply, payload = link.exchange("Rank", data)
                self._add(*unpack(reply, payload, np.int32, np.int64, np.float32))
                if not reply.HasField("after"):
                    return
                after = reply.after

        results([connection.workers.submit(rank_cell, at) for at in range(len(record.cells))])
        return self._best.ranked()

    def _rank_here(self, snapshot: Snapshot) -> None:
        """No shard has a whole row, so the rows come here, to the kernel that a shard would use."""
        from rowbank_kernels.cpu.backend import CpuKernels
        from rowbank_kernels.cpu.best import in_blocks

        kernels, (count, dim) = CpuKernels(), self._queries.shape
        queries, most = (
            Queries(in_blocks(self._queries), dim, 0, self._metric),
            _LOCAL_SCORES // count,
        )
        for block in snapshot.served_blocks(self._name):
            rows = block.weights.float().numpy().reshape(-1)
            for start in range(0, len(block.ids), most):
                addresses = dim * np.arange(start, min(start + most, len(block.ids)))
                hits = kernels.score(Store(rows, rows), addresses, queries, self._best.floors)
                self._add(hits.queries, block.ids[start + hits.rows], hits.scores)

    def _add(self, queries: NDArray[np.int32], ids: Ids, scores: NDArray[np.float32]) -> None:
        if len(queries) and not (
            len(queries) == len(ids) == len(scores)
            and 0 <= queries.min() <= queries.max() < len(self._queries)
        ):
            raise InvalidInput(f"a shard's candidates do not suit the queries for {self._name!r}")
        with self._lock:
            if (wrong := self._best.add(queries, ids, scores)) is not None:
                raise InvalidInput(f"the score of id {wrong} is NaN; delete or exclude its row")
