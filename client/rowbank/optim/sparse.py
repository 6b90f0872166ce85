"""The torch optimizer for tables that have a rule of rowbank's."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from rowbank_kernels.layout import STATE
from rowbank_proto.errors import InvalidInput
from rowbank_proto.limits import MAX_STEP

from ..modules.base import tables_in
from ..parameters.arrays import restore_state
from ..parameters.sources import TableRows
from ..parameters.table import RemoteTable, Stepper
from ..parameters.tensors import source_of, state_views
from ..tables.bound import BoundTable
from ..tables.rows import check_finite, column_slices, reslice
from ..utils.checks import integer, number


class SparseOptimizer(torch.optim.Optimizer):
    """Has a parameter group for each such table, with its "name" and its rule's settings.

    A change to a group holds from the next update, fused or stepped. `step` applies the pending
    gradients of `fused=False` tables and drops them; in a synchronous job every rank calls it.
    """

    def __init__(self, model: nn.Module | list[nn.Module]) -> None:
        found = [
            t for t in tables_in(model) if t.stepper is not Stepper.TORCH_OPTIMIZER and t.can_train
        ]
        if not found:
            raise InvalidInput(
                "the model has no rowbank table to train; a table that follows your optimizer"
                " needs no SparseOptimizer"
            )
        self._stepped = [table for table in found if table.stepper is Stepper.SPARSE_OPTIMIZER]
        self.tables: dict[BoundTable, RemoteTable] = {table.stored(): table for table in found}
        for bound in self.tables:
            parameters = [table.parameter for table in found if table.bound is bound]
            bound.group.update(params=parameters, name=bound.name)
            bound.group.pop("initial_lr", None)  # Or a new scheduler would start from an old one's.
        settings = found[0].bound.optimizer().settings().items()
        defaults = {n: v for n, v in settings if all(n in bound.group for bound in self.tables)}
        super().__init__([bound.group for bound in self.tables], defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not any(param_group is bound.group for bound in self.tables):
            raise InvalidInput(
                "a SparseOptimizer trains only rowbank tables; give other parameters to an"
                " optimizer of torch's"
            )
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            for table in self._stepped:
                table.check_step()
            if not any(table.has_overflowed for table in self._stepped):
                for trainer in dict.fromkeys(table.trainer for table in self._stepped):
                    trainer.step([table for table in self._stepped if table.trainer is trainer])
        finally:
            self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._stepped:
            table.zero_gradient()

    def state_dict(self) -> dict[str, Any]:
        """Each table's "step" and lazy views of its state, under the names that torch uses."""
        saved = super().state_dict()
        for group, table in zip(saved["param_groups"], self.tables.values()):
            group["optimizer"], found = type(table.bound.optimizer()).__name__, table.handle._find()
            if views := state_views(table):
                step = torch.tensor(found.step - found.table.optimizer_start, device="cpu")
                saved["state"][group["params"][0]] = {"step": step, **views}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A table without an entry in "state" keeps its own. In a job, call it on every rank."""
        try:
            groups = {group["name"]: dict(group) for group in state_dict["param_groups"]}
            states = {n: state_dict["state"].get(g.pop("params")[0]) for n, g in groups.items()}
        except (LookupError, TypeError, AttributeError):
            raise InvalidInput("this is not the state_dict of a SparseOptimizer") from None
        if groups.keys() != (names := {bound.name for bound in self.tables}):
            raise InvalidInput(f"the state_dict is of tables {sorted(groups)}, not {sorted(names)}")
        restores = []
        for bound, table in self.tables.items():
            _check_group(bound, groups[bound.name])
            if states[bound.name] and (state := _new_state(table, states[bound.name])):
                restores.append((table, state))
        for table, state in restores:
            catalog, bound, table.has_unwanted_state = table.trainer.catalog, table.bound, False
            restore = functools.partial(restore_state, catalog, bound, bound.optimizer(), *state)
            catalog.job.on_rank_zero(functools.partial(catalog.following, restore))
            catalog.refresh()
        for bound in self.tables:
            # In place: the group is the very dict from which the table reads its settings.
            bound.group.update({k: v for k, v in groups[bound.name].items() if k != "optimizer"})


def _check_group(table: BoundTable, group: dict[str, Any]) -> None:
    own = table.optimizer()
    if (saved := group.get("optimizer")) != type(own).__name__:
        raise InvalidInput(
            f"table {table.name!r} is trained with {type(own).__name__}, and the state_dict is"
            f" for {saved}"
        )
    type(own)(**{name: group.get(name, value) for name, value in own.settings().items()})


def _new_state(table: RemoteTable, state: Mapping[str, Any]) -> tuple[int, dict[str, Any]] | None:
    """The step and the arrays to restore, or None if the table has them already."""
    views, of = state_views(table), f"of table {table.name!r}"
    if state.keys() != {"step", *views}:
        raise InvalidInput(f"the state {of} must have {['step', *views]}, not {list(state)}")
    step = integer(int(number(state["step"], f"the step {of}")), f"the step {of}", 0, MAX_STEP)
    sources, found = [source_of(state[name]) for name in views], table.handle._find()
    if all(isinstance(s, TableRows) and s.table.bound is table.bound for s in sources):
        is_same = step == found.step - found.table.optimizer_start
        return None if is_same else (step, dict.fromkeys(views))
    return step, {
        name: _fitted(table, name, view.shape, state[name]) for name, view in views.items()
    }


def _fitted(table: RemoteTable, name: str, shape: torch.Size, given: Any) -> torch.Tensor:
    """A per-row statistic may come from any number of column slices."""
    slices = column_slices(table.bound.record)
    is_statistic = name in STATE[table.bound.optimizer().rule].scalars
    if not isinstance(given, torch.Tensor) or not (
        given.shape == shape or (is_statistic and given.dim() in (1, 2) and len(given) == shape[0])
    ):
        found = tuple(given.shape) if isinstance(given, torch.Tensor) else type(given).__name__
        raise InvalidInput(
            f"the state {name!r} of table {table.name!r} must be a tensor of shape {tuple(shape)},"
            f" not {found}"
        )
    values = given.detach().to("cpu", torch.float32).clone().reshape(shape[0], -1)
    check_finite(table.name, np.arange(shape[0]), values)
    if not is_statistic or (count := values.shape[1]) == len(slices):
        return values
    old = list(itertools.pairwise(table.dim * index // count for index in range(count + 1)))
    return torch.from_numpy(reslice(values.numpy(), old, slices))
