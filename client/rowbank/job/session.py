"""One rank's side of a sequence of steps: stage on every shard, then commit or abort."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from rowbank_proto import errors
from rowbank_proto.framing import Frame, frame
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.connection import Connection, View
from ..net.link import Link, Reply, Sent
from ..net.workers import Later, Task, results
from .row_limits import horizons_after
from .step import Overrides, Phase, Step
from .team import Team

log = logging.getLogger("rowbank")

T = TypeVar("T")
# Turns a request that has everything but its arrays into the messages for one shard.
Packer = Callable[[Link, pb.StageRequest], list[Frame]]

# A shard that answers a Stage with one of these has not logged it, so no rank can have committed.
_REFUSALS = (errors.InvalidInput, errors.TableNotFound, errors.StorageError, errors.RolledBack)
_FATAL = (errors.Fenced, errors.DataLost, errors.RankLost)
_HINT_AFTER_SECONDS, _LOG_EVERY_SECONDS = 10.0, 60.0
_LAST_TRY_SECONDS = 3.0
_FATES = {
    False: "The step was not applied, and never will be, so its batch may be repeated",
    True: (
        "The step is committed, so do not repeat its batch: this connection completes it before"
        " its next call. If you start a new job instead, check cluster.table(name).step there"
    ),
    None: (
        "It is undecided whether the step will be applied, as other ranks may commit it. Restart"
        " the job, which settles it; cluster.table(name).step then counts the steps applied"
    ),
}


@contextlib.contextmanager
def stating_fate(applied: bool | None) -> Iterator[None]:
    """Make a timeout say what became of its step, unless an inner block has said it."""
    try:
        yield
    except errors.ShardUnavailable as error:
        if not any(fate in str(error) for fate in _FATES.values()):
            error.args, error.applied = (f"{error}. {_FATES[applied]}",), applied
        raise


class Waiting(Enum):
    """When a commit waits for the shards' answers."""

    ALWAYS = auto()
    UNLESS_AHEAD = auto()  # Unless no call of any connection can overtake it.
    LATER = auto()  # Unless it went by the fast path. The caller then calls `settle` itself.


class Outcome(NamedTuple):
    """What all ranks staged, on all shards. Every rank gets the same."""

    non_finite: list[str]
    squared_norms: dict[str, float]  # By table, if a rank asked for them.
    note: str
    idle: bool  # Every rank skipped.


def summed_norms(verdicts: Iterable[pb.Verdict]) -> dict[str, float]:
    norms: dict[str, float] = {}
    for verdict in verdicts:
        for name, norm in verdict.squared_norms.items():
            norms[name] = norms.get(name, 0.0) + norm
    return norms


def _no_arrays(link: Link, request: pb.StageRequest) -> list[Frame]:
    return [request.SerializeToString()]


class _OwnShare(NamedTuple):
    """What this rank stages. A move drops staged steps, so it is kept until its step has ended."""

    request: pb.StageRequest
    packer_for: Callable[[View], Packer]
    hint: str


class Session:
    """Takes steps. After `stage` returns, call `commit`, `abort`, `decide` or `follow`.

    `on_failure` is called if this rank can take no further step. It is not thread-safe.
    """

    def __init__(
        self, connection: Connection, team: Team, name: str, on_failure: Callable[[], None]
    ) -> None:
        self._connection, self._team, self._name = connection, team, name
        self._on_failure = on_failure
        self.step = Step()
        self._share: _OwnShare | None = None
        self._staged_in: View | None = None
        self._is_packed = False  # Every shard has been sent its part of the share.
        self._unheard: tuple[View, list[Task[Reply]]] | None = None  # Finish calls under way.

    def stage(
        self,
        kind: pb.StageRequest.Kind,
        packer_for: Callable[[View], Packer] = lambda view: _no_arrays,
        want_norm: bool = False,
        note: str = "",
        hint: str = "",
    ) -> Outcome:
        """Waits for the other ranks, for as long as they are alive. A long wait logs `hint`."""
        with stating_fate(False):
            self.abandon()
        request = pb.StageRequest(turn=self._turn(), kind=kind, want_norm=want_norm, note=note)
        request.wire_type = self._connection.options.wire_type  # type: ignore[assignment]
        self._share, self._is_packed = _OwnShare(request, packer_for, hint), False
        try:
            self.step.begin()
            verdicts = self._connection.following(self._send_share)
            self.step.staged(verdicts[0].deciders, horizons_after(verdicts))
        except BaseException as error:
            with stating_fate(None if self._team.world > 1 else False):
                self._give_up(error, refused=not self._is_packed)
                raise
        names = sorted({name for verdict in verdicts for name in verdict.non_finite})
        for verdict in verdicts:
            if verdict.reason:
                self.abort(verdict.reason)
                raise errors.Error(f"the step was not applied: {verdict.reason}")
        return Outcome(names, summed_norms(verdicts), verdicts[0].note, not verdicts[0].deciders)

    @property
    def is_unheard(self) -> bool:
        """Whether a commit was sent, and nobody has asked for its answers yet."""
        return self._unheard is not None

    def commit(
        self, scale: float = 1.0, overrides: Overrides = tuple, wait: Waiting = Waiting.ALWAYS
    ) -> None:
        """If it returns without the shards' answers, `settle` reads them."""
        ending = pb.FinishRequest(commit=True, scale=scale, horizons=self.step.horizons)
        self.step.decided(ending, overrides)
        view = self._connection.view
        if wait is not Waiting.ALWAYS and view is self._staged_in:
            self._unheard = (view, calls := self._send_end(view))
            if all(isinstance(c, Sent) and (c.is_ahead or wait is Waiting.LATER) for c in calls):
                return
        with stating_fate(True):
            self.settle()

    def abort(self, reason: str = "") -> None:
        """Give a reason only if the other ranks cannot come to the same end by themselves."""
        self.step.decided(pb.FinishRequest(reason=reason[:2000]))
        with stating_fate(False):
            self.settle()

    def decide(
        self,
        commit: bool,
        scale: float = 1.0,
        overrides: Overrides = tuple,
        wait: Waiting = Waiting.ALWAYS,
    ) -> None:
        """End a step on which the ranks could disagree. One rank decides it for all shards."""
        if self._team.rank not in self.step.deciders:
            if self.follow() != commit:
                raise errors.Error(
                    f"the ranks are out of step: rank {self.step.deciders[0]}"
                    f" {'dropped' if commit else 'applied'} the gradients that all had clipped or"
                    f" unscaled, and rank {self._team.rank} did not"
                )
        elif commit:
            self.commit(scale, overrides, wait)
        else:
            self.abort()

    def abandon(self) -> None:
        """Leave no step open."""
        if self.step.phase is Phase.STAGING:  # A second Ctrl-C struck while the first was handled.
            self._give_up(KeyboardInterrupt(), refused=False)
        if self.step.phase is Phase.STAGED:
            self.decide(commit=False)
        self.settle()

    def follow(self) -> bool:
        """Wait for another rank to end the step, and say whether it committed."""
        turn, each = self._turn(), self._connection.each

        def wait(view: View) -> list[pb.Verdict]:
            return each(lambda link: _wait(view, link, turn, pb.Verdict(), True), view.links)

        try:
            ends = self._where_staged(wait)
        except BaseException as error:
            with stating_fate(None):
                self._give_up(error, refused=False)
                raise
        self.step.ended()
        self._share = None
        return all(end.state == pb.Verdict.COMMITTED for end in ends)

    def leave(self) -> None:
        self.abandon()
        connection, fields = self._connection, {"turn": self._turn(), "kind": pb.StageRequest.LEAVE}
        connection.following(lambda: connection.broadcast("Stage", pb.StageRequest, **fields))

    def close(self) -> None:
        """A timeout promised that its commit would be completed, so try once more, briefly."""
        if any(link.outage for link in self._connection.links):
            try:
                self.settle(_LAST_TRY_SECONDS)
            except errors.ShardUnavailable as error:
                log.warning("the next job must settle this one's last step: %s", error)
            except errors.Error:
                return  # The trainer has been given this error already.

    def settle(self, timeout: float | None = None) -> None:
        """See to it that every shard has the end of the last step."""
        step, request = self.step, self.step.ending
        if step.phase is Phase.FAILED:
            raise type(step.failure)(*step.failure.args)
        if step.phase is not Phase.ENDING:
            return

        def finish(view: View) -> list[Reply]:
            sent = unheard.pop() if unheard else None
            return results(sent[1] if sent and sent[0] is view else self._send_end(view, timeout))

        self._connection.check()
        unheard, self._unheard = [self._unheard], None
        verdicts = [reply for reply, _ in self._where_staged(finish)]
        step.ended()
        self._share = None
        for verdict in verdicts if request.commit else ():
            if verdict.state != pb.Verdict.COMMITTED:
                raise errors.Error(f"a shard did not apply the step: {verdict.reason}")

    def _send_share(self) -> list[pb.Verdict]:
        assert self._share
        (template, packer_for, hint), view, sent = self._share, self._connection.view, []
        pack = packer_for(view)
        for link in view.links:  # Each is on its way while the next is packed.
            request = pb.StageRequest(header=view.header(link))
            request.MergeFrom(template)
            messages = pack(link, request)
            self._is_packed |= link is view.links[-1]
            sent.append(self._send(view, link, template.turn, messages, hint))
        verdicts = results(sent)
        self._staged_in = view
        return verdicts

    def _where_staged(self, action: Callable[[View], T]) -> T:
        """Act on the shards that have the step. After a move, that takes staging it again."""

        def attempt() -> T:
            view = self._connection.view
            if self._share and view is not self._staged_in:
                try:
                    self._send_share()
                except _REFUSALS as error:
                    if isinstance(error, errors.Moved) or view is not self._connection.view:
                        raise
                    self._share = None
                    if self.step.phase is Phase.ENDING:  # The next call delivers this.
                        self.step.ending = pb.FinishRequest(reason=str(error)[:2000])
                    raise
            return action(self._staged_in if self._share and self._staged_in else view)

        return self._connection.following(attempt)

    def _send(
        self, view: View, link: Link, turn: pb.Turn, frames: list[Frame], hint: str
    ) -> Task[pb.Verdict]:
        workers, (*earlier, last) = self._connection.workers, frames
        calls = workers.pipeline([functools.partial(link.call, "Stage", own) for own in earlier])
        only = None if earlier else link.start("Stage", last)

        def rest() -> pb.Verdict:
            results(calls)
            verdict = only.result()[0] if only else link.call("Stage", last)
            return _wait(view, link, turn, verdict, finished=False, hint=hint)

        # Waiting for other ranks on one shard must not put off a retry on the next, where those
        # ranks may be waiting for this one.
        return Later(rest) if self._team.world == 1 and only else workers.submit(rest)

    def _send_end(self, view: View, timeout: float | None = None) -> list[Task[Reply]]:
        arrays, calls = self.step.overrides(), []
        for link in view.links:
            own = pb.FinishRequest(header=view.header(link), session=self._name)
            own.MergeFrom(self.step.ending)
            own.step = self.step.number
            calls.append(link.start("Finish", frame(own, arrays)[0] if arrays else own, timeout))
        return calls

    def _give_up(self, error: BaseException, refused: bool) -> None:
        self._share = None
        if self.step.phase is Phase.IDLE:
            return
        if isinstance(error, _FATAL) and not isinstance(error, _REFUSALS):
            self.step.failed(error)
        elif refused or (isinstance(error, _REFUSALS) and not error.in_doubt):
            self.abort(f"rank {self._team.rank} failed: {error}")
        elif self._team.world == 1:
            self.step.decided(pb.FinishRequest(reason="it was interrupted"))
        else:  # The other ranks may yet commit.
            advice = f"an earlier step was interrupted ({error!r}); restart the job on every rank"
            self.step.failed(errors.Error(advice))
        if self.step.phase is Phase.FAILED:
            self._on_failure()

    def _turn(self) -> pb.Turn:
        return pb.Turn(
            job=self._team.job,
            session=self._name,
            step=self.step.number,
            rank=self._team.rank,
            world=self._team.world,
            rank_timeout=self._connection.options.rank_timeout,
        )


def _wait(
    view: View, link: Link, turn: pb.Turn, verdict: pb.Verdict, finished: bool, hint: str = ""
) -> pb.Verdict:
    due = time.monotonic() + (_HINT_AFTER_SECONDS if hint else _LOG_EVERY_SECONDS)
    while verdict.state < (pb.Verdict.COMMITTED if finished else pb.Verdict.READY):
        if time.monotonic() > due:
            due = time.monotonic() + _LOG_EVERY_SECONDS
            ranks, why = list(verdict.missing or verdict.deciders), hint and f"; {hint}"
            log.warning("step %d waits for ranks %s, which are alive%s", turn.step, ranks, why)
        request = pb.AwaitRequest(header=view.header(link), turn=turn, finished=finished)
        verdict = link.call("Await", request)
    return verdict
