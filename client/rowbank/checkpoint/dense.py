"""The state of a model or an optimizer without the tables, in a form that any job can load."""

import collections
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rowbank_proto.errors import InvalidInput

from ..optim import SparseOptimizer
from ..parameters import is_remote
from ..parameters.holders import STEPS, expect_step
from ..parameters.table import RemoteTable, Stepper
from ..utils.dtensors import gathered, is_dtensor, placed_like
from ..utils.torch_private import (
    is_flattened_by_fsdp,
    metadata_of,
    tree_leaves,
    tree_map,
    unwrapped,
)


def dense_state_dict(model: nn.Module | Optimizer) -> dict[str, Any]:
    """The `state_dict` of a model or an optimizer, less what `cluster.save` stores.

    It notes each table's step. Under FSDP2 every rank calls this, and gets whole tensors on the
    host.
    """
    steps = {
        table.name: table.handle.step if table.expected_step is None else table.expected_step
        for table in _tables(model)
        if table.can_train
    }
    if isinstance(model, SparseOptimizer):
        return model.state_dict() | {"state": {}, STEPS: steps}
    if isinstance(model, Optimizer):
        return _optimizer_state(model) | ({STEPS: steps} if steps else {})
    state = _unwrapped(model).state_dict()
    for own in metadata_of(state).values():  # Beside each module's version, so that it adds no key.
        own[STEPS] = steps
    for key, value in list(state.items()):
        if is_remote(value):
            del state[key]
        else:
            state[key] = gathered(value)
    return state


def load_dense_state_dict(
    model: nn.Module | Optimizer,
    state_dict: Mapping[str, Any],
    strict: bool = True,
    *,
    allow_other_steps: bool = False,
) -> Any:
    """Like `load_state_dict`, but it neither needs nor changes the tables.

    Unless `allow_other_steps`, the next step is refused if a table is not then at the step that it
    had when the state was taken. Under FSDP2 every rank calls this, and keeps its own part of each
    tensor.
    """
    if not isinstance(state_dict, Mapping):
        raise InvalidInput(f"state_dict must be a dict, not {type(state_dict).__name__}")
    steps, result = state_dict.get(STEPS) or metadata_of(state_dict).get("", {}).get(STEPS), None
    if isinstance(model, SparseOptimizer):
        model.load_state_dict({**state_dict, "state": {}})
    elif isinstance(model, Optimizer):
        _load_optimizer_state(model, state_dict)
    else:
        result = _load_model_state(_unwrapped(model), state_dict, strict, is_ours=steps is not None)
    for table in _tables(model):
        if isinstance(model, nn.Module):
            table.unwanted_rows = 0
        # An optimizer's step does not excuse a model from another.
        if isinstance(model, nn.Module) or allow_other_steps or table.expected_step is None:
            expect_step(table, None if allow_other_steps else (steps or {}).get(table.name))
    return result


def _tables(model: Any) -> list[RemoteTable]:
    if isinstance(model, Optimizer):
        held = [parameter for group in model.param_groups for parameter in group["params"]]
    else:
        held = list(_unwrapped(model).parameters())
    return [parameter._table for parameter in held if is_remote(parameter)]


def _load_model_state(
    model: nn.Module, state_dict: Mapping[str, Any], strict: bool, is_ours: bool
) -> Any:
    whole: Any = collections.OrderedDict(state_dict)
    vars(whole).update(getattr(state_dict, "__dict__", {}))  # torch keeps modules' versions there.
    for key, own in model.state_dict().items():
        if is_remote(own) and is_ours and key in whole:
            raise InvalidInput(
                f"{key!r} was a local weight when this state was taken, and is a table in this"
                " model; keep it local with exclude=, or copy_ its values into the table"
            )
        if is_remote(own):
            whole[key] = own  # Loading a table's own view changes nothing.
        elif key in whole:
            whole[key] = placed_like(whole[key], own)
    return model.load_state_dict(whole, strict)


def _unwrapped(model: Any) -> nn.Module:
    """The model without its wrappers, so that the keys do not depend on how a job wraps it."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"expected a model or an optimizer, not {type(model).__name__}")
    return unwrapped(model)


def _optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    saved = optimizer.state_dict()
    parameters = _parameters(optimizer, saved)
    states = {at: own for at, own in saved["state"].items() if not is_remote(parameters.get(at))}
    for index, state in states.items():
        if not is_dtensor(parameters.get(index)):
            continue
        for name, value in state.items():
            if any(_follows_parameter(name, v) and not is_dtensor(v) for v in tree_leaves(value)):
                raise InvalidInput(
                    f"{type(optimizer).__name__} keeps {name!r} of a sharded parameter in a plain"
                    " tensor, so the ranks' parts cannot be joined; save its state_dict in a file"
                    " for each rank"
                )
    return saved | {"state": tree_map(gathered, states)}


def _load_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    saved = _with_tables(optimizer, saved)
    parameters = _parameters(optimizer, saved)

    def place(parameter: Any, name: str, value: Any) -> Any:
        return placed_like(value, parameter) if _follows_parameter(name, value) else value

    states = dict(saved["state"])
    kept = {own: optimizer.state[own] for own in optimizer.state if is_remote(own)}
    for index, parameter in parameters.items():
        if is_remote(parameter):
            states.pop(index, None)
        elif index in states:
            states[index] = {
                name: tree_map(functools.partial(place, parameter, name), value)
                for name, value in states[index].items()
            }
    optimizer.load_state_dict({**saved, "state": states})
    optimizer.state.update(kept)


def _with_tables(optimizer: Optimizer, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A state without `STEPS` may have no place for the tables that have their own rules."""
    groups = saved.get("param_groups")
    if STEPS in saved or not isinstance(groups, list) or len(groups) != len(optimizer.param_groups):
        return saved
    spare, filled = itertools.count(-1, -1), []
    for group, own in zip(groups, optimizer.param_groups):
        absent = [
            is_remote(p) and p._table.stepper is not Stepper.TORCH_OPTIMIZER for p in own["params"]
        ]
        if isinstance(group, dict) and len(group.get("params", ())) == absent.count(False):
            numbers = iter(group["params"])
            group = group | {"params": [next(spare if gap else numbers) for gap in absent]}
            group.pop("param_names", None)
        filled.append(group)
    return {**saved, "param_groups": filled}


def _follows_parameter(name: str, value: Any) -> bool:
    """Counters and other single numbers are plain tensors, and the same on every rank."""
    return isinstance(value, torch.Tensor) and value.dim() > 0 and name != "step"


def _parameters(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[Any, torch.Tensor]:
    """The optimizer's parameters, by the numbers that a `state_dict` gives them."""
    kind, own = type(optimizer).__name__, [group["params"] for group in optimizer.param_groups]
    if any(is_flattened_by_fsdp(p) for group in own for p in group):
        raise InvalidInput(
            f"under FullyShardedDataParallel each rank's {kind} has only a part of the state;"
            " use that class's optim_state_dict, or shard the model with fully_shard"
        )
    try:
        numbers = [list(group["params"]) for group in saved["param_groups"]]
        fits = isinstance(saved["state"], Mapping)
    except (LookupError, TypeError):
        fits = False
    if not fits:
        raise InvalidInput(f"this is not the state_dict of an optimizer such as {kind}")
    if (theirs := list(map(len, numbers))) != (ours := list(map(len, own))):
        raise InvalidInput(
            f"the state_dict has groups of {theirs} parameters, and this {kind} of {ours};"
            " build it with the groups that it was saved with"
        )
    return {number: p for group in zip(numbers, own) for number, p in zip(*group)}
