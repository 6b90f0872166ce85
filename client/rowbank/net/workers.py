"""Threads for blocking calls, and for calls that repeat.

They are daemons, unlike those of ThreadPoolExecutor, so that a shard that never answers cannot
keep an interrupted program from exiting, and so that exit handlers can still make calls.

Ctrl-C can strike the main thread between any two Python statements. If it strikes just inside a
`threading.Condition`, which futures, events, `Thread.start` and gRPC all use, that lock stays held
for ever. So what the main thread calls here uses only locks and queues that are written in C.
"""

import _thread
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from rowbank_proto.cores import default_threads
from rowbank_proto.errors import Error

T = TypeVar("T")

_THREADED_VALUES = 1 << 18  # A thread pays if it has this many values to copy.


@functools.cache
def _own_cores() -> int:
    return default_threads(max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1))


def threads_for(values: int) -> int:
    """How many threads should share the copying of that many values."""
    return max(min(values // _THREADED_VALUES, _own_cores()), 1)


class Task(Generic[T]):
    """The result of work that may still be running. Any number of threads may wait for it."""

    def __init__(self) -> None:
        self.done = False
        self._running = threading.Lock()
        self._running.acquire()
        self._value: Any = None
        self._error: BaseException | None = None

    def run(self, work: Callable[..., T], *args: Any) -> "Task[T]":
        try:
            self._value = work(*args)
        except BaseException as error:
            self._error = error
        self.done = True
        self._running.release()
        return self

    def exception(self) -> BaseException | None:
        """Wait for the work to end, and return its failure if it had one."""
        if not self.done:
            with self._running:
                pass
        return self._error

    def result(self) -> T:
        if error := self.exception():
            raise error
        return self._value


class Later(Task[T]):
    """A task that the first thread to wait for it runs, which spares a hand-off between threads."""

    def __init__(self, work: Callable[..., T], *args: Any) -> None:
        self.done, self._value, self._error = False, None, None
        self._running, self._work = threading.Lock(), [(work, args)]

    def exception(self) -> BaseException | None:
        with self._running:
            if not self.done:
                self.done, self._error = True, Error("a call was interrupted")
                work, args = self._work.pop()
                try:
                    self._value, self._error = work(*args), None
                except Exception as error:
                    self._error = error
        return self._error


class Workers:
    """Starts threads as they are needed, up to `most`. With one, tasks run in order."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._busy = 0
        self._closed = False

    def submit(self, work: Callable[..., T], *args: Any) -> Task[T]:
        """Where no thread can start, as at exit on Python 3.12.0 to 3.12.2, the caller works."""
        task: Task[T] = Task()
        try:
            with self._lock:
                if self._closed:
                    _thread.start_new_thread(lambda: task.run(work, *args), ())
                    return task
                if self._threads < min(self._busy + 1, self._most):
                    _thread.start_new_thread(self._grow, ())
                self._busy += 1
                self._tasks.put((task, work, args))
        except RuntimeError:
            task.run(work, *args)
        return task

    def spread(self, work: Callable[[Any], object], parts: Sequence[Any], threads: int) -> None:
        """Do the parts on that many threads, this one among them."""
        waiting = iter(parts)

        def take_parts() -> None:
            for part in waiting:
                work(part)

        if min(threads, len(parts)) <= 1:
            return take_parts()
        others = [self.submit(take_parts) for _ in range(min(threads, len(parts)) - 1)]
        results([Later(take_parts), *others])

    def pipeline(self, calls: Sequence[Callable[[], T]]) -> list[Task[T]]:
        """Make calls two at a time, so that one travels while the shard works on the other."""
        tasks = [Task[T]() for _ in calls]

        def call(at: int) -> T:
            if at >= 2:
                tasks[at - 2].result()  # After a failure, the later calls fail in the same way.
            return calls[at]()

        def take_turns(first: int) -> None:
            for at in range(first, len(calls), 2):
                tasks[at].run(call, at)

        for first in range(min(len(calls), 2)):
            self.submit(take_turns, first)
        return tasks

    def close(self) -> None:
        """The threads end once the tasks that are queued have run."""
        with self._lock:
            self._closed = True
            self._tasks.put(None)

    def _grow(self) -> None:
        with self._lock:
            try:
                while self._threads < min(self._busy, self._most):
                    threading.Thread(target=self._work, name=self._name, daemon=True).start()
                    self._threads += 1
                return
            except RuntimeError:  # No other thread can start, so this one stays.
                self._threads += 1
        self._work()

    def _work(self) -> None:
        while item := self._tasks.get():
            item[0].run(item[1], *item[2])
            del item
            with self._lock:
                self._busy -= 1
        self._tasks.put(None)


class Heartbeat:
    """Calls `beat` every `period` seconds on a thread of its own, and then `last` once."""

    def __init__(
        self, period: float, beat: Callable[[], None], last: Callable[[], None] = lambda: None
    ) -> None:
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._task: Task[None] = Task()
        self._thread = _thread.start_new_thread(self._task.run, (self._run, period, beat, last))

    def stop(self, wait: bool = False) -> None:
        self._stop.put(None)
        if wait and self._thread != threading.get_ident():  # The collector may run on any thread.
            self._task.exception()

    def _run(self, period: float, beat: Callable[[], None], last: Callable[[], None]) -> None:
        while True:
            beat()
            try:
                self._stop.get(timeout=period)
            except queue.Empty:
                continue
            return last()


def results(tasks: Iterable[Task[T]]) -> list[T]:
    """Wait for every task, even after one has failed; then raise the first failure."""
    tasks = list(tasks)
    for task in tasks:
        task.exception()
    return [task.result() for task in tasks]
