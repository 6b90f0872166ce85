"""A move from its plan to its end: copy, catch up, pause, copy the rest, and switch.

All progress is in the arrivals' bookmarks, so a mover that starts anew carries on from there.
"""

import collections
import contextlib
import copy
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from rowbank_proto.errors import (
    DataLost,
    InvalidInput,
    Moved,
    SnapshotLost,
    StorageError,
    TableNotFound,
)
from rowbank_proto.limits import RESIDENT_FRACTION
from rowbank_proto.sizes import format_size
from rowbank_proto.specs import extent_of
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Cell, Table

from ..net.fleet import IDLE_WATCH_SECONDS
from ..net.link import Link
from ..tables.catalog import Catalog
from ..tables.increments import Increments, persist
from ..tables.planner import Load, cell_bytes
from ..tables.rows import RowBlock
from ..tables.survey import Found, Survey
from ..tables.table_copy import make_pass, oldest_record
from ..utils.progress import progress
from .arrivals import ArrivalCopy, is_for, new_arrival
from .destinations import ID_BYTES, laid_out, row_bytes, rows_in, spread, staying
from .pace import Pace
from .participants import Participants
from .switch import Switch

# It switches once a pass is this short, or no longer much shorter than the one before.
_SHORT_SECONDS, _GAIN = 0.1, 0.8
_NOTICE_SECONDS = 2 * IDLE_WATCH_SECONDS
_IDLE_SECONDS = 5.0  # After which a table that is still hidden is taken to be abandoned.
_DISK_FACTOR = 3  # An arriving row is in the log, and then in a recovery point and in RocksDB.


class Transfer(NamedTuple):
    """What one shard gets of one table. The sizes are estimates."""

    namespace: str
    table: str
    link: Link
    rows: int
    bytes: int


class Mover:
    def __init__(self, participants: Participants, rate: int | None = None) -> None:
        """`rate` is in bytes a second. This makes the plan, and changes nothing."""
        self._participants, self._pace = participants, Pace(participants, rate)
        self._cells: dict[int, list[Cell]] = {}  # Each table's destination, by generation.
        self._increments, self._last_pass = Increments(), math.inf  # That is in seconds.
        self._hidden: dict[str, tuple[object, float]] = {}  # By namespace: what, and since when.
        self._advance: Callable[[int], None] = lambda rows: None
        self.bytes = self.first_bytes = 0  # In all, and apart from catching up.
        self.pause = 0.0
        self._plan()

    def transfers(self) -> list[Transfer]:
        sizes: dict[tuple[str, str, Link], list[float]] = collections.defaultdict(lambda: [0, 0])
        for namespace, found in self._tables:
            spec = found.table.spec
            for cell in (own for own in self._cells[found.table.generation] if not own.handle):
                size = sizes[
                    namespace, spec.name, self._participants.connection.by_identity[cell.shard]
                ]
                size[0] += rows_in(found, cell)
                size[1] += rows_in(found, cell) * row_bytes(spec, cell)
        return [Transfer(*key, *map(round, size)) for key, size in sizes.items()]

    def check_room(self) -> None:
        transfers = self.transfers()
        for link in self._participants.new:
            needed = _DISK_FACTOR * sum(own.bytes for own in transfers if own.link is link)
            values = self._participants.stats[link].values
            # What an earlier run has copied is on the disk already.
            copied = (
                values["cold_bytes"] + values["log_bytes"] if self._participants.is_under_way else 0
            )
            if needed > (free := int(values["free_disk_bytes"])) + copied:
                raise StorageError(
                    f"shard {link.address} needs {format_size(needed)} of disk for the move, and"
                    f" has {format_size(free)} free; give it more, or list more shards"
                )
            resident = sum(
                cell_bytes(found.table.spec, cell)
                for _, found in self._tables
                for cell in self._cells[found.table.generation]
                if found.table.spec.resident and cell.shard == link.identity
            )
            if resident > RESIDENT_FRACTION * link.info.hot_bytes:
                raise InvalidInput(
                    f"resident tables would need {format_size(int(resident))} of shard"
                    f" {link.address}, whose hot tier has {format_size(link.info.hot_bytes)}; raise"
                    " its --hot-memory, or list more shards"
                )

    def is_needed(self) -> bool:
        participants = self._participants
        members = participants.roster.members or [
            pb.Member(identity=x.identity, address=x.address) for x in participants.old
        ]
        if participants.is_under_way or not (
            participants.goal.table or list(members) == list(participants.goal.members)
        ):
            return True
        records = ((found.table, self._record(found.table, None)) for _, found in self._tables)
        return any(_placement(old) != _placement(new) for old, new in records)

    def run(self) -> None:
        participants = self._participants
        if not self.is_needed():
            return
        self.check_room()
        with progress("moving", sum(own.rows for own in self.transfers())) as self._advance:
            timeout = participants.connection.options.timeout
            participants.end(persist(self._attempt, lambda: self.bytes, timeout, self._recover))
        switched = time.monotonic()
        with progress("removing the old copies", None), contextlib.suppress(Moved):
            for namespace in sorted({own.namespace for own in self.transfers()}):
                while _has_strays(participants.catalog(namespace).survey()):
                    time.sleep(0.05)
        if (
            participants.joining == participants.new
        ):  # Idle clients have yet to ask a shard that will stop.
            time.sleep(max(switched + _NOTICE_SECONDS - time.monotonic(), 0))

    def _attempt(self) -> pb.Roster | None:
        """Make one pass, and switch if it is time to."""
        namespaces, started = self._participants.begin(), time.monotonic()
        for namespace in namespaces:
            self._pass(namespace, is_last=False)
        before, self._last_pass = self._last_pass, time.monotonic() - started
        if _SHORT_SECONDS < self._last_pass < _GAIN * before:
            return None
        if any(time.monotonic() < since + _IDLE_SECONDS for _, since in self._hidden.values()):
            time.sleep(0.05)  # A job is making or loading a table.
            return None
        started = time.monotonic()
        roster = Switch(self._participants).run(lambda own: self._pass(own, is_last=True))
        self.pause = time.monotonic() - started
        return roster

    def _recover(self) -> None:
        self._participants.settle()
        self._plan()
        self._last_pass = math.inf

    def _plan(self) -> None:
        """Choose cells for the tables that have none yet."""
        participants, goal = self._participants, self._participants.goal
        self._tables: list[tuple[str, Found]] = []
        for namespace in participants.namespaces():
            survey = (catalog := participants.catalog(namespace)).survey()
            names = sorted({*survey.published, *filter(None, [goal.table])})
            self._tables += [(namespace, found) for found in catalog.find(names, survey)]
        tables = [found for _, found in self._tables]
        for namespace, found in self._tables:
            found.check_sound(namespace, "moved", at_rest=False)
        infos = (link.info for link in participants.new)
        loads = [Load(own.identity, own.host, own.hot_bytes, own.warm_bytes) for own in infos]
        if not goal.table:
            cells = spread(tables, loads, {link.identity for link in participants.joining})
        else:
            cells = {own.table.generation: self._for_one(own.table, survey) for own in tables}
        self._cells = cells | self._cells

    def _for_one(self, record: Table, survey: Survey) -> list[Cell]:
        """A table's cells, when only one table of its namespace moves."""
        if set(record.shards) - self._participants.connection.by_identity.keys():
            raise InvalidInput(
                f"table {record.spec.name!r} was placed on shards that this connection lacks;"
                " connect to them all, or run rowbank reshard first"
            )
        if record.spec.name != self._participants.goal.table:
            return staying(record)
        spec = copy.deepcopy(record.spec)
        spec.sharding = self._participants.goal.sharding
        return laid_out(record, spec, survey.loads({spec.name}))

    def _pass(self, namespace: str, is_last: bool) -> list[pb.TableState]:
        """Bring a namespace's arrivals up to date, and return its tables as they are to be."""
        survey = (catalog := self._participants.catalog(namespace)).survey()
        half = (g for own in survey.published.values() for g in own)
        if survey.unfinished_patches() or any(
            s.hidden for g in half for s in survey.states[g].values()
        ):
            catalog.complete(survey, list(survey.published))
            survey = catalog.survey()
        self._note_hidden(namespace, survey)
        try:
            tables = {name: survey.find(name) for name in survey.published}
        except DataLost as error:  # A drop is under way. If not, the next plan raises this.
            raise SnapshotLost(str(error)) from None
        arrivals = self._arrivals(catalog, survey, [found.table for found in tables.values()])
        if is_last and any(arrival.is_in_first_pass for arrival in arrivals.values()):
            raise SnapshotLost("a table has yet to be copied")
        if arrivals:
            self._copy(catalog, arrivals, is_last)
        return [
            pb.TableState(
                table=self._record(found.table, arrivals.get(name)),
                step=found.step,
                horizon=found.horizon,
                has_forgotten=found.has_forgotten,
            )
            for name, found in tables.items()
        ]

    def _note_hidden(self, namespace: str, survey: Survey) -> None:
        states = (state for listing in survey.listings for state in listing.tables if state.hidden)
        hidden = [
            (s.table.generation, s.rows) for s in states if not (s.table.moves or s.table.patches)
        ]
        if not hidden:
            self._hidden.pop(namespace, None)
        elif hidden != self._hidden.get(namespace, (None,))[0]:
            self._hidden[namespace] = hidden, time.monotonic()

    def _arrivals(
        self, catalog: Catalog, survey: Survey, tables: list[Table]
    ) -> dict[str, ArrivalCopy]:
        """The copies to carry on or to start. Any others are dropped."""
        stored = [g for g in survey.states if survey.record(g).moves]
        whole = filter(None, (oldest_record(survey, generation) for generation in stored))
        spoiled = self._increments.whole
        records, arrivals = {own.moves: own for own in whole if own.moves not in spoiled}, {}
        for source in tables:
            record = records.get(source.generation)
            if record is None or not is_for(record, source):
                if source.generation not in self._cells:
                    raise TableNotFound(f"table {source.spec.name!r} is newer than the plan")
                record = new_arrival(catalog, source, self._cells[source.generation])
            if record.cells:
                arrivals[source.spec.name] = ArrivalCopy(record, source)
        catalog.alter(
            drop=sorted(set(stored) - {own.record.generation for own in arrivals.values()})
        )
        spoiled -= {source.generation for source in tables}
        return arrivals

    def _copy(self, catalog: Catalog, arrivals: dict[str, ArrivalCopy], is_last: bool) -> None:
        def since(source: Table, shard: str) -> pb.Position | None:
            arrival = arrivals[source.spec.name]
            is_its_own = arrival.record.moves == source.generation
            return arrival.since(source, shard) if is_its_own else None

        is_first = any(arrival.is_in_first_pass for arrival in arrivals.values())

        def count(block: RowBlock) -> None:
            size = block.weights.nbytes + sum(own.nbytes for own in block.state.values())
            self.bytes += (size := size + ID_BYTES * len(block.ids))
            if is_first:
                self.first_bytes += size
                self._advance(len(block.ids))
            if not is_last:  # Training waits for the last pass.
                self._pace.rest(size, is_first)

        with self._increments.snapshot(catalog, list(arrivals), since, for_move=True) as snapshot:
            snapshot.check_sound("moved")
            for name, arrival in arrivals.items():
                source = snapshot.tables[name].table
                if source.generation != arrival.record.moves:
                    raise SnapshotLost(f"table {name!r} must be copied anew")
                arrival.follow(source)
            make_pass(snapshot, catalog, list(arrivals.values()), count)

    def _record(self, source: Table, arrival: ArrivalCopy | None) -> Table:
        record, goal = copy.deepcopy(source), self._participants.goal
        record.shards[:] = [link.identity for link in self._participants.new]
        del record.cells[:]
        record.cells.extend(
            arrival.record.destination if arrival else self._cells[source.generation]
        )
        if source.spec.name == goal.table:
            record.spec.sharding = goal.sharding
        return record


def _placement(record: Table) -> tuple[object, ...]:
    return set(record.shards), list(map(extent_of, record.cells)), record.spec.sharding


def _has_strays(survey: Survey) -> bool:
    return any(state.has_strays for listing in survey.listings for state in listing.tables)
