"""Loading: fill hidden tables from checked files, and switch to them all at once."""

import contextlib
import copy
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rowbank_proto.errors import CheckpointError, DataLost, InvalidInput, TableNotFound
from rowbank_proto.specs import continues, covers, take_settings
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.workers import Task
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog, in_place_of, random_generation, same_rows, shape_of
from ..tables.config import optimizer_spec
from ..tables.idle_rows import history_of, write_history
from ..tables.increments import Increments
from ..tables.pages import Span
from ..tables.planner import plan
from ..tables.snapshot import repeat
from ..tables.survey import Survey
from ..tables.update_rules import BY_RULE, SGD
from ..utils.checks import one_of, row_type_of
from ..utils.progress import progress
from .extra import extra_of
from .files import as_folder
from .filling import Filling, fault_in
from .held import Held, holding
from .helpers import Helpers, Work
from .manifest import Layers, Manifest, read_layers, read_manifest
from .parts import read_changes, read_part
from .together import meet

log = logging.getLogger("rowbank")

_PARTS_AT_ONCE = 4  # So that the disk and several shards are all busy.
_Place = tuple[str, int, int]  # Of a part: its table, its layer's depth, and its number there.
# A checkpoint's id and, unless its parts are only to be checked, the tables that they fill.
_Plan = tuple[str, dict[str, tuple[pb.Creation, Held | None]] | None]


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
        self._increments = Increments()
        self._advance: Callable[[int], None] = lambda rows: None

    def start(self) -> None:
        self._helpers = Helpers(self._catalog.job, _PARTS_AT_ONCE)
        attempt = functools.partial(self._connection.following, self._run)
        self._helpers.run(lambda: repeat(attempt), self._streaming)

    def _run(self) -> None:
        if not self._layers:
            return
        catalog = self._catalog
        # All of this comes before the claim, so that a mistake fences no running job.
        catalog.refresh()
        if objection := self._objection():
            raise InvalidInput(objection)
        if not catalog.job.epoch:
            with self._holding() as held:
                spared = {name: own.layers for name, own in held.items() if not own.has_moved_on}
                self._stream(spared, None)
        with catalog.job.changing("load a checkpoint"), self._holding() as held:
            creations = {own.table.spec.name: own for own in self._design(catalog.survey())}
            resets = [_as_patch(own, held[name]) for name, own in creations.items() if name in held]
            # How many of each table's layers the shards have as they are.
            spared = {
                name: held[name].layers if own.table.patches and not own.table.rewinds else 0
                for name, own in creations.items()
            }
            with catalog.creating([*creations.values(), *filter(None, resets)], True):
                for name, creation in creations.items():
                    self._write_history(creation, spared[name])
                self._stream(spared, {n: (own, held.get(n)) for n, own in creations.items()})

    def _write_history(self, creation: pb.Creation, spared: int) -> None:
        layers = self._changes[creation.table.spec.name][spared:]
        if history := self._histories.get(creation.table.spec.name):
            layers = [history.settled(creation.step)]
        for changes in layers:
            write_history(self._connection, creation.table, changes)

    def _holding(self) -> contextlib.AbstractContextManager[dict[str, Held]]:
        """Asynchronous trainers are not fenced, so beside them any table may yet change."""
        whole = self._weights_only or not self._catalog.job.is_synchronous
        return holding(self._catalog, {} if whole else self._layers, self._increments)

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

    def _stream(self, spared: dict[str, int], targets: Any) -> None:
        """Check the layers beyond the spared ones and, if there are `targets`, fill those."""
        places = [
            (name, depth, place)
            for name, own in self._layers.items()
            for depth in range(spared.get(name, 0), len(own))
            for place in range(len(own[depth][1].parts))
        ]
        places.sort(key=lambda own: own[2])  # Tables take turns, as they may be on other shards.
        rows = sum(self._layers[name][depth][1].parts[at].rows for name, depth, at in places)
        action, plan = "loading" if targets else "verifying", (self._manifest.id, targets)
        with progress(action, rows if self._helpers.ranks == 1 else None) as self._advance:
            for depth in range(max(map(len, self._layers.values()))):  # Each goes over the last.
                tasks = [own for own in places if own[1] == depth]
                ends = self._check_order(tasks, self._helpers.share(self._streaming, plan, tasks))
                for name in targets if targets and not depth else ():
                    self._filling(*targets[name]).delete_between(ends[name])

    def _check_order(self, tasks: list[_Place], results: list[Any]) -> dict[str, list[Span]]:
        """Returns the first and last id of each table's parts."""
        ends: dict[str, list[Span]] = {name: [] for name in self._layers}
        for (name, depth, place), ((first, last),) in zip(tasks, results):
            if ends[name] and first <= ends[name][-1][1]:
                manifest, table = self._layers[name][depth]
                raise CheckpointError(
                    f"{manifest.folder / table.parts[place].file} is out of order"
                )
            ends[name].append((first, last))
        return ends

    @contextlib.contextmanager
    def _streaming(self, plan: _Plan) -> Iterator[Work | None]:
        """Each task gives its part's first and last id."""
        checkpoint, targets = plan
        if self._helpers.is_helper and targets:
            self._catalog.job.claim("load a checkpoint")

        def stream(task: _Place) -> list[Task[Any]]:
            name, depth, place = task
            manifest, table = self._layers[name][depth]
            block = read_part(manifest.folder, table, part := table.parts[place])
            if fault := fault_in(table, block):
                raise CheckpointError(f"{manifest.folder / part.file} {fault}")
            if targets:
                past = self._histories.get(name)
                self._filling(*targets[name]).write(depth, block, self._weights_only, past)
            self._advance(part.rows)
            return [Task[Any]().run(tuple, block.ids.view(np.uint64)[[0, -1]].tolist())]

        yield stream if checkpoint == self._manifest.id else None

    def _filling(self, creation: pb.Creation, held: Held | None) -> Filling:
        layers = [table for _, table in self._layers[creation.table.spec.name]]
        return Filling(self._connection, creation, layers, held)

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
            record.unsaved = False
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
                take_settings(spec, old.spec)
        return spec


def _as_patch(creation: pb.Creation, held: Held) -> pb.Creation | None:
    """Make it a patch, if the table can take one. One that goes back needs a second creation.

    That gives the table a new generation, as no copy of its later rows may be continued.
    """
    record, old = creation.table, held.found.table
    if not continues(record, old):
        return None
    record.rewinds = held.has_moved_on or held.found.horizon > creation.horizon
    reset = copy.deepcopy(creation) if record.rewinds else None
    if reset:
        reset.table.generation = random_generation()
        in_place_of(reset.table, old)
    record.patches = old.generation
    return reset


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
