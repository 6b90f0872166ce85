"""Saving: a snapshot becomes a folder of parts, whole or as an increment."""

import collections
import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rowbank_proto.errors import CheckpointError, Fenced, PositionLost, SnapshotLost, TableNotFound
from rowbank_proto.sizes import format_size
from rowbank_proto.specs import covers
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.workers import Task
from ..tables.catalog import Catalog
from ..tables.idle_rows import Changes
from ..tables.increments import Increments
from ..tables.pages import SnapshotReader, Span
from ..tables.rollbacks import check_replacing, descends_from
from ..tables.rows import RowBlock, column_slices
from ..tables.snapshot import NoSnapshot, Snapshot, repeat
from ..tables.starts import note_saved
from ..tables.survey import Found
from ..utils.checks import one_of
from ..utils.progress import progress
from .background import PendingSave
from .bases import check_no_increments, leave_note, read_base
from .extra import write_extra
from .files import Draft, as_folder, check_present, drafting, path_between
from .helpers import Helpers, Work
from .manifest import CHECKPOINT, Base, File, Folder, Manifest, SavedTable, read_manifest
from .parts import PartWriter, bytes_a_row, rows_in_a_part, write_changes
from .together import meet

_SPANS_A_RANK, _LEAST_PARTS = 4, 2  # A table is shared out in spans of at least that many parts.


def save(catalog: Catalog, path: Any, base: Any, extra: Any, wait: bool) -> PendingSave | None:
    one_of(wait, "wait", True, False)
    folder, earlier = as_folder(path), None if base is None else as_folder(base, "base")
    return Saving(catalog, folder, earlier).start(None, extra, wait)


class _Round(NamedTuple):
    """What a rank must know to write its spans."""

    draft: str
    snapshot: str
    found: dict[str, Found]
    tables: dict[str, SavedTable]


class Saving:
    """Writes a checkpoint. Exporting changes what is said of each table, and its rows."""

    kind, activity = CHECKPOINT, "saving"
    ways_to_fit = "Free some space, or choose another disk or a URL"

    def __init__(self, catalog: Catalog, folder: Folder, base: Folder | None) -> None:
        self._catalog, self._folder, self._base_folder = catalog, folder, base
        self._base_path = base and path_between(folder, base)
        self._base: Manifest | None = None
        self._roots: dict[str, Base] = {}
        self._increments = Increments()
        self._advance: Callable[[int], None] = lambda rows: None

    def start(self, names: Sequence[str] | None, extra: Any, wait: bool) -> PendingSave | None:
        job = self._catalog.job
        job.finish_saves()
        meet(job)
        self._helpers = helpers = Helpers(job)
        run = functools.partial(helpers.run, lambda: self._run(names, extra, wait), self._writing)
        return run() if wait else PendingSave(job, run, helpers.is_released)

    def _run(self, names: Sequence[str] | None, extra: Any, wait: bool) -> None:
        if self._base_folder:
            self._base, self._roots = read_base(self._base_folder, self._folder, self.kind)
        timeout = self._catalog.connection.options.timeout

        def attempt() -> None:
            with (
                drafting(self._folder, self.kind, timeout) as draft,
                draft.local_path("extra.pt") as path,
            ):
                check_no_increments(self._folder)
                if extra is not None:
                    write_extra(path, extra)
                self._attempt(draft, names, None if extra is None else path, wait)

        try:
            # Once training has gone on, another snapshot would not match `extra`.
            repeat(attempt, lambda: not self._helpers.has_released)
        except NoSnapshot as error:
            raise CheckpointError(f"the tables cannot be read at one step: {error}") from None
        except SnapshotLost as error:
            raise CheckpointError(f"cannot save in {self._folder}: {error}") from None

    def _attempt(self, draft: Draft, names: Any, extra: Path | None, wait: bool) -> None:
        with self._increments.snapshot(self._catalog, names, self._since) as snapshot:
            check_worth_saving(self._catalog, snapshot)
            self._increments.start_over(snapshot, self._expired(snapshot), "rows have expired")
            self._check_base_steps(snapshot)
            self._check_newer_copy()
            self._check_room(snapshot)
            if not wait:  # A torn row must be met while there is still a way out.
                for name in snapshot.incremental:
                    if len(column_slices(snapshot.tables[name].table)) > 1:
                        collections.deque(snapshot.blocks(name), 0)
                self._helpers.release()
            extra_file = draft.adopt(extra) if extra else None
            self._commit(draft, self._write(draft, snapshot, extra_file, wait))
        if self.kind == CHECKPOINT:
            note_saved(self._catalog, [found.table for found in snapshot.tables.values()])

    def _check_base_steps(self, snapshot: Snapshot) -> None:
        """The shards check the base's positions, but not those of a shard that has been retired."""
        for name in snapshot.incremental:
            if self._base and snapshot.tables[name].step < self._base.tables[name].step:
                raise PositionLost(
                    f"table {name!r} rolled back after the base was saved; save it in full"
                )

    def _check_newer_copy(self) -> None:
        try:
            old = read_manifest(self._folder)
        except CheckpointError:  # Nothing that could be loaded is at stake.
            return
        steps = {table.generation: table.step for table in old.tables.values()}
        if not descends_from(self._catalog, old.positions, steps):
            check_replacing(self._catalog, old.tables, str(self._folder), old.time, "saved")

    def _check_room(self, snapshot: Snapshot) -> None:
        """Refuse what surely cannot fit. How many rows have changed is not known beforehand."""
        if not isinstance(self._folder, Path):
            return
        sizes = {
            name: self._least_rows(found) * bytes_a_row(self._describe(found, False))
            for name, found in snapshot.tables.items()
            if name not in snapshot.incremental
        }
        disk = shutil.disk_usage(self._folder)
        if disk.total and sum(sizes.values()) > disk.free:  # Some mounts report no sizes.
            largest = max(sizes, key=sizes.__getitem__)
            raise CheckpointError(
                f"{self.activity} needs {format_size(sum(sizes.values()))} in {self._folder}, and"
                f" its disk has {format_size(disk.free)} free. Table {largest!r} takes"
                f" {format_size(sizes[largest])}. {self.ways_to_fit}"
            )

    def _commit(self, draft: Draft, manifest: Manifest) -> None:
        """Much time may have passed, and another rank's folder may only have looked shared."""
        parts = [part for table in manifest.tables.values() for part in table.parts]
        others = [manifest.extra, *(table.settings for table in manifest.tables.values())]
        check_present(self._folder, [*parts, *filter(None, others)])
        if self._base and manifest.base:
            leave_note(self._base, self._folder)
            if read_manifest(self._base.folder).id != self._base.id:
                raise CheckpointError(
                    f"the base {self._base.folder} was saved over during this save; save again"
                )
        check_no_increments(self._folder)
        draft.commit(manifest.encode())

    def _expired(self, snapshot: Snapshot) -> set[str]:
        """The tables whose base has rows that have expired since, and no way to tell which."""
        return set()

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
            self._roots[record.spec.name] if incremental else None,
            drifts=record.drifts,
        )

    def _least_rows(self, found: Found) -> int:
        """The shards also count rows that have expired or moved, until they sweep them away."""
        return 0 if found.has_strays or found.horizon > 1 else found.rows

    def _blocks(self, reader: SnapshotReader, table: SavedTable, span: Span) -> Iterator[RowBlock]:
        return reader.blocks(table.spec.name, span=span)

    def _changes(self, snapshot: Snapshot, name: str) -> Changes:
        base = self._base if name in snapshot.incremental else None
        return snapshot.changes(name, base.tables[name].step if base else 0)

    def _since(self, record: table_pb2.Table, shard: str) -> pb.Position | None:
        base, name = self._base, record.spec.name
        if not base or name not in base.tables:
            return None
        return base.since(record, shard) if self._continues(record, base.tables[name]) else None

    def _write(self, draft: Draft, snapshot: Snapshot, extra: File | None, wait: bool) -> Manifest:
        found, ranks = snapshot.tables, self._helpers.ranks
        tables = {n: self._describe(one, n in snapshot.incremental) for n, one in found.items()}
        tasks = []
        for number, (name, table) in enumerate(tables.items()):
            changes = write_changes(draft, number, self._changes(snapshot, name))
            tables[name] = dataclasses.replace(table, settings=changes)
            count = found[name].rows // (_LEAST_PARTS * rows_in_a_part(table))
            count = 1 if ranks == 1 or table.incremental else min(count, _SPANS_A_RANK * ranks)
            spans = snapshot.spans(name, max(count, 1))
            tasks += [(name, number, place, span) for place, span in enumerate(spans)]
        counts = (self._least_rows(one) or one.rows for one in found.values())
        rows = None if snapshot.incremental or ranks > 1 else sum(counts)
        plan = _Round(draft.id, snapshot.name, found, tables)
        with progress(self.activity, rows, shown=wait) as self._advance:
            written = self._helpers.share(self._writing, plan, tasks)
        for (name, *_), parts in zip(tasks, written):
            tables[name].parts.extend(parts)
        base = (
            Base(str(self._base_path), self._base.id)
            if self._base and snapshot.incremental
            else None
        )
        return Manifest(
            self._folder,
            draft.id,
            base,
            snapshot.positions,
            extra,
            tables,
            self.kind,
            snapshot.time,
        )

    @contextlib.contextmanager
    def _writing(self, plan: _Round) -> Iterator[Work | None]:
        draft = Draft(self._folder, plan.draft)
        changes = {name for name, table in plan.tables.items() if table.incremental}
        reader = SnapshotReader(self._catalog.connection, plan.snapshot, plan.found, changes)

        def write(task: tuple[str, int, int, Span]) -> list[Task[File]]:
            name, number, place, span = task
            table = plan.tables[name]
            return writer.add(table, number, place, self._blocks(reader, table, span))

        with contextlib.closing(PartWriter(draft, self._advance)) as writer:
            yield write if not self._helpers.is_helper or draft.is_there() else None


def check_worth_saving(catalog: Catalog, snapshot: Snapshot) -> None:
    """Refuse a snapshot that would replace a good checkpoint by a useless one."""
    namespace = catalog.connection.options.namespace
    if not snapshot.tables:
        raise TableNotFound(f"namespace {namespace!r} has no tables to save")
    if 0 < catalog.job.epoch < snapshot.epoch:
        raise Fenced(
            f"a newer job has taken over namespace {namespace!r}, so its tables no longer"
            " match this job's state; to save them anyway, connect again"
        )
    snapshot.check_sound()
