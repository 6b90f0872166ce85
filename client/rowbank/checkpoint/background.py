"""A save that goes on while its caller trains."""

import logging
import math
from collections.abc import Callable

from ..job.job import Job
from ..net.workers import Workers
from .together import wait_until

log = logging.getLogger("rowbank")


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
