"""Build an object in a process of its own, and call its methods from here."""

from __future__ import annotations

import ctypes
import logging
import multiprocessing
import os
import pickle
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.util import Finalize
from typing import Any
from unittest import mock

# By default glibc hands large buffers back to the kernel, and every step faults them in again.
# It reads these settings only when a process starts.
TUNED_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(2 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
_REPLY_SECONDS = 600
_EXIT_SECONDS = 20


class WorkerError(RuntimeError):
    """A worker raised, died or did not answer."""


class Worker:
    """A spawned process that holds `build(*args, **kwargs)`, an object with a `close` method.

    Nothing here waits, so that workers can meet each other while they start: follow construction
    and each `send` with `replies`. Between calls the process sleeps on a pipe, and it exits when
    its parent does. It has tuned malloc, as does any process it starts.
    """

    def __init__(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.name = build.__name__
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        # Not a daemon, because those may not start processes of their own.
        self._process = context.Process(target=_serve, args=(theirs, build, args, kwargs))
        with mock.patch.dict(os.environ, TUNED_MALLOC | _LOOPBACK):
            self._process.start()
        theirs.close()
        # At exit, multiprocessing waits for children, which wait for this pipe to close.
        self._hang_up = Finalize(self, self._pipe.close, exitpriority=0)

    def send(self, method: str, *args: Any) -> None:
        # A dead worker is reported by `replies`, with its exit code.
        with suppress(ConnectionError):
            _send(self._pipe, (method, args))

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return replies([self])[0]

    def _receive(self) -> Any:
        try:
            failure, value = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_SECONDS)
            raise WorkerError(f"{self.name} exited with code {self._process.exitcode}") from None
        if failure:
            raise WorkerError(f"{self.name} failed:\n{failure}")
        return value


def replies(workers: Sequence[Worker]) -> list[Any]:
    """Each worker's next reply. Raises at the first failure, as the rest may be waiting on it."""
    values: dict[Worker, Any] = {}
    while pending := [worker for worker in workers if worker not in values]:
        ready = wait([worker._pipe for worker in pending], _REPLY_SECONDS)
        if not ready:
            raise WorkerError(f"{pending[0].name} did not answer in {_REPLY_SECONDS} s")
        values |= {worker: worker._receive() for worker in pending if worker._pipe in ready}
    return [values[worker] for worker in workers]


def started(workers: Sequence[Worker]) -> None:
    """Wait until every worker has built its object. If one fails, stop them all."""
    try:
        replies(workers)
    except BaseException:
        stop(workers)
        raise


def stop(workers: Sequence[Worker]) -> None:
    """Have the workers close their objects, all at once, and exit. Kills any that do not."""
    for worker in workers:
        worker._hang_up()
    for worker in workers:
        worker._process.join(_EXIT_SECONDS)
        worker._process.kill()
        worker._process.join()


def _send(pipe: Connection, message: object) -> None:
    # Connection.send would move tensors into shared memory.
    pipe.send_bytes(pickle.dumps(message))


def _serve(
    pipe: Connection, build: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    warnings.showwarning = lambda *_, **__: None  # The peers' notices would bury the report.
    logging.disable(logging.WARNING)
    try:
        target = build(*args, **kwargs)
    except Exception:
        _send(pipe, (traceback.format_exc(), None))
        return
    ctypes.CDLL(None).malloc_trim(0)  # What building freed would otherwise stay, in every worker.
    reply: tuple[str | None, Any] = (None, None)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            _send(pipe, reply)
            method, arguments = pickle.loads(pipe.recv_bytes())
            try:
                reply = (None, getattr(target, method)(*arguments))
            except Exception:
                reply = (traceback.format_exc(), None)
    target.close()
