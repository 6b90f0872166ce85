"""Stepping the shards when a torch optimizer steps, and keeping its `state` true."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rowbank_kernels.idle.settings import IdleRows
from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.errors import InvalidInput
from rowbank_proto.limits import MAX_STEPPED_BYTES
from rowbank_proto.sizes import format_size
from rowbank_proto.specs import can_step_every_row

from ..exchange.trainer import Trainer
from ..tables import update_rules
from ..tables.bound import BoundTable
from ..utils.torch_private import marked_instances, not_compiled, optimizer_marks
from .arrays import restore_state
from .marks import marked_optimizer
from .rules import Setting, reader_for
from .sources import Filled, TableRows
from .table import RemoteTable, Stepper
from .tensors import source_of, state_views

_Held = list[tuple[RemoteTable, dict[str, Any]]]  # Each with its parameter group.


@dataclass
class _SharedState:
    """What the optimizer that last stepped a table was told of its state."""

    generation: int
    rows: int
    token: object  # Every view that it was given has this.
    step: int
    views: dict[str, Any]

    def is_intact(self, bound: BoundTable, state: dict[str, Any]) -> bool:
        return (
            (self.generation, self.rows) == (bound.record.generation, bound.spec.num_embeddings)
            and all(state.get(name) is view for name, view in self.views.items())
            and self.step == int(state.get("step", -1))
        )


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def follow_marks(table: RemoteTable, is_step: bool = True) -> None:
    """Follow the optimizer that `apply_optimizer_in_backward` gave a parameter, if there is one."""
    if not optimizer_marks(table.parameter):
        return
    if not table.bound.has_own_rule and is_step:  # The mark came after `rb.offload`.
        rule: Any = marked_optimizer(table.parameter)
        if table.bound.spec.optimizer.rule != rule.rule:
            _start_anew(table, rule)
        table.bound.use(rule)
        table.bound.has_own_rule = True
    for live in marked_instances(table.parameter) if table.bound.has_own_rule else ():
        lr = float(getattr(live, "param_groups", [{}])[0].get("lr", 0))  # A bare mark has none.
        if table.marked_lr not in (None, lr):  # It has a schedule.
            table.bound.group["lr"] = lr
        table.marked_lr = lr
        if isinstance(getattr(live, "state", None), dict) and any(
            STATE[table.bound.optimizer().rule]
        ):
            _share_state(table, table.bound.optimizer(), live.state[table.parameter])
            if is_step:
                _count_step(table, live.state[table.parameter])


def _held(optimizer: Optimizer) -> _Held:
    """A SparseOptimizer steps its tables by itself."""
    return [
        (table, group)
        for group in (() if hasattr(optimizer, "tables") else optimizer.param_groups)
        for parameter in group["params"]
        if isinstance(table := vars(parameter).get("_table"), RemoteTable)
    ]


def _is_wrapper(optimizer: Any) -> bool:
    """Whether it only passes `step` on to other optimizers, whose own steps are then followed."""
    inner = [*vars(optimizer).values(), *dict(getattr(optimizer, "optimizers", ())).values()]
    partitions = type(optimizer).__name__ == "ZeroRedundancyOptimizer"  # Only one rank would step.
    return not partitions and any(isinstance(value, Optimizer) for value in inner)


@not_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Step the shards, after any closure, and then hide the gradients from the optimizer."""
    if not (held := _held(optimizer)) or _is_wrapper(optimizer):
        return None
    for table, _ in held:
        table.is_hidden = False
    followed = [
        (table, group)
        for table, group in held
        if table.stepper is Stepper.TORCH_OPTIMIZER
        and (table.is_trainable() or table.parameter.grad is not None)
    ]
    reader = reader_for(optimizer, followed[0][0].name) if followed else None
    given = args[1] if len(args) > 1 else kwargs.get("closure")

    def closure() -> Any:
        loss = given() if given else None
        if reader:
            _step(optimizer, followed, reader)
        for table, _ in held:
            table.is_hidden = True
        return loss

    return (args[:1], kwargs | {"closure": closure}) if given else closure()


@not_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for table, _group in _held(optimizer):
        table.is_hidden = False


@not_compiled
def _step(optimizer: Optimizer, held: _Held, reader: Callable[[Any], Setting]) -> None:
    # A GradScaler leaves it to a fused optimizer to unscale, and to skip an overflow.
    found_inf, scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
    if found_inf is not None and bool(found_inf):
        return
    factor = 1.0 if scale is None else 1 / float(scale)
    settings: dict[int, Setting] = {}
    steps: dict[Trainer, dict[Any, float]] = {}
    for table, group in held:
        if id(group) not in settings:
            settings[id(group)] = reader(group)
        table.check_step()
        _prepare(table, settings[id(group)], optimizer)
        steps.setdefault(table.trainer, {})[table] = -factor if group.get("maximize") else factor
    for trainer, factors in steps.items():
        moved = [table for table in factors if table.has_real_gradient()]
        trainer.step(list(factors), factors, moved)
        for table in moved if optimizer.state else ():
            _count_step(table, optimizer.state.get(table.parameter, {}))


def _count_step(table: RemoteTable, state: dict[str, Any]) -> None:
    if "step" in state and table.shared_state:
        table.shared_state.step += 1
        state["step"] += 1


def _prepare(table: RemoteTable, setting: Setting, optimizer: Optimizer) -> None:
    """Give the table the optimizer's rule, settings and state. Every rank decides alike."""
    bound, known = table.stored(), table.shared_state
    if bound.spec.optimizer.rule != setting.rule:
        is_ours = known and known.generation == bound.record.generation
        if (
            not is_ours
            or optimizer.state.get(table.parameter, {}).get("momentum_buffer") is not None
        ):
            setting = setting.keeping(bound.spec.optimizer.rule)
    rule = setting.rule
    if setting.idle_rows is IdleRows.STEP and not can_step_every_row(bound.spec):
        raise InvalidInput(
            f"under these settings of {type(optimizer).__name__}, such as weight_decay inside an"
            " adaptive rule or a first beta near the root of the second, each step must update"
            f" every row of table {table.name!r}. The shards do that for a bounded table of up to"
            f" {format_size(MAX_STEPPED_BYTES)} without admission or expiry. Use AdamW with its"
            " usual betas, which gives torch's numbers at any size, or SparseAdam, which leaves"
            " unused rows alone"
        )
    bound.initial_sum, plain = (
        setting.values["initial_sum"],
        _plain_rule(rule, setting.values["lr"]),
    )
    if any(STATE[rule]):
        _share_state(table, plain, optimizer.state[table.parameter])
    elif bound.spec.optimizer.rule != rule:
        _start_anew(table, plain)
    bound.impose(setting.hyper)


def _start_anew(table: RemoteTable, rule: update_rules.Optimizer) -> None:
    """Give the table a rule and no state, unless that would wipe state from another program."""
    found, known = table.handle._find(), table.shared_state
    stored, is_ours = (
        found.table.spec.optimizer.rule,
        known and known.generation == found.table.generation,
    )
    if any(STATE[Rule(stored)]) and found.step > found.table.optimizer_start and not is_ours:
        raise InvalidInput(
            f"table {table.name!r} was attached or loaded with the state of"
            f" {update_rules.BY_RULE[stored].__name__}, which a step under another optimizer would"
            f" wipe. To start from no state, call cluster.table({table.name!r}).reset_optimizer()"
        )
    table.handle.reset_optimizer(rule)


@functools.lru_cache(64)
def _plain_rule(rule: Any, lr: float) -> update_rules.Optimizer:
    return update_rules.BY_RULE[rule](lr)


def _is_initial(bound: BoundTable, name: str, values: torch.Tensor) -> bool:
    """Whether state is just as an optimizer makes it before its first step."""
    if isinstance(source := source_of(values), TableRows):
        return False
    if isinstance(source, Filled):
        values = source.value if source.changed is None else source.changed
    return bool(values.is_meta or (values == (bound.initial_sum if name == "sum" else 0)).all())


def _share_state(table: RemoteTable, rule: update_rules.Optimizer, state: dict[str, Any]) -> None:
    """Make the shards' state that of the optimizer, which is left holding views of it."""
    bound, known = table.bound, table.shared_state
    if known and bound.spec.optimizer.rule == rule.rule and known.is_intact(bound, state):
        return
    names = [name for group in STATE[rule.rule] for name in group]
    given = {name: state[name] for name in names if state.get(name) is not None}
    sources = {name: source_of(values) for name, values in given.items()}
    views = {
        n: s for n, s in sources.items() if isinstance(s, TableRows) and s.table.bound is bound
    }
    same_rule = bound.spec.optimizer.rule == rule.rule
    same_rows = known is not None and known.generation == bound.record.generation
    if known and any(s.table is table and s.token is not known.token for s in views.values()):
        raise InvalidInput(
            f"another optimizer has stepped table {table.name!r} since this one did, and a table"
            " keeps the state of one; give it to one optimizer, or keep it local with exclude="
        )
    steps = int(state.get("step", 1)) if given else 0
    is_recounted = bool(views) and known is not None and steps != known.step
    kept = same_rule and len(views) == len(names)
    # Views of rows that a checkpoint has replaced since say nothing: its own state holds.
    is_outdated = bool(views) and not same_rows and not is_recounted
    is_set = steps or not all(_is_initial(bound, *item) for item in given.items())
    if is_recounted or (is_set and not kept and not is_outdated):
        for name, values in given.items():
            if len(values) > table.shape[0]:
                raise InvalidInput(
                    f"the optimizer's {name!r} for table {table.name!r} has {len(values)} rows,"
                    f" more than the table's {table.shape[0]}"
                )
        # It was loaded from a checkpoint, or a setting needs another rule.
        arrays = {name: None if name in views else values for name, values in given.items()}
        restore = functools.partial(
            restore_state, table.trainer.catalog, bound, rule, steps, arrays
        )
        table.trainer.job.on_rank_zero(restore)
    elif not kept and (same_rows or not same_rule):
        # A new optimizer starts from nothing, unless it resumes rows that were attached or loaded.
        _start_anew(table, rule)
    found = table.handle._find()
    steps = found.step - found.table.optimizer_start
    token = known.token if known and views else object()
    shown, size = state_views(table, token), bound.spec.num_embeddings
    table.shared_state = _SharedState(found.table.generation, size, token, steps, shown)
    state.update(shown, step=torch.tensor(float(steps), device="cpu"))
