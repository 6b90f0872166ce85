"""Saving and exporting."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rowbank_proto.arrays import STORED
from rowbank_proto.errors import CheckpointError, Fenced, SnapshotLost, TableNotFound
from rowbank_proto.specs import covers
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.workers import results
from ..tables.catalog import Catalog
from ..tables.rows import RowBlock, column_slices
from ..tables.snapshot import Since, Snapshot, TornRow
from .extra import write_extra
from .files import Draft, as_folder, drafting, opened
from .manifest import (
    CHECKPOINT,
    EXPORT,
    Base,
    File,
    Manifest,
    SavedTable,
    read_layers,
    read_manifest,
    seal,
)
from .parts import PartWriter, checkpoint_schema, export_schema
from .progress import progress
from .together import together

_ATTEMPTS = 5  # Each but the last may meet a shard's restart.


def save(catalog: Catalog, path: Any, base: Any, extra: Any) -> None:
    folder = as_folder(path)
    earlier = None if base is None else as_folder(base, "base")
    together(catalog.job, lambda: _Saving(catalog, folder, earlier).run(extra))


class _Saving:
    def __init__(self, catalog: Catalog, folder: Path, base: Path | None) -> None:
        self._catalog, self._folder = catalog, folder
        self._base = base and _read_base(base, folder)
        self._whole: set[str] = set()  # Tables whose changes cannot be told row by row just now.

    def run(self, extra: Any) -> None:
        def attempt(draft: Draft) -> None:
            extra_file = write_extra(draft, extra)
            with _snapshot(self._catalog, None, self._since) as snapshot:
                if names := snapshot.incomplete:
                    self._whole |= names
                    raise SnapshotLost(f"too many ids of table {min(names)!r} were deleted")
                draft.commit(self._write(draft, snapshot, extra_file).encode())

        _persist(self._folder, CHECKPOINT, attempt)

    def _since(self, record: table_pb2.Table, shard: str) -> pb.Position | None:
        base, name = self._base, record.spec.name
        if not base or name not in base.tables or name in self._whole:
            return None
        if not covers(record.spec.num_embeddings, base.tables[name].spec.num_embeddings):
            return None  # A rollback has undone a resize.
        if base.tables[name].generation == record.generation:
            return base.positions[shard]
        # Loaded rows have sequence number zero.
        return pb.Position() if record.origin == base.id else None

    def _write(self, draft: Draft, snapshot: Snapshot, extra: File | None) -> Manifest:
        found = snapshot.tables
        changes_only = {
            name: self._since(one.table, one.table.cells[0].shard) is not None
            for name, one in found.items()
        }
        rows = None if any(changes_only.values()) else sum(one.rows for one in found.values())
        parts = {}
        with progress("saving", rows) as advance, PartWriter(draft, advance) as writer:
            for name, one in found.items():
                schema = checkpoint_schema(one.table.spec, column_slices(one.table))
                try:
                    parts[name] = writer.add(one.table.spec, schema, snapshot.blocks(name))
                except TornRow:
                    self._whole |= {n for n in found if len(column_slices(found[n].table)) > 1}
                    raise
        tables = {
            name: SavedTable(
                one.table.spec,
                one.table.generation,
                one.step,
                one.horizon,
                one.table.optimizer_start,
                column_slices(one.table),
                changes_only[name],
                results(parts[name]),
                one.table.hash_version,
            )
            for name, one in found.items()
        }
        base = None
        if self._base and any(changes_only.values()):
            base = Base(os.path.relpath(self._base.folder, self._folder), self._base.id)
        return Manifest(self._folder, draft.id, base, snapshot.positions, extra, tables)


def _read_base(base: Path, folder: Path) -> Manifest:
    """Read a base and check its files: an increment on a damaged one could never be loaded."""
    manifest = read_manifest(base)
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


def export(catalog: Catalog, path: Any, names: Sequence[str] | None) -> None:
    """Write ids and weights: every id of a bounded table, and the stored rows of any other."""

    def attempt(draft: Draft) -> None:
        with _snapshot(catalog, names, lambda *_: None) as snapshot:
            found = snapshot.tables.values()
            rows = sum(one.table.spec.num_embeddings or one.rows for one in found)
            with progress("exporting", rows) as advance, PartWriter(draft, advance) as writer:
                specs = [one.table.spec for one in found]
                parts = [writer.add(s, export_schema(s), _served(snapshot, s)) for s in specs]
        tables = [
            {
                "spec": one.table.spec,
                "step": one.step,
                "hash_version": one.table.hash_version,
                "parts": results(own),
            }
            for one, own in zip(found, parts)
        ]
        draft.commit(seal(EXPORT, id=draft.id, tables=tables))

    _persist(as_folder(path), EXPORT, attempt)


def _served(snapshot: Snapshot, spec: table_pb2.TableSpec) -> Iterator[RowBlock]:
    for block in (snapshot.dense_blocks if spec.num_embeddings else snapshot.blocks)(spec.name):
        assert block.history is not None
        block.state = {}
        yield block if spec.num_embeddings else block.select(block.history["flags"] & STORED > 0)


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
