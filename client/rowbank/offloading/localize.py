"""Copying a model, with a local module or parameter in the place of each remote one."""

import copy
import logging
from typing import Any

import torch
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..cluster.connecting import Cluster
from ..exchange.handle import TableHandle
from ..modules.base import RemoteModule
from ..modules.position import PositionWeighted
from ..optim import SparseOptimizer
from ..parameters.hooks import plain_state
from ..parameters.parameter import RemoteParameter
from ..portable.rows import LocalRows
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..tables.quantising import PACKINGS
from ..utils.checks import type_name
from ..utils.torch_private import FORWARD_HOOKS, MODULE_REGISTRIES, unwrapped
from .fetching import fetch
from .replacing import Replacer, is_replaceable

log = logging.getLogger("rowbank")

_REPLACED = {"weight", "selections", "_embedding_bag_collection", "_feature_processors"}
HARMLESS = ("__init__", "__repr__", "extra_repr", "reset_parameters", "__dict__", "__weakref__")
_CONNECTED = (Cluster, TableHandle, SparseOptimizer)  # An attribute of these kinds becomes None.


def localize(model: nn.Module, dtype: str | torch.dtype | None = None) -> Any:
    """A copy of the model whose tables are in this process, as they were at one step.

    It needs neither the shards nor rowbank. `dtype` narrows the rows to "fp16", "bf16", "int8" or
    "int4"; outputs keep their type. The model is not changed, and one rank may call this alone.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"localize takes an nn.Module, not {type(model).__name__}")
    kind = None if dtype is None else type_name(dtype, *PACKINGS)
    model = unwrapped(model)
    modules = list(model.modules())
    for module in modules:
        _check_subclass(module)
    whole = _needed_whole(modules)
    memo: dict[int, Any] = {}  # What `deepcopy` puts in the place of each object, by its `id`.
    tables = _fetch_all(modules, kind, whole)
    for module in modules:
        memo |= {id(own): None for own in vars(module).values() if isinstance(own, _CONNECTED)}
    replacer = Replacer(tables, memo)
    for parameter in whole:
        replacer.make_plain(parameter)
    swaps = {old: new for old in reversed(modules) if (new := replacer.replace(old)) is not None}
    for old, new in swaps.items():
        _carry_over(old, new, memo)
    return copy.deepcopy(model, memo)


def _followed(module: nn.Module) -> list[RemoteParameter]:
    return [own for own in module.parameters(recurse=False) if isinstance(own, RemoteParameter)]


def _needed_whole(modules: list[nn.Module]) -> list[RemoteParameter]:
    """The followed weights that some module uses in a way of its own, as a tied output does."""
    found = {
        id(own): own
        for m in modules
        if not (
            is_replaceable(m)
            or type(m).__module__.startswith("rowbank.")
            or isinstance(m, RemoteModule)
        )
        for own in _followed(m)
    }
    return list(found.values())


def _fetch_all(
    modules: list[nn.Module], kind: str | None, whole: list[RemoteParameter]
) -> dict[BoundTable, LocalRows]:
    kinds: dict[Catalog, dict[BoundTable, str | None]] = {}
    for module in modules:
        for table in (parameter._table for parameter in _followed(module)):
            kinds.setdefault(table.trainer.catalog, {})[table.readable()] = kind
    for table in (parameter._table for parameter in whole if kind):
        kinds[table.trainer.catalog][table.bound] = None
        log.warning(
            "table %r is not narrowed to %s, because the model needs its weight as a matrix",
            *(table.name, kind),
        )
    return {t: rows for catalog, own in kinds.items() for t, rows in fetch(catalog, own).items()}


def _check_subclass(module: nn.Module) -> None:
    """A replacement would lack the methods that a subclass of one of rowbank's modules adds."""
    if isinstance(module, RemoteModule | PositionWeighted):
        kinds = [kind for kind in type(module).__mro__ if kind not in nn.Module.__mro__]
        added = [vars(kind) for kind in kinds if not kind.__module__.startswith("rowbank.")]
        names = {name for own in added for name, value in own.items() if hasattr(value, "__get__")}
        if names := (names | vars(module).keys() & {"forward"}) - set(HARMLESS):
            raise InvalidInput(
                f"cannot localize {type(module).__name__}: its copy would lack its own"
                f" {min(names)}. Make it an nn.Module that holds the rowbank module"
            )


def _carry_over(old: nn.Module, new: nn.Module, memo: dict[int, Any]) -> None:
    """Copy the mode, the forward hooks, and whatever else a program has given the module."""
    new.training, state = old.training, plain_state(old)
    for name in FORWARD_HOOKS:
        setattr(new, name, copy.deepcopy(state[name], memo))
    public = {name: value for name, value in state.items() if not name.startswith("_")}
    registries = [(vars(old)[name], vars(new)[name]) for name in MODULE_REGISTRIES]
    for source, target in [(public, vars(new)), *registries]:
        for name, value in source.items():
            if name not in _REPLACED and name not in target and not hasattr(type(new), name):
                target[name] = copy.deepcopy(value, memo)
