"""A table's new cells, which are filled as a hidden table until the switch."""

from collections.abc import Sequence

import numpy as np

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.routing import BUCKETS
from rowbank_proto.specs import continues, handle_of
from rowbank_proto.v1.table_pb2 import Cell, Table

from ..tables.catalog import Catalog
from ..tables.rows import RowBlock, column_slices, reslice, slice_of
from ..tables.table_copy import CopiedPart, TableCopy


def new_arrival(catalog: Catalog, source: Table, cells: Sequence[Cell]) -> Table:
    """The record of a hidden table that has those of the cells which have no handle yet."""
    record = catalog.renew(source)
    record.moves = record.bookmark.generation = source.generation
    del record.cells[:]
    for cell in cells:
        record.destination.append(cell)
        if not cell.handle:
            record.destination[-1].handle = record.generation + len(record.cells)
            record.cells.append(cell)
    record.shards[:] = sorted({cell.shard for cell in record.cells})
    return record


def is_for(record: Table, source: Table) -> bool:
    """Whether an arrival suits the table as it is now, which has the cells that it counts on."""
    held = {handle_of(source, index): cell for index, cell in enumerate(source.cells)}
    staying = (own for own in record.destination if own.handle & ~0xFFFF != record.generation)
    return continues(source, record, in_place=False) and all(
        (old := held.get(cell.handle))
        and old.bucket_start <= cell.bucket_start < cell.bucket_end <= old.bucket_end
        for cell in staying
    )


class ArrivalCopy(TableCopy):
    def __init__(self, record: Table, source: Table) -> None:
        super().__init__(record)
        self._target = Table(spec=record.spec, cells=record.destination)
        self._slices = column_slices(source), column_slices(self._target)

    def follow(self, source: Table) -> None:
        """Take on the settings that the table has now."""
        self.record.spec.CopyFrom(source.spec)
        self.record.optimizer_start = source.optimizer_start

    def parts(self, source: Table) -> list[CopiedPart]:
        if self._slices[0] != self._slices[1]:
            return [CopiedPart(source, self._target)]
        parts = []
        for columns in column_slices(self.record):
            wanted, giving = np.zeros(BUCKETS, bool), slice_of(source, columns)
            for cell in slice_of(self.record, columns).cells:
                wanted[cell.bucket_start : cell.bucket_end] = True
            cells = [own for own in giving.cells if wanted[own.bucket_start : own.bucket_end].any()]
            buckets = np.packbits(wanted, bitorder="little").tobytes()
            giving = Table(spec=giving.spec, cells=cells)
            parts.append(CopiedPart(giving, slice_of(self._target, columns), buckets))
        return parts

    def convert(self, block: RowBlock) -> RowBlock:
        for name in STATE[Rule(self.record.spec.optimizer.rule)].scalars:
            block.state[name] = reslice(block.state[name], *self._slices)
        return block
