"""Threads for blocking calls.

They are daemons, unlike those of ThreadPoolExecutor, so that a shard that never answers cannot
keep an interrupted program from exiting, and so that exit handlers can still make calls.
"""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """Starts threads as they are needed, up to `most`. With one, tasks run in order."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._busy = 0
        self._closed = False

    def submit(self, task: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._busy += 1
            self._tasks.put((future, task, args))
            if self._closed or self._threads < min(self._busy, self._most):
                self._threads += 1
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            if self._closed:
                self._tasks.put(None)
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._threads):
                self._tasks.put(None)

    def _work(self) -> None:
        while item := self._tasks.get():
            self._run(*item)
            del item

    def _run(self, future: Future[T], task: Callable[..., T], args: Any) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(task(*args))
        except BaseException as error:
            future.set_exception(error)
        finally:
            with self._lock:
                self._busy -= 1


def results(futures: Iterable[Future[T]]) -> list[T]:
    """Wait for every task, even after one has failed; then raise the first failure."""
    futures = list(futures)
    for future in futures:
        future.exception()
    return [future.result() for future in futures]
