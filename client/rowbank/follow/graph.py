"""The autograd nodes that lead from fetched rows back to their parameters.

Each puts the rows' gradient in the ledger, and hands autograd a zero for the real parameter. So
torch sees which tables have a gradient, and `autograd.grad` for other tensors never reaches them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..checks import float_array
from .ledger import SparseRows
from .stepping import note_gradient
from .table import FollowedTable


class _FromTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: list[torch.Tensor], tables: Any, deliver: Any, *leaves: Any) -> Any:
        ctx.tables, ctx.deliver = tables, deliver
        return out.pop()  # Passed in a list, or autograd would take it for a view of an input.

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        ctx.deliver(gradients[0].detach())
        for table in ctx.tables:
            note_gradient(table)
        return None, None, None, *(table.leaf_gradient() for table in ctx.tables)


def attach(
    out: torch.Tensor, tables: Sequence[FollowedTable], deliver: Callable[[torch.Tensor], None]
) -> torch.Tensor:
    """`out`, as a result of the tables. Backward calls `deliver` with its gradient."""
    return _FromTables.apply([out], tables, deliver, *(table.parameter for table in tables))


def trains(table: FollowedTable) -> bool:
    """Whether what is fetched now needs a gradient."""
    read_only = table.follower.trainer.job.connection.options.read_only
    return torch.is_grad_enabled() and table.parameter.requires_grad and not read_only


def attach_rows(
    rows: torch.Tensor, table: FollowedTable, ids: NDArray[np.int64] | None
) -> torch.Tensor:
    """The same for the rows of distinct, ascending ids, or of all."""
    own = torch.from_numpy(np.arange(len(rows)) if ids is None else ids)

    def deliver(gradient: torch.Tensor) -> None:
        values = torch.from_numpy(float_array(gradient.to_dense(), "a gradient").copy())
        table.follower.ledger.add_rows(table.name, SparseRows(own, values))

    return attach(rows.detach(), [table], deliver)
