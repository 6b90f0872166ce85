"""Saves to one local folder take turns."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from .manifest import Folder

log = logging.getLogger("rowbank")

_descriptors: set[int] = set()


def _close_inherited() -> None:
    while _descriptors:
        os.close(_descriptors.pop())


# A forked child shares each descriptor, and would hold its lock after the parent had died.
os.register_at_fork(after_in_child=_close_inherited)


@contextlib.contextmanager
def locked(folder: Folder, timeout: float) -> Iterator[bool]:
    """Gives whether it is locked: URLs and some network file systems have no locks."""
    if not isinstance(folder, Path):
        yield False
        return
    _descriptors.add(descriptor := os.open(folder, os.O_RDONLY))
    try:
        yield _acquire(descriptor, folder, timeout)
    finally:
        with contextlib.suppress(OSError):  # A child that C code forked may still share it.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _acquire(descriptor: int, folder: Path, timeout: float) -> bool:
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if deadline is None:
                deadline = time.monotonic() + timeout
                log.warning("waiting up to %g s for another save in %s to end", timeout, folder)
            time.sleep(0.05)
        except OSError:
            return False
    raise TimeoutError(
        f"another save has kept it locked for {timeout:g} s; wait for that one, stop its process,"
        " or choose another folder"
    )
