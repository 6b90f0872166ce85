"""Stepping the shards when a torch optimizer steps, and keeping its `state` true."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rowbank_kernels.layout import STATE
from rowbank_proto.errors import InvalidInput

from ..direct.table_array import TableArray
from ..direct.views import TableView
from ..optim.marks import marked_optimizer
from ..optim.remote_state import restore_state
from ..torch_private import after_backward, marked_instances, not_compiled, optimizer_marks
from ..update_rules import BY_RULE
from .rules import Setting, reader_for
from .table import FollowedTable, Follower

_Held = list[tuple[FollowedTable, dict[str, Any]]]  # Each with its parameter group.


@dataclass
class _SharedState:
    """The views of a table's state that the optimizer which last stepped it was given."""

    generation: int
    rows: int
    arrays: dict[str, TableArray]


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def note_gradient(table: FollowedTable) -> None:
    """Called during backward. A table marked with an optimizer is stepped as that ends."""
    if optimizer_marks(table.parameter):
        table.follower.marked[table] = None
        after_backward(functools.partial(_step_marked, table.follower))


def _step_marked(follower: Follower) -> None:
    tables, follower.marked = sorted(follower.marked, key=lambda table: table.name), {}
    for table in tables:
        rule: Any = marked_optimizer(table.parameter)
        for live in marked_instances(table.parameter):  # It may have a schedule.
            if "lr" in live.param_groups[0]:
                rule = type(rule)(**rule.settings() | {"lr": live.param_groups[0]["lr"]})
        if table.ready().spec.optimizer.rule != rule.rule:
            table.handle.reset_optimizer(rule)
        table.bound.use(rule)
    try:
        if tables:
            follower.step(dict.fromkeys(tables, 1.0))
    finally:
        for table in tables:
            table.parameter.grad = None


def _is_wrapper(optimizer: Any) -> bool:
    """Whether it only passes `step` on to other optimizers, whose own steps are then followed."""
    inner = [*vars(optimizer).values(), *dict(getattr(optimizer, "optimizers", ())).values()]
    partitions = type(optimizer).__name__ == "ZeroRedundancyOptimizer"  # Only one rank would step.
    return not partitions and any(isinstance(value, Optimizer) for value in inner)


@not_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand `step` a closure, which runs the caller's own and then steps the shards."""
    held: _Held = [
        (table, group)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if isinstance(table := vars(parameter).get("_table"), FollowedTable)
        and (parameter.requires_grad or parameter.grad is not None)
    ]
    if not held or _is_wrapper(optimizer):
        return None
    reader = reader_for(optimizer, held[0][0].name)
    given = args[1] if len(args) > 1 else kwargs.get("closure")

    def closure() -> Any:
        loss = given() if given else None
        _step(optimizer, [pair for pair in held if not optimizer_marks(pair[0].parameter)], reader)
        for table, _ in held:
            table.stepping = sys._getframe(1)
        return loss

    return args[:1], kwargs | {"closure": closure}


@not_compiled
def _step(optimizer: Optimizer, held: _Held, reader: Callable[[Any], Setting]) -> None:
    # A GradScaler leaves it to a fused optimizer to unscale, and to skip an overflow.
    found_inf, scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
    if found_inf is not None and bool(found_inf):
        return
    factor = 1.0 if scale is None else 1 / float(scale)
    settings: dict[int, Setting] = {}
    steps: dict[Follower, dict[FollowedTable, float]] = {}
    for table, group in held:
        if id(group) not in settings:
            settings[id(group)] = reader(group)
        _prepare(table, settings[id(group)], optimizer)
        steps.setdefault(table.follower, {})[table] = -factor if group.get("maximize") else factor
    for follower, factors in steps.items():
        moved = [table for table in factors if table.parameter.grad is not None]
        follower.step(factors, moved)
        for table in moved:
            if "step" in (state := optimizer.state.get(table.parameter, {})):
                state["step"] = state["step"] + 1


def _prepare(table: FollowedTable, setting: Setting, optimizer: Optimizer) -> None:
    """Give the table the optimizer's rule, settings and state. Every rank decides alike."""
    bound, rule = table.ready(), setting.rule
    if setting.moves_all:
        table.log_once(
            "follows %s on the rows that a step used. torch would also decay or move the others",
            type(optimizer).__name__,
        )
    if any(STATE[rule]):
        _share_state(table, setting, optimizer.state[table.parameter])
    elif bound.spec.optimizer.rule != rule:
        table.handle.reset_optimizer(BY_RULE[rule](setting.hyper[0]))
    bound.impose(setting.hyper)


def _share_state(table: FollowedTable, setting: Setting, state: dict[str, Any]) -> None:
    """Make the shards' state that of the optimizer, which is left holding views of it."""
    bound, known, trainer = table.bound, table.state, table.follower.trainer
    names = [name for group in STATE[setting.rule] for name in group]
    given = {name: state[name] for name in names if state.get(name) is not None}
    views = {
        n: v._array
        for n, v in given.items()
        if isinstance(v, TableView) and v._array.bound is bound
    }
    same_rule = bound.spec.optimizer.rule == setting.rule
    same_rows = known is not None and known.generation == bound.record.generation
    if views and known is not None and any(known.arrays.get(n) is not a for n, a in views.items()):
        raise InvalidInput(
            f"another optimizer has stepped table {table.name!r} since this one did, and a table"
            " keeps the state of one; give it to one optimizer, or keep it local with exclude="
        )
    kept = same_rule and len(views) == len(names)
    if kept and same_rows and known.rows == bound.spec.num_embeddings:
        return
    steps = int(state.get("step", 1)) if given else 0
    stored = BY_RULE[setting.rule](setting.hyper[0])
    if steps and not kept:  # It was loaded from a checkpoint, or a setting needs another rule.
        arrays = {
            n: v.detach().to("cpu", torch.float32).reshape(len(v), -1) for n, v in given.items()
        }
        for name, values in arrays.items():
            if len(values) > table.shape[0]:
                raise InvalidInput(
                    f"the optimizer's {name!r} for table {table.name!r} has {len(values)} rows,"
                    f" more than the table's {table.shape[0]}"
                )
            if missing := table.shape[0] - len(values):  # The table has grown since.
                arrays[name] = torch.nn.functional.pad(values, (0, 0, 0, missing))
        trainer.job.on_rank_zero(
            lambda: restore_state(trainer.catalog, bound, stored, steps, arrays)
        )
    elif not kept and (same_rows or not same_rule):
        # A new optimizer starts from nothing, unless it resumes rows that were attached or loaded.
        table.handle.reset_optimizer(stored)
    found = table.handle._find()
    shared = {name: TableArray(trainer, bound, name) for name in names}
    table.state = _SharedState(found.table.generation, bound.spec.num_embeddings, shared)
    state.update({name: TableView(array) for name, array in table.state.arrays.items()})
    state["step"] = torch.tensor(float(found.step - found.table.optimizer_start), device="cpu")
