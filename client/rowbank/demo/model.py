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

    def __init__(self, data: Dataset, bags: RemoteBags | InProcessBags, seed: int) -> None:
        super().__init__()
        self.bags = bags
        width = DIM * len(data.features) + data.dense.shape[1]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.top = nn.Sequential(nn.Linear(width, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, 1))

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.top(torch.cat([*self.bags(batch), batch.dense], dim=1)).squeeze(1)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(self.top.parameters(), lr=_DENSE_LR)
        ]
        # Remote tables have no parameters here: their shards update them during backward.
        if tables := list(self.bags.parameters()):
            optimizers.append(torch.optim.Adagrad(tables, lr=_SPARSE_LR, eps=_SPARSE_EPS))
        return optimizers


class RemoteBags(nn.Module):
    """Tables on the shards, started afresh. Returns one [batch, DIM] tensor a feature."""

    def __init__(self, cluster: rb.Cluster, data: Dataset, seed: int) -> None:
        super().__init__()
        tables = [
            rb.Table(
                table.name,
                embedding_dim=DIM,
                feature_names=list(table.features),
                pooling=table.pooling,
                sharding=rb.sharding.RowWise(),
                init=rb.init.Uniform(-_INIT_RANGE, _INIT_RANGE),
                seed=seed,
            )
            for table in data.tables
        ]
        optimizer = rb.optim.Adagrad(lr=_SPARSE_LR, eps=_SPARSE_EPS)
        self.bags = rb.EmbeddingBagCollection(
            cluster, tables, optimizer=optimizer, if_exists="reset"
        )

    def forward(self, batch: Batch) -> list[torch.Tensor]:
        pooled = self.bags(rb.JaggedBatch(batch.keys, batch.values, batch.lengths))
        return [pooled[key] for key in batch.keys]


class InProcessBags(nn.Module):
    """The same tables in plain torch, starting from `rows`, which must cover every id used."""

    def __init__(self, data: Dataset, rows: Rows) -> None:
        super().__init__()
        self._table_of = {name: table.name for table in data.tables for name in table.features}
        self._ids = {name: ids for name, (ids, _) in rows.items()}
        self.tables = nn.ModuleDict(
            {
                table.name: nn.EmbeddingBag.from_pretrained(
                    rows[table.name][1].clone(), freeze=False, mode=table.pooling, sparse=True
                )
                for table in data.tables
            }
        )

    def forward(self, batch: Batch) -> list[torch.Tensor]:
        lengths = batch.lengths.view(len(batch.keys), -1)
        values = batch.values.split(lengths.sum(1).tolist())
        offsets = lengths.cumsum(1) - lengths
        pooled = []
        for key, ids, starts in zip(batch.keys, values, offsets):
            table = self._table_of[key]
            pooled.append(self.tables[table](torch.searchsorted(self._ids[table], ids), starts))
        return pooled
