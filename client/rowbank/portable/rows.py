"""A table in memory: narrow or quantised rows, of every id or of the stored ones."""

from typing import Any

import torch

from .initial import initial_values
from .pickling import Portable


def is_being_exported() -> bool:
    """If so, no shape or branch may depend on the ids."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


def dequantise(packed: torch.Tensor, dim: int, packing: str) -> torch.Tensor:
    """FP32 rows from bytes: each row's levels, and then its scale and bias."""
    if packing == "int8":
        levels, trailer, kind = packed[:, :dim], packed[:, dim:], torch.float32
    else:
        pairs, trailer, kind = packed[:, :-4], packed[:, -4:], torch.float16
        levels = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)[:, :dim]
    scale, bias = trailer.flatten().clone().view(kind).float().view(-1, 2).split(1, 1)
    return levels.float() * scale + bias


class LocalRows(Portable):
    """Gives FP32 rows for flat ids."""

    rows: torch.Tensor
    ids: torch.Tensor | None

    def __init__(
        self,
        rows: torch.Tensor,
        ids: torch.Tensor | None,
        shape: tuple[int | None, int],
        packing: str,
        recipe: dict[str, Any],
    ) -> None:
        """With `ids`, which ascend, any other id reads as `recipe` says."""
        super().__init__()
        self.register_buffer("rows", rows)
        self.register_buffer("ids", ids)
        self.num_embeddings, self.embedding_dim = shape
        self.packing, self.recipe = packing, recipe

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        ids, limit = ids.to(self.rows.device, torch.int64), self.num_embeddings
        if self.ids is None:
            return self._at(ids)
        if limit and not is_being_exported() and ((ids < 0) | (ids >= limit)).any():
            raise IndexError(f"an id is outside the table, which has {limit} rows")
        if not len(self.ids):
            return initial_values(ids, self.embedding_dim, self.recipe)
        places = _search(self.ids, ids)
        rows, unseen = self._at(places), self.ids[places] != ids
        if is_being_exported():
            return initial_values(ids, self.embedding_dim, self.recipe).where(unseen[:, None], rows)
        if unseen.any():
            rows[unseen] = initial_values(ids[unseen], self.embedding_dim, self.recipe)
        return rows

    def _at(self, places: torch.Tensor) -> torch.Tensor:
        rows = self.rows.index_select(0, places)
        return dequantise(rows, self.embedding_dim, self.packing) if self.packing else rows.float()

    def extra_repr(self) -> str:
        return f"{len(self.rows)} rows of {self.embedding_dim}, {self.packing or self.rows.dtype}"


def _search(known: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Each id's place among the known ones, or any place if it has none."""
    last = len(known) - 1
    if not is_being_exported():
        return torch.searchsorted(known, ids.contiguous()).clamp(max=last)
    places = torch.zeros_like(ids)
    for bit in reversed(range(last.bit_length())):  # ONNX has no search.
        further = (places + (1 << bit)).clamp(max=last)
        places = further.where(known[further] <= ids, places)
    return places
