"""TorchRec's collections, which make one lookup for all their tables."""

import itertools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ..modules.jagged import bags_call, inputs_for, pool, rows_call, sequences
from ..parameters.batching import LookupBatcher
from ..parameters.holders import table_of
from ..parameters.hooks import add_attributes, has_user_hooks
from ..parameters.lookups import Bagged, PlannedLookup, TableUse, Wanted, bagged
from ..utils.checks import integer_array
from ..utils.torch_private import not_compiled
from .finding import BAGS, PROCESSED, base_of, holders_in, kind_of


def adopt(model: nn.Module, collections: set[Any]) -> None:
    for collection in collections:
        for config, holder in holders_in(collection):
            if holder.weight.is_meta:  # It stays local, and nothing else would give it values.
                with torch.no_grad():
                    config.init_fn(holder.to_empty(device="cpu").weight)
        if collection.device.type == "meta":
            collection._device = torch.device("cpu")
        _replace_forward(collection, _pool if kind_of(collection) == BAGS else _sequences)
        if not ("forward" in vars(collection) and _wanted(collection)):
            _CollectionBatcher(collection)
        add_attributes(collection, _calls=types.MethodType(_calls, collection))
    for module in model.modules():
        if kind_of(module) == PROCESSED and module._embedding_bag_collection in collections:
            _replace_forward(module, _process)
            add_attributes(module, _calls=types.MethodType(_processed_calls, module))
            processors: Any = module._feature_processors
            for inner in processors.modules():
                if _is_position(inner) and any(weights.is_meta for weights in inner.parameters()):
                    inner.to_empty(device="cpu").reset_parameters()


def _replace_forward(module: Any, forward: Any) -> None:
    base: Any = base_of(module)
    if type(module).forward is base.forward and "forward" not in vars(module):
        add_attributes(module, forward=types.MethodType(forward, module))


def _wanted(collection: Any) -> list[Wanted] | None:
    """Its features, if one lookup gives just what the collection's own forward would."""
    is_bags = hasattr(collection, "embedding_bags")
    holders = collection.embedding_bags if is_bags else collection.embeddings
    by_table = [collection._embedding_names] if is_bags else collection.embedding_names_by_table()
    names, wanted = itertools.chain(*by_table), []
    for holder, keys in zip(holders.values(), collection._feature_names):
        table, mode = table_of(holder), getattr(holder, "mode", "sum")
        unusual = holder.scale_grad_by_freq or {holder.max_norm, holder.padding_idx} != {None}
        is_plain = type(holder) in (nn.Embedding, nn.EmbeddingBag) and not has_user_hooks(holder)
        if table is None or unusual or mode == "max" or not is_plain:
            return None
        wanted += [Wanted(key, next(names), table, mode == "mean") for key in keys]
    return wanted if len({one.table.trainer for one in wanted}) == 1 else None


def _is_position(processor: nn.Module) -> bool:
    return type(processor).__name__.startswith("PositionWeightedModule")


def _calls(collection: Any, batch: Any) -> list[PlannedLookup]:
    """The lookups that the collection will make, for `rb.prefetch`."""
    if not (wanted := _wanted(collection)):
        return [call.call(own.values(), weights) for call, own, weights in _each(collection, batch)]
    if kind_of(collection) == BAGS:
        return [bags_call(wanted, batch, bool(collection.is_weighted()))]
    return [rows_call(wanted, inputs_for(wanted, batch))]


def _processed_calls(module: Any, batch: Any) -> list[PlannedLookup]:
    """Other feature processors may have state, so they are not run before their turn."""
    processors = module._feature_processors
    each = processors.values() if isinstance(processors, nn.ModuleDict) else [processors]
    if not all(map(_is_position, each)):
        return []
    return _calls(module._embedding_bag_collection, _processed(processors, batch))


def _each(collection: Any, batch: Any) -> Iterator[tuple[Bagged, Any, Any]]:
    """The calls that TorchRec's own forward makes of tables, with their features and weights."""
    pooled, features = kind_of(collection) == BAGS, batch.to_dict()
    for (_, holder), keys in zip(holders_in(collection), collection._feature_names):
        if (table := table_of(holder)) is None or getattr(holder, "mode", "") == "max":
            continue
        use = TableUse(table, holder.mode if pooled else None, holder.padding_idx, pooled)
        for own in (features[key] for key in keys if key in features):
            offsets = integer_array(own.offsets(), "offsets") if pooled else None
            if call := bagged(use, np.array(integer_array(own.values(), "ids")), offsets):
                yield call, own, own.weights() if pooled and collection.is_weighted() else None


@not_compiled
def _pool(self: Any, features: Any) -> Any:
    if not (wanted := _wanted(self)):
        return type(self).forward(self, features)
    return pool(features, bags_call(wanted, features, bool(self.is_weighted())))


@not_compiled
def _sequences(self: Any, features: Any) -> Any:
    if not (wanted := _wanted(self)):
        return type(self).forward(self, features)
    return sequences(wanted, features, inputs_for(wanted, features), self.need_indices())


@not_compiled
def _process(self: Any, features: Any) -> Any:
    return self._embedding_bag_collection(_processed(self._feature_processors, features))


def _processed(processors: Any, features: Any) -> Any:
    """The processors' output, with the inverse indices of a variable batch, which they drop."""
    if isinstance(processors, nn.ModuleDict):
        parts = {key: processor(features[key]) for key, processor in processors.items()}
        keys, outs = list(parts), list(parts.values())
    else:
        outs = [processors(features)]
        keys = outs[0].keys()
    tensors = {
        n: torch.cat([getattr(out, n)() for out in outs]) for n in ("values", "lengths", "weights")
    }
    strides = dict(zip(features.keys(), features.stride_per_key()))
    is_variable = features.variable_stride_per_key()
    return type(features)(
        keys,
        stride_per_key_per_rank=[[strides[key]] for key in keys] if is_variable else None,
        inverse_indices=features.inverse_indices_or_none(),
        **tensors,
    )


class _CollectionBatcher(LookupBatcher):
    """For a collection that runs its own forward, as it does if some of its tables are local."""

    def known_calls(self, module: Any, args: Any, kwargs: Any) -> list[Bagged]:
        batch = args[0] if args else kwargs.get("features")
        pooled = hasattr(module, "embedding_bags")
        if not hasattr(batch, "to_dict") or (pooled and module.is_weighted()):
            return []
        if "forward" in vars(module) and _wanted(module):
            return []
        return [call for call, _, _ in _each(module, batch)]
