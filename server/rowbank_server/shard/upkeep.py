"""What a shard does between calls: placing rows, sweeping, compacting and recovery points."""

import logging
import time
from collections.abc import Callable

from rowbank_proto.v1 import shard_pb2 as pb

from ..faults import Broken
from ..recovery.journal import Journal
from ..recovery.records import Kind
from ..state.jobs import ASYNC_JOB
from .reclaim import Reclaimer
from .sweeps import Sweeper

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 900.0  # After which an asynchronous trainer's uncommitted step is dropped.
_CHORES_SECONDS = 0.1


class Upkeep:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state = journal, journal.state
        self.sweeper = Sweeper(journal.state)
        self._reclaimer = Reclaimer(journal)
        self._not_before = 0.0

    def do_urgent(self) -> None:
        """Do the work that follows every call, once its reply is on its way."""
        self._journal.settle()
        if self._journal.is_point_due():
            self._journal.take_point()
        self._journal.keep_point_moving()
        self._attempt(self._state.recent.anticipate)
        self._state.store.hot.arena.touch_ahead()
        if self._state.store.inflow:
            self._attempt(self.sweeper.keep_up)

    def do_periodic(self) -> bool:
        """Do one round of background work, and return whether more is waiting."""
        self.do_urgent()
        if time.monotonic() >= self._not_before:
            self._not_before = time.monotonic() + _CHORES_SECONDS
            self._attempt(self._do_chores)
        copying = self._journal.advance_point()
        return bool(self._attempt(self.sweeper.work)) or copying

    def close(self) -> None:
        self._reclaimer.close()

    @staticmethod
    def _attempt(work: Callable[[], object]) -> object:
        """Upkeep that fails has changed nothing, and is tried again later."""
        try:
            return work()
        except Broken:
            raise
        except Exception as error:
            log.error("%s", str(error) or repr(error))
            return None

    def _do_chores(self) -> None:
        self._state.store.cold.rocks.read_ahead.follow_compactions()
        self._journal.directory.watch_space()
        self._reclaimer.work()
        if not self._state.replaying:
            self._drop_abandoned_steps()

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
