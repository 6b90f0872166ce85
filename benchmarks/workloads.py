"""The work that every contender is given. Equal workloads give equal tensors in any process."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

_IDS, _ROWS, _GRADIENT, _SCATTER = range(4)  # Independent random streams.


@dataclass(frozen=True)
class Workload:
    """FP32 tables with one sum-pooled feature each, trained by row-wise Adagrad."""

    name: str
    tables: int
    rows: int  # In each table.
    bag: int  # Ids in each bag.
    dim: int = 64
    batch: int = 2048
    exponent: float = 1.05  # Of the power law that ids follow; not 1.
    lr: float = 0.05
    eps: float = 1e-8
    seed: int = 0

    @property
    def table_names(self) -> list[str]:
        """Each table's name, which is also its feature's."""
        return [f"t{table}" for table in range(self.tables)]

    def batch_at(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Key-major int64 values [tables * batch * bag] and lengths [tables * batch]."""
        draws = self._rng(_IDS, step).random((self.tables, self.batch * self.bag))
        # Inverts the distribution whose density on [1, rows + 1) falls as x ** -exponent.
        power = 1 - self.exponent
        ranks = ((1 + draws * ((self.rows + 1) ** power - 1)) ** (1 / power)).astype(np.int64) - 1
        scatter = _scatter(self.rows, self.seed)
        # Each table has its own popular ids.
        shifts = np.arange(self.tables)[:, None] * (self.rows // self.tables)
        values = torch.from_numpy(scatter[(ranks + shifts) % self.rows].ravel())
        return values, torch.full((self.tables * self.batch,), self.bag)

    def ids_by_popularity(self, table: int) -> NDArray[np.int64]:
        return np.roll(_scatter(self.rows, self.seed), -table * (self.rows // self.tables))

    def initial_rows(self, table: int) -> torch.Tensor:
        """Weights [rows, dim] within ±0.1.

        A term for the row plus a term for the column: one pass over memory, instead of a random
        number for each of half a billion weights.
        """
        terms = self._rng(_ROWS, table).uniform(-0.05, 0.05, self.rows + self.dim)
        by_row, by_column = torch.from_numpy(terms).float().split([self.rows, self.dim])
        return by_row[:, None] + by_column

    def gradient(self) -> torch.Tensor:
        """The gradient of the pooled output [batch, tables * dim], the same at every step."""
        shape = (self.batch, self.tables * self.dim)
        return torch.from_numpy(self._rng(_GRADIENT).standard_normal(shape, np.float32))

    def _rng(self, stream: int, index: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, index])


@lru_cache(maxsize=4)
def _scatter(rows: int, seed: int) -> NDArray[np.int64]:
    """The id at each rank of popularity. Shuffled, or popular rows would share pages."""
    return np.random.default_rng([seed, _SCATTER]).permutation(rows)


ONE_HOT = Workload("one-hot", tables=26, rows=200_000, bag=1)
MULTI_HOT = Workload("multi-hot", tables=8, rows=1_000_000, bag=20)
# The shape of a published case, in which FBGEMM takes 0.96 ms with SGD and 1.35 ms with Adam on
# an H100. The tables' rows and the ids' distribution are this harness's own.
REFERENCE = Workload("reference", tables=10, rows=1_000_000, bag=1, dim=128, batch=104_858)
WORKLOADS = {workload.name: workload for workload in (ONE_HOT, MULTI_HOT)}
