"""A table's weights, or one kind of its optimizer state, as an array with a row for each id."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.arrays import STORED
from rowbank_proto.errors import InvalidInput
from rowbank_proto.sizes import format_size

from ..checks import ROW_TYPES
from ..exchange.trainer import Trainer
from ..tables.bound import BoundTable
from ..tables.pages import id_ranges
from ..tables.rows import RowBlock, check_finite, column_slices, state_widths, write_rows
from ..tables.snapshot import Snapshot
from ..tables.survey import Found
from .handle import TableHandle
from .notices import warn_once

_MOST_VALUES = 2**60  # A tensor's size in bytes must fit in 63 bits.
MAX_WHOLE_BYTES = 1 << 30  # A larger fetch gets a warning, or an error if it cannot fit.


def memory_bytes() -> int:
    """The machine's memory, or the container's if that is less."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return total


class TableArray:
    def __init__(self, trainer: Trainer, bound: BoundTable, state: str | None = None) -> None:
        """The array holds the weights, unless `state` names a kind of optimizer state."""
        self.bound, self.state = bound, state
        self._catalog, self._handle = trainer.catalog, TableHandle(trainer, bound)
        spec = bound.spec
        self.dtype = torch.float32 if state else ROW_TYPES[spec.row_type]
        self.width = state_widths(spec, column_slices(bound.record))[state] if state else spec.dim
        self.is_statistic = state in STATE[Rule(spec.optimizer.rule)].scalars
        self.row_shape = () if self.is_statistic and self.width == 1 else (self.width,)
        self.name = f"the {f'state {state!r}' if state else 'weights'} of table {bound.name!r}"

    @property
    def rows(self) -> int:
        return self.bound.spec.num_embeddings

    @property
    def is_dense(self) -> bool:
        return 0 < self.rows * self.width < _MOST_VALUES

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.is_dense:
            raise InvalidInput(
                f"table {self.bound.name!r} has {self.rows or 'open'} ids, so it has no dense form."
                " Use cluster.save and rb.dense_state_dict to store the model, and"
                " cluster.table(name).read or scan to get rows"
            )
        return (self.rows, *self.row_shape)

    def is_same(self, other: "TableArray") -> bool:
        return other.bound is self.bound and other.state == self.state

    def size_of(self, rows: int) -> int:
        return rows * self.width * self.dtype.itemsize

    def check_fetch(self, rows: int) -> None:
        """Call this before allocating that many rows."""
        if (size := self.size_of(rows)) <= MAX_WHOLE_BYTES:
            return
        way_out = (
            "Index the rows that you need, or use cluster.table(name).scan; to initialise the"
            " table, give it an init from rb.init"
        )
        if size > memory_bytes():
            raise InvalidInput(
                f"this needs {format_size(size)} of {self.name} at once, which is more than this"
                f" machine's memory. {way_out}"
            )
        limit = format_size(MAX_WHOLE_BYTES)
        warn_once(self.bound, f"fetching over {limit} of {self.name} at once. {way_out}")

    def read(self, ids: NDArray[np.int64]) -> torch.Tensor:
        """The rows of some distinct ids."""
        if not self.state:
            return self._handle.read(ids).to(self.dtype)
        self.bound.check_ids(ids)
        values = torch.zeros(len(ids), *self.row_shape, device="cpu")
        for block in self._stored():
            _, own, theirs = np.intersect1d(ids, block.ids, True, return_indices=True)
            values.numpy()[own] = block.state[self.state][theirs].reshape(-1, *self.row_shape)
        return values

    def read_all(self) -> torch.Tensor:
        self.check_fetch(self.shape[0])
        values = torch.zeros(self.shape, dtype=self.dtype, device="cpu")
        if self.state:
            for block in self._stored():
                values.numpy()[block.ids] = block.state[self.state].reshape(-1, *self.row_shape)
        else:
            for ids in id_ranges(self.bound.record):
                values[ids[0] : ids[-1] + 1] = self._handle.read(ids)
        return values

    def write(self, ids: NDArray[np.int64], values: torch.Tensor) -> None:
        """Write the rows of some distinct ids. Writing weights resets their optimizer state."""
        if self.state:
            whole = self.read_all()
            whole[torch.from_numpy(ids)] = values
            self.write_all(whole)
        else:
            self._handle.write(ids, values)

    def write_all(self, source: Any) -> None:
        """Copy from anything of this shape that can be sliced, keeping the rest of each record.

        Rows are overwritten in place, so that any number of ranks may write the same values.
        """
        catalog, name = self._catalog, self.bound.name
        catalog.connection.check_writable(f"write to table {name!r}")
        found = self._check()
        for ids in id_ranges(found.table):
            check_finite(name, ids, self._rows_of(source, ids))
        with catalog.job.changing(f"write to table {name!r}"):
            catalog.connection.following(lambda: self._overwrite(source))

    def _overwrite(self, source: Any) -> None:
        catalog, name, record = self._catalog, self.bound.name, self._check().table
        if not self.state:
            for ids in id_ranges(record):
                block = RowBlock(ids, self._rows_of(source, ids))
                write_rows(catalog.connection, record, block, weights_only=True)
            return
        with Snapshot(catalog, [name]) as snapshot:
            for block in snapshot.dense_blocks(name):
                assert block.history is not None
                values = block.state[self.state] = self._rows_of(source, block.ids).numpy()
                block = block.select((block.history["flags"] & STORED > 0) | values.any(1))
                block.history = None
                write_rows(catalog.connection, record, block)

    def _rows_of(self, source: Any, ids: NDArray[np.int64]) -> torch.Tensor:
        with torch.no_grad():
            values = source[int(ids[0]) : int(ids[-1]) + 1].as_subclass(torch.Tensor).detach()
        return values.to("cpu", self.dtype).reshape(len(ids), -1)

    def _stored(self) -> Iterator[RowBlock]:
        self._check()
        with Snapshot(self._catalog, [self.bound.name]) as snapshot:
            yield from snapshot.blocks(self.bound.name)

    def _check(self) -> Found:
        found = self._handle._find()
        widths = state_widths(found.table.spec, column_slices(found.table))
        if self.state and widths.get(self.state) != self.width:
            raise InvalidInput(f"{self.name} changed shape since this view was made")
        return found
