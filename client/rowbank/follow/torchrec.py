"""TorchRec's collections, whose calls are known from their batch and need not be learned."""

import sys
import types
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..checks import integer_array
from ..exchange.gradients import Contribution, is_shared, kept
from ..exchange.inputs import read_batch
from ..exchange.lookup import Request
from ..torch_private import has_call_hooks, not_compiled, parameters_of
from ..tracing import is_tracing
from .foresight import Foresight
from .graph import attach, trains
from .ledger import Delivered
from .lookups import Bagged, TableCall, bagged, output_device, placed
from .table import FollowedTable, Wanted


def _table_of(holder: Any) -> FollowedTable | None:
    weight = parameters_of(holder).get("weight")
    return None if weight is None else vars(weight).get("_table")


def _jagged() -> Any:
    return sys.modules["torchrec.sparse.jagged_tensor"]


def _wanted(bags: Any, batch: Any) -> tuple[Wanted, ...] | None:
    """The features of a bag collection, if one lookup gives just what its own forward would."""
    if type(batch) is not _jagged().KeyedJaggedTensor or is_tracing():
        return None
    weights = batch.weights_or_none()
    if bags.is_weighted() and (weights is None or weights.requires_grad):
        return None
    if batch.variable_stride_per_key() and batch.inverse_indices_or_none() is None:
        return None
    wanted = []
    for holder, keys in zip(bags.embedding_bags.values(), bags._feature_names):
        table = _table_of(holder)
        if (
            table is None
            or type(holder) is not nn.EmbeddingBag
            or has_call_hooks(holder)
            or holder.mode not in (("sum",) if bags.is_weighted() else ("sum", "mean"))
            or (holder.max_norm, holder.padding_idx, holder.scale_grad_by_freq)
            != (None, None, False)
        ):
            return None
        wanted += [Wanted(key, table, holder.mode == "mean", trains(table)) for key in keys]
    return tuple(wanted) if len({one.table.follower for one in wanted}) == 1 else None


@not_compiled
def forward(self: Any, features: Any) -> Any:
    """A bag collection's forward as one lookup. A pickle finds the class's own by this name."""
    wanted = _wanted(self, features)
    if wanted is None:
        return type(self).forward(self, features)
    follower, inputs = wanted[0].table.follower, read_batch(features)
    inputs = replace(inputs, device=output_device(wanted[0].table, features.values()))
    if not self.is_weighted():
        inputs = replace(inputs, weights=None)
    lookup, out = follower.look_up(wanted, Request(inputs))
    route, order = lookup.gradient_route, next(follower.trainer.calls)
    tables = list(dict.fromkeys(one.table for one in wanted if one.trains))

    def deliver(gradient: torch.Tensor) -> None:
        array = kept(gradient)
        array = np.array(array) if is_shared(array, gradient) else array
        every = set(range(len(route.layout.features)))
        names = {table.name for table in tables}
        follower.ledger.add(Delivered(Contribution(order, route, array), every, names))

    out = attach(out, tables, deliver) if tables else out
    out = placed(out, wanted[0].table, features.values()).float()
    return _jagged().KeyedTensor(self._embedding_names, self._lengths_per_embedding, out)


class _CollectionForesight(Foresight):
    def known_calls(self, module: Any, args: Any, kwargs: Any) -> list[Bagged]:
        batch = args[0] if args else kwargs.get("features")
        pooled = hasattr(module, "embedding_bags")
        if type(batch) is not _jagged().KeyedJaggedTensor or (pooled and module.is_weighted()):
            return []
        if pooled and "forward" in vars(module) and _wanted(module, batch):
            return []
        holders = module.embedding_bags if pooled else module.embeddings
        features, calls = batch.to_dict(), []
        for holder, keys in zip(holders.values(), module._feature_names):
            table = _table_of(holder)
            for own in (features[key] for key in keys if key in features) if table else ():
                assert table
                use = TableCall(table, holder.mode if pooled else None, holder.padding_idx, pooled)
                offsets = integer_array(own.offsets(), "offsets") if pooled else None
                calls.append(bagged(use, np.array(integer_array(own.values(), "ids")), offsets))
        return [call for call in calls if call and call.use.mode != "max"]


def speed_up(collection: Any) -> None:
    _CollectionForesight(collection)
    bags = sys.modules["torchrec.modules.embedding_modules"].EmbeddingBagCollection
    if type(collection).forward is bags.forward and "forward" not in vars(collection):
        collection.forward = types.MethodType(forward, collection)
