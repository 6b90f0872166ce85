"""Exporting: ids and weights alone, for serving."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rowbank_proto.arrays import DELETED, STORED
from rowbank_proto.errors import InvalidInput
from rowbank_proto.v1.table_pb2 import Table, TableSpec

from ..tables.catalog import Catalog
from ..tables.idle_rows import NO_CHANGES, Changes
from ..tables.pages import SnapshotReader, Span
from ..tables.quantising import PACKINGS, quantise
from ..tables.rows import RowBlock, converted
from ..tables.snapshot import Snapshot
from ..tables.survey import Found
from ..utils.checks import ROW_TYPES, TYPE_NAMES, names_in, type_name
from .files import as_folder
from .manifest import EXPORT, Folder, SavedTable
from .save import Saving


def export(catalog: Catalog, path: Any, tables: Any, dtype: Any, base: Any) -> None:
    folder, earlier = as_folder(path), None if base is None else as_folder(base, "base")
    names = None if tables is None else list(dict.fromkeys(names_in(tables, "tables")))
    if names == []:
        raise InvalidInput("tables is empty; leave it out to export every table")
    kind = None if dtype is None else type_name(dtype, *PACKINGS)
    _Exporting(catalog, folder, earlier, kind).start(names, None, wait=True)


def _kind_of(table: SavedTable) -> str:
    return table.packing or TYPE_NAMES[table.spec.row_type]


def _is_aged(spec: TableSpec) -> bool:
    """Expiry leaves no change to list, so a reader must be able to apply it by itself."""
    return bool(spec.expire_after_steps or spec.max_rows) and not spec.num_embeddings


class _Exporting(Saving):
    kind, activity = EXPORT, "exporting"
    ways_to_fit = (
        "An export has every id of a bounded table, trained or not. Export fewer tables, a narrower"
        " dtype or to a larger disk, or use save, which writes only stored rows"
    )

    def __init__(
        self, catalog: Catalog, folder: Folder, base: Folder | None, kind: str | None
    ) -> None:
        super().__init__(catalog, folder, base)
        self._kind = kind

    @property
    def _bases(self) -> dict[str, SavedTable]:
        return self._base.tables if self._base else {}

    def _kind_for(self, spec: TableSpec) -> str:
        base = self._bases.get(spec.name)
        return self._kind or (_kind_of(base) if base else TYPE_NAMES[spec.row_type])

    def _expired(self, snapshot: Snapshot) -> set[str]:
        return {
            name
            for name, found in snapshot.tables.items()
            if (base := self._bases.get(name)) and not base.aged and base.horizon != found.horizon
        }

    def _continues(self, record: Table, base: SavedTable) -> bool:
        spec = record.spec
        return (
            spec.num_embeddings == base.spec.num_embeddings
            and (self._kind_for(spec), _is_aged(spec)) == (_kind_of(base), base.aged)
            and record.generation == base.generation
            and not record.drifts  # Each step has changed every row.
        )

    def _describe(self, found: Found, incremental: bool) -> SavedTable:
        spec, kind = TableSpec(), self._kind_for(found.table.spec)
        spec.CopyFrom(found.table.spec)
        spec.row_type = 0 if kind in PACKINGS else TYPE_NAMES.index(kind)  # type: ignore[assignment]
        return dataclasses.replace(
            super()._describe(found, incremental),
            spec=spec,
            drifts=False,
            exported=True,
            packing=kind if kind in PACKINGS else "",
            aged=_is_aged(spec),
        )

    def _changes(self, snapshot: Snapshot, name: str) -> Changes:
        """Only what the ids without a row have been multiplied by, which no step changes here."""
        return NO_CHANGES if name in snapshot.incremental else snapshot.settled(name, 0)

    def _least_rows(self, found: Found) -> int:
        return found.table.spec.num_embeddings or super()._least_rows(found)

    def _blocks(self, reader: SnapshotReader, table: SavedTable, span: Span) -> Iterator[RowBlock]:
        name = table.spec.name
        for block in (
            _changed_rows(reader, name) if table.incremental else reader.served_blocks(name, span)
        ):
            if table.packing:
                block.weights = quantise(name, block.ids, block.weights, table.packing)
            else:
                block.weights = converted(name, block, ROW_TYPES[table.spec.row_type])
            yield block


def _changed_rows(snapshot: SnapshotReader, name: str) -> Iterator[RowBlock]:
    """An id that has lost its row is deleted or, in a bounded table, has its initial weights."""
    spec = snapshot.tables[name].table.spec
    for block in snapshot.blocks(name):
        assert block.history is not None
        block.state, absent = {}, block.history["flags"] != STORED
        block.history["flags"][absent] = DELETED
        yield snapshot.completed(name, block) if spec.num_embeddings else block
