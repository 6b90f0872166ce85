"""One shard's answers to every call. The service lets in one at a time, so nothing here locks."""

import contextlib
import functools
import time
from types import GeneratorType
from typing import Any, ClassVar

from rowbank_kernels.interface import Kernels
from rowbank_proto.errors import Busy, DataLost, Error, NotPrimary, PositionLost, StorageError
from rowbank_proto.framing import Allocate, Frame, unpack
from rowbank_proto.specs import check_name, check_protocol, check_table
from rowbank_proto.v1 import shard_pb2 as pb

from ..calls.lookup import look_up
from ..calls.ranking import rank
from ..calls.slices import Slices, Unfinished, take_slice
from ..calls.small_lookup import SmallLookups
from ..calls.steps import check_turn, fenced, verdict_on
from ..recovery.directory import DataDirectory
from ..recovery.journal import Journal
from ..recovery.points import LatestPoint
from ..recovery.records import Kind
from ..settings import Settings
from ..state.checked_share import SHARE_TYPES
from ..state.jobs import Writers
from ..state.shard_state import ShardState
from .gate import Gate
from .readers import Readers
from .stats import collect_stats
from .upkeep import Upkeep

# A commit that a pause or a restart has put off is sent again at once, unless its trainer has died.
_LATE_COMMIT_SECONDS = 2.0
_BEHIND_LATE_COMMITS = {"Lookup", "List", "Claim", "Hold"}
_UNGATED = {"Move", "Scan", "Rank", "Release"}  # A snapshot keeps its rows through a move.


class Shard:
    """One shard. A handler takes a request, its payload and its bytes, and returns the reply."""

    def __init__(self, directory: DataDirectory, settings: Settings, kernels: Kernels) -> None:
        self._directory = directory
        point = LatestPoint(directory)  # This puts the cold rows where the state opens them.
        self._state = ShardState.empty(directory.identity, kernels, settings, directory.live)
        self.journal = Journal(directory, settings, point, self._state)
        self.readers = Readers(self._state, self._announce if settings.pair else lambda _: None)
        self._state.on_reader = self._hold_as_primary_does
        self.upkeep, self._gate = Upkeep(self.journal), Gate(self.journal)
        self._small = SmallLookups(self._state)
        self._late_commits: dict[str, float] = {}  # By namespace: until when others wait for one.
        self.kernels, self.device = kernels, self._state.store.device
        self._prepare()

    def lead(self) -> None:
        """Make a server of a pair its primary."""
        self.journal.lead()
        self._gate = Gate(self.journal)
        self._prepare()

    def stop_leading(self) -> None:
        self._state.replaying = True
        self.readers.close()

    def _announce(self, request: pb.SnapshotRequest) -> None:
        with contextlib.suppress(NotPrimary, StorageError):
            self.journal.commit(Kind.READER, request, request.SerializeToString())

    def _hold_as_primary_does(self, request: pb.SnapshotRequest | None) -> None:
        """A standby keeps the same snapshots, so that their readers go on after a failover."""
        if request is None:
            self.readers.close()
        elif self._state.replaying:
            namespace, is_whole = request.header.namespace, False
            with contextlib.suppress(Error):
                self.readers.hold(namespace, request.name)
                # It may have purged the marks of deletions that the primary still has.
                is_whole = bool(request.tables) and not self._snapshot(request).incomplete
            if not is_whole:
                self.readers.release(namespace, request.name)

    def _prepare(self) -> None:
        self._late_commits = {
            namespace: time.monotonic() + _LATE_COMMIT_SECONDS
            for namespace, writers in self._state.writers.items()
            if writers.has_ready_step()
        }
        for local in self._state.catalog:
            self.device.prepare(local.table, self._directory.identity)

    def handle(
        self,
        method: str,
        request: Any,
        payload: memoryview,
        data: bytes,
        allocate: Allocate | None = None,
    ) -> Any:
        """`allocate` gives the memory for a lookup's reply. If it is `Unfinished`, `resume` it."""
        self.journal.check_leading()
        self._check_header(request.header)
        self.journal.settle()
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
        self.journal.check_leading()
        self.journal.settle()
        return take_slice(call.slices)

    def stats(self) -> pb.ShardStats:
        self.journal.settle()
        return collect_stats(self.journal, {})

    def do_urgent(self) -> None:
        """Do the work that follows every call, once its reply is on its way."""
        self.upkeep.do_urgent()
        self.readers.read_ahead()

    def do_periodic(self) -> bool:
        self.device.check()  # Queued work may have failed, with nobody waiting for it.
        self.readers.drop_the_silent()
        return self.upkeep.do_periodic()

    def close(self) -> None:
        """Leave a recovery point with every row, so that the next start replays nothing."""
        self.readers.close()
        try:
            self.upkeep.close()
            if self.journal.has_changes():
                self.journal.take_point(wait=True)
        finally:
            self.journal.close()

    def _gated(self, slices: Slices[Any], header: pb.Header) -> Slices[Any]:
        """The tables may move between two slices of a call."""
        while isinstance(result := take_slice(slices), Unfinished):
            yield result.outside
            self._gate.check(header)
        return result

    def _check_header(self, header: pb.Header) -> None:
        check_protocol(header.protocol)
        check_name(header.namespace, "namespace")
        if header.shard != self._directory.identity:
            raise DataLost(
                f"this is shard {self._directory.identity}, not {header.shard[:32]}: the server"
                " came back with an empty or foreign data directory. Restore its directory, or"
                " connect again and load a checkpoint"
            )
        if not self._state.history.includes(header.seen, self._state.sequence):
            raise PositionLost(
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
        is_movers = kind == Kind.ALTER and request.header.mover
        if kind not in (Kind.CLAIM, Kind.SAVED) and not is_movers:
            self._writers(request.header)
        self._gate.check_change(kind, request.header)
        if self.readers.holder(request.header.namespace):
            raise Busy("a reader is taking a snapshot")
        self.journal.commit(kind, request, data)
        return pb.Done(position=self._state.position())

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
        return collect_stats(self.journal, counted)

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

    def _alter(self, request: pb.AlterRequest, _: memoryview, data: bytes) -> Slices[pb.Done]:
        tables, identity = [creation.table for creation in request.create], self._directory.identity
        for table in tables:
            check_table(table)
            if self.device.unprepared(table, identity):  # Compiling takes seconds.
                yield functools.partial(self.device.prepare, table, identity)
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
        self.readers.hold(request.header.namespace, request.name)
        return self._sessions(request.header.namespace)

    def _snapshot(self, request: pb.SnapshotRequest, *_: object) -> pb.Listing:
        check_name(request.name, "snapshot name")
        if request.unheld:
            self._check_late_commit(request.header)
        return self.readers.take(request, self._list(pb.ListRequest(header=request.header)))

    def _scan(self, request: pb.ScanRequest, *_: object) -> Slices[bytes]:
        return self.readers.find(request.header.namespace, request.name).scan(request)

    def _rank(self, request: pb.RankRequest, payload: memoryview, _: bytes) -> Slices[bytes]:
        return rank(self.readers.find(request.header.namespace, request.name), request, payload)

    def _release(self, request: pb.SnapshotRequest, *_: object) -> pb.Done:
        self.readers.release(request.header.namespace, request.name)
        return pb.Done()

    def _saved(self, request: pb.SavedRequest, _: memoryview, data: bytes) -> pb.Done:
        return self._change(Kind.SAVED, request, data)

    def _move(self, request: pb.MoveRequest, _: memoryview, data: bytes) -> pb.MoveReply:
        return self._gate.move(request, data)

    # The service itself answers Hello, Heartbeat, Renew and Switch.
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
        "Saved": _saved,
        "Move": _move,
    }
