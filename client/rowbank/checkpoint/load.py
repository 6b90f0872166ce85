"""Loading: check every file, fill hidden tables, and switch to them all at once."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.arrays import DELETED, STORED
from rowbank_proto.errors import CheckpointError, DataLost, InvalidInput, TableNotFound
from rowbank_proto.limits import MAX_ADMIT_AFTER
from rowbank_proto.specs import continues, covers
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..checks import one_of, row_type_of
from ..modules.base import open_modules
from ..net.connection import Connection
from ..net.workers import Task, Workers, results
from ..progress import progress
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog, same_rows, shape_of
from ..tables.config import optimizer_spec
from ..tables.planner import plan
from ..tables.rows import RowBlock, column_slices, delete_rows, reslice, write_rows
from ..tables.survey import Survey
from ..update_rules import BY_RULE, SGD
from .extra import extra_of
from .files import as_folder
from .held import held_layers
from .manifest import File, Layers, Manifest, SavedTable, read_layers, read_manifest
from .parts import read_part
from .together import together

log = logging.getLogger("rowbank")

_TABLES_AT_ONCE = 3  # Each holds two parts and a message in memory.
# What a module that trains a table decides, as it does when it attaches.
_MODULE_SETTINGS = ("resident", "admit_after", "expire_after_steps", "pooling", "frozen")


def load(
    catalog: Catalog,
    path: Any,
    names: Sequence[str] | None,
    weights_only: bool,
    with_extra: bool,
    dtype: Any,
) -> Any:
    one_of(with_extra, "extra", True, False)
    one_of(weights_only, "weights_only", True, False)
    row_type = None if dtype is None else row_type_of(dtype)
    catalog.connection.check_writable("load a checkpoint")
    manifest = read_manifest(as_folder(path))
    layers = read_layers(manifest, _chosen(manifest, names))
    extra = extra_of(manifest) if with_extra else None
    loading = _Loading(catalog, manifest, layers, weights_only, row_type)
    together(catalog.job, lambda: catalog.connection.following(loading.run))
    catalog.refresh()
    for module in open_modules(catalog):
        # Pending gradients were computed from the old rows, so they are dropped.
        if module.pending.contributions and any(t.name in layers for t in module._tables):
            module._drop_gradients()
    return extra


def _chosen(manifest: Manifest, names: Sequence[str] | None) -> Sequence[str]:
    if names is None:
        return list(manifest.tables)
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise InvalidInput(f"tables must be a list of table names, not {names!r}")
    if missing := set(names) - manifest.tables.keys():
        raise TableNotFound(
            f"the checkpoint at {manifest.folder} has no table {min(missing)!r};"
            f" it has {list(manifest.tables)[:20]}"
        )
    return sorted(set(names))


class _Loading:
    def __init__(
        self,
        catalog: Catalog,
        manifest: Manifest,
        layers: dict[str, Layers],
        weights_only: bool,
        row_type: int | None,
    ) -> None:
        self._catalog, self._connection = catalog, catalog.connection
        self._manifest, self._layers, self._weights_only = manifest, layers, weights_only
        self._row_type = row_type
        self._unverified = {name: len(own) for name, own in layers.items()}  # Leading layers.

    def run(self) -> None:
        if not self._layers:
            return
        catalog = self._catalog
        # All of this comes before the claim, so that a mistake fences no running job.
        catalog.refresh()
        if self._is_shaped_by_modules():
            gc.collect()  # The module may be one that nobody uses any more.
        if objection := self._objection():
            raise InvalidInput(objection)
        self._verify(self._held())
        with catalog.job.changing("load a checkpoint"):
            held, survey = self._held(), catalog.survey()
            creations = self._design(survey)
            held = {c.table.spec.name: _as_patch(c, survey, held) for c in creations}
            self._verify(held)
            rows = _rows(own[held[name] :] for name, own in self._layers.items())
            with catalog.creating(creations, True), progress("loading", rows) as advance:
                _side_by_side((self._fill(c, held[c.table.spec.name]) for c in creations), advance)

    def _held(self) -> dict[str, int]:
        """Asynchronous trainers are not fenced, so beside them any table may yet change."""
        whole = self._weights_only or not self._catalog.job.is_synchronous
        return {} if whole else held_layers(self._catalog, self._layers)

    def _open_tables(self) -> Iterator[tuple[BoundTable, bool]]:
        """The tables to be loaded that a module has open, and whether it trains them."""
        for module in open_modules(self._catalog):
            for table in module._tables:
                if not table.gone and table.name in self._layers:
                    yield table, table in module._trained_tables()

    def _is_shaped_by_modules(self) -> bool:
        saved = self._manifest.tables
        converts = any(not same_rows(t.spec, saved[t.name].spec) for t, _ in self._open_tables())
        return converts or bool(self._objection())

    def _objection(self) -> str | None:
        """Why an open module could not use the loaded tables, if there is a reason."""
        for table, trained in self._open_tables():
            saved, own = self._manifest.tables[table.name], table.spec
            start = f"{self._manifest.folder} has table {table.name!r}"
            if saved.spec.dim != own.dim:
                return f"{start} as {shape_of(saved.spec)}, and an open module as {shape_of(own)}"
            if self._row_type not in (None, own.row_type):
                return (
                    f"an open module has table {table.name!r} as {shape_of(own)}; leave out dtype"
                )
            old, new = (BY_RULE[spec.optimizer.rule].__name__ for spec in (saved.spec, own))
            if trained and not self._weights_only and (old != new or saved.exported):
                state = "no optimizer state" if saved.exported else f"the state of {old}"
                return (
                    f"{start} with {state}, and an open module trains it with {new}; pass"
                    " weights_only=True to start that from zero state"
                )
        return None

    def _verify(self, held: dict[str, int]) -> None:
        """Check the layers beyond those that the cluster holds."""
        due = []
        for name, end in self._unverified.items():
            due.append(self._layers[name][held.get(name, 0) : end])
            self._unverified[name] = min(held.get(name, 0), end)
        with progress("verifying", _rows(due)) as advance:
            _side_by_side(map(self._check, filter(None, due)), advance)

    def _check(self, layers: Layers) -> Iterator[int]:
        for manifest, table in layers:
            last = -1
            for part, block in _read_ahead(self._connection, manifest, table):
                if fault := _fault(table, block, last):
                    raise CheckpointError(f"{manifest.folder / part.file} {fault}")
                last = int(block.ids[-1]) % 2**64
                yield part.rows

    def _design(self, survey: Survey) -> list[pb.Creation]:
        catalog, names = self._catalog, list(self._layers)
        opened = {table.name: table.spec.row_type for table, _ in self._open_tables()}
        trained = {table.name for table, trains in self._open_tables() if trains}
        olds = {name: _existing(survey, name) for name in names}
        specs = {
            name: self._spec(name, olds[name], opened.get(name), name in trained) for name in names
        }
        records, shards = {}, {link.identity for link in survey.links}
        for name, old in olds.items():
            if old and set(old.shards) == shards and shape_of(old.spec) == shape_of(specs[name]):
                records[name] = catalog.renew(old)
                records[name].spec.CopyFrom(specs[name])
            else:
                _drop_unmet_sharding(survey, specs[name])
        if moving := [spec for name, spec in specs.items() if name not in records]:
            records |= {record.spec.name: record for record in catalog.design(survey, moving)}
        creations = []
        for name, record in records.items():
            saved, old = self._manifest.tables[name], olds[name]
            if old and same_rows(old.spec, record.spec):
                record.lineage = old.lineage
            record.hash_version = saved.hash_version
            record.optimizer_start = saved.step if self._weights_only else saved.optimizer_start
            record.origin = "" if self._weights_only else self._manifest.id
            lifetime = record.spec.expire_after_steps
            horizon = max(saved.horizon, saved.step - lifetime + 1 if lifetime else 0)
            horizon = 0 if saved.exported and not saved.aged else horizon
            creations.append(pb.Creation(table=record, step=saved.step, horizon=horizon))
        return creations

    def _spec(
        self, name: str, old: table_pb2.Table | None, open_type: int | None, trained: bool
    ) -> table_pb2.TableSpec:
        spec, saved = table_pb2.TableSpec(), self._manifest.tables[name]
        spec.CopyFrom(saved.spec)
        types = (self._row_type, open_type, spec.row_type)
        spec.row_type = next(kind for kind in types if kind is not None)  # type: ignore[assignment]
        if saved.exported and not self._weights_only:
            spec.optimizer.CopyFrom(optimizer_spec(SGD()))
            spec.frozen, spec.resident, spec.sharding = True, False, ""
        if old:
            spec.sharding = old.spec.sharding
            if same_rows(old.spec, spec) and covers(old.spec.num_embeddings, spec.num_embeddings):
                spec.num_embeddings = old.spec.num_embeddings
            if trained or self._weights_only:
                spec.optimizer.CopyFrom(old.spec.optimizer)
            if trained:
                for setting in _MODULE_SETTINGS:
                    setattr(spec, setting, getattr(old.spec, setting))
                spec.feature_names[:] = old.spec.feature_names
        return spec

    def _fill(self, creation: pb.Creation, held: int) -> Iterator[int]:
        """Write each layer that is needed over the one before, yielding the rows done."""
        record = creation.table
        layers = self._layers[record.spec.name][held:]
        # Statistics pass through the slices of each later layer, as they did when it was loaded.
        slices = [*(table.slices for _, table in layers), column_slices(record)]
        for index, (manifest, table) in enumerate(layers):
            for part, block in _read_ahead(self._connection, manifest, table):
                assert block.history is not None
                if self._weights_only:
                    block.state = {}
                for name in block.state.keys() & STATE[Rule(table.spec.optimizer.rule)].scalars:
                    for old, new in zip(slices[index:], slices[index + 1 :]):
                        block.state[name] = reslice(block.state[name], old, new)
                if table.exported and not table.aged:  # Their age is unknown, so they count as new.
                    block.history["step"] = table.step
                # Any earlier version of an expired row has expired too.
                live = block.history["step"] >= creation.horizon
                # A patch keeps its deletions, for the table that takes it.
                deleted = (block.history["flags"] & DELETED > 0) & (not record.patches)
                write_rows(self._connection, record, block.select(live & ~deleted))
                delete_rows(self._connection, record, block.ids[live & deleted])
                yield part.rows


def _rows(layers: Iterable[Layers]) -> int:
    return sum(part.rows for own in layers for _, table in own for part in table.parts)


def _as_patch(creation: pb.Creation, survey: Survey, held: dict[str, int]) -> int:
    """Make it a patch if the table can take one, and return how many layers that spares."""
    record, name = creation.table, creation.table.spec.name
    if name in held:
        found = survey.find(name)
        if continues(record, found.table) and found.horizon <= creation.horizon:
            record.patches = found.table.generation
            return held[name]
    return 0


def _side_by_side(tables: Iterable[Iterator[int]], advance: Callable[[int], None]) -> None:
    """Work through a few tables at once, so that the disk and several shards are all busy."""
    stopped, workers = False, Workers("rowbank-load", _TABLES_AT_ONCE)

    def work(table: Iterator[int]) -> None:
        nonlocal stopped
        try:
            while not stopped and (rows := next(table, None)) is not None:
                advance(rows)
        except BaseException:
            stopped = True
            raise

    tasks: list[Task[None]] = []
    try:
        tasks.extend(workers.submit(work, table) for table in tables)
        results(tasks)
    finally:  # After an interruption too, nothing may go on writing.
        stopped = True
        workers.close()
        for task in tasks:
            task.exception()


def _read_ahead(
    connection: Connection, manifest: Manifest, table: SavedTable
) -> Iterator[tuple[File, RowBlock]]:
    """Yield a table's parts, reading the next while the caller uses this one."""
    reads = (connection.workers.submit(read_part, manifest.folder, table, p) for p in table.parts)
    reading = next(reads, None)
    for part in table.parts:
        assert reading
        block = reading.result()
        reading = next(reads, None)
        yield part, block


def _fault(table: SavedTable, block: RowBlock, last: int) -> str | None:
    """What is wrong, despite its checksum, with a part that follows the id `last`."""
    ids, history = block.ids.view(np.uint64), block.history
    assert history is not None
    if int(ids[0]) <= last or not (ids[1:] > ids[:-1]).all():
        return "is out of order"
    if (
        0 < table.spec.num_embeddings <= int(ids[-1])
        or history["step"].max() > table.step
        or history["count"].max() > MAX_ADMIT_AFTER
        or history["flags"].max() > (DELETED if table.incremental else STORED)
    ):
        return f"has rows that table {table.spec.name!r} cannot have"
    return None


def _existing(survey: Survey, name: str) -> table_pb2.Table | None:
    """The table that is to be replaced, even if parts of it are lost."""
    try:
        return survey.record(survey.newest(name)) if name in survey.published else None
    except DataLost:
        return None


def _drop_unmet_sharding(survey: Survey, spec: table_pb2.TableSpec) -> None:
    try:
        plan([spec], survey.loads({spec.name}))
    except InvalidInput as error:
        log.warning("%s; it is placed by the planner instead", error)
        spec.sharding = ""
