"""What takes the place of TorchRec's collections."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..cluster import Cluster
from ..exchange.inputs import Inputs, offsets_of
from ..exchange.lookup import Request
from ..modules.base import RemoteModule
from ..modules.callers import calling_frame
from ..modules.collections import EmbeddingBagCollection, EmbeddingCollection
from ..modules.posing import apply_as
from ..portable.collections import joined_output, outputs_of
from ..portable.embeddings import pool
from ..tables.bound import BoundTable
from ..tables.config import Table
from ..torch_private import children_of
from .finding import base_of, tables_in

Selection = tuple[str, ...] | None
_Remote = Mapping[str, tuple[Table, BoundTable]]
_Output = tuple[str, str, Any]  # Its name, its feature, and its table's module if that is local.


class _RemoteEntry(nn.Module):
    """Stands among the local tables for one on the shards, whose state the collection handles."""

    def __init__(self, table: Any, replaces: type[nn.Module]) -> None:
        super().__init__()
        self._replaces, self.padding_idx = replaces, None
        self.num_embeddings, self.embedding_dim = table.num_embeddings, table.embedding_dim
        self.weight = table.weight

    def apply(self, fn: Any) -> Any:
        apply_as(self, self._replaces, self.weight._array, fn)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if frame := calling_frame(nn.Module.requires_grad_.__code__):
            self.weight.requires_grad_(frame.f_locals["requires_grad"])
        return super().named_modules(*args, **kwargs)


class _Offloaded(RemoteModule):
    """Keeps the original's configs, names and order, and any of its tables that stay local."""

    _HOLDERS: str

    def _imitate(self, original: Any, remote: _Remote) -> None:
        """`remote` is by TorchRec's table names, which the stored names need not equal."""
        tables = tables_in(original)
        self._original_configs = [config for config, _ in tables]
        self._original_names = {bound: name for name, (_, bound) in remote.items()}
        self._device = torch.device(original.device)
        if self._device.type == "meta":
            self._device = torch.device("cpu")
        local = {config.name: holder for config, holder in tables if config.name not in remote}
        outputs = outputs_of(self._original_configs)
        self._outputs: list[_Output] = [(name, key, local.get(t)) for name, key, t in outputs]
        names = [name for name, _, holder in self._outputs if holder is None]
        self._features = [f._replace(name=name) for f, name in zip(self._features, names)]
        self._partly_local = bool(local)
        stored, holders = super().__getattr__(self._HOLDERS), nn.ModuleDict()
        for config, holder in tables:
            if config.name in remote:
                holder = _RemoteEntry(stored[config.name], base_of(holder) or nn.Embedding)
            elif holder.weight.is_meta:
                with torch.no_grad():
                    config.init_fn(holder.to_empty(device=self._device).weight)
            holders[config.name] = holder
        children_of(self)[self._HOLDERS] = holders

    def __getattr__(self, name: str) -> Any:
        return children_of(self)[name] if name == self._HOLDERS else super().__getattr__(name)

    @property
    def device(self) -> torch.device:
        return self._device

    def _convert(self, convert: Any) -> None:
        super()._convert(convert)
        self._device = convert(torch.empty(0, device=self._device)).device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # TorchRec's name for the batch is our name for a choice of features.
        if not args and "batch" not in kwargs and "features" in kwargs:
            args = (kwargs.pop("features"),)
        return super().__call__(*args, **kwargs)

    def _weight_key(self, table: BoundTable) -> str:
        return f"{self._HOLDERS}.{self._original_names[table]}.weight"

    def _split(self, selection: Selection) -> tuple[list[_Output], Selection]:
        """The chosen outputs, and the selection for those of them that are remote."""
        if selection is None:
            return self._outputs, None
        if not selection or set(selection) - {name for o in self._outputs for name in o[:2]}:
            names = [output[0] for output in self._outputs]
            raise InvalidInput(f"features must be among {names}, not {list(selection)}")
        chosen = [o for o in self._outputs if o[0] in selection or o[1] in selection]
        return chosen, tuple(name for name, _, holder in chosen if holder is None)


def _local_input(inputs: Inputs, key: str, holder: Any) -> tuple[torch.Tensor, torch.Tensor, slice]:
    """A feature's ids and offsets, and where its ids are in the batch."""
    place, device = inputs.place_of(key), holder.weight.device
    first, last = offsets_of(inputs.strides)[place : place + 2]
    edges = inputs.offsets[first : last + 1]
    span = slice(int(edges[0]), int(edges[-1]))
    ids = inputs.values[span]
    if len(ids) and not 0 <= ids.min() <= ids.max() < holder.num_embeddings:
        raise InvalidInput(
            f"feature {key!r} has an id outside its table, which has {holder.num_embeddings} rows"
        )
    return torch.tensor(ids, device=device), torch.tensor(edges - edges[0], device=device), span


class OffloadedBags(_Offloaded, EmbeddingBagCollection):
    _HOLDERS = "embedding_bags"

    def __init__(self, cluster: Cluster, original: Any, remote: _Remote, fused: bool) -> None:
        tables, bound = zip(*remote.values())
        weighted = bool(original.is_weighted())
        EmbeddingBagCollection.__init__(
            self, cluster, tables, fused=fused, is_weighted=weighted, _bound=bound
        )
        self._imitate(original, remote)

    def embedding_bag_configs(self) -> list[Any]:
        return self._original_configs

    def _pool(self, batch: Any, request: Request) -> Any:
        if not self._partly_local:
            return super()._pool(batch, request)
        outputs, selection = self._split(request.selection)
        remote = {}
        if selection != ():
            remote = super()._pool(batch, request._replace(selection=selection)).to_dict()
        parts = [
            remote[name] if holder is None else _pool_locally(request.inputs, key, holder)
            for name, key, holder in outputs
        ]
        return joined_output(batch, [output[0] for output in outputs], parts)


def _pool_locally(inputs: Inputs, key: str, holder: Any) -> torch.Tensor:
    ids, offsets, span = _local_input(inputs, key, holder)
    if inputs.weights is None:
        out = holder(ids, offsets).float()
    elif holder.mode == "sum":
        out = holder(ids, offsets, inputs.weights[span].to(holder.weight)).float()
    else:  # Torch has no weighted mean.
        out = pool(holder.weight[ids].float(), offsets[:-1], True, inputs.weights[span])
    if inputs.inverse:
        out = out.index_select(0, torch.tensor(inputs.inverse_of(key), device=out.device))
    return out.to(inputs.device)


class OffloadedSequences(_Offloaded, EmbeddingCollection):
    _HOLDERS = "embeddings"

    def __init__(self, cluster: Cluster, original: Any, remote: _Remote, fused: bool) -> None:
        tables, bound = zip(*remote.values())
        EmbeddingCollection.__init__(
            self, cluster, tables, fused=fused, need_indices=original.need_indices(), _bound=bound
        )
        self._imitate(original, remote)
        self._names_by_table = original.embedding_names_by_table()

    def embedding_configs(self) -> list[Any]:
        return self._original_configs

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._names_by_table

    def _rows(self, inputs: Inputs, selection: Selection) -> dict[str, tuple[int, torch.Tensor]]:
        if not self._partly_local:
            return super()._rows(inputs, selection)
        outputs, selection = self._split(selection)
        rows = super()._rows(inputs, selection) if selection != () else {}
        for name, key, holder in outputs:
            if holder is not None:
                values = holder(_local_input(inputs, key, holder)[0]).float()
                rows[name] = (inputs.place_of(key), values.to(inputs.device))
        return {name: rows[name] for name, _, _ in outputs}
