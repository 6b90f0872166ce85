"""Keeping a module's `weight` and its table together, whatever replaces the weight."""

import copy
import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rowbank_proto.errors import InvalidInput

from ..utils.torch_private import ASSIGNS, STATE_LOADER, is_fx_or_fake, parameters_of
from ..utils.tracing import refuse_export
from .hooks import add_attributes, add_forward_hooks
from .parameter import RemoteParameter, make_remote
from .table import RemoteTable
from .tensors import RemoteTensor

_TABLE = "_rowbank_table"
STEPS = "rowbank_steps"  # By table: its step when a dense state was taken.


def table_of(holder: nn.Module) -> RemoteTable | None:
    """The table that is the module's weight, if one is."""
    weight = parameters_of(holder).get("weight")
    return weight._table if isinstance(weight, RemoteParameter) else None


def watch_holder(holder: nn.Module, table: RemoteTable) -> None:
    _install()
    refuse = functools.partial(refuse_export, table.name, "torch.jit.script")
    load = functools.partial(_load, holder)
    add_attributes(holder, __prepare_scriptable__=refuse, **{_TABLE: table, STATE_LOADER: load})
    add_forward_hooks(holder, check_holder)


def _load(holder: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
    """`load_state_dict` notes the step of a dense state, and copies a weight that is lazy."""
    table, given = vars(holder)[_TABLE], state.get(f"{prefix}weight")
    if given is None and table.name in metadata.get(STEPS, ()):
        expect_step(table, metadata[STEPS][table.name])
    if isinstance(given, RemoteTensor):
        metadata = metadata | {ASSIGNS: False}
    getattr(type(holder), STATE_LOADER)(holder, state, prefix, metadata, *rest)


def expect_step(table: RemoteTable, step: int | None) -> None:
    table.expected_step = step if table.trainer.job.is_synchronous else None


def check_holder(holder: nn.Module, *_: Any) -> None:
    table = vars(holder)[_TABLE]
    if is_fx_or_fake():  # torch.export has put a stand-in there for the moment.
        return
    # Pruning and parametrizations keep the parameter, under another name.
    remote = (own for own in holder.parameters() if isinstance(own, RemoteParameter))
    if table_of(holder) is not table and not any(own._table is table for own in remote):
        raise InvalidInput(
            f"something has replaced the weight of table {table.name!r}, so the shards no longer"
            " have its values. Assign a Parameter to the module's weight, or copy_ into it. Use"
            " DistributedDataParallel in place of DataParallel, and rb.localize(model) for"
            " functional calls"
        )


@functools.cache
def _install() -> None:
    register_module_parameter_registration_hook(_on_assignment)


def _on_assignment(holder: nn.Module, name: str, new: Any) -> None:
    """A new weight's values go to the table, and it takes the old one's place there."""
    table = vars(holder).get(_TABLE)
    if table is None or name != "weight":
        return
    if isinstance(new, RemoteParameter):
        vars(holder)[_TABLE] = new._table
        return
    if type(new) is not nn.Parameter:
        raise InvalidInput(
            f"table {table.name!r} needs a plain Parameter, not {type(new).__name__}"
        )
    old = table.parameter
    old.data, old.grad = new.detach(), None
    old._table = copy.copy(table)
    old._table.refusal = "another has been assigned in its place, which an optimizer needs too"
    old._recipe = old._recipe._replace(source=old._recipe.source._replace(table=old._table))
    make_remote(new, table)
