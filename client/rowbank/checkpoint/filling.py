"""Checking a checkpoint's parts, and writing their rows into a hidden table."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.arrays import DELETED, HISTORY, STORED
from rowbank_proto.limits import MAX_ADMIT_AFTER
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.connection import Connection
from ..tables.idle_rows import caught_up
from ..tables.pages import EVERY_ID, SnapshotReader, Span
from ..tables.rows import RowBlock, column_slices, delete_rows, reslice, write_rows
from ..utils.checks import ROW_TYPES
from .held import Held
from .manifest import SavedTable


def fault_in(table: SavedTable, block: RowBlock) -> str | None:
    """What is wrong, despite its checksum, with a part."""
    ids, history = block.ids.view(np.uint64), block.history
    assert history is not None
    if not (ids[1:] > ids[:-1]).all():
        return "is out of order"
    if (
        0 < table.spec.num_embeddings <= int(ids[-1])
        or history["step"].max() > table.step
        or history["count"].max() > MAX_ADMIT_AFTER
        or history["flags"].max() > (DELETED if table.incremental else STORED)
    ):
        return f"has rows that table {table.spec.name!r} cannot have"
    return None


class Filling:
    """One hidden table. If it rewinds, it gets only the rows that differ from those `held`."""

    def __init__(
        self,
        connection: Connection,
        creation: pb.Creation,
        layers: list[SavedTable],
        held: Held | None,
    ) -> None:
        self._connection, self._creation, self._layers = connection, creation, layers
        self._record, self._name = creation.table, creation.table.spec.name
        self._held = held if creation.table.rewinds else None

    def write(self, depth: int, block: RowBlock, without_state: bool, past: Any) -> None:
        """Write a part of the layer at that depth. `past` is the history of settings."""
        record, table, history = self._record, self._layers[depth], block.history
        assert history is not None
        if table.exported and not table.aged:  # Their age is unknown, so they count as new.
            history["step"] = table.step
        # Any earlier version of an expired row has expired too.
        wanted = history["step"] >= self._creation.horizon
        if self._held and depth < self._held.layers:
            wanted &= self._differing(depth, block, wanted)
        # A patch keeps its deletions, for the table that takes it.
        deleted = (history["flags"] & DELETED > 0) & (not record.patches)
        delete_rows(self._connection, record, block.ids[wanted & deleted])
        block = block.select(wanted & ~deleted)
        if without_state:
            caught_up(table.spec, past, block).state = {}
        # Statistics pass through the slices of each later layer, as they did when it was loaded.
        slices = [*(own.slices for own in self._layers[depth:]), column_slices(record)]
        for name in block.state.keys() & STATE[Rule(table.spec.optimizer.rule)].scalars:
            for old, new in itertools.pairwise(slices):
                block.state[name] = reslice(block.state[name], old, new)
        write_rows(self._connection, record, block)

    def delete_between(self, ends: list[Span]) -> None:
        """Delete the changed ids outside the first layer's parts, given their first and last."""
        afters, firsts = [-1, *(last for _, last in ends)], [first - 1 for first, _ in ends]
        for span in zip(afters, [*firsts, EVERY_ID[1]]) if self._held else ():
            for ids in self._changed(span):
                self._mark_deleted(ids)

    def _changed(self, span: Span) -> Any:
        assert self._held
        tables = {self._name: self._held.found}
        reader = SnapshotReader(self._connection, self._held.snapshot, tables, tables)
        return reader.ids(self._name, span)

    def _differing(self, depth: int, block: RowBlock, live: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which rows have changed or expired since. Deletes the ids among them that are newer."""
        assert self._held and block.history is not None
        ids, horizon = block.ids.view(np.uint64), self._held.found.horizon
        differs = block.history["step"] < horizon
        # A row that only looked expired in an earlier layer must get its later version too.
        differs |= depth > 0 and horizon > self._creation.horizon
        for changed in self._changed((int(ids[0]) - 1, int(ids[-1]))):
            places = ids.searchsorted(changed.view(np.uint64))
            is_saved = (block.ids[places] == changed) & live[places]
            differs[places[is_saved]] = True
            if not depth:
                self._mark_deleted(changed[~is_saved])
        return differs

    def _mark_deleted(self, ids: NDArray[np.int64]) -> None:
        spec, mark = self._record.spec, np.array((self._creation.step, 0, DELETED), HISTORY)
        zeros = torch.zeros(len(ids), spec.dim, dtype=ROW_TYPES[spec.row_type], device="cpu")
        marks = RowBlock(ids, zeros, {}, np.full(len(ids), mark))
        write_rows(self._connection, self._record, marks)
