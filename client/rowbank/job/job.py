"""A connection as a writer: its claim on the namespace, and the order of its changes."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rowbank_proto.errors import Error, Fenced, ShardUnavailable, by_name
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.connection import Connection
from ..net.link import Link
from ..net.workers import Heartbeat, Later, Task, Workers, results
from .session import Session, stating_fate
from .team import Heartbeats, Team, find_team, is_distributed

T = TypeVar("T")

_CLAIM_ATTEMPTS = 5
_LISTEN_SECONDS = 0.05  # How soon a commit is repeated, if it was put off and no call follows.
EVERY_RANK = (
    "every rank must call save, load, reset_optimizer and load_state_dict, and write to a weight"
)


def unfinished_steps(
    links: list[Link], replies: list[pb.Sessions]
) -> list[tuple[Link, pb.FinishRequest]]:
    """The commits that some shard has applied and another still waits for."""
    commits = {
        (session.name, session.last.step): session.last
        for reply in replies
        for session in reply.sessions
        if session.last.commit
    }
    owed = []
    for link, reply in zip(links, replies):
        for session in reply.sessions:
            if session.ready and (commit := commits.get((session.name, session.step))):
                request = pb.FinishRequest()
                request.CopyFrom(commit)
                request.header.CopyFrom(link.header())
                request.header.epoch = reply.epoch
                owed.append((link, request))
    return owed


def claim_namespace(
    connection: Connection,
    job: str,
    check: Callable[[list[pb.Listing]], None] = lambda listings: None,
) -> int:
    """Fence the namespace's old job, unless `check` raises, and finish any half committed step.

    Returns the new epoch.
    """
    view = connection.view
    for attempt in reversed(range(_CLAIM_ATTEMPTS)):
        listings = connection.broadcast("List", pb.ListRequest)
        check(listings)
        epoch = max(listing.epoch for listing in listings)
        # The same epoch again if another rank, or another asynchronous trainer, got there first.
        epoch += any(listing.job != job for listing in listings if listing.epoch == epoch)

        def claim(link: Link, epoch: int = epoch) -> pb.Sessions:
            header = view.header(link)
            header.epoch = epoch
            return link.call("Claim", pb.ClaimRequest(header=header, job=job))

        try:
            replies = connection.each(claim, view.links)
            break
        except Fenced:
            if not attempt:
                raise
    for link, request in unfinished_steps(view.links, replies):
        link.call("Finish", request)
    return epoch


class Job:
    """One rank's side of a job. It claims the namespace at its first write, so reads fence nobody.

    Changes may be handed to a background thread, which runs them in order. `drain` waits for them,
    and raises their errors on the thread that trains. A thread that only reads never takes one.
    """

    def __init__(self, connection: Connection, team: Team | None = None) -> None:
        """By default its team is this process and the other ranks of its process group."""
        self.connection = connection
        self.epoch = 0
        self.changes = 0  # Rises whenever a change to rows begins.
        self.immediate_changes = 0  # Those of them that were not deferred.
        self.lock = threading.RLock()  # Held during each change.
        self.background = Workers("rowbank-pipeline", 1)
        self.on_claim: Callable[[], None] = lambda: None
        self.before_claim: Callable[[list[pb.Listing]], None] = lambda listings: None
        self.trainer_thread = 0  # Set by whoever leaves a change unfinished.
        # If set, the job is formed anew whenever torch's process group starts or ends.
        self.follows_group = False
        self._deferred: collections.deque[Task[Any]] = collections.deque()
        self.saves: list[Task[None]] = []  # In the background, and not yet waited for.
        self._team = team
        self._heartbeats: Heartbeats | None = None
        self._round = 0
        self._sessions: tuple[Session, Session] | None = None
        # Each reads the answers to a commit, and is left to the background thread.
        self._hearings: collections.deque[Task[None]] = collections.deque()
        self._listener: Heartbeat | None = None
        self._suspect = -1  # The value of `changes` when the listener last found a commit unheard.
        if is_distributed() and not team and not connection.options.read_only:
            self._join_team()  # So that a rank counts as alive while it prepares its data.

    @property
    def team(self) -> Team:
        if self.follows_group and self._team and (self._team.world > 1) != is_distributed():
            self.drain(writing=True)
            self._say_goodbye()
            self._team, self._heartbeats, self._sessions, self.epoch = None, None, None, 0
            self.changes += 1
        return self._team or self._join_team()

    @property
    def is_synchronous(self) -> bool:
        return self.connection.options.mode == "sync"

    @property
    def peers(self) -> int:
        """How many ranks take each step together."""
        return self.team.world if self.is_synchronous else 1

    @property
    def steps(self) -> Session:
        return self._open_sessions()[1]

    def claim(self, action: str) -> None:
        self.connection.check_writable(action)
        if self.team and self.epoch:  # Asking for the team may end the old claim.
            return
        with self.lock:
            if not self.epoch:
                name = self.team.job if self.is_synchronous else "async"
                connection = self.connection
                claim = functools.partial(claim_namespace, connection, name, self.before_claim)
                self.epoch = connection.fleet.shared_header.epoch = connection.following(claim)
                connection.following(self.on_claim)

    @contextlib.contextmanager
    def changing(self, action: str) -> Iterator[None]:
        """Surrounds a change that is made at once, after all earlier ones."""
        self.claim(action)
        self.drain(writing=True)
        with self.lock:
            self.note_change()
            yield

    def note_change(self) -> None:
        """Rows are changing at once, so a lookup that was made ahead must be refreshed."""
        self.changes += 1
        self.immediate_changes += 1

    def defer(self, change: Callable[[], T]) -> Task[T]:
        self.raise_failures(writing=True)
        return self._submit(change)

    def defer_step(self, step: Callable[[], None], follow_up: Callable[[], None]) -> None:
        """Defer a step. What `follow_up` queues is sent right behind the step's commit."""
        self.raise_failures(writing=True)
        with self._hearing_after():
            self._submit(step)
            follow_up()

    def hear_in_background(self) -> None:
        """See to it that the last commit is answered before anything that is queued later."""
        if self._is_unheard():
            with self._hearing_after():
                pass

    @property
    def hearing(self) -> Task[None] | None:
        """The task that reads the answers to the last deferred commit, unless it has run."""
        return next(reversed(self._hearings.copy()), None)

    def raise_failures(self, writing: bool = False) -> None:
        if writing or threading.get_ident() == self.trainer_thread:
            while self._deferred and self._deferred[0].done:
                self._deferred.popleft().result()

    def drain(self, writing: bool = False) -> None:
        self.connection.check()
        for task in self._deferred.copy():
            task.exception()
        self.raise_failures(writing)
        if self._sessions:
            with self.lock:
                self._hear()
                self.raise_failures(writing)
                if not self._is_unheard():  # Otherwise another thread has just deferred a step.
                    self._sessions[1].settle()

    def barrier(self, note: str = "", hint: str = "") -> str:
        """Wait for every rank, while they are alive. Returns rank 0's note, of up to 64 KiB."""
        self.drain()
        if self.connection.options.read_only or self.team.world == 1:
            return note
        with self.changing("wait for other ranks"):
            session = self._open_sessions()[0]
            outcome = session.stage(pb.StageRequest.BARRIER, note=note, hint=hint)
            session.commit()
        return outcome.note

    def on_rank_zero(self, action: Callable[[], None]) -> None:
        """Called by every rank: once all are here, rank 0 acts, and all share its fate."""
        self.barrier(hint=EVERY_RANK)
        if self.connection.options.read_only or self.team.rank == 0:
            try:
                action()
            except Exception as error:
                with contextlib.suppress(Error):
                    self.barrier(f"{type(error).__name__}:{error}"[:2000])
                raise
        kind, _, message = self.barrier().partition(":")
        if kind:
            raise by_name(kind)(f"on rank 0: {message}")

    def leave(self) -> None:
        """Let the other ranks take steps without this one, until they all leave too."""
        if self.peers > 1:
            with self.changing("leave the job's steps"):
                self.steps.leave()
                self._round += 1
                self._sessions = None

    def check_ranks(self) -> None:
        """Raise if another rank has died. Takes a second."""
        team, timeout = self.team, self.connection.options.rank_timeout
        turn = pb.Turn(job=team.job, session="-", rank=team.rank, world=team.world)
        turn.rank_timeout = timeout
        connection = self.connection
        connection.following(lambda: connection.links[0].call("Await", pb.AwaitRequest(turn=turn)))

    def finish_saves(self) -> None:
        """Wait for the saves in the background, and raise a failure that nobody has seen."""
        saves, self.saves = self.saves, []
        results(saves)

    def close(self) -> None:
        try:
            self.finish_saves()
            for task in self._deferred.copy():
                task.exception()
            if self._listener:
                self._listener.stop(wait=True)
            if self._is_unheard():
                with stating_fate(True), self.lock:
                    self._hear()
            self.raise_failures(writing=True)
        finally:
            if self._listener:
                self._listener.stop()
            if self._sessions:
                self._sessions[1].close()
            self._say_goodbye()
            self.background.close()

    def _submit(self, change: Callable[[], T]) -> Task[T]:
        def run() -> T:
            with self.lock:
                return change()

        self.changes += 1
        self._deferred.append(task := self.background.submit(run))
        return task

    @contextlib.contextmanager
    def _hearing_after(self) -> Iterator[None]:
        self._hearings.append(hearing := Later(self._hear_deferred))
        try:
            yield
        finally:
            self._deferred.append(self.background.submit(hearing.result))

    def _is_unheard(self) -> bool:
        return self._sessions is not None and self._sessions[1].is_unheard

    def _hear(self) -> None:
        """Read the answers to a commit, under the lock. A refusal is kept for the trainer."""
        if self._is_unheard() and not self._hearings:
            error = (hearing := Later(self.steps.settle)).exception()
            if isinstance(error, ShardUnavailable):
                raise error  # The commit is still owed, and the next call tries again.
            if error:
                self._deferred.append(hearing)

    def _hear_deferred(self) -> None:
        with stating_fate(True), self.lock:
            self._hearings.popleft()
            if self._is_unheard():
                self.steps.settle()

    def _listen(self) -> None:
        """Hear a commit that has lain since the last time. The trainer may be idle for long."""
        if self._is_unheard():
            suspect, self._suspect = self._suspect, self.changes
            if suspect == self._suspect:
                with contextlib.suppress(Error), self.lock:
                    self._hear()

    def _say_goodbye(self) -> None:
        """Stop the heartbeats, so that no other rank waits for this one, which may live on."""
        if self._heartbeats:
            self._heartbeats.stop()

    def _join_team(self) -> Team:
        self._team = team = find_team(
            self.connection.options.namespace, self.is_synchronous and not self.follows_group
        )
        if team.world > 1:
            self._heartbeats = Heartbeats(self.connection, team)
        return team

    def _open_sessions(self) -> tuple[Session, Session]:
        """The session of all ranks, and that of this rank's steps. A synchronous job has one."""
        if not self.epoch:
            raise Error("the namespace has not been claimed")
        if not self._sessions:
            connection, team = self.connection, self.team
            shared = own = Session(connection, team, f"{team.job}/{self._round}", self._say_goodbye)
            if not self.is_synchronous:
                own = Session(connection, Team(team.job), connection.client, self._say_goodbye)
            self._sessions = (shared, own)
            self._listener = self._listener or Heartbeat(_LISTEN_SECONDS, self._listen)
        return self._sessions
