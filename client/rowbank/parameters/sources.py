"""Where a lazy tensor's values come from, and where changes to them go."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rowbank_proto.errors import InvalidInput

from .arrays import Ids, id_array
from .graph import attach_rows, trains
from .table import RemoteTable, Stepper


def state_row(table: RemoteTable, shape: tuple[int, ...]) -> tuple[int, ...]:
    """TorchRec's RowWiseAdagrad keeps its number for each row in a column."""
    return shape or ((1,) if table.stepper is Stepper.TORCH_OPTIMIZER else ())


class TableRows(NamedTuple):
    """Some of a table's rows or all of them: their weights, or one kind of optimizer state."""

    table: RemoteTable
    ids: Ids | None = None
    state: str | None = None
    form: tuple[Any, ...] = ()  # The device and type that state has been moved to.
    token: object = None  # Tells the state that one optimizer was given from another's.
    former: Any = None  # A list, which gets the weights when others are assigned in their place.

    def fetch(self, tracked: bool, pinned: bool) -> torch.Tensor:
        if self.former and self.former[0] is None:
            raise InvalidInput(
                f"other values have been assigned to table {self.table.name!r} since this view was"
                " taken; clone() the rows that you need before that"
            )
        with torch.inference_mode(False):  # Inference tensors do not count their changes.
            if self.former:
                rows = self.former[0][self._index()]
            else:
                rows = self.table.read(self.ids, self.state, pinned)
            rows = rows.view(len(rows), *state_row(self.table, ())) if rows.dim() == 1 else rows
            rows = rows.to(*self.form) if self.form else rows
        return attach_rows(rows, self.table, self.ids) if tracked and trains(self.table) else rows

    def store(self, values: torch.Tensor) -> None:
        if self.former:
            self.former[0][self._index()] = values.clone()
        else:
            self.table.write(self.ids, values, self.state)

    def _index(self) -> Any:
        return ... if self.ids is None else id_array(self.ids)


@dataclass(eq=False)
class Filled:
    """A constant of a table's size, which takes no memory until it is changed.

    Optimizers make their first state so, and the shards' own takes its place at the first step.
    """

    table: RemoteTable
    value: torch.Tensor  # Of no dimensions.
    shape: torch.Size
    optimizer: Any = None  # Whose state it is.
    changed: torch.Tensor | None = None

    def fetch(self, tracked: bool, pinned: bool) -> torch.Tensor:
        if self.changed is not None:
            return self.changed
        self.table.check_whole(self.shape.numel() // self.table.dim)
        with torch.inference_mode(False):
            return self.value.expand(self.shape).clone()

    def store(self, values: torch.Tensor) -> None:
        self.changed = values
