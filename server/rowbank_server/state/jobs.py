"""Who may write to a namespace, and how far each group of ranks has got."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.storage_pb2 import StoredNamespace

from .staged_messages import StagedMessage
from .update import Update

ASYNC_JOB = "async"
REMEMBERED = 4096  # Sessions, and writers, in one namespace. The longest idle are forgotten.
_REMEMBERED_JOBS = 64


@dataclass
class StagedShare:
    """What one rank has staged, by the messages' numbers. The last message arrives last."""

    kind: int
    requests: dict[int, bytes] = field(default_factory=dict)
    messages: dict[int, StagedMessage] = field(default_factory=dict)
    complete: bool = False
    want_norm: bool = False
    note: str = ""


@dataclass
class ShardSession:
    """A sequence of steps: those of a synchronous job, or of one asynchronous trainer."""

    name: str
    epoch: int
    step: int
    world: int = 0  # Zero until a rank stages.
    left: set[int] = field(default_factory=set)
    shares: dict[int, StagedShare] = field(default_factory=dict)
    update: Update | None = None
    verdict: pb.Verdict | None = None  # Set once every rank is in.
    last: pb.FinishRequest | None = None
    last_verdict: pb.Verdict | None = None
    touched: float = 0.0  # By the monotonic clock.

    def missing(self) -> list[int]:
        done = self.left | {rank for rank, share in self.shares.items() if share.complete}
        return [rank for rank in range(self.world) if rank not in done]

    def messages(self) -> list[StagedMessage]:
        """In the order of their sums: by rank, and then by number."""
        shares = (self.shares[rank] for rank in sorted(self.shares))
        return [share.messages[piece] for share in shares for piece in sorted(share.messages)]

    def staged_bytes(self) -> int:
        return sum(len(data) for share in self.shares.values() for data in share.requests.values())

    def touches(self, wanted: NDArray[np.bool_]) -> bool:
        return any(wanted[message.share.segments["cell"]].any() for message in self.messages())

    def end(self, how: pb.FinishRequest) -> None:
        verdict = self.verdict or pb.Verdict()
        verdict.state = pb.Verdict.COMMITTED if how.commit else pb.Verdict.ABORTED
        verdict.reason = verdict.reason or how.reason
        self.last, self.last_verdict = how, verdict
        self.shares, self.update, self.verdict = {}, None, None
        self.step += 1

    def describe(self) -> pb.SessionState:
        ready = self.verdict is not None
        return pb.SessionState(name=self.name, step=self.step, ready=ready, last=self.last)

    def lasting(self) -> dict[str, Any]:
        """The fields that a recovery point stores, and that a move hands over."""
        names = ("name", "epoch", "step", "world", "last", "last_verdict")
        return {name: getattr(self, name) for name in names} | {"left": sorted(self.left)}


@dataclass
class Writers:
    """The job that writes to one namespace, with its sessions and the jobs that it fenced."""

    epoch: int = 0
    job: str = ""
    fenced: list[str] = field(default_factory=list)
    sessions: OrderedDict[str, ShardSession] = field(default_factory=OrderedDict)
    writes: OrderedDict[str, int] = field(default_factory=OrderedDict)  # Each client's latest.

    def take_over(self, job: str, epoch: int) -> None:
        if self.job not in ("", job, ASYNC_JOB):
            self.fenced = [*self.fenced, self.job][-_REMEMBERED_JOBS:]
        self.job, self.epoch = job, epoch

    def session(self, name: str, step: int) -> ShardSession:
        session = self.sessions.setdefault(name, ShardSession(name, self.epoch, step))
        self.sessions.move_to_end(name)
        if len(self.sessions) > REMEMBERED:
            self.sessions.popitem(last=False)
        return session

    def has_ready_step(self) -> bool:
        """Whether a step of the current job lacks only its commit or abort."""
        return any(s.verdict is not None and s.epoch == self.epoch for s in self.sessions.values())

    def forget_old_epochs(self) -> None:
        """Drop what fenced jobs left. A new job has completed their steps before it stages."""
        while (oldest := next(iter(self.sessions.values()), None)) and oldest.epoch < self.epoch:
            del self.sessions[oldest.name]

    def note_write(self, client: str, number: int) -> None:
        self.writes[client] = number
        self.writes.move_to_end(client)
        if len(self.writes) > REMEMBERED:
            self.writes.popitem(last=False)

    def dump(self, name: str) -> StoredNamespace:
        """The stored form of everything here but the staged messages."""
        stored = StoredNamespace(name=name, epoch=self.epoch, job=self.job, fenced=self.fenced)
        for session in self.sessions.values():
            stored.sessions.add(**session.lasting())
        for client, number in self.writes.items():
            stored.writers.add(client=client, number=number)
        return stored

    def hand_over(self, namespace: str) -> pb.Handover:
        handover = pb.Handover(namespace=namespace, fenced=self.fenced)
        handover.sessions.epoch, handover.sessions.job = self.epoch, self.job
        for session in self.sessions.values():
            handover.sessions.sessions.add(ready=session.verdict is not None, **session.lasting())
        return handover

    @classmethod
    def take_on(cls, handover: pb.Handover) -> "Writers":
        """The job as a move leaves it: with no step staged, so that its ranks stage theirs anew."""
        given = handover.sessions
        return cls._of(given.epoch, given.job, handover.fenced, given.sessions)

    @classmethod
    def restore(cls, stored: StoredNamespace) -> "Writers":
        writers = cls._of(stored.epoch, stored.job, stored.fenced, stored.sessions)
        writers.writes.update((writer.client, writer.number) for writer in stored.writers)
        return writers

    @classmethod
    def _of(cls, epoch: int, job: str, fenced: Iterable[str], sessions: Iterable[Any]) -> "Writers":
        writers = cls(epoch, job, list(fenced))
        for s in sessions:
            session = writers.sessions[s.name] = ShardSession(s.name, s.epoch, s.step, s.world)
            session.left = set(s.left)
            if s.HasField("last"):
                session.last, session.last_verdict = s.last, s.last_verdict
        return writers
