"""Reading and writing a table's weights, or one kind of its optimizer state, by id."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.arrays import STORED
from rowbank_proto.errors import InvalidInput

from ..exchange.handle import TableHandle
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..tables.rows import RowBlock, check_finite, column_slices, state_widths, write_rows
from ..tables.rule_changes import rebuilding, set_step_count
from ..tables.snapshot import Snapshot
from ..tables.update_rules import Optimizer
from ..utils.checks import ROW_TYPES

Ids = range | NDArray[np.int64]  # Distinct and ascending.
_CHUNK_VALUES = 4 << 20
_NEARLY_ZERO = np.float32(1e-37)


def id_array(ids: Ids) -> NDArray[np.int64]:
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids


def state_shapes(bound: BoundTable) -> dict[str, tuple[int, ...]]:
    """The shape of one row's state, by name. A statistic is a number for each column slice."""
    statistics = STATE[Rule(bound.spec.optimizer.rule)].scalars
    widths = state_widths(bound.spec, column_slices(bound.record)).items()
    return {name: () if name in statistics and width == 1 else (width,) for name, width in widths}


def chunks(
    bound: BoundTable, ids: Ids, values: torch.Tensor, is_state: bool
) -> Iterator[tuple[NDArray[np.int64], torch.Tensor]]:
    """The ids and their values, on the host and a few at a time. The values may be lazy."""
    step = max(_CHUNK_VALUES // bound.spec.dim, 1)
    dtype = torch.float32 if is_state else ROW_TYPES[bound.spec.row_type]
    for start in range(0, len(ids), step):
        some = id_array(ids[start : start + step])
        rows = values[start : start + step].detach().to("cpu", dtype)
        rows = (rows if type(rows) is torch.Tensor else rows.clone()).reshape(len(some), -1)
        check_finite(bound.name, some, rows)
        yield some, rows.contiguous()


def as_stored(initial_sum: float, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Shards keep Adagrad's initial sum as zero, which all new rows have."""
    if name != "sum" or not initial_sum:
        return values
    return np.where(values == np.float32(initial_sum), 0, np.where(values, values, _NEARLY_ZERO))


def as_shown(initial_sum: float, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """The inverse of `as_stored`."""
    if name != "sum" or not initial_sum:
        return values
    return np.where(values == _NEARLY_ZERO, 0, np.where(values, values, np.float32(initial_sum)))


def read_state(handle: TableHandle, ids: NDArray[np.int64], name: str) -> NDArray[np.float32]:
    values = _read_block(handle, ids).state[name]
    return as_shown(handle._bound.initial_sum, name, values)


def _read_block(handle: TableHandle, ids: NDArray[np.int64]) -> RowBlock:
    handle._find()
    handle._bound.check_ids(ids)
    with Snapshot(handle._catalog, [handle.name]) as snapshot:
        return snapshot.block_of(handle.name, ids)


def write_values(handle: TableHandle, ids: Ids, values: torch.Tensor, name: str | None) -> None:
    """Write weights, or the state of that `name`, and keep the rest of each record."""
    bound, connection = handle._bound, handle._connection
    bound.check()
    for some, rows in chunks(bound, ids, values, name is not None):
        bound.check_ids(some)
        if name is None:
            write_rows(connection, bound.record, RowBlock(some, rows), weights_only=True)
            continue
        block, new = _read_block(handle, some), as_stored(bound.initial_sum, name, rows.numpy())
        changed, block.history = (block.state[name] != new).any(1), None
        block.state[name][:] = new
        write_rows(connection, bound.record, block.select(changed))


def restore_state(
    catalog: Catalog, table: BoundTable, optimizer: Optimizer, step: int, state: dict[str, Any]
) -> None:
    """Give a table this optimizer, at that step of it.

    Each kind of `state` has a row for every id, or is None to keep what the table has.
    """
    slices = len(column_slices(table.record))
    given = {name: values for name, values in state.items() if values is not None}
    if not given and table.spec.optimizer.rule == optimizer.rule:
        return set_step_count(catalog, table.name, step)
    with rebuilding(catalog, table.name, optimizer, step) as (snapshot, write):
        for block in (snapshot.dense_blocks if given else snapshot.current_blocks)(table.name):
            history = block.history
            assert history is not None
            block.state = {name: block.state[name] for name in state.keys() - given.keys()}
            for name, values in given.items():
                rows = values[int(block.ids[0]) : int(block.ids[-1]) + 1].detach()
                rows = rows.to("cpu", torch.float32).clone().numpy()
                rows = as_stored(table.initial_sum, name, rows)
                rows = rows[:, None] if rows.ndim == 1 else rows
                if len(rows) < len(block.ids):  # The table has grown since.
                    rows = np.pad(rows, ((0, len(block.ids) - len(rows)), (0, 0)))
                if name in STATE[optimizer.rule].scalars:  # Each column slice keeps its own.
                    rows = np.broadcast_to(rows, (len(rows), slices))
                block.state[name] = rows
                new = rows.any(1) & (history["flags"] & STORED == 0)
                history["flags"][new] = STORED
                history["step"][new] = snapshot.tables[table.name].step
            write(block.select((history["flags"] > 0) | (history["count"] > 0)))


def check_state_name(bound: BoundTable, name: str) -> None:
    if name not in state_shapes(bound):
        raise InvalidInput(
            f"table {bound.name!r} has another optimizer now, with no state {name!r}"
        )
