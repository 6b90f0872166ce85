"""Making changes durable, and making them again after a restart."""

import collections
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

from rowbank_proto.errors import Busy, NotPrimary, StorageError
from rowbank_proto.framing import unframe
from rowbank_proto.sizes import format_size
from rowbank_proto.v1 import shard_pb2 as pb

from .. import faults
from ..calls.alter import prepare_alter, prepare_saved
from ..calls.moves import prepare_move
from ..calls.steps import prepare_claim, prepare_finish, prepare_stage
from ..calls.write import prepare_write
from ..settings import Durability, Settings
from ..state.shard_state import Change, ShardState
from . import points
from .directory import DataDirectory
from .drafts import PointDraft
from .log import Log
from .points import LatestPoint
from .power import UnflushedMark
from .records import FileRecord, Kind, damaged, records_in
from .upgrades import upgraded

log = logging.getLogger(__name__)

_CHANGES: dict[int, tuple[Any, Callable[[ShardState, Any, bytes], Change]]] = {
    Kind.CLAIM: (pb.ClaimRequest, prepare_claim),
    Kind.ALTER: (pb.AlterRequest, prepare_alter),
    Kind.WRITE: (pb.WriteRequest, prepare_write),
    Kind.STAGE: (pb.StageRequest, prepare_stage),
    Kind.FINISH: (pb.FinishRequest, prepare_finish),
    Kind.MOVE: (pb.MoveRequest, prepare_move),
    Kind.SAVED: (pb.SavedRequest, prepare_saved),
    Kind.READER: (pb.SnapshotRequest, lambda state, request, _: lambda: state.on_reader(request)),
}
# Without a --log-size, a point is also due once the changes since the last would take this long
# to replay. A large shard gets longer, or it would spend its time on points.
_REPLAY_SECONDS, _REPLAY_SECONDS_PER_GIB = 4.0, 4.0
_POINT_SHARE = 0.25  # A point gets at least this much time for each second of changes beside it.
_SHRINKING_SHARE = 1.0  # Until such a point is done, compacted rows are on the disk twice.
_RETRY_SECONDS = 10.0
_LEAST_LOG_BYTES = 1 << 20
_USUAL_LOG_BYTES = 2 << 30


class Journal:
    """Recovers a shard's state, then logs its changes. Use it under the shard's lock."""

    def __init__(
        self, directory: DataDirectory, settings: Settings, point: LatestPoint, state: ShardState
    ) -> None:
        """A server of a pair goes on replaying, from `receive`, until it is told to `lead`."""
        self.directory, self._settings = directory, settings
        self.points = 0  # Taken since the start.
        self.pause = 0.0  # The longest that the last one held up the shard, in seconds.
        self.written = 0  # The bytes of rows that the last one wrote.
        self.must_shrink = False  # The last one holds space that has been freed since.
        self._bytes, self._seconds = 0, 0.0  # Of changes since the last point.
        self._copying = 0.0  # Seconds of that point's slices.
        self._unlogged = False
        self._not_before = 0.0
        self._draft: PointDraft | None = None
        self._shrinking = False  # The draft is meant to give that space back.
        self._published = True
        self._received: collections.deque[FileRecord] = collections.deque()  # Only logged so far.
        self._lost = ""  # Why the shard may have rolled back, until that has been recorded.
        self.state = state
        self.log = Log(directory, point.number)
        self._mark = UnflushedMark(directory.path)
        try:
            self._recover(point)
        except BaseException as error:
            self._release()
            if isinstance(error, faults.Broken):
                raise StorageError(str(error)) from error
            raise

    def _recover(self, point: LatestPoint) -> None:
        state, lost = self.state, False
        state.replaying = True
        point.restore(state)
        self._layers = point.layers
        first, started = state.sequence, time.monotonic()
        self.log.starts[point.number] = state.history.boot, first
        for path, record in self.log.replay(first):
            kind, sequence, _, end = record
            lost = lost or kind == Kind.UNLOGGED
            if lost:
                continue
            if sequence != state.sequence + (kind != Kind.BOOT):
                raise damaged(path, f"changes are missing before byte {end}")
            if kind != Kind.BOOT and kind not in _CHANGES:
                raise damaged(path, f"the record before byte {end} is of the unknown kind {kind}")
            self._replay(record)
        if state.sequence > first:
            count, seconds = state.sequence - first, time.monotonic() - started
            log.info("replayed %d changes in %.1f s, after point %d", count, seconds, point.number)
        points.forget_before(self.directory, point.number)
        self.log.forget_before(point.number)
        self.log.flush()  # What was replayed may have been only in the page cache.
        self.directory.upgrade()
        if lost:
            self._lost = "the shard crashed with --durability snapshot, and has rolled back"
        elif self._mark.is_from_another_boot():
            self._lost = (
                "the shard did not stop cleanly under --durability log, and its machine has"
                " restarted or changed since, so it may have rolled back"
            )
        if not self._settings.pair:
            self.lead()
        elif not self._lost:
            self._set_mark()

    def _replay(self, record: FileRecord) -> None:
        state, (kind, sequence, data, _) = self.state, record
        if kind == Kind.BOOT:
            state.on_reader(None)
            return state.history.start(int.from_bytes(data, "little"), sequence)
        (message, prepare), data = _CHANGES[kind], upgraded(state.catalog, kind, data)
        with self.timing():
            self._apply(prepare(state, unframe(message, data)[0], data), data)
        self._settle_last()
        faults.reach("replay")

    def lead(self) -> None:
        """Record this start, and any rollback before it, so that no later crash hides either."""
        self.settle()
        state, self.state.replaying = self.state, False
        state.history.start(secrets.randbits(63), state.sequence)
        if self._lost:
            log.warning("%s", self._lost)
            for local in state.catalog:
                local.rolled_back = True
            self.log.starts.clear()  # The log does not have this change, so none may follow it.
        else:
            boot = state.history.boot.to_bytes(8, "little")
            self.log.append(Kind.BOOT, state.sequence, boot, durable=True)
        if self._lost or (self._settings.pair and not self.log.starts):
            self.take_point(wait=True)
        self._lost = ""
        self._set_mark()

    def _set_mark(self) -> None:
        if self._settings.durability == Durability.LOG:
            self._mark.set()
        else:
            self._mark.clear()

    def receive(self, batch: bytes, start: pb.Position | None) -> pb.Position:
        """Log a primary's records from that position on, and return the one after them.

        `settle` applies them.
        """
        self.settle()
        position = self.state.position()
        if not self.state.replaying or (start is not None and start != position):
            raise Busy("this server has led since it asked for those records")
        for record in records_in(batch):
            kind, sequence, data, _ = record
            is_known = kind == Kind.BOOT or kind in _CHANGES
            if not is_known or sequence != position.sequence + (kind != Kind.BOOT):
                raise StorageError(f"the primary's record {sequence} cannot come next")
            if kind in (Kind.STAGE, Kind.WRITE):
                self._check_room(len(data))
            self.log.append(Kind(kind), sequence, data, self._is_durable(kind))
            self._received.append(record)
            position.sequence = sequence
            position.boot = int.from_bytes(data, "little") if kind == Kind.BOOT else position.boot
        return position

    def check_leading(self) -> None:
        if self.state.replaying:
            raise NotPrimary("this server is not the primary")

    def commit(self, kind: Kind, request: Any, data: bytes) -> None:
        """Check a request, log it, and make its change. `settle` completes that."""
        self.settle()
        self.check_leading()
        with self.timing():
            change = _CHANGES[kind][1](self.state, request, data)
        if change is None:
            return
        if kind in (Kind.STAGE, Kind.WRITE):
            self._check_room(len(data))
        elif kind in (Kind.CLAIM, Kind.MOVE) or (kind == Kind.ALTER and request.drop):
            self.directory.make_room()
        faults.reach("before-log")
        try:
            self._record(kind, data)
        except StorageError as error:
            if kind == Kind.FINISH and request.commit:
                # Other shards may have committed, so this is a delay and never a refusal.
                raise Busy(f"a commit is waiting, because {error}") from None
            raise StorageError(f"the update was refused, because {error}") from None
        faults.reach("after-log")
        with faults.indivisible(), self.timing():
            self._apply(change, data)
        decisive = kind == Kind.MOVE and request.phase != pb.MoveRequest.BEGIN
        if decisive and self._settings.durability == Durability.SNAPSHOT:
            with faults.indivisible():  # Other shards are about to give up their copies.
                self.take_point(wait=True)
        faults.reach("before-reply")

    def settle(self) -> None:
        """Do what the last call left until after its reply. Call this before reading any state."""
        self._settle_last()
        while self._received:
            with faults.indivisible():
                self._replay(self._received.popleft())

    def _settle_last(self) -> None:
        state = self.state
        if state.unapplied:
            with faults.indivisible(), self.timing():
                apply, state.unapplied = state.unapplied, None
                faults.reach("before-apply")
                apply()
        state.store.settle()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Surrounds work that a replay would do again."""
        started = time.monotonic()
        yield
        self._seconds += time.monotonic() - started

    def _check_room(self, size: int) -> None:
        self.directory.check_space(size)
        if failure := self.state.store.cold.failure:
            raise StorageError(
                f"the update was refused, because {failure}. Free some space; if that is not"
                " enough, restart the shard, which loses nothing that is in its log"
            )

    def _is_durable(self, kind: int) -> bool:
        # A table whose creation was lost could not be marked as rolled back, and the next job
        # would create it again without a word.
        always = kind in (Kind.ALTER, Kind.MOVE, Kind.BOOT)
        return always or self._settings.durability == Durability.FSYNC

    def _record(self, kind: Kind, data: bytes) -> None:
        sequence = self.state.sequence + 1
        if self._settings.durability != Durability.SNAPSHOT:
            self.log.append(kind, sequence, data, self._is_durable(kind))
        elif not self._unlogged:
            self.log.append(Kind.UNLOGGED, sequence, b"", durable=True)
            self._unlogged = True

    def _apply(self, change: Change, data: bytes) -> None:
        self.state.sequence += 1
        if change:
            change()
        self.state.store.settle()
        self._bytes += len(data)

    def is_point_due(self) -> bool:
        # By default a point never writes more than a third as much as the changes that it replaces.
        held = 4 * sum(tier.used for tier in self.state.store.memory)
        most, slow = self._settings.log_bytes or max(_USUAL_LOG_BYTES, 3 * held), False
        if self._settings.durability != Durability.SNAPSHOT:
            # On a small disk, the log must not take the room of the point that would replace it.
            most = min(most, max(self.directory.free // 2, _LEAST_LOG_BYTES))
            allowed = _REPLAY_SECONDS + _REPLAY_SECONDS_PER_GIB * max(held / 2**30, 1)
            slow = self._seconds > allowed and not self._settings.log_bytes
        if self.is_taking_point():
            # If points are slower than the log grows, changes must wait for them.
            return self._bytes > 2 * most
        due = slow or self._bytes > most or self.must_shrink or not self._published
        return due and time.monotonic() >= self._not_before

    def is_taking_point(self) -> bool:
        if self._draft and not self._draft.is_running():
            self._finish_point()
        return self._draft is not None

    def take_point(self, wait: bool = False) -> None:
        """Begin a recovery point. If it fails, the last point and the log still hold everything."""
        started = time.monotonic()
        self.settle()
        self._finish_point()
        shrink, self.must_shrink, self._published = self.must_shrink, False, False
        try:
            self.directory.watch_space()
            draft = self._draft = PointDraft(self.directory, self.state, self._layers, shrink)
            self._shrinking = shrink
            # Under `snapshot` the log file is tiny, and must be on the disk before the next.
            durable = self._settings.durability != Durability.LOG
            self.log.start_file(durable, (self.state.history.boot, self.state.sequence))
            size, number = self._bytes, self.log.number
            self._bytes, self._seconds, self._unlogged = 0, 0.0, False
            draft.start(number, functools.partial(self._follow_point, number, size))
        except faults.Broken:
            raise
        except Exception as error:  # A lack of disk space, host memory or threads, say.
            self.must_shrink = shrink
            self._finish_point()
            self._give_up(str(error) or repr(error))
        else:
            self.points, self._copying = self.points + 1, 0.0
            draft.advance()
            self.pause = time.monotonic() - started
        if wait:
            self._finish_point()
            if not self._published:
                raise StorageError(f"no recovery point could be written in {self.directory.path}")

    def advance_point(self, patient: bool = False) -> bool:
        """Do a slice of the point that is being taken, and say whether more are waiting."""
        started = time.monotonic()
        if more := bool(self._draft and self._draft.advance(patient)):
            self._copying += time.monotonic() - started
            self.pause = max(self.pause, time.monotonic() - started)
        return more

    def keep_point_moving(self) -> None:
        """Long calls leave few gaps for slices, and the log to replay would grow meanwhile."""
        share = _SHRINKING_SHARE if self._shrinking else _POINT_SHARE
        while self._copying < share * self._seconds and self.advance_point(patient=True):
            pass

    def holds_old_files(self) -> bool:
        """Whether the last point keeps files of RocksDB that compactions have replaced since."""
        files = self.directory.points.glob("[0-9]*/rocks/*.sst")
        return any(not (self.directory.live / file.name).exists() for file in files)

    def has_changes(self) -> bool:
        self.settle()
        self._finish_point()
        return self._bytes > 0 or self.must_shrink or not self._published

    def close(self) -> None:
        self._finish_point()
        with contextlib.suppress(OSError):  # If the mark stays, a loss is only suspected.
            self.log.flush()
            if not self._lost:
                self._mark.clear()
        self._release()

    def _release(self) -> None:
        if self._draft:
            self._draft.close()
        self.log.close()
        self.state.store.cold.close()

    def _finish_point(self) -> None:
        draft, self._draft = self._draft, None
        if draft is None:
            return
        while draft.advance(patient=True):
            pass
        draft.close()
        if draft.is_published:
            self._layers, self.written = draft.layers, draft.written
            self._published = not draft.failure
            if self._shrinking and not draft.is_lean:  # What it freed may be room for a lean one.
                self.must_shrink, self._not_before = True, time.monotonic() + _RETRY_SECONDS
        if draft.failure:
            self.must_shrink |= self._shrinking
            self._give_up(draft.failure)

    def _follow_point(self, number: int, size: int) -> None:
        """This runs on the point's thread, since even a log line may wait for a busy disk."""
        changes = format_size(size)
        log.info("recovery point after %s of changes; paused for %.3f s", changes, self.pause)
        points.forget_before(self.directory, number)
        self.log.forget_before(number)

    def _give_up(self, cause: str) -> None:
        self._not_before = time.monotonic() + _RETRY_SECONDS
        log.error("a recovery point failed: %s", cause)
