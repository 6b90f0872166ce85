"""One table of a TorchRec checkpoint: whether it suits the model's, and its rows."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.errors import CheckpointError, InvalidInput

from ..parameters.arrays import as_stored
from ..parameters.table import RemoteTable
from ..tables.rows import Columns, RowBlock, reslice
from ..tables.update_rules import BY_RULE
from .dcp_reading import read_pieces, read_value
from .sources import block_rows
from .torchrec_keys import SavedKeys
from .torchrec_model import TableRule, fused_names, state_names

_SLOTS_AT_ONCE = 16 << 20  # Of an id map, which is read once for each such run of slots.
_MAP_ROWS = 1 << 20
_NO_ID = np.iinfo(np.int64).max  # In a free slot, and in the one that unknown ids share.


def equal_slices(dim: int, count: int) -> list[Columns]:
    return list(itertools.pairwise(dim * index // count for index in range(count + 1)))


class TorchRecTable:
    def __init__(
        self,
        saved: SavedKeys,
        key: str,
        table: RemoteTable,
        rule: TableRule | None,
        weights_only: bool,
    ) -> None:
        """Raises unless the table can take it. `rule` is what will train the table."""
        self._saved, self.table, self._weight = saved, table, saved.value(key)
        self._start = f"{saved.folder} has table {table.name!r}"
        self._id_map = saved.id_map(key)
        self.rows = self._check_shape()
        self.rule, self._initial_sum = rule or TableRule(Rule(table.stored().spec.optimizer.rule))
        self.step, self._state = 0, dict[str, str]()
        if not weights_only and table.is_trainable():
            self._find_state(key, rule is not None)

    def _check_shape(self) -> int:
        entry, table = self._saved.entries[self._weight], self.table
        limit = table.stored().spec.num_embeddings
        if self._id_map and limit:
            raise InvalidInput(
                f"{self._start} under managed collision, so it needs open ids; offload it with"
                f" overrides={{{table.name!r}: {{'num_embeddings': None}}}}"
            )
        is_rows = entry.shape[1:] == (table.dim,) and entry.dtype and entry.dtype.is_floating_point
        if not is_rows or (limit and entry.shape[0] not in (limit, table._rows)):
            raise InvalidInput(
                f"{self._start} as {' x '.join(map(str, entry.shape))} in {entry.dtype}, and the"
                f" model as {limit or 'open ids'} x {table.dim}; give it the saved shape"
            )
        return entry.shape[0]

    def _find_state(self, key: str, has_rule: bool) -> None:
        found, entries = self._saved.state(key), self._saved.entries
        arrays = {name: entries[own].shape for name, own in found.items() if entries[own].shape}
        described = ", ".join(f"{name} {list(shape)}" for name, shape in arrays.items())
        start = f"{self._start} with " + (f"the state {described}" if arrays else "no state")
        if not has_rule:
            if arrays:
                raise InvalidInput(
                    f"{start}, and the table has no rule; pass the optimizer that trains it, or"
                    " weights_only=True"
                )
            return
        fused, names = fused_names(key, self.rule), state_names(self.rule)
        chosen = {name: fused[name] if fused.get(name) in arrays else name for name in names}
        fits = all(self._fits(name, arrays.get(own, ())) for name, own in chosen.items())
        if not fits or arrays.keys() - {*names, *fused.values()}:
            raise InvalidInput(
                f"{start}, which is not that of its rule here, {BY_RULE[self.rule].__name__}. Give"
                " it the optimizer that trained it (a data-parallel table had the dense one,"
                " whatever its mark), or pass weights_only=True to start from zero state"
            )
        self._state = {name: found[own] for name, own in chosen.items()}
        if "step" in found:
            self.step = int(read_value(found["step"], entries[found["step"]]))
        elif self.rule == Rule.MOMENTUM:  # torch counts none, and treats only the first apart.
            self.step = 1

    def _fits(self, name: str, shape: tuple[int, ...]) -> bool:
        if name not in STATE[self.rule].scalars:
            return shape == (self.rows, self.table.dim)
        in_slices = len(shape) == 1 and shape[0] % self.rows == 0
        return shape == (self.rows, 1) or (
            in_slices and 0 < shape[0] // self.rows <= self.table.dim
        )

    def blocks(self, slices: list[Columns]) -> Iterator[RowBlock]:
        """Its rows for a table with these column slices."""
        step = block_rows(self.table.dim * (1 + len(self._state)))
        rows = range(0, self.rows, step)
        states = {name: self._state_pieces(name, rows, slices) for name in self._state}
        for ids, weights in zip(self._ids(rows), self._pieces(self._weight, rows)):
            block = RowBlock(ids, weights, {name: next(own) for name, own in states.items()})
            yield block.select(ids != _NO_ID)

    def _pieces(self, key: str, rows: range) -> Iterator[torch.Tensor]:
        for start, piece in zip(rows, read_pieces(key, self._saved.entries[key], rows)):
            if not (finite := piece.isfinite().view(len(piece), -1).all(1).numpy()).all():
                raise CheckpointError(
                    f"row {start + finite.argmin()} of {key!r} in {self._saved.folder} has a NaN or"
                    " an infinity"
                )
            yield piece

    def _state_pieces(
        self, name: str, rows: range, slices: list[Columns]
    ) -> Iterator[NDArray[np.float32]]:
        """A statistic of a column-wise table has all the rows of one slice, then of the next."""
        key = self._state[name]
        starts = range(0, self._saved.entries[key].shape[0], self.rows)
        runs = [self._pieces(key, range(at, at + self.rows, rows.step)) for at in starts]
        chunks = self._saved.entries[self._weight].chunks
        old = sorted({(own.offsets[1], own.offsets[1] + own.sizes[1]) for own in chunks})
        if len(old) != len(runs):
            old = equal_slices(self.table.dim, len(runs))
        for pieces in zip(*runs):
            values = torch.column_stack(pieces).float().numpy()
            if name in STATE[self.rule].scalars:
                values = reslice(values, old, slices)
            yield as_stored(self._initial_sum, name, values)

    def _ids(self, rows: range) -> Iterator[NDArray[np.int64]]:
        span = max(_SLOTS_AT_ONCE // rows.step, 1) * rows.step if self._id_map else rows.step
        for start in range(0, self.rows, span):
            stop = min(start + span, self.rows)
            ids = self._raw_ids(start, stop) if self._id_map else np.arange(start, stop)
            yield from (ids[at : at + rows.step].copy() for at in range(0, len(ids), rows.step))
            del ids

    def _raw_ids(self, start: int, stop: int) -> NDArray[np.int64]:
        """The id in each of these slots. The map is in the order of ids, so all of it is read."""
        assert self._id_map
        entries, ids = self._saved.entries, np.full(stop - start, _NO_ID)
        if any(entries[key].shape != (self.rows,) for key in self._id_map):
            raise CheckpointError(f"{self._start} with an id map for another number of rows")
        rows = range(0, self.rows, _MAP_ROWS)
        for raw, slots in zip(*(read_pieces(key, entries[key], rows) for key in self._id_map)):
            inside = (slots >= start) & (slots < stop)
            ids[slots[inside].numpy() - start] = raw[inside].numpy()
        return ids
