"""The local module for each kind of remote one. It is torch's own wherever that will do."""

import copy
from typing import Any

import torch
from torch import nn

from ..modules.collections import EmbeddingBagCollection, EmbeddingCollection
from ..modules.embeddings import Embedding, EmbeddingBag
from ..modules.position import PositionWeighted
from ..parameters.parameter import RemoteParameter
from ..portable.collections import (
    LocalBags,
    LocalPositions,
    LocalSequences,
    LocalTables,
    outputs_of,
)
from ..portable.embeddings import LocalEmbedding, LocalEmbeddingBag
from ..portable.rows import LocalRows
from ..tables.bound import BoundTable
from .finding import BAGS, PROCESSED, SEQUENCES, base_of, holders_in, kind_of


def is_replaceable(module: Any) -> bool:
    """Whether the module does nothing with its weight but look rows up, and sum or average them."""
    return (
        type(module) in (nn.Embedding, nn.EmbeddingBag)
        and "forward" not in vars(module)
        and module.max_norm is None
        and getattr(module, "mode", "sum") != "max"
    )


class Replacer:
    """Takes a module's children before the module. What it makes goes into `deepcopy`'s memo."""

    def __init__(self, tables: dict[BoundTable, LocalRows], memo: dict[int, Any]) -> None:
        self._tables, self._memo = tables, memo
        self._weights: dict[BoundTable, nn.Parameter] = {}  # So that tied tables stay tied.

    def make_plain(self, parameter: RemoteParameter) -> None:
        table = parameter._table
        rows = self._tables[table.bound]
        if rows.ids is not None:
            table.check_whole()
        values = rows.rows if rows.ids is None else rows(torch.arange(len(parameter), device="cpu"))
        weight = nn.Parameter(values.to(parameter.device, parameter.dtype), parameter.requires_grad)
        self._memo[id(parameter)] = self._weights[table.bound] = weight

    def replace(self, old: nn.Module) -> Any:
        """The module's replacement, or None if it needs none."""
        if id(old) not in self._memo and (new := self._replacement(old)) is not None:
            self._memo[id(old)] = new
        return self._memo.get(id(old))

    def _copy(self, module: nn.Module) -> Any:
        for inner in reversed(list(module.modules())):
            self.replace(inner)
        return copy.deepcopy(module, self._memo)

    def _replacement(self, old: Any) -> nn.Module | None:
        if isinstance(old, Embedding | EmbeddingBag):
            weight, settings = old.weight, _settings(old, isinstance(old, EmbeddingBag))
            table, form = weight._table, (weight.dtype, weight.device)
            if settings.get("mode") == "mean":  # Torch has no weighted mean.
                return self._portable(table.bound, *form, settings)
            return self._single(table.bound, *form, table.is_trainable(), settings)
        if isinstance(old, EmbeddingBagCollection | EmbeddingCollection):
            return self._collection(old)
        if isinstance(old, PositionWeighted):
            return self._positions(old.bags, {k: old.position_weights[k] for k in old.max_lengths})
        if is_replaceable(old) and isinstance(weight := old.weight, RemoteParameter):
            place = (weight._table.bound, weight.dtype, weight.device, weight.requires_grad)
            new = self._single(*place, _settings(old, isinstance(old, nn.EmbeddingBag)))
            if isinstance(new, LocalEmbedding):
                return new
            self._memo[id(weight)] = new.weight  # The module is copied with all its settings.
            return None
        is_followed = type(old) is base_of(old) and any(
            isinstance(own, RemoteParameter) for own in old.parameters()
        )
        if is_followed and kind_of(old) in (BAGS, SEQUENCES):
            holders = {config.name: self._copy(holder) for config, holder in holders_in(old)}
            if all(type(holder) in (nn.Embedding, nn.EmbeddingBag) for holder in holders.values()):
                return None
            outputs = outputs_of([config for config, _ in holders_in(old)])
            if kind_of(old) == BAGS:
                return LocalBags(LocalTables(holders), outputs, old.is_weighted())
            return LocalSequences(LocalTables(holders), outputs, old.need_indices(), expands=False)
        if is_followed and kind_of(old) == PROCESSED:
            bags, weights = (
                old._embedding_bag_collection,
                _position_weights(old._feature_processors),
            )
            if weights and isinstance(self._copy(bags), LocalBags):
                return self._positions(bags, weights)
        return None

    def _single(
        self, table: BoundTable, dtype: torch.dtype, device: Any, trains: bool, settings: Any
    ) -> Any:
        rows, is_bag = self._tables[table].to(device or "cpu"), "mode" in settings
        if table not in self._weights and rows.ids is None and rows.rows.dtype == dtype:
            self._weights[table] = nn.Parameter(rows.rows, trains)
        if (weight := self._weights.get(table)) is not None and weight.dtype == dtype:
            kind: Any = nn.EmbeddingBag if is_bag else nn.Embedding
            plain = kind(*weight.shape, **settings, device="meta")
            plain.weight = weight
            return plain
        return self._portable(table, dtype, device, settings)

    def _portable(self, table: BoundTable, dtype: torch.dtype, device: Any, settings: Any) -> Any:
        kind = LocalEmbeddingBag if "mode" in settings else LocalEmbedding
        new = kind(self._tables[table].to(device or "cpu"), dtype, None)
        vars(new).update(settings)
        return new

    def _collection(self, old: Any) -> nn.Module:
        is_bags = isinstance(old, EmbeddingBagCollection)
        holders, configs = {}, old._configs
        for config in configs:
            settings = {"mode": config.pooling, "include_last_offset": True} if is_bags else {}
            weight = getattr(old, old._ENTRIES)[config.name].weight
            place = (torch.float32, weight.device, weight._table.is_trainable())
            holders[config.name] = self._single(weight._table.bound, *place, settings)
        tables = LocalTables(holders)
        if is_bags:
            return LocalBags(tables, outputs_of(configs), old._is_weighted)
        return LocalSequences(tables, outputs_of(configs), old._need_indices, expands=True)

    def _positions(self, bags: nn.Module, weights: dict[str, Any]) -> nn.Module:
        return LocalPositions(self._copy(bags), copy.deepcopy(weights, self._memo))


def _position_weights(processors: Any) -> dict[str, Any] | None:
    """TorchRec's position weights by feature, if its feature processors do nothing else."""
    if type(processors).__name__ == "PositionWeightedModuleCollection":
        return dict(processors.position_weights)
    modules = processors if isinstance(processors, nn.ModuleDict) else {"": processors}
    if all(type(module).__name__ == "PositionWeightedModule" for module in modules.values()):
        return {key: module.position_weight for key, module in modules.items()}
    return None


def _settings(module: Any, is_bag: bool) -> dict[str, Any]:
    names = ("padding_idx", "mode", "include_last_offset") if is_bag else ("padding_idx",)
    return {name: getattr(module, name) for name in names}
