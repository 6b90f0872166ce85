"""`rb.offload`: check everything, open the tables together, and only then change the model."""

import functools
import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from torch import nn

from rowbank_proto.errors import InvalidInput

from ..checks import check_cluster, one_of
from ..cluster import Cluster
from ..modules.base import open_modules
from ..modules.embeddings import Embedding, EmbeddingBag
from ..tables.bound import BoundTable
from ..tables.config import Table
from ..tables.opening import Opening, open_tables
from ..torch_private import FORWARD_HOOKS, children_of
from ..update_rules import Optimizer, check_optimizer
from . import refusals, stale
from .describing import describe, settings_by_weight
from .finding import BAGS, PROCESSED, Use, choose, find_uses, kind_of
from .following import follow
from .initial import upload
from .processed import ProcessedBags
from .torchrec_collections import OffloadedBags, OffloadedSequences

log = logging.getLogger("rowbank")

Model = TypeVar("Model", bound=nn.Module)
_Opened = dict[int, tuple[Table, BoundTable]]  # By the `id` of the weight.


def offload(
    model: Model,
    cluster: Cluster,
    optimizer: Optimizer | Literal["follow"] | None = None,
    fused: bool = True,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    if_exists: str = "attach",
) -> Model:
    """Move a model's embedding tables to the shards, in place, and return it.

    It finds `nn.Embedding`, `nn.EmbeddingBag` and TorchRec's collections. With `optimizer="follow"`
    they stay, and each weight becomes a remote parameter that your own optimizer steps. Otherwise
    they are swapped for rowbank's modules, and a model that is itself one is returned replaced; a
    table's optimizer is then the one in `overrides`, or the one it is marked with, or `optimizer`.

    A table is named as in its TorchRec config, or else by its module's path. `include`, `exclude`
    and the keys of `overrides` are globs over those names. A new table takes rank 0's weights, or
    on the meta device the module's distribution.
    Call this on every rank, before wrapping the model in DDP. If it raises, the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"offload takes an nn.Module, not {type(model).__name__}")
    check_cluster(cluster)
    one_of(fused, "fused", True, False)
    if isinstance(optimizer, str):
        one_of(optimizer, "optimizer, if it is not one of rowbank's,", "follow")
    elif optimizer is not None:
        check_optimizer(optimizer, "optimizer")
    refusals.check_unwrapped(model)
    uses = find_uses(model)
    chosen = choose(uses, include, exclude)
    if isinstance(optimizer, str):
        follow(model, cluster, chosen, {} if overrides is None else overrides, if_exists)
        return model
    by_weight: dict[int, list[Use]] = {}
    by_owner: dict[nn.Module, list[Use]] = {}
    for use in chosen:
        with refusals.refusing(use.name):
            refusals.check_use(use)
        by_weight.setdefault(id(use.holder.weight), []).append(use)
        by_owner.setdefault(use.owner, []).append(use)
    processed: list[Any] = [module for module in model.modules() if kind_of(module) == PROCESSED]
    processed = [module for module in processed if module._embedding_bag_collection in by_owner]
    for module in processed:
        with refusals.refusing(by_owner[module._embedding_bag_collection][0].name):
            refusals.check_module(module, {"_embedding_bag_collection", "_feature_processors"})
    refusals.check_sharing(model, uses, chosen)

    settings = settings_by_weight(chosen, {} if overrides is None else overrides)
    openings = []
    for key, own in by_weight.items():
        with refusals.refusing(own[0].name):
            table = describe(own, optimizer, settings[key])
        # On the meta device too, so that such a rank waits for a rank 0 that has real weights.
        fill = functools.partial(upload, cluster._connection, own[0].holder.weight)
        padding = own[0].holder.padding_idx
        openings.append(Opening(table, None if padding is None else int(padding), fill))
    bound = open_tables(cluster._catalog, openings, if_exists)
    _warn_of_sharing(cluster, bound)

    opened = dict(zip(by_weight, zip((opening.table for opening in openings), bound)))
    swaps = {owner: _replacement(cluster, own, opened, fused) for owner, own in by_owner.items()}
    remote = list(swaps.values())
    for module in processed:
        swaps[module] = ProcessedBags(module, swaps[module._embedding_bag_collection])
    for old, new in swaps.items():
        _carry_over(old, new)
    result = _swapped(model, swaps)
    paused: set[BoundTable] = set()
    thawable = {own for key, (_, own) in opened.items() if "frozen" not in settings[key]}
    check = stale.watch(result, chosen, in_place=result is model)
    for module in remote:
        module._paused, module._thawable, module._first_check = paused, thawable, check
    return result


def _warn_of_sharing(cluster: Cluster, tables: list[BoundTable]) -> None:
    """Warn of tables in use already. A teacher and a student easily have the same module paths."""

    def shared() -> list[str]:
        used = {table for module in open_modules(cluster._catalog) for table in module._tables}
        return [table.name for table in tables if table in used]

    if shared():
        gc.collect()  # The other model may be one that nobody uses any more.
        if names := shared():
            log.warning(
                "another module on this connection uses the tables %s, so both now share those"
                " rows, and this model's own weights were dropped. To keep models apart, give"
                " each table its own 'name' in overrides, or each model its own namespace",
                names,
            )


def _replacement(cluster: Cluster, uses: list[Use], opened: _Opened, fused: bool) -> Any:
    owner, remote = uses[0].owner, {}
    if not uses[0].config:
        return _single(cluster, owner, *opened[id(owner.weight)], fused)
    for use in uses:
        table, bound = opened[id(use.holder.weight)]
        own = {"feature_names": use.config.feature_names}
        own["pooling"] = getattr(use.holder, "mode", "sum")
        remote[use.config.name] = (replace(table, **own), bound)
    kind = OffloadedBags if kind_of(owner) == BAGS else OffloadedSequences
    return kind(cluster, owner, remote, fused)


def _single(cluster: Cluster, old: Any, table: Table, bound: BoundTable, fused: bool) -> Any:
    settings: dict[str, Any] = {"padding_idx": old.padding_idx, "fused": fused, "_bound": bound}
    settings |= vars(table)
    if isinstance(old, nn.EmbeddingBag):
        settings |= {"pooling": old.mode, "include_last_offset": old.include_last_offset}
    kind = EmbeddingBag if isinstance(old, nn.EmbeddingBag) else Embedding
    new = kind(cluster, **settings)
    new._replaces = nn.EmbeddingBag if kind is EmbeddingBag else nn.Embedding
    # The model expects the type that it had, whatever the rows are stored in.
    return new.to(old.weight.dtype)


def _carry_over(old: nn.Module, new: nn.Module) -> None:
    """Copy the mode, the forward hooks, and the plain attributes that other code may read."""
    new.training = old.training
    for name in FORWARD_HOOKS:
        setattr(new, name, getattr(old, name))  # The same dicts, so that handles still work.
    for name, value in vars(old).items():
        if name not in vars(new) and not hasattr(type(new), name):
            vars(new)[name] = value


def _swapped(module: Any, swaps: dict[nn.Module, Any]) -> Any:
    if module in swaps:
        return swaps[module]
    for name, child in children_of(module).items():
        if child is not None:
            children_of(module)[name] = _swapped(child, swaps)
    return module
