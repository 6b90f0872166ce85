"""Modules that are called like torch's, over rows that torch's cannot hold."""

from typing import Any

import torch

from .pickling import Portable
from .rows import LocalRows, is_being_exported


def bags_of(ids: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """The bag that each of the flat ids is in, given where each bag starts."""
    marks = starts.new_zeros(ids.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
    return marks.cumsum(0)[:-1] - 1


def pool(
    rows: torch.Tensor, starts: torch.Tensor, mean: bool, weights: Any = None, kept: Any = None
) -> torch.Tensor:
    """Each bag's sum or mean. Rows that are not `kept` are left out."""
    bags, counts = bags_of(rows, starts)[:, None], torch.ones_like(rows[:, :1])
    if weights is not None:
        rows = rows * weights[:, None].to(rows)
    if kept is not None:
        rows, counts = rows.masked_fill(~kept[:, None], 0), kept[:, None].to(rows)

    def summed(values: torch.Tensor) -> torch.Tensor:
        zeros = values.new_zeros(starts.shape[0], values.shape[1])
        return zeros.scatter_add(0, bags.expand_as(values), values)

    return summed(rows) / summed(counts).clamp(min=1) if mean else summed(rows)


class LocalEmbedding(Portable):
    like: torch.Tensor

    def __init__(self, table: LocalRows, dtype: torch.dtype, padding_idx: int | None) -> None:
        super().__init__()
        self.table, self.padding_idx = table, padding_idx
        self.num_embeddings, self.embedding_dim = table.num_embeddings, table.embedding_dim
        # It has the output's type, and is cast whenever the model is.
        self.register_buffer("like", table.rows.new_empty(0, dtype=dtype), persistent=False)

    @property
    def weight(self) -> torch.Tensor:
        """A copy of every row."""
        if not self.num_embeddings:
            raise ValueError("a table of open ids has no weight matrix; call it with ids")
        return self.table(torch.arange(self.num_embeddings)).to(self.like.dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self.table(_checked(input).reshape(-1))
        return rows.reshape(*input.shape, self.embedding_dim).to(self.like.dtype)


class LocalEmbeddingBag(LocalEmbedding):
    mode = "mean"
    include_last_offset = False

    def forward(
        self, input: torch.Tensor, offsets: Any = None, per_sample_weights: Any = None
    ) -> torch.Tensor:
        if input.dim() not in (1, 2) or (input.dim() == 1) == (offsets is None):
            raise ValueError("an embedding bag takes 1-D ids with offsets, or 2-D ids without")
        weights, device = per_sample_weights, self.like.device
        if weights is not None and weights.shape != input.shape:
            raise ValueError(f"per_sample_weights must have the ids' shape, {tuple(input.shape)}")
        ids = _checked(input).reshape(-1).to(device)
        if offsets is None:
            starts = torch.arange(input.shape[0], device=device) * input.shape[1]
        else:
            starts = self._starts(offsets.to(device, torch.int64), ids)
        kept = None if self.padding_idx is None else ids != self.padding_idx
        weights = None if weights is None else weights.reshape(-1)
        return pool(self.table(ids), starts, self.mode == "mean", weights, kept).to(self.like.dtype)

    def _starts(self, offsets: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if not is_being_exported():
            edges = offsets.tolist() + [len(ids)] * (not self.include_last_offset)
            if edges[:1] != [0] or edges[-1] != len(ids) or edges != sorted(edges):
                raise ValueError(f"the offsets must rise from 0 to {len(ids)}, the number of ids")
        return offsets[:-1] if self.include_last_offset else offsets


def _checked(ids: torch.Tensor) -> torch.Tensor:
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    return ids
