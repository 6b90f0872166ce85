"""The local module for each kind of remote one. It is torch's own wherever that will do."""

import copy
from typing import Any

import torch
from torch import nn

from ..follow.parameter import RemoteParameter
from ..modules.collections import EmbeddingBagCollection, EmbeddingCollection
from ..modules.embeddings import Embedding, EmbeddingBag
from ..modules.position import PositionWeighted
from ..offloading.finding import BAGS, PROCESSED, SEQUENCES, base_of, kind_of, tables_in
from ..offloading.processed import ProcessedBags, position_weights_of
from ..offloading.torchrec_collections import OffloadedBags, OffloadedSequences
from ..portable.collections import (
    LocalBags,
    LocalPositions,
    LocalProcessed,
    LocalSequences,
    LocalTables,
    outputs_of,
)
from ..portable.embeddings import LocalEmbedding, LocalEmbeddingBag
from ..portable.rows import LocalRows
from ..tables.bound import BoundTable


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
            table = old._tables[0]
            settings = _settings(old, isinstance(old, EmbeddingBag))
            if settings.get("mode") == "mean" and not old._replaces:  # Torch has no weighted mean.
                return self._portable(table, old._output_dtype, old._moved_to, settings)
            return self._single(
                table, old._output_dtype, old._moved_to, old._trains(table), settings
            )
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
        if isinstance(old, ProcessedBags) or (is_followed and kind_of(old) == PROCESSED):
            bags, processors = old._embedding_bag_collection, old._feature_processors
            if not isinstance(local := self._copy(bags), LocalBags):
                return None
            if (weights := position_weights_of(processors)) is not None:
                return self._positions(bags, weights)
            return LocalProcessed(local, self._copy(processors))
        if is_followed and kind_of(old) in (BAGS, SEQUENCES):
            holders = {config.name: self._copy(holder) for config, holder in tables_in(old)}
            outputs = outputs_of([config for config, _ in tables_in(old)])
            if kind_of(old) == BAGS:
                return LocalBags(LocalTables(holders), outputs, old.is_weighted())
            return LocalSequences(LocalTables(holders), outputs, old.need_indices())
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
        offloaded = isinstance(old, OffloadedBags | OffloadedSequences)
        holders, configs = {}, old._original_configs if offloaded else old._configs
        for config, table in zip(old._configs, old._tables):
            settings = {"mode": config.pooling, "include_last_offset": True} if is_bags else {}
            name = old._original_names[table] if offloaded else config.name
            place = (torch.float32, old._moved_to, old._trains(table))
            holders[name] = self._single(table, *place, settings)
        for config in configs:
            if config.name not in holders:
                holders[config.name] = self._copy(getattr(old, old._HOLDERS)[config.name])
        tables = LocalTables({config.name: holders[config.name] for config in configs})
        if is_bags:
            return LocalBags(tables, outputs_of(configs), old._is_weighted)
        return LocalSequences(tables, outputs_of(configs), old._need_indices)

    def _positions(self, bags: nn.Module, weights: dict[str, Any]) -> nn.Module:
        return LocalPositions(self._copy(bags), copy.deepcopy(weights, self._memo))


def _settings(module: Any, is_bag: bool) -> dict[str, Any]:
    names = ("padding_idx", "mode", "include_last_offset") if is_bag else ("padding_idx",)
    return {name: getattr(module, name) for name in names}
