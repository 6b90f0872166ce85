"""The `state_dict` of SparseOptimizer, whose state is on the shards."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rowbank_kernels.layout import STATE
from rowbank_proto.arrays import STORED
from rowbank_proto.errors import InvalidInput
from rowbank_proto.limits import MAX_STEP

from ..checks import integer, number
from ..direct.handle import TableHandle
from ..direct.table_array import TableArray
from ..direct.views import TableView
from ..exchange.trainer import Trainer
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..tables.rebuild import rebuilding
from ..tables.rows import check_finite, column_slices, reslice, state_widths
from ..update_rules import Optimizer


class OptimizerWithRemoteState(torch.optim.Optimizer):
    """An optimizer whose state is on the shards. Parameter number i stands for table i."""

    tables: list[BoundTable]
    _remote: list[Any]  # Those that train the tables.

    def state_dict(self) -> dict[str, Any]:
        """Each table's "step" and lazy views of its state, under the names that torch uses."""
        saved = super().state_dict()
        for index, table in enumerate(self.tables):
            saved["param_groups"][index]["optimizer"] = type(table.optimizer()).__name__
            found = TableHandle(self._trainer_of(table), table)._find()
            if arrays := self._arrays(table):
                step = torch.tensor(found.step - found.table.optimizer_start, device="cpu")
                saved["state"][index] = {"step": step}
                saved["state"][index] |= {name: TableView(a) for name, a in arrays.items()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A table without an entry in "state" keeps its own. In a job, call it on every rank."""
        try:
            groups = {group["name"]: dict(group) for group in state_dict["param_groups"]}
            states = {n: state_dict["state"].get(g.pop("params")[0]) for n, g in groups.items()}
        except (LookupError, TypeError, AttributeError):
            raise InvalidInput("this is not the state_dict of a SparseOptimizer") from None
        if groups.keys() != (names := {table.name for table in self.tables}):
            raise InvalidInput(f"the state_dict is of tables {sorted(groups)}, not {sorted(names)}")
        restores = []
        for table in self.tables:
            _check_group(table, groups[table.name])
            if states[table.name] and (state := self._new_state(table, states[table.name])):
                restores.append((self._trainer_of(table).catalog, table, state))
        for catalog, table, state in restores:
            restore = functools.partial(restore_state, catalog, table, table.optimizer(), *state)
            catalog.job.on_rank_zero(functools.partial(catalog.following, restore))
            catalog.refresh()
        for table in self.tables:
            # In place: the group is the very dict from which the table reads its settings.
            table.group.update({k: v for k, v in groups[table.name].items() if k != "optimizer"})

    def _trainer_of(self, table: BoundTable) -> Trainer:
        return next(module._trainer for module in self._remote if table in module._tables)

    def _arrays(self, table: BoundTable) -> dict[str, TableArray]:
        names = state_widths(table.spec, column_slices(table.record))
        return {name: TableArray(self._trainer_of(table), table, name) for name in names}

    def _new_state(
        self, table: BoundTable, state: Mapping[str, Any]
    ) -> tuple[int, dict[str, torch.Tensor]] | None:
        """The step, and arrays as a RowBlock has them. None for views of this very table."""
        arrays, of = self._arrays(table), f"of table {table.name!r}"
        if state.keys() != {"step", *arrays}:
            raise InvalidInput(f"the state {of} must have {['step', *arrays]}, not {list(state)}")
        given = [(array, state[name]) for name, array in arrays.items()]
        if all(isinstance(v, TableView) and array.is_same(v._array) for array, v in given):
            return None
        step = integer(int(number(state["step"], f"the step {of}")), f"the step {of}", 0, MAX_STEP)
        return step, {name: _fitted(array, state[name]) for name, array in arrays.items()}


def _check_group(table: BoundTable, group: dict[str, Any]) -> None:
    own = table.optimizer()
    if (saved := group.get("optimizer")) != type(own).__name__:
        raise InvalidInput(
            f"table {table.name!r} is trained with {type(own).__name__}, and the state_dict is"
            f" for {saved}"
        )
    type(own)(**{name: group.get(name, value) for name, value in own.settings().items()})


def _fitted(array: TableArray, given: Any) -> torch.Tensor:
    """A per-row statistic may come from any number of column slices."""
    shape, dim = array.shape, array.bound.spec.dim
    if not isinstance(given, torch.Tensor) or not (
        given.shape == shape
        or (array.is_statistic and given.dim() in (1, 2) and len(given) == array.rows)
    ):
        found = tuple(given.shape) if isinstance(given, torch.Tensor) else type(given).__name__
        raise InvalidInput(f"{array.name} must be a tensor of shape {shape}, not {found}")
    values = given.detach().to("cpu", torch.float32).reshape(array.rows, -1)
    check_finite(array.bound.name, np.arange(array.rows), values)
    if (count := values.shape[1]) == array.width:
        return values
    old = list(itertools.pairwise(dim * index // count for index in range(count + 1)))
    return torch.from_numpy(reslice(values.numpy(), old, column_slices(array.bound.record)))


def restore_state(
    catalog: Catalog,
    table: BoundTable,
    optimizer: Optimizer,
    step: int,
    state: dict[str, torch.Tensor],
) -> None:
    """Replace a table by one with this optimizer, whose state has a row for every id."""
    given = {name: values.numpy() for name, values in state.items()}
    for name in given.keys() & STATE[optimizer.rule].scalars:  # Each column slice keeps its own.
        given[name] = np.broadcast_to(
            given[name], (len(given[name]), len(column_slices(table.record)))
        )
    with rebuilding(catalog, table.name, optimizer, step) as (snapshot, write):
        for block in snapshot.dense_blocks(table.name):
            history = block.history
            assert history is not None
            block.state = {name: values[block.ids] for name, values in given.items()}
            trained = np.logical_or.reduce([values.any(1) for values in block.state.values()])
            new = trained & (history["flags"] & STORED == 0)
            history["flags"][new], history["step"][new] = STORED, snapshot.tables[table.name].step
            write(block.select((history["flags"] > 0) | (history["count"] > 0)))
