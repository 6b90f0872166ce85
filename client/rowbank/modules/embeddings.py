"""Single tables, called like torch's."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from rowbank_proto.errors import InvalidInput

from ..exchange.inputs import check_weights
from ..exchange.trainer import Connected
from ..parameters.batching import note_unserved, served
from ..parameters.lookups import Bagged, PlannedLookup, TableUse, bagged, host_ids
from ..tables.config import Table
from ..tables.opening import Opening
from ..tables.update_rules import Optimizer
from ..utils.checks import integer, integer_array, one_of
from ..utils.torch_private import not_compiled
from ..utils.tracing import refuse_tracing
from .base import RemoteModule


class _Single(RemoteModule):
    """A module with one table. Its output has the table's type until the model is cast."""

    weight: Any
    mode: str | None = None
    include_last_offset = False

    def __init__(
        self,
        cluster: Connected,
        name: str,
        embedding_dim: int,
        num_embeddings: int | None = None,
        *,
        padding_idx: int | None = None,
        fused: bool = True,
        if_exists: str = "attach",
        **settings: Any,
    ) -> None:
        super().__init__(cluster, fused)
        if unknown := settings.keys() - {entry.name for entry in fields(Table)}:
            raise InvalidInput(f"table {name!r} has no setting {min(unknown)!r}")
        table = Table(name, embedding_dim, num_embeddings=num_embeddings, **settings)
        if padding_idx is not None:
            rows = table.num_embeddings
            bounds = (-rows, rows - 1) if rows else (-(2**63), 2**63 - 1)
            padding_idx = integer(padding_idx, f"padding_idx of table {name!r}", *bounds)
            padding_idx = padding_idx % rows if rows else padding_idx
        self._open([self], [Opening(replace(table, feature_names=[name]), padding_idx)], if_exists)
        self.name, self.padding_idx, self.embedding_dim = name, padding_idx, table.embedding_dim

    def __getattr__(self, name: str) -> Any:
        if name == "num_embeddings":  # Not a property, since programs may assign to it.
            return self.weight._table.bound.spec.num_embeddings or None
        return super().__getattr__(name)

    def _look_up(
        self, input: torch.Tensor, offsets: Any = None, weights: Any = None
    ) -> torch.Tensor:
        refuse_tracing(self.name)
        call = self._bagged(input, offsets, weights)
        if weights is not None:
            note_unserved(call.use.table, input)
        out = served(call, input, offsets) if weights is None else None
        return call.shaped(call.call(input, weights).run()[1] if out is None else out, input)

    def _calls(
        self, input: torch.Tensor, offsets: Any = None, weights: Any = None
    ) -> list[PlannedLookup]:
        return [self._bagged(input, offsets, weights).call(input, weights)]

    def _bagged(self, input: torch.Tensor, offsets: Any, weights: Any) -> Bagged:
        use = TableUse(self.weight._table, self.mode, self.padding_idx, self.include_last_offset)
        ids, table = host_ids(use.table, input), f"table {self.name!r}"
        if self.mode and (ids.ndim not in (1, 2) or (ids.ndim == 1) == (offsets is None)):
            raise InvalidInput(
                f"{table} takes 1-D ids with offsets, or 2-D ids without; these have shape"
                f" {ids.shape} and {'no ' * (offsets is None)}offsets"
            )
        if weights is not None:
            if getattr(weights, "shape", None) != input.shape:
                raise InvalidInput(f"per_sample_weights for {table} must have shape {ids.shape}")
            check_weights(weights.reshape(-1), ids.size)
        edges = None if offsets is None else integer_array(offsets, f"the offsets for {table}")
        if (call := bagged(use, ids, edges)) is None:
            end = len(ids) if self.include_last_offset else f"at most {len(ids)}"
            raise InvalidInput(
                f"the offsets for {table} must rise from 0 to {end}, the number of ids; they are"
                f" {np.array2string(np.asarray(edges), threshold=12)}"
            )
        return call


class Embedding(_Single):
    """Like `nn.Embedding`. Takes the settings of `rb.Table`, and `padding_idx`."""

    @not_compiled
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._look_up(input)


class EmbeddingBag(_Single):
    """Like `nn.EmbeddingBag`. Takes the settings of `rb.Table`, and `padding_idx`."""

    def __init__(
        self,
        cluster: Connected,
        name: str,
        embedding_dim: int,
        num_embeddings: int | None = None,
        mode: str = "mean",
        optimizer: Optimizer | None = None,
        *,
        include_last_offset: bool = False,
        **settings: Any,
    ) -> None:
        mode = settings.pop("pooling", mode)
        one_of(mode, f"the mode of table {name!r}", "sum", "mean")
        shape = (embedding_dim, num_embeddings)
        super().__init__(cluster, name, *shape, pooling=mode, optimizer=optimizer, **settings)
        self.mode, self.include_last_offset = mode, include_last_offset

    @not_compiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._look_up(input, offsets, per_sample_weights)
