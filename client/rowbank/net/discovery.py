"""Greeting shards until each member of the cluster has answered.

Only the listed addresses are called, and those that a shard among them has in its roster.
"""

import logging
import time
from collections.abc import Callable

from rowbank_proto.errors import DataLost, InvalidInput
from rowbank_proto.v1 import shard_pb2 as pb

from .link import Link
from .workers import Task, Workers, results

log = logging.getLogger("rowbank")

# For the listed addresses, which may reach a member where the roster's own does not.
_GRACE_SECONDS = 1.0
_ABSENT_SECONDS = 5.0  # For a member whose place a listed shard with an empty directory may have.


class ShardDiscovery:
    def __init__(
        self,
        dial: Callable[[str], Link],
        workers: Workers,
        timeout: float | None,
        patient: bool,
        follows: bool,
    ) -> None:
        self._dial, self._workers, self._follows = dial, workers, follows
        self._greeting = (timeout, patient)
        self._tasks: dict[Link, Task[None]] = {}
        self._started = time.monotonic()

    def run(self, listed: list[Link], roster: pb.Roster) -> tuple[list[Link], pb.Roster]:
        """The members' links and the newest roster. With no roster, every listed shard is one."""
        for link in listed:
            if not link.identity:
                self._greet(link)
        while True:
            is_done = all(task.done for task in self._tasks.values())
            answered = [link for link in dict.fromkeys([*listed, *self._tasks]) if link.identity]
            roster = _newest(roster, answered) if self._follows else roster
            if not roster.members and is_done:
                results(self._tasks.values())
                return _distinct(listed), roster
            links = self._match(roster, listed, answered)
            if links and all(links):
                return self._chosen(listed, list(filter(None, links))), roster
            waited = time.monotonic() - self._started
            missing = [member for member, link in zip(roster.members, links) if not link]
            called = {link.address for link in self._tasks}
            new = [member.address for member in missing if member.address not in called]
            if is_done and not new:
                raise self._failure(missing[0])
            for address in new if is_done or waited > _GRACE_SECONDS else ():
                self._greet(self._dial(address))
            time.sleep(min(0.0005 + waited / 20, 0.05))

    def _greet(self, link: Link) -> None:
        self._tasks[link] = self._workers.submit(link.greet, *self._greeting)

    def _match(
        self, roster: pb.Roster, listed: list[Link], answered: list[Link]
    ) -> list[Link | None]:
        """Each member's link. A shard that has lost its disk comes back with another identity."""
        known = {link.identity: link for link in reversed(answered)}
        members = {member.identity for member in roster.members}
        empty = {
            link.address: link
            for link in answered
            if link in self._tasks
            and link.identity not in members
            and not link.info.whereabouts.roster.members
        }
        if members.isdisjoint(known):  # The roster may be out of date, and its shards reused.
            empty = {}
        links = [known.get(m.identity) or empty.pop(m.address, None) for m in roster.members]
        spare = [link for link in listed if link in empty.values()]
        if len(spare) == links.count(None) and time.monotonic() > self._started + _ABSENT_SECONDS:
            links = [link or spare.pop(0) for link in links]
        return links

    def _chosen(self, listed: list[Link], links: list[Link]) -> list[Link]:
        for link in self._tasks:
            if link not in links:
                if link in listed:
                    log.warning(
                        "%s is not one of the cluster's shards, which are now %s. List those, or"
                        " add it with rowbank reshard",
                        *(link.address, ",".join(own.address for own in links)),
                    )
                link.close()
        return links

    def _failure(self, member: pb.Member) -> BaseException:
        task = next(task for link, task in self._tasks.items() if link.address == member.address)
        return task.exception() or DataLost(
            f"the cluster has shard {member.identity} at {member.address}, but another shard"
            " answers there. List the cluster's present shards or, if it has lost every disk, only"
            " the shards of a new one"
        )


def _newest(roster: pb.Roster, links: list[Link]) -> pb.Roster:
    rosters = [roster, *(link.info.whereabouts.roster for link in links)]
    if len({own.cluster for own in rosters} - {""}) > 1:
        addresses = ", ".join(link.address for link in links)
        raise InvalidInput(f"{addresses} are not shards of one cluster; check the addresses")
    newest = pb.Roster()
    newest.CopyFrom(max(rosters, key=lambda own: (bool(own.members), own.number)))
    newest.number = max(own.number for own in rosters)
    return newest


def _distinct(links: list[Link]) -> list[Link]:
    known: dict[str, Link] = {}
    for link in links:
        if (twin := known.setdefault(link.identity, link)) is not link:
            raise InvalidInput(
                f"{twin.address} and {link.address} are the same shard, or copies of one data"
                " directory; list each shard once"
            )
    return links
