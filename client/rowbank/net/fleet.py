"""The shards of one cluster: those that were listed or, after a move, those of its roster."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from rowbank_proto.errors import Error
from rowbank_proto.v1 import shard_pb2 as pb

from .discovery import ShardDiscovery
from .link import Link, SharedHeader
from .options import Options
from .workers import Workers, results

log = logging.getLogger("rowbank")

IDLE_WATCH_SECONDS = 2.0  # A client asks a shard about moves at least this often.
BRIEF_SECONDS = 2.0  # For a call to a shard that may well be gone.


def settle_attempt(attempt: str, leader: Link, others: Iterable[Link], patient: bool) -> bool:
    """End a switch on every shard as it ends on its leader, and say whether it took effect."""

    def tell(link: Link, phase: "pb.MoveRequest.Phase") -> bool:
        request = pb.MoveRequest(phase=phase, attempt=attempt)
        return link.call("Move", request, None if patient else BRIEF_SECONDS, patient).switched

    switched = tell(leader, pb.MoveRequest.THAW)
    for link in others:
        tell(link, pb.MoveRequest.SWITCH if switched else pb.MoveRequest.THAW)
    return switched


class Fleet:
    def __init__(
        self,
        addresses: list[str],
        options: Options,
        dial: Callable[[str, SharedHeader], Link],
        workers: Workers,
        on_move: Callable[["Fleet"], None] | None,
    ) -> None:
        """Without `on_move` it keeps to the addresses, whatever roster the shards have."""
        self.shared_header = SharedHeader(options.namespace)
        self._options, self._dial, self._workers, self._on_move = options, dial, workers, on_move
        self.links = list(map(self.dial, addresses))
        self.by_identity: dict[str, Link] = {}  # Shards that have left too: scans may go on there.
        self._roster, self._leaders = pb.Roster(), dict[str, Link]()
        self._lock = threading.Lock()
        self._asked, self._turn = time.monotonic(), 0

    def dial(self, address: str) -> Link:
        link = self._dial(address, self.shared_header)
        if self._on_move:
            link.on_moved = self._follow
        return link

    def greet(self, timeout: float | None = None, patient: bool = True) -> None:
        discovery = ShardDiscovery(self.dial, self._workers, timeout, patient, bool(self._on_move))
        with self._lock:
            self._adopt(*discovery.run(self.links, self._roster))

    def watch(self) -> None:
        """Call this often. An idle client learns of a move here, as does one whose calls fail."""
        links, now = self.links, time.monotonic()
        if not self.by_identity:
            return
        if not any(link.is_failing() for link in links):
            # Heartbeats must reach a new shard before it takes this rank for dead.
            if now < self._asked + min(self._options.rank_timeout / 5, IDLE_WATCH_SECONDS):
                return
            self._turn += 1
            links = [links[self._turn % len(links)]]
        self._asked = now
        with contextlib.suppress(Error):  # Any call that needs the new roster meets this too.
            self._look(links)

    def look_around(self) -> None:
        """Follow a move that has just ended."""
        self._workers.submit(self._look, self.links).result()

    def _follow(self, link: Link) -> None:
        self._look([link])

    def _look(self, links: Sequence[Link]) -> None:
        answers = dict(zip(links, results([self._workers.submit(link.ask) for link in links])))
        found = [own for own in answers.values() if own]
        waiting = (own for own in found if own.goal.namespace in ("", self.shared_header.namespace))
        if undecided := next((own for own in waiting if own.attempt), None):
            others = [link for link, own in answers.items() if own and own.attempt]
            found += filter(None, [self._ask_leader(undecided, others)])
        newest = max((own.roster for own in found), key=lambda own: own.number, default=None)
        if newest and newest.number > self.shared_header.roster:
            with self._lock:
                if newest.number > self.shared_header.roster:
                    self._move_to(newest)

    def _ask_leader(self, undecided: pb.Whereabouts, others: list[Link]) -> pb.Whereabouts | None:
        """If the mover has died in the middle of a switch, a writer ends that for everyone."""
        member = undecided.leader
        with contextlib.suppress(Error):
            leader = self.by_identity.get(member.identity) or self._leaders.get(member.address)
            if leader is None:
                leader = self._leaders[member.address] = self.dial(member.address)
            if not leader.identity:
                leader.greet(BRIEF_SECONDS, patient=False)
            if leader.identity != member.identity:
                return None
            if not (self._options.read_only or leader.info.read_only):
                with contextlib.suppress(Error):
                    settle_attempt(undecided.attempt, leader, others, patient=False)
            return leader.ask()
        return None

    def _move_to(self, roster: pb.Roster) -> None:
        links = self.links
        if roster.members != self._roster.members:
            discovery = ShardDiscovery(self.dial, self._workers, None, True, True)
            links, roster = discovery.run(list(self.by_identity.values()), roster)
            log.info("the cluster is now %s", ",".join(link.address for link in links))
        self._adopt(links, roster)

    def _adopt(self, links: list[Link], roster: pb.Roster) -> None:
        has_moved = bool(self.by_identity) and roster.number > self.shared_header.roster
        self.by_identity.update({link.identity: link for link in links})
        self.links, self._roster = links, roster
        self.shared_header.roster = max(roster.number, self.shared_header.roster)
        if has_moved and self._on_move:
            self._on_move(self)
