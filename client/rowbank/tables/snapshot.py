"""Holding tables as they were at one step, while training goes on."""

import contextlib
import functools
import math
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from rowbank_proto.errors import LimitExceeded, Moved, SnapshotLost, TableNotFound
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..job.job import unfinished_steps
from ..net.connection import View
from ..net.link import Link
from ..net.workers import Heartbeat
from .bound import BoundTable
from .catalog import Catalog
from .pages import SnapshotReader
from .survey import Survey

T = TypeVar("T")

_ATTEMPTS = 5  # To read a snapshot. Each but the last may meet a shard's restart, or a move.
_PATIENCE_SECONDS = 1.0  # For a half-committed step, before its trainer is taken for dead.
_RENEW_SECONDS = 2.0

# Given a table and a shard's identity: the position after which rows are wanted, or None for all.
Since = Callable[[table_pb2.Table, str], pb.Position | None]


# For a shard that had none of a table's rows at the time: all that it has now is new.
BEFORE_ARRIVAL = pb.Position(boot=1)


class NoSnapshot(SnapshotLost):
    """None could be taken, in all of the connection's timeout."""


class Snapshot(SnapshotReader):
    """Tables held at one step, in a `with` block. Reads raise SnapshotLost if a shard restarts."""

    def __init__(
        self,
        catalog: Catalog,
        names: Sequence[str] | None,
        since: Since | None = None,
        lenient: bool = False,
        for_move: bool = False,
    ) -> None:
        """`names` defaults to every table. If `lenient`, shards may be some steps or a patch apart.

        A snapshot that is to be copied has a `since`. One `for_move` has the marks of all
        deletions, and no half of even an asynchronous step.
        """
        self._for_move, self._for_copy = for_move, since is not None
        super().__init__(connection := catalog.connection, "", {}, ())
        self._since, self._lenient = since or (lambda *_: None), lenient
        self._renewals: list[Heartbeat] = []
        weakref.finalize(self, _stop, self._renewals)  # In case `close` is interrupted.
        catalog.job.drain()
        failed = math.inf  # When it first did. A recovery before that may take any time.
        while True:
            survey = catalog.survey(names or ())
            wanted = sorted(survey.published) if names is None else names
            records = [found.table for found in catalog.find(wanted, survey)]
            waited, self.time = max(time.monotonic() - failed, 0), time.time()
            try:
                listings = self._take(survey.view, records, waited > _PATIENCE_SECONDS)
                survey = Survey(connection, answers=(survey.view, listings))
                if survey.unfinished_patches() and not lenient:
                    raise SnapshotLost(
                        "a load or a mirror has reached some shards only; run it again, or let a"
                        " job write to the namespace, which completes it"
                    )
                self.tables = {name: survey.find(name) for name in wanted}
                for record in records:
                    now = self.tables[record.spec.name].table
                    if (now.generation, now.drifts) != (record.generation, record.drifts):
                        raise SnapshotLost(f"table {record.spec.name!r} keeps being replaced")
                break
            except BaseException as error:
                self.close()
                # The limit is that on open snapshots, which other readers will release.
                passing = isinstance(error, SnapshotLost | TableNotFound | LimitExceeded)
                if not passing or waited > connection.options.timeout:
                    raise
                failed = min(failed, time.monotonic())
                # Other readers try at once, so one that has waited long must not try less often.
                time.sleep(min(0.01 + waited / 4, 0.05))
        self.incremental = {
            r.spec.name for r in records if self._since(r, r.cells[0].shard) is not None
        }
        self.positions = {link.identity: own.position for link, own in zip(survey.links, listings)}
        lacking = {generation for listing in survey.listings for generation in listing.incomplete}
        # The tables whose deletions the shards can no longer all list. They must be read whole.
        self.incomplete = {
            n for n, found in self.tables.items() if found.table.generation in lacking
        }
        self.epoch = max(listing.epoch for listing in survey.listings)

    def _take(self, view: View, records: list[table_pb2.Table], overdue: bool) -> list[pb.Listing]:
        """Unless it is lenient, hold every shard, and take the snapshot only if they agree."""
        connection = self._connection
        self.name = name = uuid.uuid4().hex
        # A shard that joined the list after the tables were placed has nothing to hold.
        placed = {identity for record in records for identity in record.shards}
        self._links = every = view.links
        links = [link for link in every if link.identity in placed]
        # One at a time and in a fixed order, or two readers could each hold the other's shard.
        links.sort(key=lambda link: link.identity)
        holds = ((link, pb.SnapshotRequest(header=view.header(link), name=name)) for link in links)
        replies = [link.call("Hold", request) for link, request in holds if not self._lenient]
        self._synchronous = synchronous = all(reply.job != "async" for reply in replies)
        owed = unfinished_steps(links, replies) if self._for_move or synchronous else []
        if owed:
            self.close()
            for link, request in owed if overdue else ():
                if not link.info.read_only:
                    link.call("Finish", request)
            raise SnapshotLost(
                "a step is committed on some shards only; a job with a read-write token must"
                " connect to complete it"
            )

        def take(link: Link) -> pb.Listing:
            if link not in links:
                return link.call("List", pb.ListRequest(header=view.header(link)))
            request = pb.SnapshotRequest(header=view.header(link), name=name, marks=self._for_move)
            request.unheld, request.for_copy = self._lenient, self._for_copy
            for record in records:
                if any(cell.shard == link.identity for cell in record.cells):
                    request.tables.add(
                        generation=record.generation, since=self._since(record, link.identity)
                    )
            return link.call("Snapshot", request)

        for link in links:
            renewal = pb.SnapshotRequest(header=link.header(), name=name)
            renew = functools.partial(link.notify, "Renew", renewal, _RENEW_SECONDS)
            self._renewals.append(Heartbeat(_RENEW_SECONDS, renew))
        return connection.each(take, every)

    def check_sound(self, action: str = "saved") -> None:
        """Refuse a table that has lost steps, or may have."""
        for found in self.tables.values():
            found.check_sound(self._connection.options.namespace, action, self._synchronous)

    def close(self) -> None:
        name, self.name = self.name, ""
        _stop(self._renewals)
        if name and not self._connection.closed:
            self._connection.each(
                lambda link: link.notify(
                    "Release", pb.SnapshotRequest(header=link.header(), name=name), 5.0
                ),
                self._links,
            )

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            self.close()


def repeat(
    attempt: Callable[[], T],
    may_repeat: Callable[[], bool] = lambda: True,
    causes: tuple[type[Exception], ...] = (SnapshotLost,),
) -> T:
    """For a reading that starts from nothing each time: it gets a few snapshots."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except causes as error:
            if isinstance(error, NoSnapshot) or not may_repeat():
                raise
    return attempt()


def read_at_one_step(
    catalog: Catalog, tables: Sequence[BoundTable], read: Callable[[Snapshot], T], lenient: bool
) -> T:
    """Call `read` with a snapshot of open tables, and again with another if that one is lost."""

    def attempt() -> T:
        with Snapshot(catalog, [table.name for table in tables], lenient=lenient) as snapshot:
            for table in tables:
                catalog.bind(snapshot.tables[table.name])
                table.check()
            return read(snapshot)

    return repeat(attempt, causes=(SnapshotLost, Moved))


def _stop(pulses: list[Heartbeat]) -> None:
    while pulses:
        pulses.pop().stop()
