"""The shards that take part in a move: those that have the tables, and those that are to."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from rowbank_proto.errors import AccessDenied, Error, InvalidInput, ShardUnavailable
from rowbank_proto.v1 import shard_pb2 as pb

from ..job.job import Job
from ..job.team import Team
from ..net.connection import Connection
from ..net.fleet import BRIEF_SECONDS, settle_attempt
from ..net.link import Link
from ..net.options import Options
from ..tables.catalog import Catalog

log = logging.getLogger("rowbank")


@contextlib.contextmanager
def _greeted(addresses: list[str], options: Options, follows: bool) -> Iterator[Connection]:
    options = dataclasses.replace(options, transport="grpc", mode="sync")
    with contextlib.closing(Connection(addresses, options, follows=follows)) as connection:
        connection.greet()
        yield connection


def _reachable(connection: Connection, addresses: Iterable[str]) -> list[Link]:
    """New links to those of the shards that answer at once."""
    links = list(map(connection.fleet.dial, dict.fromkeys(addresses)))

    def greet(link: Link) -> None:
        with contextlib.suppress(ShardUnavailable):
            link.greet(BRIEF_SECONDS, patient=False)

    connection.each(greet, links)
    return [link for link in links if link.identity]


def _settle(connection: Connection, addresses: Iterable[str]) -> None:
    """End any switch that an earlier mover left half done on these shards."""
    links = _reachable(connection, addresses)
    shared_header = connection.fleet.shared_header
    mover, shared_header.mover = (
        shared_header.mover,
        "settling",
    )  # So that it need not wait out the pause.
    for link in links:
        if attempt := (found := link.info.whereabouts).attempt:
            leader = next((own for own in links if own.identity == found.leader.identity), None)
            if leader is None:
                (leader := connection.fleet.dial(found.leader.address)).greet()
            if leader.identity != found.leader.identity:
                raise Error(f"{leader.address} is not the shard that knows how the last move ended")
            settle_attempt(attempt, leader, [link], patient=True)
    shared_header.mover = mover


@contextlib.contextmanager
def _cluster(addresses: list[str], options: Options, others: list[str]) -> Iterator[Connection]:
    """The cluster as it is once no switch is left undecided."""
    while True:
        with _greeted(addresses, options, follows=True) as connection:
            undecided = any(link.info.whereabouts.attempt for link in connection.links)
            if not options.read_only:
                _settle(connection, [*(x.address for x in connection.links), *addresses, *others])
            if not undecided or options.read_only:
                yield connection
                return


def with_tables(handovers: Iterable[pb.Handover]) -> list[str]:
    """The namespaces that have anything to copy. Shards also remember the jobs of dropped ones."""
    return sorted({handover.namespace for handover in handovers if handover.has_tables})


def _describe(goal: pb.Goal) -> str:
    if goal.table:
        return f"a move of table {goal.table!r} in namespace {goal.namespace!r}"
    return f"a reshard to {','.join(member.address for member in goal.members)}"


def abort_move(addresses: list[str], options: Options) -> str | None:
    """Undo the move that is under way, and say what it was."""
    with _cluster(addresses, options, []) as connection:
        goals = [link.info.whereabouts.goal for link in connection.links]
        if not (goal := next((own for own in goals if own.members), None)):
            return None
        # The new shards come first: only the others know of them, should this be interrupted.
        new = [own.address for own in goal.members if own.identity not in connection.by_identity]
        _settle(connection, new)
        reached = _reachable(connection, new)
        for address in sorted(set(new) - {link.address for link in reached}):
            log.warning("%s is down, and keeps its copies until it is in another reshard", address)
        for link in (*reached, *connection.links):
            link.call("Move", pb.MoveRequest(phase=pb.MoveRequest.ABORT))
        return _describe(goal)


class Participants:
    def __init__(
        self,
        old: list[str],
        options: Options,
        new: list[str] | None,
        table: tuple[str, str] | None = None,
        former: Iterable[str] = (),
    ) -> None:
        """Either there are `new` addresses, or one `table` has its name and new sharding.

        Any shard among the `old` and `former` addresses that is retired is told the new roster.
        """
        self._former = {*old, *former}
        with _cluster(old, options, new or []) as connection:
            present = connection.links
        with _greeted(new or [link.address for link in present], options, False) as connection:
            wanted = connection.links
        members = [pb.Member(identity=link.identity, address=link.address) for link in wanted]
        self.goal = pb.Goal(members=members)
        if table:
            self.goal.namespace, (self.goal.table, self.goal.sharding) = options.namespace, table
        known = {link.identity: link for link in present}
        for link in wanted:
            twin = known.setdefault(link.identity, link)
            if twin.address != link.address and twin.info.streams.key != link.info.streams.key:
                raise InvalidInput(
                    f"{link.address} has a copy of the data directory of {twin.address}; a new"
                    " shard must start empty"
                )
        with contextlib.ExitStack() as stack:
            addresses = [link.address for link in known.values()]
            self.connection = connection = stack.enter_context(_greeted(addresses, options, False))
            self.old = [connection.by_identity[link.identity] for link in present]
            self.new = [connection.by_identity[link.identity] for link in wanted]
            self._take_stock()
            job = stack.enter_context(contextlib.closing(Job(connection, Team("mover"))))
            self._catalog, self._stack = Catalog(job), stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def catalog(self, namespace: str) -> Catalog:
        """One connection serves all namespaces in turn, so this ends the use of the last one."""
        connection = self.connection
        connection.options = dataclasses.replace(connection.options, namespace=namespace)
        connection.fleet.shared_header.namespace = namespace
        return self._catalog

    def namespaces(self) -> list[str]:
        if self.goal.table:
            return [self.goal.namespace]
        listings = self.connection.each(lambda x: x.call("List", pb.ListRequest()), self.old)
        return sorted({name for listing in listings for name in listing.namespaces})

    def begin(self) -> list[str]:
        """Become the mover, and list the namespaces. Each shard also flushes its log for this."""
        self.connection.check_writable("move tables")
        shared_header = self.connection.fleet.shared_header
        shared_header.mover = shared_header.mover or uuid.uuid4().hex
        self.connection.view = self.connection.view._replace(links=self._every)
        self.is_under_way, replies = True, []
        for links in (self.old, self.joining):  # An abort finds the new shards through the old.
            replies += self.tell(pb.MoveRequest.BEGIN, links, goal=self.goal)
        return with_tables(handover for reply in replies for handover in reply.namespaces)

    def settle(self) -> None:
        """End any switch that is left from an attempt that failed."""
        found = zip(self._every, self.connection.each(Link.ask, self._every))
        _settle(self.connection, [link.address for link, own in found if own and own.attempt])

    def tell(self, phase: Any, links: list[Link] | None = None, **fields: Any) -> list[Any]:
        return self.connection.each(
            lambda link: link.call("Move", pb.MoveRequest(phase=phase, **fields)),
            self.connection.links if links is None else links,
        )

    def end(self, roster: pb.Roster) -> None:
        """Carry on as any client of the new shards."""
        connection, number = self.connection, roster.number
        for address in () if self.goal.table else self._former - {x.address for x in self._every}:
            with contextlib.suppress(Error):  # It may have been stopped, or put to another use.
                for link in _reachable(connection, [address]):
                    link.call("Move", pb.MoveRequest(phase=pb.MoveRequest.FORWARD, roster=roster))
        connection.fleet.shared_header.mover, connection.fleet.shared_header.roster = "", number
        connection.view = connection.view._replace(links=self.new, roster=number)

    def _take_stock(self) -> None:
        connection = self.connection
        self._every = connection.links
        self.joining = [link for link in self.new if link not in self.old]
        found = [link.info.whereabouts for link in self._every]
        self.latest = max(own.latest for own in found)
        rosters = (link.info.whereabouts.roster for link in self.old)
        self.roster = max(rosters, key=lambda own: (bool(own.members), own.number))
        goals = [link.info.whereabouts.goal for link in self.old]
        self.is_under_way = any(goal.members for goal in goals)
        for goal in (own for own in goals if own.members):
            if _essence(goal) != _essence(self.goal):
                raise InvalidInput(
                    f"{_describe(goal)} is under way; run that again to finish it, or undo it with"
                    " rowbank reshard --abort"
                )
        if not connection.options.read_only and any(own.info.read_only for own in self._every):
            raise AccessDenied("moving tables needs the read-write token")
        self.stats = dict(zip(self._every, connection.broadcast("Stats", pb.StatsRequest)))
        for link in self.joining:
            cluster = link.info.whereabouts.roster.cluster
            if self.stats[link].tables or cluster not in ("", self.roster.cluster):
                raise InvalidInput(
                    f"shard {link.address} has tables, or was part of another cluster. If its"
                    " tables are this cluster's, list it among the old shards too; otherwise start"
                    " it on an empty directory"
                )
            is_stale = link.info.whereabouts.goal.members and not self.is_under_way
            if is_stale and not connection.options.read_only:  # It was down for an abort.
                link.call("Move", pb.MoveRequest(phase=pb.MoveRequest.ABORT))
        # Until it begins, it reads from the old shards as any client of theirs would.
        connection.fleet.shared_header.roster = number = max(self.latest, connection.view.roster)
        connection.view = connection.view._replace(links=self.old, roster=number)


def _essence(goal: pb.Goal) -> tuple[Any, ...]:
    """Addresses and their order may differ from one run to the next."""
    return {member.identity for member in goal.members}, goal.namespace, goal.table, goal.sharding
