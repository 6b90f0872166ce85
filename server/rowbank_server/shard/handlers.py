"""One shard's answers to every call. The service lets in one at a time, so nothing here locks."""

import time
from types import GeneratorType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.interface import Kernels
from rowbank_proto import limits
from rowbank_proto.errors import BASE_IS_LOST, Busy, DataLost, LimitExceeded, SnapshotLost
from rowbank_proto.framing import Allocate, Frame, unpack
from rowbank_proto.specs import check_name
from rowbank_proto.v1 import shard_pb2 as pb

from ..calls.lookup import look_up
from ..calls.ranking import rank
from ..calls.slices import Slices, Unfinished, take_slice
from ..calls.small_lookup import SmallLookups
from ..calls.snapshots import ShardSnapshot
from ..calls.steps import check_turn, fenced, verdict_on
from ..recovery.directory import DataDirectory
from ..recovery.journal import Journal
from ..recovery.points import LatestPoint
from ..recovery.records import Kind
from ..settings import Settings
from ..state.catalog import LocalTable
from ..state.checked_share import SHARE_TYPES
from ..state.jobs import Writers
from ..state.shard_state import ShardState
from .gate import Gate
from .stats import collect_stats
from .upkeep import Upkeep

_HOLD_SECONDS = 10.0  # After which a reader that never came back stops holding up training.
# A commit that a pause or a restart has put off is sent again at once, unless its trainer has died.
_LATE_COMMIT_SECONDS = 2.0
_BEHIND_LATE_COMMITS = {"Lookup", "List", "Claim", "Hold"}
_UNGATED = {"Move", "Scan", "Rank", "Release"}  # A snapshot keeps its rows through a move.
_LONGEST_TICK_SECONDS = 2.0  # Time beyond this between two rounds of upkeep is no reader's fault.


class Shard:
    """One shard. A handler takes a request, its payload and its bytes, and returns the reply."""

    def __init__(self, directory: DataDirectory, settings: Settings, kernels: Kernels) -> None:
        self._directory = directory
        point = LatestPoint(directory)  # This puts the cold rows where the state opens them.
        self._state = ShardState.empty(directory.identity, kernels, settings, directory.live)
        self._journal = Journal(directory, settings, point, self._state)
        self._holds: dict[str, tuple[str, float]] = {}  # By namespace: a name and a deadline.
        self._snapshots: dict[str, ShardSnapshot] = {}
        self.upkeep, self._gate = Upkeep(self._journal), Gate(self._journal)
        self._small = SmallLookups(self._state)
        self._ticked = time.monotonic()
        self._late_commits = {  # By namespace: until when other connections wait for one.
            namespace: self._ticked + _LATE_COMMIT_SECONDS
            for namespace, writers in self._state.writers.items()
            if writers.has_ready_step()
        }
        self.kernels, self.device = kernels, self._state.store.device
        for local in self._state.catalog:
            cells = self._state.catalog.cells[local.numbers]
            self.device.prepare(local.name, cells[["dim", "row_type", "rule"]].tolist())

    def handle(
        self,
        method: str,
        request: Any,
        payload: memoryview,
        data: bytes,
        allocate: Allocate | None = None,
    ) -> Any:
        """`allocate` gives the memory for a lookup's reply. If it is `Unfinished`, `resume` it."""
        self._check_header(request.header)
        self._journal.settle()
        gated = method not in _UNGATED and (method != "Stats" or len(request.sweep) > 0)
        if gated:
            self._gate.check(request.header)
        if self._late_commits and method in _BEHIND_LATE_COMMITS:
            self._check_late_commit(request.header)
        if method == "Lookup":
            reply = self._lookup(request, payload, allocate)
        else:
            reply = self._HANDLERS[method](self, request, payload, data)
        if not isinstance(reply, GeneratorType):
            return reply
        return take_slice(self._gated(reply, request.header) if gated else reply)

    def whereabouts(self, namespace: str) -> pb.Whereabouts:
        """Any thread may call this."""
        return self._state.moves.whereabouts(namespace)

    def resume(self, call: Unfinished) -> Any:
        self._journal.settle()
        return take_slice(call.slices)

    def stats(self) -> pb.ShardStats:
        self._journal.settle()
        return collect_stats(self._journal, {})

    def do_urgent(self) -> None:
        """Do the work that follows every call, once its reply is on its way."""
        self.upkeep.do_urgent()
        for snapshot in self._snapshots.values():
            snapshot.anticipate()

    def do_periodic(self) -> bool:
        self.device.check()  # Queued work may have failed, with nobody waiting for it.
        now = time.monotonic()
        self._holds = {space: hold for space, hold in self._holds.items() if hold[1] > now}
        tick, self._ticked = min(now - self._ticked, _LONGEST_TICK_SECONDS), now
        for name, snapshot in list(self._snapshots.items()):
            snapshot.silence += tick
            if snapshot.silence > snapshot.patience:
                self._snapshots.pop(name).close()
        return self.upkeep.do_periodic()

    def renew(self, request: pb.SnapshotRequest) -> None:
        """Note that a snapshot's reader is alive. Any thread may call this."""
        check_name(request.name, "snapshot name")
        if snapshot := self._snapshots.get(request.name):
            snapshot.silence = 0.0

    def close(self) -> None:
        """Leave a recovery point with every row, so that the next start replays nothing."""
        for snapshot in self._snapshots.values():
            snapshot.close()
        try:
            self.upkeep.close()
            if self._journal.has_changes():
                self._journal.take_point(wait=True)
        finally:
            self._journal.close()

    def _gated(self, slices: Slices[Any], header: pb.Header) -> Slices[Any]:
        """The tables may move between two slices of a call."""
        while isinstance(result := take_slice(slices), Unfinished):
            yield result.outside
            self._gate.check(header)
        return result

    def _remembers(self, position: pb.Position) -> bool:
        """Whether every change up to that moment survived all the restarts since."""
        boots = self._state.boots
        floor = min(boots[position.boot :], default=self._state.sequence)
        return position.boot <= len(boots) and position.sequence <= floor

    def _check_header(self, header: pb.Header) -> None:
        check_name(header.namespace, "namespace")
        if header.shard != self._directory.identity:
            raise DataLost(
                f"this is shard {self._directory.identity}, not {header.shard[:32]}: the server"
                " came back with an empty or foreign data directory. Restore its directory, or"
                " connect again and load a checkpoint"
            )
        if not self._remembers(header.seen):
            raise DataLost(
                "the shard rolled back and lost updates that it had acknowledged, as after a crash"
                " under --durability snapshot, a loss of power under --durability log, or a return"
                " to an older copy of its directory. Connect again and load a checkpoint"
            )

    def _check_late_commit(self, header: pb.Header) -> None:
        """Its trainer may have gone on, and told this caller that the step is done."""
        writers = self._state.writers.get(header.namespace)
        if writers is None or not writers.has_ready_step():
            self._late_commits.pop(header.namespace, None)
            return
        is_due = time.monotonic() < self._late_commits.get(header.namespace, 0)
        if is_due and header.epoch != writers.epoch and not header.mover:
            raise Busy("a trainer is about to repeat its commit")

    def _writers(self, header: pb.Header) -> Writers:
        writers = self._state.writers.get(header.namespace)
        if writers is None or (writers.epoch != header.epoch and not header.mover):
            raise fenced(header.namespace)
        return writers

    def _change(self, kind: Kind, request: Any, data: bytes) -> pb.Done:
        if kind != Kind.CLAIM and not (kind == Kind.ALTER and request.header.mover):
            self._writers(request.header)
        self._gate.check_change(kind, request.header)
        if self._holder(request.header.namespace):
            raise Busy("a reader is taking a snapshot")
        self._journal.commit(kind, request, data)
        return pb.Done(position=self._state.position())

    def _holder(self, namespace: str) -> str:
        name, deadline = self._holds.get(namespace, ("", 0.0))
        return name if deadline > time.monotonic() else ""

    def _sessions(self, namespace: str) -> pb.Sessions:
        writers = self._state.writers.get(namespace, Writers())
        sessions = [session.describe() for session in writers.sessions.values()]
        now = self._state.position()
        return pb.Sessions(position=now, sessions=sessions, epoch=writers.epoch, job=writers.job)

    def _verdict(self, header: pb.Header, session: str, step: int, world: int = 0) -> pb.Verdict:
        verdict = verdict_on(self._writers(header), session, step, world)
        self._state.position(verdict.position)
        return verdict

    def _list(self, request: pb.ListRequest, *_: object) -> pb.Listing:
        namespace = request.header.namespace
        writers = self._state.writers.get(namespace, Writers())
        listing = self._state.catalog.listing(namespace, request.names, bool(request.header.mover))
        self._state.position(listing.position)
        listing.epoch, listing.job = writers.epoch, writers.job
        return listing

    def _stats(self, request: pb.StatsRequest, *_: object) -> Slices[pb.ShardStats]:
        catalog, namespace, counted = self._state.catalog, request.header.namespace, {}
        for generation in set(request.sweep):
            numbers = catalog.first_slice(catalog.require(namespace, generation))
            counted[generation] = yield from self.upkeep.sweeper.count(numbers)
            catalog.require(namespace, generation)
        return collect_stats(self._journal, counted)

    def _lookup(
        self, request: pb.LookupRequest, payload: memoryview, allocate: Allocate | None
    ) -> Slices[Frame] | bytes:
        if request.training:
            self._writers(request.header)
        share = unpack(request, payload, *SHARE_TYPES)
        return self._small.answer(request, share) or look_up(self._state, request, share, allocate)

    def _claim(self, request: pb.ClaimRequest, _: memoryview, data: bytes) -> pb.Sessions:
        self._change(Kind.CLAIM, request, data)
        return self._sessions(request.header.namespace)

    def _alter(self, request: pb.AlterRequest, _: memoryview, data: bytes) -> pb.Done:
        return self._change(Kind.ALTER, request, data)

    def _write(self, request: pb.WriteRequest, _: memoryview, data: bytes) -> pb.Done:
        return self._change(Kind.WRITE, request, data)

    def _stage(self, request: pb.StageRequest, _: memoryview, data: bytes) -> pb.Verdict:
        self._change(Kind.STAGE, request, data)
        return self._await(request)

    def _await(self, request: pb.AwaitRequest | pb.StageRequest, *_: object) -> pb.Verdict:
        turn = request.turn
        check_turn(turn)
        return self._verdict(request.header, turn.session, turn.step, turn.world)

    def _finish(self, request: pb.FinishRequest, _: memoryview, data: bytes) -> pb.Verdict:
        try:
            self._change(Kind.FINISH, request, data)
        except Busy:
            until = time.monotonic() + _LATE_COMMIT_SECONDS
            self._late_commits.setdefault(request.header.namespace, until)
            raise
        self._late_commits.pop(request.header.namespace, None)
        return self._verdict(request.header, request.session, request.step)

    def _hold(self, request: pb.SnapshotRequest, *_: object) -> pb.Sessions:
        check_name(request.name, "snapshot name")
        namespace = request.header.namespace
        if self._holder(namespace) not in ("", request.name):
            raise SnapshotLost("another reader is taking a snapshot")
        if namespace in self._state.writers:
            self._holds[namespace] = (request.name, time.monotonic() + _HOLD_SECONDS)
        return self._sessions(namespace)

    def _snapshot(self, request: pb.SnapshotRequest, *_: object) -> pb.Listing:
        check_name(request.name, "snapshot name")
        catalog, namespace = self._state.catalog, request.header.namespace
        taken = self._snapshots.get(request.name)
        if taken and taken.namespace == namespace and self._holder(namespace) != request.name:
            return taken.listing
        if self._holder(namespace) != request.name:
            raise SnapshotLost("the shard restarted or stopped waiting before the snapshot")
        del self._holds[namespace]
        if len(self._snapshots) >= limits.MAX_SNAPSHOTS:
            raise LimitExceeded(f"a shard serves at most {limits.MAX_SNAPSHOTS} scans and saves")
        since, incomplete = dict[int, int](), []
        for selection in request.tables:
            local = catalog.require(namespace, selection.generation)
            after = self._start_of(local, selection)
            if ((after >= 0) & (after < catalog.cells["forgotten"][local.numbers])).any():
                if not request.accepts_incomplete:
                    raise DataLost(
                        f"so many ids of table {local.name!r} were deleted after the base was saved"
                        " that the shard no longer lists them; save it in full, or upgrade rowbank"
                    )
                incomplete.append(selection.generation)
            since.update(zip(local.numbers, after.tolist()))
        self._release(request)
        snapshot = ShardSnapshot(self._state, since, namespace, request.renewed, request.marks)
        snapshot.listing = self._list(pb.ListRequest(header=request.header))
        snapshot.listing.incomplete[:] = incomplete
        self._snapshots[request.name] = snapshot
        return snapshot.listing

    def _start_of(self, local: LocalTable, selection: pb.Selection) -> NDArray[np.int64]:
        """The sequence number after which each cell's changes are wanted, or -1 for all rows."""
        if not self._remembers(selection.since):
            raise DataLost(f"table {local.name!r} {BASE_IS_LOST}; save it in full")
        # The rows that a table starts with are no changes to it.
        cells = self._state.catalog.cells[local.numbers]
        start = selection.since.sequence if selection.since.boot else cells["loaded"]
        return np.where(selection.HasField("since"), np.maximum(start, cells["published"]), -1)

    def _scan(self, request: pb.ScanRequest, *_: object) -> Slices[bytes]:
        return self._open_snapshot(request).scan(request)

    def _rank(self, request: pb.RankRequest, payload: memoryview, _: bytes) -> Slices[bytes]:
        return rank(self._open_snapshot(request), request, payload)

    def _open_snapshot(self, request: pb.ScanRequest | pb.RankRequest) -> ShardSnapshot:
        snapshot = self._snapshots.get(request.name)
        if snapshot is None or snapshot.namespace != request.header.namespace:
            raise SnapshotLost("the snapshot is gone: the shard restarted, or lost its reader")
        return snapshot

    def _release(self, request: pb.SnapshotRequest, *_: object) -> pb.Done:
        if self._holder(request.header.namespace) == request.name:
            self._holds.pop(request.header.namespace, None)
        if snapshot := self._snapshots.pop(request.name, None):
            snapshot.close()
        return pb.Done()

    def _move(self, request: pb.MoveRequest, _: memoryview, data: bytes) -> pb.MoveReply:
        return self._gate.move(request, data)

    # The service itself answers Hello, Heartbeat and Renew.
    _HANDLERS: ClassVar[dict[str, Any]] = {
        "List": _list,
        "Stats": _stats,
        "Claim": _claim,
        "Alter": _alter,
        "Write": _write,
        "Stage": _stage,
        "Await": _await,
        "Finish": _finish,
        "Hold": _hold,
        "Snapshot": _snapshot,
        "Scan": _scan,
        "Rank": _rank,
        "Release": _release,
        "Move": _move,
    }
