"""Keeping a second namespace up to date with a first.

New tables are copied while hidden, and the changes to the others go into patches. One call to each
shard then publishes them all. All progress is in the tables' bookmarks, so the mirror has no state.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

from rowbank_proto.arrays import DELETED, STORED
from rowbank_proto.calls import MIRROR_JOB
from rowbank_proto.errors import Fenced, InvalidInput, TableNotFound
from rowbank_proto.specs import check_spec, covers
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import RowType, Table, TableSpec

from ..job.job import Job
from ..job.team import Team
from ..net.connection import Connection
from ..net.options import Options
from ..sharding import ColumnWise
from ..tables.catalog import Catalog
from ..tables.config import optimizer_spec, sharding_text
from ..tables.increments import Increments, persist
from ..tables.rollbacks import check_replacing, descends_from
from ..tables.rows import RowBlock, column_slices
from ..tables.snapshot import Snapshot
from ..tables.survey import Found, Survey
from ..tables.table_copy import TableCopy, make_pass, oldest_record, positions_of
from ..tables.update_rules import SGD
from ..utils.checks import one_of, row_type_of
from ..utils.progress import progress


class NothingToMirror(InvalidInput):
    """The source has no tables: not yet, or because it has lost them."""


class _Weights(TableCopy):
    """A copy without optimizer state, or the counts of ids that await admission."""

    def convert(self, block: RowBlock) -> RowBlock:
        assert block.history is not None
        block.state, stored = {}, block.history["flags"] == STORED
        block.history["flags"][~stored] = DELETED  # Such an id may have had a row before.
        return block.select(stored) if self.is_in_first_pass else block


class Mirror:
    """Writes to the target as a job of its own, which any trainer there fences."""

    def __init__(
        self, source: Catalog, addresses: list[str], options: Options, with_state: bool, dtype: Any
    ) -> None:
        one_of(with_state, "with_state", True, False)
        self._source, self._with_state = source, with_state
        self._row_type = None if dtype is None else row_type_of(dtype)
        self._increments = Increments()
        self._published: list[pb.Creation] = []
        self.rows = 0  # How many it has sent.
        self.step = 0  # The highest of any table, at the last round.
        with contextlib.ExitStack() as stack:
            connection = Connection(addresses, dataclasses.replace(options, mode="sync"))
            stack.callback(connection.close)
            connection.check_writable("mirror to it")
            connection.greet()
            job = Job(connection, Team(MIRROR_JOB + uuid.uuid4().hex))
            stack.callback(job.close)
            job.before_claim, self._target = self._check_target, Catalog(job)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def run_round(self) -> None:
        """Bring the target up to the source's present step."""
        timeout = self._source.connection.options.timeout
        try:
            self.step = persist(self._attempt, lambda: self.rows, timeout)
        except Fenced:
            raise Fenced(
                "the mirror has stopped, as a trainer or another mirror now writes to"
                f" namespace {self._target.connection.options.namespace!r}"
            ) from None

    def report_lag(self) -> None:
        """Tell the target how far the source has got since the last round."""
        steps, behind = _steps(self._source.survey()), []
        for creation in self._published:
            bookmark = creation.table.bookmark
            if steps.get(bookmark.generation, 0) > bookmark.latest_step:
                bookmark.latest_step = steps[bookmark.generation]
                behind.append(creation)
        with contextlib.suppress(TableNotFound, InvalidInput):  # The next round sees to that.
            self._target.alter(advance=behind)

    def _attempt(self) -> int | None:
        """Make one pass. If it ends the round, give the highest step of any table."""
        target, self._published = self._target, []
        if not self._source.survey().published:
            namespace = self._source.connection.options.namespace
            raise NothingToMirror(
                f"namespace {namespace!r} has no tables to mirror; the target is kept"
            )
        target.job.claim("mirror to it")
        survey = target.survey()
        if survey.unfinished_patches() or any(len(g) > 1 for g in survey.published.values()):
            target.complete(survey, list(survey.published))
            survey = target.survey()
        records = [record for g in survey.states if (record := oldest_record(survey, g))]
        hidden = {g for g, own in survey.states.items() if all(s.hidden for s in own.values())}
        records = self._continuable(records, hidden)
        # A hidden copy is newer than the table that it is to replace, so it comes first.
        candidates: dict[str, list[Table]] = {}
        for record in sorted(records, key=lambda record: record.generation not in hidden):
            candidates.setdefault(record.spec.name, []).append(record)

        def copy_of(source: Table) -> TableCopy | None:
            fitting = (r for r in candidates.get(source.spec.name, ()) if self._fits(r, source))
            return next(map(self._copy, fitting), None)

        def since(source: Table, shard: str) -> pb.Position | None:
            return copy.since(source, shard) if (copy := copy_of(source)) else None

        with self._increments.snapshot(self._source, None, since) as snapshot:
            if not snapshot.tables:
                return None
            snapshot.check_sound("mirrored")
            copies = {name: copy_of(found.table) for name, found in snapshot.tables.items()}
            kept = {copy.record.generation for copy in copies.values() if copy}
            target.alter(drop=sorted(hidden - kept))
            new = [snapshot.tables[name].table for name, copy in copies.items() if not copy]
            every = [*filter(None, copies.values()), *self._design(survey, new)]
            for copy in every:
                self._follow_settings(copy.record, snapshot.tables[copy.name].table)
            if first := [copy for copy in every if copy.is_in_first_pass]:
                rows = sum(snapshot.tables[copy.name].rows for copy in first)
                with progress("mirroring", rows) as advance:
                    self._increments.whole -= {copy.bookmark.generation for copy in first}
                    make_pass(snapshot, target, first, self._counter(advance))
                return None
            self._switch(snapshot, survey, every, hidden)
        return max(found.step for found in snapshot.tables.values())

    def _switch(
        self, snapshot: Snapshot, survey: Survey, copies: list[TableCopy], hidden: set[int]
    ) -> None:
        target, count = self._target, self._counter(lambda rows: None)
        drafts = [copy for copy in copies if copy.record.generation in hidden]
        patches, unchanged = [], []
        for copy in copies:
            found, generation = snapshot.tables[copy.name], copy.record.generation
            if copy not in drafts:
                copy.mark(snapshot)
                if _differs(survey, copy.record, found) or snapshot.has_changes(copy.name):
                    record = target.renew(copy.record)
                    record.patches = generation
                    record.bookmark.CopyFrom(copy.bookmark)
                    patches.append(patch := self._copy(record))
                    patch.known_step = copy.known_step
                else:
                    unchanged.append(copy.creation(found))
        target.alter(create=[patch.creation(snapshot.tables[patch.name]) for patch in patches])
        for patch in patches:
            patch.send(snapshot, target, count)
        make_pass(snapshot, target, drafts, count)
        gone = [
            g for name, own in survey.published.items() if name not in snapshot.tables for g in own
        ]
        target.alter(publish=[c.record for c in drafts + patches], advance=unchanged, drop=gone)
        self._published = [copy.creation(snapshot.tables[copy.name]) for copy in copies]

    def _continuable(self, records: list[Table], hidden: set[int]) -> list[Table]:
        """The copies that the source descends from. Others may be the best that is left of it."""
        by_time: dict[float, list[Table]] = {}  # Those of one snapshot have the same positions.
        for record in records:
            by_time.setdefault(record.bookmark.time, []).append(record)
        for made, copies in list(by_time.items()):
            steps = {copy.bookmark.generation: copy.bookmark.latest_step for copy in copies}
            if not descends_from(self._source, positions_of(copies[0].bookmark), steps):
                names = [copy.spec.name for copy in copies if copy.generation not in hidden]
                check_replacing(self._source, names, "the mirror", made, "mirrored")
                del by_time[made]
        return [record for copies in by_time.values() for record in copies]

    def _check_target(self, listings: list[pb.Listing]) -> None:
        """Refuse a target whose tables are anything but a mirror of this source."""
        source, target = self._source.connection, self._target.connection
        namespace, sources = target.options.namespace, self._source.survey()
        ours = {link.identity for link in source.links}
        if namespace == source.options.namespace and ours & target.by_identity.keys():
            raise InvalidInput(
                f"namespace {namespace!r} cannot be mirrored onto its own shards; choose other"
                " shards or another namespace"
            )
        records = [state.table for listing in listings for state in listing.tables]
        way_out = "choose another namespace, or drop that one first"
        epoch = max(listing.epoch for listing in listings)
        if records and any(x.epoch == epoch and not x.job.startswith(MIRROR_JOB) for x in listings):
            raise InvalidInput(
                f"a job has written to namespace {namespace!r} of the target, and a mirror never"
                f" overwrites that; {way_out}"
            )
        lineages = {sources.record(generation).lineage for generation in sources.states}
        if records and not any(
            r.lineage in lineages
            or (
                r.bookmark.namespace == source.options.namespace
                and ours & set(r.bookmark.positions)
            )
            for r in records
        ):
            raise InvalidInput(
                f"namespace {namespace!r} of the target mirrors another source, of which it may be"
                f" the only copy; {way_out}"
            )

    def _fits(self, record: Table, source: Table) -> bool:
        """Whether a copy can be carried on."""
        spec, wanted = record.spec, self._spec(source)
        return (
            not record.patches
            and source.generation not in self._increments.whole
            and record.bookmark.generation == source.generation
            and (spec.row_type, spec.optimizer.rule) == (wanted.row_type, wanted.optimizer.rule)
            and record.bookmark.with_state == self._has_state(source)
            and covers(wanted.num_embeddings, spec.num_embeddings)
            and column_slices(record) == column_slices(source)
        )

    def _has_state(self, source: Table) -> bool:
        """Idle rows move by their state. Without it, every round would have to bring them all."""
        return self._with_state or source.drifts

    def _spec(self, source: Table) -> TableSpec:
        spec, slices = TableSpec(), len(column_slices(source))
        spec.CopyFrom(source.spec)
        # The slices stay, since per-row statistics depend on them. The target plans the rest.
        spec.resident = False
        spec.sharding = sharding_text(ColumnWise(slices) if slices > 1 else None)
        if self._row_type is not None and spec.row_type == RowType.FP32:
            spec.row_type = self._row_type  # type: ignore[assignment]
        if not self._has_state(source):
            spec.optimizer.CopyFrom(optimizer_spec(SGD()))
        spec.frozen |= not self._with_state
        return spec

    def _follow_settings(self, record: Table, source: Table) -> None:
        record.spec.CopyFrom(self._spec(source))
        record.optimizer_start = source.optimizer_start

    def _design(self, survey: Survey, sources: list[Table]) -> list[TableCopy]:
        specs = list(map(self._spec, sources))
        for spec in specs:
            check_spec(spec)
        records = self._target.design(survey, specs) if specs else []
        for record, source in zip(records, sources):
            record.lineage, record.hash_version = source.lineage, source.hash_version
            record.bookmark.namespace = self._source.connection.options.namespace
            record.bookmark.generation = source.generation
            record.bookmark.with_state = self._has_state(source)
        return list(map(self._copy, records))

    def _copy(self, record: Table) -> TableCopy:
        return (TableCopy if record.bookmark.with_state else _Weights)(record)

    def _counter(self, advance: Callable[[int], None]) -> Callable[[RowBlock], None]:
        def count(block: RowBlock) -> None:
            self.rows += len(block.ids)
            advance(len(block.ids))

        return count


def _steps(survey: Survey) -> dict[int, int]:
    return {g: max(state.step for state in own.values()) for g, own in survey.states.items()}


def _differs(survey: Survey, record: Table, found: Found) -> bool:
    """Whether a mirrored table lacks its source's step, horizon or settings."""
    holders = {cell.shard for cell in record.cells}
    return any(
        state.table.spec != record.spec
        or (link.identity in holders and (state.step, state.horizon) != (found.step, found.horizon))
        for link, state in survey.states[record.generation].items()
    )
