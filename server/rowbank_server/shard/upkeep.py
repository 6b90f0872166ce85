"""What a shard does between calls: placing rows, sweeping, compacting and recovery points."""

import logging
import threading
import time

from rowbank_proto.errors import StorageError
from rowbank_proto.v1 import shard_pb2 as pb

from ..recovery.journal import Journal
from ..recovery.records import Kind
from ..state.jobs import ASYNC_JOB
from .expiry import Sweeper

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 900.0  # After which an asynchronous trainer's uncommitted step is dropped.
_RECLAIM_FRACTION = 1 / 8  # Of the stored bytes, that must be freed before disk space is reclaimed.
_RECLAIM_BYTES = 1 << 18


class Upkeep:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state = journal, journal.state
        self.sweeper = Sweeper(journal.state)
        self._compactor: threading.Thread | None = None

    def do_urgent(self) -> None:
        """Do the work that follows every call, once its reply is on its way."""
        self._journal.settle()
        if self._journal.is_point_due():
            self._journal.take_point(routine=True)

    def do_periodic(self) -> bool:
        """Do one round of background work, and return whether more is waiting."""
        self.do_urgent()
        try:
            self._drop_abandoned_steps()
            self._reclaim()
            return self.sweeper.work()
        except StorageError as error:
            log.error("%s", error)
            return False

    def close(self) -> None:
        if self._compactor:
            self._compactor.join()

    def _drop_abandoned_steps(self) -> None:
        before = time.monotonic() - _ABANDONED_SECONDS
        for namespace, writers in self._state.writers.items():
            for session in writers.sessions.values() if writers.job == ASYNC_JOB else ():
                if session.world == 1 and session.shares and session.touched < before:
                    request = pb.FinishRequest(
                        header=pb.Header(namespace=namespace),
                        session=session.name,
                        step=session.step,
                        reason=f"it was not committed within {_ABANDONED_SECONDS:.0f} s",
                    )
                    self._journal.commit(Kind.FINISH, request, request.SerializeToString())

    def _reclaim(self) -> None:
        """Free the disk space of deleted rows, by compacting RocksDB and then taking a point."""
        state = self._state
        if self._compactor:
            if not self._compactor.is_alive():
                self._compactor = None
                self._journal.take_point()
        elif (freed := sum(state.freed.values())) > _RECLAIM_BYTES:
            cells = state.catalog.cells[list(state.catalog.owners)]
            if freed > _RECLAIM_FRACTION * 4 * (cells["rows"] @ cells["words"]):
                handles, state.freed = list(state.freed), {}
                self._compactor = threading.Thread(target=self._compact, args=[handles])
                self._compactor.start()

    def _compact(self, handles: list[int]) -> None:
        cold = self._state.store.cold
        try:
            cold.drain()
            for handle in handles:
                cold.rocks.compact(handle)
        except StorageError as error:
            log.error("%s", error)
