"""Making changes durable, and making them again after a restart."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rowbank_proto.errors import Busy, StorageError
from rowbank_proto.framing import unframe
from rowbank_proto.sizes import format_size
from rowbank_proto.v1 import shard_pb2 as pb

from .. import faults
from ..calls.alter import prepare_alter
from ..calls.steps import prepare_claim, prepare_finish, prepare_stage
from ..calls.write import prepare_write
from ..settings import Durability, Settings
from ..state.shard_state import Change, ShardState
from . import points
from .directory import DataDirectory
from .log import Log
from .points import LatestPoint
from .power import UnflushedMark
from .records import Kind, damaged

log = logging.getLogger(__name__)

_CHANGES: dict[int, tuple[Any, Callable[[ShardState, Any, bytes], Change]]] = {
    Kind.CLAIM: (pb.ClaimRequest, prepare_claim),
    Kind.ALTER: (pb.AlterRequest, prepare_alter),
    Kind.WRITE: (pb.WriteRequest, prepare_write),
    Kind.STAGE: (pb.StageRequest, prepare_stage),
    Kind.FINISH: (pb.FinishRequest, prepare_finish),
}
# Without a --log-size, a point is also due once the changes since the last would take this long
# to replay. A large shard gets longer, or it would spend its time on points.
_REPLAY_SECONDS, _REPLAY_SECONDS_PER_GIB = 6.0, 2.0
_RETRY_SECONDS = 10.0
_LEAST_LOG_BYTES = 1 << 20
_USUAL_LOG_BYTES = 2 << 30


class Journal:
    """Recovers a shard's state, then logs its changes. Only the worker thread may use it."""

    def __init__(
        self, directory: DataDirectory, settings: Settings, point: LatestPoint, state: ShardState
    ) -> None:
        self._directory, self._settings = directory, settings
        self.points = 0  # Taken since the start.
        self.pause = 0.0  # Seconds for which the last one held up the shard.
        self._bytes, self._seconds = 0, 0.0  # Of changes since the last point.
        self._unlogged = False
        self._not_before = 0.0
        self._publisher: threading.Thread | None = None
        self._published = True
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
        first, started = state.sequence, time.monotonic()
        for path, (kind, sequence, data, end) in self.log.replay(first):
            lost = lost or kind == Kind.UNLOGGED
            if lost:
                continue
            if sequence != state.sequence + (kind != Kind.BOOT):
                raise damaged(path, f"changes are missing before byte {end}")
            if kind == Kind.BOOT:
                state.boots.append(sequence)
                continue
            if kind not in _CHANGES:
                raise damaged(path, f"the record before byte {end} is of the unknown kind {kind}")
            message, prepare = _CHANGES[kind]
            with self.timing():
                self._apply(prepare(state, unframe(message, data)[0], data), data)
            self.settle()
            faults.reach("replay")
        state.replaying = False
        if state.sequence > first:
            count, seconds = state.sequence - first, time.monotonic() - started
            log.info("replayed %d changes in %.1f s, after point %d", count, seconds, point.number)
        points.forget_before(self._directory, point.number)
        self.log.forget_before(point.number)
        self.log.flush()  # What was replayed may have been only in the page cache.
        self._begin(lost)

    def _begin(self, lost: bool) -> None:
        """Record this start, and any rollback before it, so that no later crash hides either."""
        state = self.state
        state.boots.append(state.sequence)
        if lost:
            log.warning("the shard crashed with --durability snapshot, and has rolled back")
        elif lost := self._mark.is_from_another_boot():
            log.warning(
                "the shard did not stop cleanly under --durability log, and its machine has"
                " restarted or changed since, so it may have rolled back; load a checkpoint"
            )
        if lost:
            for local in state.catalog:
                local.rolled_back = True
            self.take_point(wait=True)
        else:
            self.log.append(Kind.BOOT, state.sequence, b"", durable=True)
        if self._settings.durability == Durability.LOG:
            self._mark.set()
        else:
            self._mark.clear()

    def commit(self, kind: Kind, request: Any, data: bytes) -> None:
        """Check a request, log it, and make its change. `settle` completes that."""
        self.settle()
        with self.timing():
            change = _CHANGES[kind][1](self.state, request, data)
        if change is None:
            return
        if kind in (Kind.STAGE, Kind.WRITE):
            self._directory.check_space(len(data))
            if failure := self.state.store.cold.failure:
                raise StorageError(
                    f"the update was refused, because {failure}. Free some space; if that is not"
                    " enough, restart the shard, which loses nothing that is in its log"
                )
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
        faults.reach("before-reply")

    def settle(self) -> None:
        """Do what the last call left until after its reply. Call this before reading any state."""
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

    def _record(self, kind: Kind, data: bytes) -> None:
        durability, sequence = self._settings.durability, self.state.sequence + 1
        if durability != Durability.SNAPSHOT:
            # A table whose creation was lost could not be marked as rolled back, and the next job
            # would create it again without a word.
            durable = durability == Durability.FSYNC or kind == Kind.ALTER
            self.log.append(kind, sequence, data, durable)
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
        # By default a point never writes more than half as much as the changes that it replaces.
        held = 4 * sum(tier.used for tier in self.state.store.memory)
        most, slow = self._settings.log_bytes or max(_USUAL_LOG_BYTES, 2 * held), False
        if self._settings.durability != Durability.SNAPSHOT:
            # On a small disk, the log must not take the room of the point that would replace it.
            most = min(most, max(self._directory.free // 2, _LEAST_LOG_BYTES))
            allowed = max(_REPLAY_SECONDS, _REPLAY_SECONDS_PER_GIB * held / 2**30, self.pause)
            slow = self._seconds > allowed and not self._settings.log_bytes
        if self._publisher and self._publisher.is_alive():
            # If the disk is slower than the log grows, changes must wait for it.
            return self._bytes > 2 * most
        due = slow or self._bytes > most or not self._published
        return due and time.monotonic() >= self._not_before

    def take_point(self, wait: bool = False, routine: bool = False) -> None:
        """Write a recovery point. If that fails, the last point and the log still hold everything.

        After a `routine` one, the files that it replaces are kept for the next to write over.
        """
        started = time.monotonic()
        self.settle()
        self._join_publisher()
        self._published, routine = False, routine and self._bytes > 0
        try:
            points.write_draft(self._directory, self.state)
            # Under `snapshot` the log file is tiny, and must be on the disk before the next.
            self.log.start_file(self._settings.durability != Durability.LOG, reuse=routine)
            size = format_size(self._bytes)
            self._bytes, self._seconds, self._unlogged = 0, 0.0, False
            publisher = threading.Thread(target=self._publish, args=[self.log.number, routine])
            publisher.start()
        except faults.Broken:
            raise
        except Exception as error:  # A lack of disk space, host memory or device memory, say.
            self._give_up(error)
        else:
            self._publisher = publisher
            self.pause = time.monotonic() - started
            self.points += 1
            log.info("recovery point after %s of changes; paused for %.3f s", size, self.pause)
        if wait:
            self._join_publisher()
            if not self._published:
                raise StorageError(f"no recovery point could be written in {self._directory.path}")

    def has_changes(self) -> bool:
        self._join_publisher()
        return self._bytes > 0 or not self._published

    def close(self) -> None:
        self._join_publisher()
        with contextlib.suppress(OSError):  # If the mark stays, the worst result is a warning.
            self.log.flush()
            self._mark.clear()
        self._release()

    def _release(self) -> None:
        self._join_publisher()
        self._directory.spares.clear()
        self.log.close()
        self.state.store.cold.close()

    def _publish(self, number: int, keep: bool) -> None:
        try:
            if not keep:
                self._directory.spares.clear()
            points.publish_draft(self._directory, number, keep)
            self.log.forget_before(number, keep)
            self._published = True
        except BaseException as error:
            self._give_up(error)

    def _give_up(self, error: BaseException) -> None:
        self._not_before = time.monotonic() + _RETRY_SECONDS
        log.error("a recovery point failed: %s", str(error) or repr(error))
        points.discard_draft(self._directory)
        self._directory.spares.clear()

    def _join_publisher(self) -> None:
        if self._publisher:
            self._publisher.join()
