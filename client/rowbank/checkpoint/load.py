"""Loading: check every file, fill hidden tables, and switch to them all at once."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.arrays import DELETED, STORED
from rowbank_proto.errors import CheckpointError, DataLost, InvalidInput, TableNotFound
from rowbank_proto.limits import MAX_ADMIT_AFTER
from rowbank_proto.specs import continues, covers
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.workers import Task
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog, same_rows, shape_of
from ..tables.config import optimizer_spec
from ..tables.idle_rows import caught_up, history_of, write_history
from ..tables.planner import plan
from ..tables.rows import RowBlock, column_slices, delete_rows, reslice, write_rows
from ..tables.survey import Survey
from ..tables.update_rules import BY_RULE, SGD
from ..utils.checks import one_of, row_type_of
from ..utils.progress import progress
from .extra import extra_of
from .files import as_folder
from .held import held_layers
from .helpers import Helpers, Work
from .manifest import Layers, Manifest, SavedTable, read_layers, read_manifest
from .parts import read_changes, read_part
from .together import meet

log = logging.getLogger("rowbank")

_PARTS_AT_ONCE = 4  # So that the disk and several shards are all busy.
# What a module that trains a table decides, as it does when it attaches.
_MODULE_SETTINGS = ("resident", "admit_after", "expire_after_steps", "pooling", "frozen")
_Place = tuple[str, int, int]  # Of a part: its table, its layer's depth, and its number there.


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
    catalog.job.finish_saves()
    manifest = read_manifest(as_folder(path))
    layers = read_layers(manifest, _chosen(manifest, names))
    extra = extra_of(manifest) if with_extra else None
    loading = _Loading(catalog, manifest, layers, weights_only, row_type)
    meet(catalog.job)
    loading.start()
    catalog.job.note_change()
    catalog.refresh()
    for bound in filter(None, map(catalog.bound.get, layers)):
        for table in list(bound.parameters):
            table.note_load()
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
        self._changes = {
            n: [read_changes(m.folder, t) for m, t in own] for n, own in layers.items()
        }
        # Rows that lose their state must first be brought up to date with it.
        self._histories = {
            name: history_of(own[-1][1].spec, own[-1][1].step, self._changes[name])
            for name, own in (layers.items() if weights_only else ())
        }
        self._unverified = {name: len(own) for name, own in layers.items()}  # Leading layers.
        self._advance: Callable[[int], None] = lambda rows: None

    def start(self) -> None:
        self._helpers = Helpers(self._catalog.job, _PARTS_AT_ONCE)
        self._helpers.run(lambda: self._connection.following(self._run), self._streaming)

    def _run(self) -> None:
        if not self._layers:
            return
        catalog = self._catalog
        # All of this comes before the claim, so that a mistake fences no running job.
        catalog.refresh()
        if objection := self._objection():
            raise InvalidInput(objection)
        self._verify(self._held())
        with catalog.job.changing("load a checkpoint"):
            held, survey = self._held(), catalog.survey()
            creations = self._design(survey)
            held = {c.table.spec.name: _as_patch(c, survey, held) for c in creations}
            self._verify(held)
            needed = {name: range(held[name], len(own)) for name, own in self._layers.items()}
            plan = (self._manifest.id, {own.table.spec.name: own for own in creations})
            with catalog.creating(creations, True), self._progress("loading", needed):
                for creation in creations:
                    self._write_history(creation, held[creation.table.spec.name])
                for depth in range(max(map(len, self._layers.values()))):  # Each over the last.
                    layer = {name: [depth] for name, own in needed.items() if depth in own}
                    self._helpers.share(self._streaming, plan, self._parts(layer))

    def _write_history(self, creation: pb.Creation, held: int) -> None:
        layers = self._changes[creation.table.spec.name][held:]
        if history := self._histories.get(creation.table.spec.name):
            layers = [history.settled(creation.step)]
        for changes in layers:
            write_history(self._connection, creation.table, changes)

    def _held(self) -> dict[str, int]:
        """Asynchronous trainers are not fenced, so beside them any table may yet change."""
        whole = self._weights_only or not self._catalog.job.is_synchronous
        return {} if whole else held_layers(self._catalog, self._layers)

    def _open_tables(self) -> Iterator[tuple[BoundTable, bool]]:
        """The tables to be loaded that a module has opened, and whether a rule trains them."""
        for table in filter(None, map(self._catalog.bound.get, self._layers)):
            if table.is_in_module:
                yield table, table.has_own_rule

    def _objection(self) -> str | None:
        """Why an open module could not use the loaded tables, if there is a reason."""
        for table, trained in self._open_tables():
            saved, own = self._manifest.tables[table.name], table.spec
            start = f"{self._manifest.folder} has table {table.name!r}"
            if saved.spec.dim != own.dim:
                return (
                    f"{start} as {shape_of(saved.spec)}, and an open module as {shape_of(own)};"
                    " drop that table first"
                )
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
        due = {name: range(held.get(name, 0), end) for name, end in self._unverified.items()}
        tasks, last = self._parts(due), dict[tuple[str, int], int]()
        with self._progress("verifying", due):
            ends = self._helpers.share(self._streaming, (self._manifest.id, None), tasks)
        for (name, depth, place), ((first, end),) in zip(tasks, ends):
            if first <= last.get((name, depth), -1):
                manifest, table = self._layers[name][depth]
                raise CheckpointError(
                    f"{manifest.folder / table.parts[place].file} is out of order"
                )
            last[name, depth] = end
        self._unverified = {name: min(own.start, own.stop) for name, own in due.items()}

    def _parts(self, depths: Mapping[str, Iterable[int]]) -> list[_Place]:
        """The parts of those layers. Tables take turns, since they may be on different shards."""
        places = [
            (name, depth, place)
            for name, own in depths.items()
            for depth in own
            for place in range(len(self._layers[name][depth][1].parts))
        ]
        return sorted(places, key=lambda own: own[2])

    @contextlib.contextmanager
    def _progress(self, action: str, depths: Mapping[str, Iterable[int]]) -> Iterator[None]:
        rows = sum(self._layers[n][d][1].parts[place].rows for n, d, place in self._parts(depths))
        with progress(action, rows if self._helpers.ranks == 1 else None) as self._advance:
            yield

    @contextlib.contextmanager
    def _streaming(self, plan: tuple[str, dict[str, pb.Creation] | None]) -> Iterator[Work | None]:
        """Without tables to fill, each part is only checked, and gives its first and last id."""
        checkpoint, creations = plan
        if self._helpers.is_helper and creations:
            self._catalog.job.claim("load a checkpoint")

        def stream(task: _Place) -> list[Task[Any]]:
            name, depth, place = task
            manifest, table = self._layers[name][depth]
            block = read_part(manifest.folder, table, part := table.parts[place])
            if creations:
                self._fill(creations[name], depth, block)
            elif fault := _fault(table, block):
                raise CheckpointError(f"{manifest.folder / part.file} {fault}")
            self._advance(part.rows)
            return [Task[Any]().run(tuple, block.ids.view(np.uint64)[[0, -1]].tolist())]

        yield stream if checkpoint == self._manifest.id else None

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
            record.hash_version, record.confirmed = saved.hash_version, time.time()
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

    def _fill(self, creation: pb.Creation, depth: int, block: RowBlock) -> None:
        """Write a part of the layer at that depth."""
        record = creation.table
        layers = [table for _, table in self._layers[record.spec.name][depth:]]
        table, history = layers[0], block.history
        assert history is not None
        if self._weights_only:
            caught_up(table.spec, self._histories[record.spec.name], block).state = {}
        # Statistics pass through the slices of each later layer, as they did when it was loaded.
        slices = [*(own.slices for own in layers), column_slices(record)]
        for name in block.state.keys() & STATE[Rule(table.spec.optimizer.rule)].scalars:
            for old, new in itertools.pairwise(slices):
                block.state[name] = reslice(block.state[name], old, new)
        if table.exported and not table.aged:  # Their age is unknown, so they count as new.
            history["step"] = table.step
        # Any earlier version of an expired row has expired too.
        live = history["step"] >= creation.horizon
        # A patch keeps its deletions, for the table that takes it.
        deleted = (history["flags"] & DELETED > 0) & (not record.patches)
        write_rows(self._connection, record, block.select(live & ~deleted))
        delete_rows(self._connection, record, block.ids[live & deleted])


def _as_patch(creation: pb.Creation, survey: Survey, held: dict[str, int]) -> int:
    """Make it a patch if the table can take one, and return how many layers that spares."""
    record, name = creation.table, creation.table.spec.name
    if name in held:
        found = survey.find(name)
        if continues(record, found.table) and found.horizon <= creation.horizon:
            record.patches = found.table.generation
            return held[name]
    return 0


def _fault(table: SavedTable, block: RowBlock) -> str | None:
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
