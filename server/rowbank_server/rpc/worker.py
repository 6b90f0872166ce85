"""The thread that does table work for the event loop, in the order in which it was asked for."""

import asyncio
import collections
import os
import queue
import threading
from collections.abc import Callable
from typing import Any


class Worker:
    """Runs tasks on one thread. Unlike an executor, it wakes the loop without holding the GIL.

    `afterwards` runs on the thread after each task, while that one's reply is on its way.
    """

    def __init__(self, afterwards: Callable[[], None]) -> None:
        self._afterwards = afterwards
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._done: collections.deque[Any] = collections.deque()
        self._bell = os.pipe()
        self._loop: asyncio.AbstractEventLoop | None = None
        threading.Thread(target=self._work, name="shard", daemon=True).start()

    def submit(
        self, task: Callable[[], Any], finished: Callable[[], None] = lambda: None
    ) -> asyncio.Future[Any]:
        """Queue a task from the loop. It runs, and then `finished`, even if nobody waits."""
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._bell[0], self._deliver)
        future = self._loop.create_future()
        self._tasks.put((task, future, finished))
        return future

    def _work(self) -> None:
        while True:
            self._run(*self._tasks.get())
            os.write(self._bell[1], b"!")
            self._afterwards()

    def _run(self, task: Callable[[], Any], future: asyncio.Future[Any], finished: Any) -> None:
        try:
            self._done.append((future, finished, future.set_result, task()))
        except Exception as error:
            self._done.append((future, finished, future.set_exception, error))

    def _deliver(self) -> None:
        os.read(self._bell[0], 4096)
        while self._done:
            future, finished, settle, outcome = self._done.popleft()
            finished()
            if not future.cancelled():
                settle(outcome)
