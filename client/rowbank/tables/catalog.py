"""Creating, replacing and dropping tables, atomically although no shard coordinates.

A table is created hidden on every shard, filled, and then published under its name: first on the
shard with the lowest identity, which settles races, then on the rest. Whoever finds a table
published on one shard and hidden on another completes the job.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rowbank_proto.calls import MIRROR_JOB
from rowbank_proto.errors import DataLost, Error, Moved, ShardUnavailable, TableNotFound
from rowbank_proto.limits import HASH_VERSION
from rowbank_proto.specs import covers, handle_of
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..job.job import Job, claim_namespace
from ..net.connection import Connection
from ..net.link import Link
from .bound import BoundTable
from .config import stored_optimizer
from .planner import plan
from .survey import Found, Survey

T = TypeVar("T")

_RETRY_PAUSES = (0.0, 0.02, 0.1, 0.5)  # For a catalog that is being changed while it is read.


def random_generation() -> int:
    return (secrets.randbelow(2**47 - 1) + 1) << 16


def in_place_of(record: table_pb2.Table, old: table_pb2.Table) -> None:
    """Make a new table take over the rows of one with the same cells, when it is published."""
    record.resets = old.generation
    for index, cell in enumerate(record.cells):
        cell.handle = handle_of(old, index)


def shape_of(spec: table_pb2.TableSpec) -> str:
    rows = spec.num_embeddings or "open ids"
    return f"{rows} x {spec.dim} in {table_pb2.RowType.Name(spec.row_type)}"


def same_rows(spec: table_pb2.TableSpec, other: table_pb2.TableSpec) -> bool:
    """Whether two tables have rows of one width and type, however many."""
    return (spec.dim, spec.row_type) == (other.dim, other.row_type)


def _succeeds(record: table_pb2.Table, old: table_pb2.Table) -> bool:
    """Whether modules that have the old record can carry on with this one."""
    if set(record.shards).isdisjoint(old.shards) and record.generation != old.generation:
        return record.spec.dim == old.spec.dim  # One of them is on a fallback.
    large_enough = covers(record.spec.num_embeddings, old.spec.num_embeddings)
    return record.lineage == old.lineage and same_rows(record.spec, old.spec) and large_enough


def _version_of(record: table_pb2.Table) -> tuple[int, float]:
    """This changes when a table is loaded or reset, or has a loss accepted."""
    return record.generation, record.confirmed


def _traits(bound: BoundTable) -> tuple[int, ...]:
    """What a layout depends on."""
    return bound.record.generation, bound.spec.num_embeddings, bound.in_doubt, bound.switches


class Catalog:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.connection = job.connection
        self.version = 0  # Rises whenever a bound table's record or validity changes.
        self.openings: collections.Counter[str] = collections.Counter()
        self.bound: dict[str, BoundTable] = {}
        self.asked_sizes: dict[int, int] = {}  # This rank's last `num_embeddings`, by lineage.
        self.inherited_steps: dict[int, int] = {}  # By generation, as earlier jobs left them.
        # The `_version_of` each table that earlier jobs left with its shards at different steps.
        self._uneven: set[tuple[int, float]] = set()
        self._lock = threading.RLock()
        self._switches = 0  # The connection's, at the last refresh.
        job.on_claim = self._tidy

    def survey(self, names: Sequence[str] = ()) -> Survey:
        return Survey(self.connection, names)

    def find(self, names: Sequence[str], survey: Survey | None = None) -> list[Found]:
        """Find tables. Shards answer at slightly different times, so a contradiction is retried."""
        for pause in _RETRY_PAUSES:
            time.sleep(pause)
            with contextlib.suppress(DataLost):
                return list(map((survey or self.survey(names)).find, names))
            survey = None
        return list(map(self.survey(names).find, names))

    def bind(self, found: Found) -> BoundTable:
        record = table_pb2.Table()
        record.CopyFrom(found.table)
        with self._lock:
            bound = self.bound.get(record.spec.name)
            if bound and found.switches < bound.switches:  # Another thread has seen a move since.
                return bound
            same = bound and bound.record.generation == record.generation
            if bound and same and covers(bound.spec.num_embeddings, record.spec.num_embeddings):
                # The listing may be older than a resize that another thread has seen.
                record.spec.num_embeddings = bound.spec.num_embeddings
            if bound and not _succeeds(record, bound.record):
                self._forget(bound.name)
                bound = None
            if bound is None:
                bound = self.bound[record.spec.name] = BoundTable(record)
                bound.ask_shards = functools.partial(self._follow, bound.name)
                bound.check_sound = functools.partial(self._check_sound, bound.name)
            if bound.spec.optimizer.rule != record.spec.optimizer.rule:
                bound.use(stored_optimizer(record.spec))
            in_doubt = found.rolled_back or _version_of(record) in self._uneven
            before = _traits(bound)
            bound.record, bound.in_doubt, bound.switches = record, in_doubt, found.switches
            self.version += before != _traits(bound)
            return bound

    def refresh(self) -> None:
        """Follow the bound tables that were loaded, resized or moved, and retire dropped ones."""
        survey, fallback = self.survey(), self.connection.fallback
        switches = survey.view.switches
        for name, bound in list(self.bound.items()):
            if name not in survey.published:
                if not (fallback and fallback.is_in_use):  # It may only be lagging.
                    self._forget(name)
            elif (
                bound.switches != switches
                or survey.published[name] != [bound.record.generation]
                or shape_of(survey.record(bound.record.generation).spec) != shape_of(bound.spec)
            ):
                self.bind(self.find([name], survey)[0])
        self._switches = switches

    def catch_up(self) -> None:
        """Refresh, if the connection has followed a move since the last time."""
        if self._switches != self.connection.view.switches:
            self.refresh()

    def following(self, attempt: Callable[[], T]) -> T:
        """Try again if a table was replaced or moved meanwhile. `attempt` must check its tables."""

        def where_they_are() -> T:
            self.catch_up()
            for pause in _RETRY_PAUSES:
                try:
                    return attempt()
                except Moved:
                    raise
                except TableNotFound:
                    time.sleep(pause)
                    self.refresh()
            return attempt()

        return self.connection.following(where_they_are)

    def design(self, survey: Survey, specs: Sequence[table_pb2.TableSpec]) -> list[table_pb2.Table]:
        """Records for new tables, placed by the planner."""
        cells = plan(specs, survey.loads({spec.name for spec in specs}))
        shards = [link.identity for link in survey.links]
        return [
            self.renew(
                table_pb2.Table(
                    spec=spec,
                    lineage=random_generation(),
                    cells=cells[spec.name],
                    shards=shards,
                    hash_version=HASH_VERSION,
                )
            )
            for spec in specs
        ]

    def renew(self, old: table_pb2.Table) -> table_pb2.Table:
        """A copy of a record, for a new set of rows in the same cells."""
        record = table_pb2.Table()
        record.CopyFrom(old)
        record.generation = random_generation()
        for name in ("origin", "patches", "last_patch", "bookmark", "moves", "destination"):
            record.ClearField(name)  # type: ignore[arg-type]
        record.resets, record.rewinds = 0, False
        for cell in record.cells:
            cell.handle = 0
        record.epoch, record.job = self.job.epoch, self.job.team.job
        record.opening = self.openings[record.spec.name]
        return record

    @contextlib.contextmanager
    def creating(self, creations: Sequence[pb.Creation], replace: bool) -> Iterator[None]:
        """Fill the hidden tables in the block; all are published at its end, or none is.

        Without `replace`, a table that has the name by then keeps it.
        """
        generations = [creation.table.generation for creation in creations]
        try:
            self.alter(create=creations)
            yield
        except BaseException as error:
            if not isinstance(error, ShardUnavailable):  # Else the next job clears them away.
                with contextlib.suppress(Error):
                    self.alter(drop=generations)
            raise
        everywhere = set.intersection(*(set(creation.table.shards) for creation in creations))
        links = [link for link in self.connection.links if link.identity in everywhere]
        leader = min(links, key=lambda link: link.identity)
        publish = [pb.Publication(generation=g, replace=replace) for g in generations]
        leader.call("Alter", pb.AlterRequest(publish=publish))
        names = [creation.table.spec.name for creation in creations]
        survey = self.survey(names)
        won = {g for known in (*survey.published.values(), *survey.patches.values()) for g in known}
        self.complete(survey, names)
        if lost := [generation for generation in generations if generation not in won]:
            self.alter(drop=lost)

    def alter(
        self,
        create: Sequence[pb.Creation] = (),
        publish: Sequence[table_pb2.Table] = (),
        advance: Sequence[pb.Creation] = (),
        drop: Sequence[int] = (),
    ) -> None:
        """Make one change on each shard, to those of the tables that it has."""

        def alter(link: Link) -> None:
            own = (record.generation for record in publish if link.identity in record.shards)
            request = pb.AlterRequest(
                create=[one for one in create if link.identity in one.table.shards],
                publish=[pb.Publication(generation=g, replace=True) for g in own],
                advance=[one for one in advance if link.identity in one.table.shards],
                drop=drop,
            )
            if request.ByteSize():
                link.call("Alter", request)

        view = self.connection.view
        left = self.connection.by_identity.keys() - {link.identity for link in view.links}
        if any(left.intersection(one.table.shards) for one in create):
            raise Moved("a new table was placed on a shard that has since been retired")
        if create or publish or advance:
            self.connection.each(alter)
        else:
            self.connection.following(lambda: self.connection.each(alter))

    def complete(self, survey: Survey, names: Sequence[str]) -> None:
        """Publish everywhere those of the named tables that are published somewhere."""
        published = {g for name in names for g in survey.published.get(name, ())}
        published |= survey.unfinished_patches()

        def publish(link: Link) -> None:
            owed = [
                pb.Publication(generation=g, replace=True)
                for g in sorted(published)
                if link in survey.states[g] and survey.states[g][link].hidden
            ]
            if owed:
                link.call("Alter", pb.AlterRequest(publish=owed))

        self.connection.each(publish)

    def configure(self, records: Sequence[table_pb2.Table]) -> None:
        def configure(link: Link) -> None:
            if own := [record for record in records if link.identity in record.shards]:
                link.call("Alter", pb.AlterRequest(configure=own))

        self.connection.each(configure)

    def drop(self, name: str, missing_ok: bool) -> None:
        self.connection.check_writable(f"drop table {name!r}")
        self.job.drain()
        survey = self.survey([name])
        if name not in survey.published:
            if not missing_ok:
                survey.find(name)
            return
        with self.job.changing(f"drop table {name!r}"):
            self.alter(drop=survey.published[name])
            self._forget(name)

    def drop_namespace(self, namespace: str) -> None:
        connection = self.connection
        connection.check_writable(f"drop namespace {namespace!r}")
        self.job.drain()
        known = {name for listing in self.survey().listings for name in listing.namespaces}
        if namespace not in known:
            raise TableNotFound(
                f"there is no namespace {namespace!r}; there are {sorted(known)[:20]}"
            )
        if namespace == connection.options.namespace:
            with self.job.changing(f"drop namespace {namespace!r}"):
                self.alter(drop=list(self.survey().states))
                self.refresh()
            return
        options = dataclasses.replace(connection.options, namespace=namespace, transport="grpc")
        addresses = [link.address for link in connection.links]
        with contextlib.closing(Connection(addresses, options)) as other:
            other.greet()
            claim = functools.partial(claim_namespace, other, secrets.token_hex(16))
            other.fleet.shared_header.epoch = other.following(claim)
            drop = list(Survey(other).states)
            other.following(lambda: other.broadcast("Alter", pb.AlterRequest, drop=drop))

    def _follow(self, name: str) -> None:
        self.bind(self.find([name])[0])

    def _check_sound(self, name: str) -> None:
        bound = self.bind(found := self.find([name])[0])
        found.check_sound(self.connection.options.namespace, "trained", at_rest=bound.in_doubt)

    def _forget(self, name: str) -> None:
        with self._lock:
            if bound := self.bound.pop(name, None):
                bound.gone = True
                self.version += 1

    def _tidy(self) -> None:
        """Finish or undo the replacements that an earlier job left half done."""
        survey = self.survey()
        self.complete(survey, list(survey.published))
        survey = self.survey() if survey.unfinished_patches() else survey
        named = {g for known in survey.published.values() for g in known}
        old = [g for g in survey.states if survey.record(g).epoch < self.job.epoch]
        self.inherited_steps = {g: max(s.step for s in survey.states[g].values()) for g in old}
        orphans = [survey.record(generation) for generation in old if generation not in named]
        if self.job.team.job.startswith(MIRROR_JOB):  # It carries on with the copies under way.
            orphans = [own for own in orphans if own.patches or not own.HasField("bookmark")]
        self.alter(drop=[record.generation for record in orphans])
        # A synchronous job takes no step without this rank, so the tables are at rest.
        for generation in named if self.job.is_synchronous else ():
            record, states = survey.record(generation), survey.states[generation]
            holders = {cell.shard for cell in record.cells}
            held = [state for link, state in states.items() if link.identity in holders]
            if len({state.step for state in held}) > 1:
                self._uneven.add(_version_of(record))
                if bound := self.bound.get(record.spec.name):
                    bound.in_doubt, self.version = True, self.version + 1
