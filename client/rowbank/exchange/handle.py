"""`cluster.table(name)`: direct access to one table's rows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.arrays import STORED
from rowbank_proto.errors import InvalidInput, TableNotFound
from rowbank_proto.v1 import shard_pb2 as pb

from ..moving import move_table
from ..sharding import Sharding
from ..tables.bound import BoundTable
from ..tables.config import Table, from_spec
from ..tables.growing import resize
from ..tables.ranking import top_k
from ..tables.rows import RowBlock, check_finite, delete_rows, read_rows, write_rows
from ..tables.rule_changes import reset_optimizer
from ..tables.snapshot import Snapshot
from ..tables.survey import Found
from ..tables.update_rules import Optimizer, check_optimizer
from ..utils.checks import ROW_TYPES, float_array, integer, integer_array, one_of
from .trainer import Trainer


def _beside(ids: Any, result: NDArray[Any]) -> torch.Tensor:
    """The result as a tensor on the ids' device."""
    tensor = torch.from_numpy(result)
    return tensor.to(ids.device) if isinstance(ids, torch.Tensor) and not ids.is_cpu else tensor


class TableHandle:
    """Reads and writes one table's rows.

    Ids may be a tensor, array or list of any shape. Results are FP32, on the ids' device.
    """

    def __init__(self, trainer: Trainer, bound: BoundTable) -> None:
        self._trainer, self._bound = trainer, bound
        self._catalog, self._job = trainer.catalog, trainer.job
        self._connection = trainer.job.connection

    @property
    def name(self) -> str:
        return self._bound.name

    @property
    def config(self) -> Table:
        """The table's stored settings."""
        return from_spec(self._find().table.spec)

    @property
    def step(self) -> int:
        """How many updates the table has had."""
        return self._find().step

    def __len__(self) -> int:
        """How many ids have a stored row. If some may have expired, it waits for a sweep."""
        return self._connection.following(self._count)

    def _count(self) -> int:
        found = self._find()
        if not (found.horizon or found.has_strays):
            return found.rows
        generation, holders = found.table.generation, {cell.shard for cell in found.table.cells}
        replies = self._connection.each(
            lambda link: link.call("Stats", pb.StatsRequest(sweep=[generation])),
            map(self._connection.by_identity.__getitem__, holders),
        )
        tables = [t for reply in replies for t in reply.tables if t.generation == generation]
        return sum(table.hot_rows + table.warm_rows + table.cold_rows for table in tables)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<rowbank table {self.name!r}>"

    def read(self, ids: Any, missing: str = "init") -> torch.Tensor:
        """Never creates a row. An id without one gives its "init" value, "zeros", or an "error"."""
        one_of(missing, "missing", "init", "zeros", "error")
        array = self._ids(ids)
        weights, present = self._read(array.reshape(-1))
        if missing == "error" and not present.all():
            absent = array.reshape(-1)[~present]
            raise InvalidInput(
                f"table {self.name!r} has no row for id {absent[0]} ({len(absent)} ids in all)"
            )
        if missing == "zeros":
            weights[~present] = 0
        return _beside(ids, weights.reshape(*array.shape, weights.shape[1]))

    def contains(self, ids: Any) -> torch.Tensor:
        array = self._ids(ids)
        present = self._read(array.reshape(-1))[1]
        return _beside(ids, present.reshape(array.shape))

    def write(self, ids: Any, rows: Any) -> None:
        """Store rows with zero optimizer state, bypassing admission. An id's last row wins."""
        flat, values = self._with_rows(ids, rows, "rows")
        weights = torch.from_numpy(values).to(ROW_TYPES[self._bound.spec.row_type])
        check_finite(self.name, flat, weights)
        distinct, last = np.unique(flat[::-1], return_index=True)
        if len(distinct) < len(flat):
            flat, weights = distinct, weights[torch.from_numpy(len(flat) - 1 - last)]
        self._change("write to", write_rows, RowBlock(flat, weights))

    def delete(self, ids: Any) -> None:
        """The ids read as their initial values again, and start their admission anew."""
        self._change("delete from", delete_rows, np.unique(self._ids(ids)))

    def apply_gradients(self, ids: Any, grads: Any) -> None:
        """Take one optimizer step, adding up repeated ids. In a synchronous job, on every rank."""
        flat, values = self._with_rows(ids, grads, "grads")
        if self._find().table.spec.frozen:
            raise InvalidInput(f"table {self.name!r} is frozen")
        self._trainer.apply_gradients(self._bound, flat, values)

    def scan(self, batch_size: int = 65536) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The stored ids and rows, in unsigned id order, as they are when the first is fetched."""
        integer(batch_size, "batch_size", 1)
        self._find()
        return self._scan(batch_size)

    def _scan(self, batch_size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        ids = torch.empty(0, dtype=torch.int64, device="cpu")
        rows = ids.new_empty(0, self._bound.spec.dim, dtype=torch.float32)
        with Snapshot(self._catalog, [self.name]) as snapshot:
            for block in snapshot.current_blocks(self.name):
                assert block.history is not None
                stored = torch.from_numpy(block.history["flags"] & STORED > 0)
                ids = torch.cat([ids, torch.from_numpy(block.ids)[stored]])
                rows = torch.cat([rows, block.weights[stored].float()])
                while len(ids) >= batch_size:
                    yield ids[:batch_size].clone(), rows[:batch_size].clone()
                    ids, rows = ids[batch_size:], rows[batch_size:]
        if len(ids):
            yield ids, rows

    def topk(
        self, queries: Any, k: int, metric: str = "dot", exclude: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query's best `k` ids and their scores, the best first, with ties to the lower id.

        `metric` is "dot", "cosine", or "l2", whose scores are distances. `exclude` has a list of
        ids for each query. It ranks every id of a bounded table, and the stored rows of any other.
        A query with fewer than `k` ids to choose from ends in -1s, whose scores are infinite.
        """
        self._bound.check()
        ids, scores = top_k(self._catalog, self._bound, queries, k, metric, exclude)
        return _beside(queries, ids), _beside(queries, scores)

    def resize(self, num_embeddings: int | None) -> None:
        """Raise the number of ids or, with None, allow every id. Rows and their state stay.

        Repeating it changes nothing, so every rank may call it, and none waits for another.
        """
        what = f"num_embeddings of table {self.name!r}"
        size = 0 if num_embeddings is None else integer(num_embeddings, what, 1, 2**63 - 1)
        self._find()
        resize(self._catalog, self._bound, size)

    def move(self, sharding: Sharding | None) -> None:
        """Give the table another layout, or with None the planner's, while training goes on.

        In a job, call this on one rank. If it is interrupted, calling it again finishes it.
        """
        if not isinstance(sharding, Sharding | None):
            raise InvalidInput(f"sharding must be one of rb.sharding's, not {sharding!r}")
        self._connection.check_writable(f"move table {self.name!r}")
        self._find()
        move_table(self._connection, self.name, sharding)
        self._find()

    def reset_optimizer(self, optimizer: Optimizer | None = None) -> None:
        """Keep the weights, and start `optimizer` or else the table's own from zero state.

        It copies no row, whatever the table's size. In a job, call it on every rank.
        """
        if optimizer is not None:
            check_optimizer(optimizer, f"the optimizer of table {self.name!r}")
        self._job.claim(f"change the optimizer of table {self.name!r}")
        self._find()
        reset = functools.partial(
            reset_optimizer,
            self._catalog,
            self.name,
            optimizer := optimizer or self._bound.optimizer(),
        )
        self._job.on_rank_zero(lambda: self._connection.following(reset))
        self._find()
        self._bound.use(optimizer)

    def _find(self) -> Found:
        self._job.drain()
        self._bound.check()
        try:
            found = self._catalog.find([self.name])[0]
        except TableNotFound:
            self._catalog.refresh()
            self._bound.check()
            raise
        self._catalog.bind(found)
        self._bound.check()
        return found

    def _ids(self, ids: Any) -> NDArray[np.int64]:
        array = integer_array(ids, f"the ids for table {self.name!r}")
        self._bound.check_ids(array.reshape(-1))
        return array

    def _with_rows(
        self, ids: Any, rows: Any, what: str
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        array, values = self._ids(ids), float_array(rows, f"{what} for table {self.name!r}")
        shape = (*array.shape, self._bound.spec.dim)
        if values.shape != shape and (values.size or array.size):
            raise InvalidInput(
                f"{what} for table {self.name!r} must have shape {shape}, not {values.shape}"
            )
        return array.reshape(-1), values.reshape(-1, shape[-1])

    def _read(self, ids: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        def attempt() -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
            self._bound.check()
            return read_rows(self._connection, self._bound.record, ids)

        self._job.drain()
        return self._catalog.following(attempt)

    def _change(self, action: str, change: Any, argument: Any) -> None:
        def attempt() -> None:
            self._bound.check()
            change(self._connection, self._bound.record, argument)

        with self._job.changing(f"{action} table {self.name!r}"):
            self._catalog.following(attempt)
