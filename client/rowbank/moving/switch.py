"""The moment at which all shards change to the new placement, or none does."""

import contextlib
import secrets
import time
import uuid
from collections.abc import Callable

from rowbank_proto.errors import SnapshotLost
from rowbank_proto.v1 import shard_pb2 as pb

from ..job.job import unfinished_steps
from ..job.session import summed_norms
from ..net.fleet import settle_attempt
from ..net.link import Link
from ..net.workers import Heartbeat, results
from .participants import Participants, with_tables

Phase = pb.MoveRequest
_RENEW_SECONDS = 0.5
# Ranks must all have a step's verdict, or all lack it, before a switch makes them stage it again.
# Otherwise one could wait for that in vain, while another waits for it in a collective.
_VERDICT_SECONDS = 2.0

Jobs = dict[str, dict[Link, pb.Handover]]  # Each namespace's job, as each shard knows it.


class Switch:
    """One attempt. It takes effect when its leader, the shard that is told first, has it logged."""

    def __init__(self, participants: Participants) -> None:
        self._participants, self._links, self._attempt = (
            participants,
            participants.connection.links,
            uuid.uuid4().hex,
        )
        # A shard that stays is the least likely to be stopped while others still need to ask it.
        self._leader = min(
            participants.new, key=lambda link: (link not in participants.old, link.identity)
        )
        self._others = [link for link in self._links if link is not self._leader]
        self._roster = pb.Roster(members=participants.goal.members)
        self._roster.number = ((participants.latest >> 32) + 1) << 32 | secrets.randbits(32)
        self._roster.cluster = participants.roster.cluster or uuid.uuid4().hex

    def run(self, last_pass: Callable[[str], list[pb.TableState]]) -> pb.Roster:
        """Returns the new roster. `last_pass` gives a namespace's future tables."""
        heartbeat = None
        try:
            self._freeze()
            jobs = self._seal()
            heartbeat = Heartbeat(_RENEW_SECONDS, self._renew)
            used = with_tables(handover for held in jobs.values() for handover in held.values())
            tables = {namespace: last_pass(namespace) for namespace in used}
            for links in ([self._leader], self._others):
                self._participants.connection.each(
                    lambda link: self._prepare(link, jobs, tables), links
                )
        except BaseException:
            self._participants.connection.each(self._thaw, self._links)
            raise
        finally:
            if heartbeat:
                heartbeat.stop()
        self._tell(Phase.SWITCH, [self._leader])
        if not settle_attempt(self._attempt, self._leader, self._others, patient=True):
            raise SnapshotLost("a trainer stopped waiting for the switch")
        return self._roster

    def _tell(self, phase: int, links: list[Link] | None = None) -> Jobs:
        jobs: Jobs = {}
        replies = self._participants.tell(phase, links, attempt=self._attempt)
        for link, reply in zip(links or self._links, replies):
            for own in reply.namespaces:
                jobs.setdefault(own.namespace, {})[link] = own
        # Whatever job a joining shard had on its own must not fence the cluster's.
        old = self._participants.old
        return {
            namespace: {link: own for link, own in held.items() if link in old} or held
            for namespace, held in jobs.items()
        }

    def _freeze(self) -> None:
        deadline = time.monotonic() + _VERDICT_SECONDS
        self._tell(Phase.FREEZE)  # Only once all are frozen can no further step become ready.
        while _has_verdict(self._tell(Phase.FREEZE)) and time.monotonic() < deadline:
            time.sleep(0.002)

    def _seal(self) -> Jobs:
        """Stop the ending of steps too, and complete those that some shard has committed."""
        jobs, is_even = self._tell(Phase.SEAL), True
        for namespace, held in jobs.items():
            for link, request in unfinished_steps(list(held), [x.sessions for x in held.values()]):
                request.header.namespace, is_even = namespace, False
                link.call("Finish", request)
        return jobs if is_even else self._tell(Phase.SEAL)

    def _renew(self) -> None:
        """If a shard is down the pause is left to end, since trainers may not need that shard."""
        submit = self._participants.connection.workers.submit
        if all(results([submit(link.ask) for link in self._links])):
            results([submit(self._notify, link, Phase.SEAL) for link in self._links])

    def _thaw(self, link: Link) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            self._notify(link, Phase.THAW)

    def _notify(self, link: Link, phase: "pb.MoveRequest.Phase") -> None:
        link.notify(
            "Move", pb.MoveRequest(header=link.header(), phase=phase, attempt=self._attempt), 1
        )

    def _prepare(self, link: Link, jobs: Jobs, tables: dict[str, list[pb.TableState]]) -> None:
        request = pb.MoveRequest(phase=Phase.PREPARE, attempt=self._attempt, roster=self._roster)
        members = self._roster.members
        request.leader.CopyFrom(next(m for m in members if m.identity == self._leader.identity))
        for namespace, held in jobs.items():
            request.namespaces.append(_merged(list(held.values()), link is self._leader))
            request.namespaces[-1].tables.extend(tables.get(namespace, ()))
        link.call("Move", request)


def _by_session(held: list[pb.Handover]) -> list[list[pb.SessionState]]:
    sessions: dict[str, list[pb.SessionState]] = {}
    for handover in held:
        for session in handover.sessions.sessions:
            sessions.setdefault(session.name, []).append(session)
    return list(sessions.values())


def _has_verdict(jobs: Jobs) -> bool:
    """Whether a step of several ranks is ready on all of its shards."""
    return any(
        all(own.ready and own.world > 1 and own.epoch == epoch for own in states)
        for held in jobs.values()
        for epoch in [max(own.sessions.epoch for own in held.values())]
        for states in _by_session(list(held.values()))
    )


def _merged(held: list[pb.Handover], with_norms: bool) -> pb.Handover:
    """One job from the shards' accounts of it. A claim or an abort may have reached only some."""
    newest = max(held, key=lambda own: own.sessions.epoch)
    merged = pb.Handover(namespace=newest.namespace, fenced=newest.fenced)
    merged.sessions.epoch, merged.sessions.job = newest.sessions.epoch, newest.sessions.job
    for states in _by_session(held):
        session = merged.sessions.sessions.add()
        session.CopyFrom(max(states, key=lambda own: (own.epoch, own.step)))
        session.world = max(own.world for own in states)
        session.left[:] = sorted({rank for own in states for rank in own.left})
        if session.HasField("last"):  # A rank that is behind adds up the shards' verdicts.
            verdicts = [own.last_verdict for own in states if own.step == session.step]
            session.last_verdict.squared_norms.clear()
            session.last_verdict.squared_norms.update(summed_norms(verdicts) if with_norms else {})
            session.last_verdict.non_finite[:] = sorted({n for v in verdicts for n in v.non_finite})
    merged.sessions.sessions.sort(key=lambda own: own.epoch)
    return merged
