"""Saving: a snapshot becomes a folder of parts, whole or as an increment."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rowbank_proto.errors import CheckpointError, Fenced, SnapshotLost, TableNotFound
from rowbank_proto.specs import covers
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.workers import results
from ..progress import progress
from ..tables.catalog import Catalog
from ..tables.rows import RowBlock, column_slices
from ..tables.snapshot import Since, Snapshot, TornRow
from ..tables.survey import Found
from .extra import write_extra
from .files import Draft, as_folder, drafting, opened
from .manifest import CHECKPOINT, Base, File, Manifest, SavedTable, read_layers, read_manifest
from .parts import PartWriter
from .together import together

_ATTEMPTS = 5  # Each but the last may meet a shard's restart.


def save(catalog: Catalog, path: Any, base: Any, extra: Any) -> None:
    folder = as_folder(path)
    earlier = None if base is None else as_folder(base, "base")
    together(catalog.job, lambda: Saving(catalog, folder, earlier).run(None, extra))


class Saving:
    """Writes a checkpoint. Exporting changes what is said of each table, and its rows."""

    kind, activity = CHECKPOINT, "saving"

    def __init__(self, catalog: Catalog, folder: Path, base: Path | None) -> None:
        self._catalog, self._folder = catalog, folder
        self._base = base and _read_base(base, folder, self.kind)
        self._whole: set[str] = set()  # Tables whose changes cannot be told row by row just now.

    def run(self, names: Sequence[str] | None, extra: Any) -> None:
        def attempt(draft: Draft) -> None:
            extra_file = write_extra(draft, extra)
            with _snapshot(self._catalog, names, self._since) as snapshot:
                if whole := self._incomplete(snapshot) - self._whole:
                    self._whole |= whole
                    raise SnapshotLost(f"too many ids of table {min(whole)!r} were deleted")
                draft.commit(self._write(draft, snapshot, extra_file).encode())

        _persist(self._folder, self.kind, attempt)

    def _incomplete(self, snapshot: Snapshot) -> set[str]:
        return snapshot.incomplete

    def _continues(self, record: table_pb2.Table, base: SavedTable) -> bool:
        """A rollback may have undone a resize, and a load may have converted the rows."""
        spec, old = record.spec, base.spec
        return covers(spec.num_embeddings, old.num_embeddings) and spec.row_type == old.row_type

    def _describe(self, found: Found, incremental: bool) -> SavedTable:
        record = found.table
        return SavedTable(
            record.spec,
            record.generation,
            found.step,
            found.horizon,
            record.optimizer_start,
            column_slices(record),
            incremental,
            [],
            record.hash_version,
        )

    def _rows(self, found: Found) -> int:
        return found.rows

    def _blocks(self, snapshot: Snapshot, table: SavedTable) -> Iterator[RowBlock]:
        return snapshot.blocks(table.spec.name)

    def _since(self, record: table_pb2.Table, shard: str) -> pb.Position | None:
        base, name = self._base, record.spec.name
        if not base or name not in base.tables or name in self._whole:
            return None
        return base.since(record, shard) if self._continues(record, base.tables[name]) else None

    def _write(self, draft: Draft, snapshot: Snapshot, extra: File | None) -> Manifest:
        found = snapshot.tables
        tables = {
            name: self._describe(one, self._since(one.table, one.table.cells[0].shard) is not None)
            for name, one in found.items()
        }
        incremental = any(table.incremental for table in tables.values())
        rows = None if incremental else sum(map(self._rows, found.values()))
        with progress(self.activity, rows) as advance, PartWriter(draft, advance) as writer:
            try:
                parts = {n: writer.add(t, self._blocks(snapshot, t)) for n, t in tables.items()}
            except TornRow:
                self._whole |= {n for n in found if len(column_slices(found[n].table)) > 1}
                raise
        tables = {n: dataclasses.replace(t, parts=results(parts[n])) for n, t in tables.items()}
        base = None
        if self._base and incremental:
            base = Base(os.path.relpath(self._base.folder, self._folder), self._base.id)
        return Manifest(self._folder, draft.id, base, snapshot.positions, extra, tables, self.kind)


def _read_base(base: Path, folder: Path, kind: str) -> Manifest:
    """Read a base and check its files: an increment on a damaged one could never be loaded."""
    manifest = read_manifest(base)
    if manifest.kind != kind:
        raise CheckpointError(
            f"{base} holds a {manifest.kind.replace('-', ' ')}, which cannot be the base of a"
            f" {kind.replace('-', ' ')}"
        )
    for layers in read_layers(manifest, manifest.tables).values():
        for layer, table in layers:
            if folder.exists() and folder.samefile(layer.folder):
                raise CheckpointError(
                    f"saving in {folder} would destroy the increment's own base; choose another"
                    " folder, or save in full"
                )
            for part in table.parts:
                with opened(layer.folder, part):
                    pass
    return manifest


def _persist(folder: Path, kind: str, attempt: Callable[[Draft], None]) -> None:
    for left in reversed(range(_ATTEMPTS)):
        try:
            with drafting(folder, kind) as draft:
                return attempt(draft)
        except SnapshotLost as error:
            if not left:
                raise CheckpointError(f"cannot save in {folder}: {error}") from None


def _snapshot(catalog: Catalog, names: Sequence[str] | None, since: Since) -> Snapshot:
    """Take a snapshot, refusing one that would replace a good checkpoint by a useless one."""
    try:
        snapshot = Snapshot(catalog, names, since)
    except SnapshotLost as error:  # It has tried for the whole timeout.
        raise CheckpointError(f"the tables cannot be read at one step: {error}") from None
    namespace = catalog.connection.options.namespace
    try:
        if not snapshot.tables:
            raise TableNotFound(f"namespace {namespace!r} has no tables to save")
        if 0 < catalog.job.epoch < snapshot.epoch:
            raise Fenced(
                f"a newer job has taken over namespace {namespace!r}, so its tables no longer"
                " match this job's state; to save them anyway, connect again"
            )
        snapshot.check_even()
    except BaseException:
        snapshot.close()
        raise
    return snapshot
