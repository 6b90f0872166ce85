"""A save that goes on while its caller trains."""

import atexit
import functools
import logging
import math
import os
import threading
from collections.abc import Callable

from ..job.job import Job
from ..net.workers import Task, Workers
from .together import wait_until

log = logging.getLogger("rowbank")


_running: set[Task[None]] = set()


def _finish_all() -> None:
    for task in list(_running):
        task.exception()


@functools.cache
def _wait_at_exit() -> None:
    """Ordinary exit handlers run too late: thread pools and temporary files are gone by then."""
    getattr(threading, "_register_atexit", atexit.register)(_finish_all)
    os.register_at_fork(after_in_child=_running.clear)


class PendingSave:
    """What `cluster.save(..., wait=False)` returns."""

    def __init__(self, job: Job, work: Callable[[], None], is_fixed: Callable[[], bool]) -> None:
        """Returns once the snapshot is fixed, and raises whatever went wrong before that."""
        workers, self._job = Workers("rowbank-save", 1), job

        def run() -> None:
            try:
                work()
            except Exception as error:
                if is_fixed():
                    log.error("a save in the background has failed: %s", error)
                raise

        self._task = workers.submit(run)
        workers.close()
        job.saves.append(self._task)
        _running.difference_update([task for task in _running if task.done])
        _running.add(self._task)
        _wait_at_exit()
        wait_until(lambda: self._task.done or is_fixed(), math.inf)
        if not is_fixed():
            self.wait()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._task.done

    def wait(self) -> None:
        """Wait until the checkpoint is whole, or raise what kept it from being saved."""
        self._task.exception()
        if self._task in self._job.saves:
            self._job.saves.remove(self._task)
        self._task.result()
