"""The form in which every source of examples reaches the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

import rowbank as rb

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class SparseColumn:
    """One bag of ids an example: bag i is `ids[starts[i] : starts[i] + lengths[i]]`.

    FeatureTables may overlap, so a sliding window over a user's history costs no copies.
    """

    ids: Ints
    starts: Ints
    lengths: Ints

    @classmethod
    def one_hot(cls, ids: Ints, present: NDArray[np.bool_] | None = None) -> SparseColumn:
        """One id an example, or an empty bag where `present` is false."""
        lengths = np.ones_like(ids) if present is None else present.astype(np.int64)
        return cls(ids, np.arange(len(ids)), lengths)

    def offsets(self, examples: Ints) -> Ints:
        """Where each of their bags starts in `values(examples)`."""
        lengths = self.lengths[examples]
        return np.cumsum(lengths) - lengths

    def values(self, examples: Ints) -> Ints:
        """The bags of `examples`, one after another."""
        shifts = np.repeat(self.starts[examples] - self.offsets(examples), self.lengths[examples])
        return self.ids[shifts + np.arange(len(shifts))]

    def distinct(self) -> Ints:
        """Every id that some bag holds, sorted."""
        size = len(self.ids) + 1
        opened = np.bincount(self.starts, minlength=size)
        closed = np.bincount(self.starts + self.lengths, minlength=size)
        return np.unique(self.ids[np.cumsum(opened - closed)[:-1] > 0])


@dataclass(frozen=True)
class TableShape:
    name: str
    features: tuple[str, ...]
    pooling: Literal["sum", "mean"] = "sum"


@dataclass(frozen=True)
class Batch:
    """Each feature's bags are given as `nn.EmbeddingBag` takes them."""

    ids: dict[str, torch.Tensor]
    offsets: dict[str, torch.Tensor]
    dense: torch.Tensor
    labels: torch.Tensor


@dataclass(frozen=True)
class Dataset:
    description: str
    tables: tuple[TableShape, ...]
    features: dict[str, SparseColumn]
    dense: Floats  # [examples, numeric columns]; there may be none.
    labels: Floats
    held_out: NDArray[np.bool_]
    notes: tuple[str, ...] = ()  # What a reader assumed or left out, to be shown to the user.

    def __post_init__(self) -> None:
        for name, part in ("training", ~self.held_out), ("held-out", self.held_out):
            total, positive = int(part.sum()), int(self.labels[part].sum())
            if positive in (0, total):
                raise rb.Error(
                    f"{self.description}: {positive} of the {total} {name} examples are positive; "
                    "training and AUC need both labels, so give more rows"
                )

    def batch(self, examples: Ints) -> Batch:
        features = self.features.items()
        return Batch(
            ids={key: torch.from_numpy(column.values(examples)) for key, column in features},
            offsets={key: torch.from_numpy(column.offsets(examples)) for key, column in features},
            dense=torch.from_numpy(self.dense[examples]),
            labels=torch.from_numpy(self.labels[examples]),
        )

    def distinct_ids(self, table: TableShape) -> Ints:
        """Every id that training or evaluation looks up in `table`, sorted."""
        return np.unique(np.concatenate([self.features[f].distinct() for f in table.features]))


def in_last_fifth(position: Ints, count: Ints | int) -> NDArray[np.bool_]:
    """Whether each position is held out, among `count` examples in order of time."""
    return position >= count - count // 5
