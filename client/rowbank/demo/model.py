"""The click model, and the two places its embedding tables can live."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

import rowbank as rb
from rowbank.demo.dataset import Batch, Dataset

DIM = 16
ROW_BYTES = 2 * 4 * DIM  # FP32 weights, and as much again for Adagrad.
_INIT_RANGE = 0.05
_SPARSE_LR = 0.05
# With a tiny eps, Adagrad turns rounding noise around a zero gradient into a full step, and runs
# that sum in different orders drift apart.
_SPARSE_EPS = 1e-3
_DENSE_LR = 1e-3
_HIDDEN = 64

# For each table, sorted ids and their rows.
Rows = Mapping[str, tuple[torch.Tensor, torch.Tensor]]


class ClickModel(nn.Module):
    """A small network over pooled embeddings and counts. Returns one logit an example."""

    def __init__(self, data: Dataset, bags: FeatureTables, seed: int) -> None:
        super().__init__()
        self.bags = bags
        width = DIM * len(data.features) + data.dense.shape[1]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.top = nn.Sequential(nn.Linear(width, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, 1))

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.top(torch.cat([*self.bags(batch), batch.dense], dim=1)).squeeze(1)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """They are the same wherever the tables live."""
        return [
            torch.optim.Adam(self.top.parameters(), lr=_DENSE_LR),
            torch.optim.Adagrad(self.bags.parameters(), lr=_SPARSE_LR, eps=_SPARSE_EPS),
        ]


class FeatureTables(nn.Module):
    """Plain torch tables, by name. Returns one [batch, DIM] tensor a feature."""

    def __init__(self, data: Dataset, tables: Mapping[str, nn.EmbeddingBag]) -> None:
        super().__init__()
        self._table_of = {name: table.name for table in data.tables for name in table.features}
        self.tables = nn.ModuleDict(tables)

    def forward(self, batch: Batch) -> list[torch.Tensor]:
        return [
            self.pool(self._table_of[key], ids, batch.offsets[key])
            for key, ids in batch.ids.items()
        ]

    def pool(self, table: str, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return self.tables[table](ids, offsets)


def remote_bags(cluster: rb.Cluster, data: Dataset, seed: int) -> FeatureTables:
    """Tables on the shards, started afresh. Their ids are open, so every 64-bit id has a row."""
    tables = {t.name: nn.EmbeddingBag(1, DIM, mode=t.pooling, device="meta") for t in data.tables}
    settings = {
        "num_embeddings": None,
        "sharding": rb.sharding.RowWise(),
        "init": rb.init.Uniform(-_INIT_RANGE, _INIT_RANGE),
        "seed": seed,
    }
    overrides = {f"tables.{name}": {"name": name, **settings} for name in tables}
    return rb.offload(FeatureTables(data, tables), cluster, overrides=overrides, if_exists="reset")


class InProcessBags(FeatureTables):
    """The same tables in this process, starting from `rows`, which must cover every id used."""

    def __init__(self, data: Dataset, rows: Rows) -> None:
        tables = {
            table.name: nn.EmbeddingBag.from_pretrained(
                rows[table.name][1].clone(), freeze=False, mode=table.pooling, sparse=True
            )
            for table in data.tables
        }
        super().__init__(data, tables)
        self._ids = {name: ids for name, (ids, _) in rows.items()}

    def pool(self, table: str, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return super().pool(table, torch.searchsorted(self._ids[table], ids), offsets)
