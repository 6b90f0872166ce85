"""Single tables, called like torch's."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..checks import integer, integer_array, one_of
from ..exchange.inputs import Inputs, check_weights
from ..exchange.lookup import Request
from ..exchange.trainer import Connected
from ..tables.bound import BoundTable
from ..tables.config import Table
from ..tables.opening import Opening
from ..torch_private import not_compiled
from ..update_rules import Optimizer
from .base import RemoteModule
from .posing import apply_as


class _Single(RemoteModule):
    """A module with one table. Its output has the table's type until the model is cast."""

    _replaces: type[nn.Module] | None = None  # The class that rb.offload swapped it in for.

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
        _bound: BoundTable | None = None,
        **settings: Any,
    ) -> None:
        if unknown := settings.keys() - {entry.name for entry in fields(Table)}:
            raise InvalidInput(f"table {name!r} has no setting {min(unknown)!r}")
        table = Table(name, embedding_dim, num_embeddings=num_embeddings, **settings)
        if padding_idx is not None:
            rows = table.num_embeddings
            bounds = (-rows, rows - 1) if rows else (-(2**63), 2**63 - 1)
            padding_idx = integer(padding_idx, f"padding_idx of table {name!r}", *bounds)
            padding_idx = padding_idx % rows if rows else padding_idx
        opening = Opening(replace(table, feature_names=[name]), padding_idx)
        super().__init__(cluster, [opening], fused, if_exists, [_bound] if _bound else None)
        self.name, self.padding_idx = name, padding_idx
        self.embedding_dim, self._output_dtype = table.embedding_dim, table.dtype

    def __getattr__(self, name: str) -> Any:
        if name == "num_embeddings":  # Not a property, since programs may assign to it.
            return self._tables[0].spec.num_embeddings or None
        return super().__getattr__(name)

    def apply(self, fn: Any) -> Any:
        if self._replaces is None:
            return super().apply(fn)
        apply_as(self, self._replaces, self.weight._array, fn)
        return self

    def _convert(self, convert: Any) -> None:
        super()._convert(convert)
        self._output_dtype = convert(torch.empty(0, dtype=self._output_dtype, device="cpu")).dtype

    def _ids(self, input: Any) -> np.ndarray[Any, np.dtype[np.int64]]:
        if not isinstance(input, torch.Tensor) or input.is_nested:
            raise InvalidInput(f"the ids for table {self.name!r} must be a plain tensor")
        return integer_array(input, f"the ids for table {self.name!r}")

    def _inputs(self, input: torch.Tensor, ids: Any, offsets: Any, weights: Any = None) -> Inputs:
        strides = np.array([len(offsets) - 1])
        inputs = Inputs((self.name,), ids.reshape(-1), offsets, strides, input.device, weights)
        return self._placed(inputs)


class Embedding(_Single):
    """Like `nn.Embedding`. Takes the settings of `rb.Table`, and `padding_idx`."""

    @not_compiled
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self._refuse_tracing()
        out = self._look_up(self._request(input))[2]
        return out.view(*input.shape, self.embedding_dim).to(self._output_dtype)

    def _request(self, input: torch.Tensor) -> Request:
        ids = self._ids(input)
        return Request(self._inputs(input, ids, np.arange(ids.size + 1)), padding=self.padding_idx)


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
        self._refuse_tracing()
        out = self._look_up(self._request(input, offsets, per_sample_weights))[2]
        return out.to(self._output_dtype)

    def _request(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> Request:
        ids, weights, table = self._ids(input), per_sample_weights, f"table {self.name!r}"
        if ids.ndim not in (1, 2) or (ids.ndim == 1) == (offsets is None):
            raise InvalidInput(
                f"{table} takes 1-D ids with offsets, or 2-D ids without; these have shape"
                f" {ids.shape} and {'no ' * (offsets is None)}offsets"
            )
        if weights is not None:
            if getattr(weights, "shape", None) != input.shape:
                raise InvalidInput(f"per_sample_weights for {table} must have shape {ids.shape}")
            weights = check_weights(weights.reshape(-1), ids.size)
        if offsets is None:
            edges = np.arange(len(ids) + 1) * ids.shape[1]
        else:
            edges = self._edges(integer_array(offsets, f"the offsets for {table}"), len(ids))
        inputs = self._inputs(input, ids, edges, weights)
        return Request(inputs if self.padding_idx is None else inputs.without(self.padding_idx))

    def _edges(self, offsets: Any, ids: int) -> Any:
        if offsets.ndim == 1:
            edges = offsets.copy() if self.include_last_offset else np.append(offsets, ids)
            if len(edges) and edges[0] == 0 and edges[-1] == ids and (np.diff(edges) >= 0).all():
                return edges
        end = ids if self.include_last_offset else f"at most {ids}"
        raise InvalidInput(
            f"the offsets for table {self.name!r} must rise from 0 to {end},"
            f" the number of ids; they are {np.array2string(offsets, threshold=12)}"
        )
