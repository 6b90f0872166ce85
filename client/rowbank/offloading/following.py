"""`rb.offload(optimizer="follow")`: the modules stay, and their weights become remote."""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import Error, InvalidInput

from ..cluster import Cluster
from ..follow import is_remote, torchrec
from ..follow.foresight import Foresight
from ..follow.parameter import make_remote
from ..follow.table import FollowedTable, Follower
from ..job.team import awaits_group
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..tables.opening import Opening, open_tables
from ..torch_private import MODULE_REGISTRIES, gradient_hooks, parameters_of
from .describing import describe, settings_by_weight
from .finding import Use, memory_of
from .initial import upload
from .refusals import plain_weight, refusing


def follow(
    model: nn.Module, cluster: Cluster, chosen: Sequence[Use], overrides: Any, if_exists: str
) -> None:
    """If it raises, the model is as it was."""
    trainer, connection = cluster._trainer, cluster._connection
    by_weight: dict[int, list[Use]] = {}
    for use in chosen:
        with refusing(use.name):
            _check_weight(use.holder)
        by_weight.setdefault(id(use.holder.weight), []).append(use)
    _check_aliases(model, [own[0] for own in by_weight.values()])
    settings, openings = settings_by_weight(chosen, overrides), []
    for key, own in by_weight.items():
        holder, mode = own[0].holder, getattr(own[0].holder, "mode", "sum")
        with refusing(own[0].name):
            if fixed := settings[key].keys() & {"optimizer", "frozen"}:
                raise InvalidInput(
                    f"its {min(fixed)!r} cannot be overridden, since it follows your optimizer and"
                    " its requires_grad"
                )
            pooling = {"pooling": "mean" if mode == "mean" else "sum"}
            table = describe(own, None, settings[key] | pooling | {"frozen": False})
        fill = functools.partial(upload, connection, holder.weight)
        openings.append(Opening(replace(table, optimizer=None), holder.padding_idx, fill))
    follower, names = Follower.of(trainer), [opening.table.name for opening in openings]
    follower.check_unused(names if if_exists == "attach" else [])
    trainer.job.follows_group = True
    if awaits_group():
        bound = _wait_for_rank_zero(trainer.catalog, names)
    else:
        bound = open_tables(trainer.catalog, openings, if_exists)
    for own, stored in zip(by_weight.values(), bound):
        sparse = any(use.holder.sparse for use in own)
        make_remote(follower.adopt(FollowedTable(follower, stored, own[0].holder.weight, sparse)))
    collections = {use.owner for use in chosen if use.config}
    for collection in collections:
        torchrec.speed_up(collection)
    holders = {use.holder for use in chosen if not use.config}
    for module in model.modules():
        if sum(inner in holders for inner in module.modules()) > 1:
            Foresight(module)


def _check_weight(holder: nn.Module) -> None:
    if is_remote(parameters_of(holder).get("weight")):
        raise InvalidInput("it is on the shards already")
    if gradient_hooks(plain_weight(holder)):
        raise InvalidInput(
            "its weight has a gradient hook; change weight.grad after backward instead"
        )


def _tensors(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor that a model holds, at any depth of modules and containers."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, nn.Module | dict | list | tuple):
        held = vars(value) if isinstance(value, nn.Module) else value
        for key, item in held.items() if isinstance(held, dict) else enumerate(held):
            hidden = key in MODULE_REGISTRIES
            yield from _tensors(item, path if hidden else f"{path}.{key}".lstrip("."), seen)


def _check_aliases(model: nn.Module, uses: Sequence[Use]) -> None:
    """Another tensor on a weight's memory would go on with the old values."""
    owners = {memory_of(use.holder.weight): use for use in uses}
    for path, tensor in _tensors(model, "", set()):
        if (use := owners.get(memory_of(tensor))) and tensor is not use.holder.weight:
            with refusing(use.name):
                raise InvalidInput(
                    f"{path!r} is another tensor on its memory; tie the parameter itself, or take"
                    " that view after rb.offload"
                )


def _wait_for_rank_zero(catalog: Catalog, names: list[str]) -> list[BoundTable]:
    """Before the ranks have a process group, only rank 0 writes. The others wait for its tables."""
    timeout = catalog.connection.options.timeout
    deadline = time.monotonic() + timeout
    while not (survey := catalog.survey(names)).published.keys() >= set(names):
        if len(survey.states) > len(survey.published):  # Rank 0 is filling hidden tables.
            deadline = time.monotonic() + timeout
        if time.monotonic() > deadline:
            raise Error(
                f"rank 0 did not create tables {names[:20]} within {timeout:g} s. Every rank must"
                " offload them, in one namespace; to train alone, unset WORLD_SIZE"
            )
        time.sleep(0.05)
    return list(map(catalog.bind, catalog.find(names)))
