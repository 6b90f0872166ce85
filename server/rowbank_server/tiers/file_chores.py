"""Flushing files, and keeping large ones from holding up calls or filling memory."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_STRETCH_BYTES = 16 << 20
_LEAST_SPILLED_BYTES = 1 << 20
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE. It leaves a failure for the next flush to report.
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
_threads = ThreadPoolExecutor(4, "files")


def sync(path: Path) -> None:
    """Flush a file, or a directory's list of files, to the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def replace_file(path: Path, content: bytes) -> None:
    """After a crash, the file has either its old content or this."""
    (draft := path.with_suffix(".tmp")).write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def uncache(fd: int, size: int = 0) -> None:
    """Free those pages of a file that are on the disk, or only those of its first bytes."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(fd, 0, size, os.POSIX_FADV_DONTNEED)


def in_background(chore: Callable[[], object]) -> None:
    try:
        _threads.submit(chore)
    except RuntimeError:  # No thread can start.
        chore()


class WriteBehind:
    """Sends a growing file to the disk in short stretches.

    Linux would gather a gigabyte or more, and hold up appends while it finds room for all that.
    """

    def __init__(self, start: int = 0, is_cached: bool = True) -> None:
        """The bytes before `start` are left to Linux.

        Unless the file `is_cached`, its pages are freed once they are on the disk. They then crowd
        out no cold rows, and memory that was just freed is quicker to fill than any other.
        """
        self._start, self._is_cached = start, is_cached
        self._writing: Future[None] | None = None

    def follow(self, fd: int, end: int) -> None:
        end -= end % _STRETCH_BYTES  # An append would wait for a page that is being written out.
        if end > self._start and (not self._writing or self._writing.done()):
            start, self._start = self._start, end
            with contextlib.suppress(OSError, RuntimeError):  # It only saves time.
                self._writing = _threads.submit(self._send, os.dup(fd), start, end - start)

    def _send(self, fd: int, start: int, size: int) -> None:
        if _sync_file_range:
            _sync_file_range(fd, ctypes.c_int64(start), ctypes.c_int64(size), _START_WRITING)
        if start and not self._is_cached:
            uncache(fd, start)
        os.close(fd)


def spilled_zeros(folder: Path, count: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array in a temporary file, whose pages Linux can take back.

    It is in memory if it is small, or if the disk is full.
    """
    if (size := count * np.dtype(dtype).itemsize) >= _LEAST_SPILLED_BYTES:
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # Or a full disk would raise SIGBUS later.
            return np.frombuffer(mmap.mmap(file.fileno(), size), dtype)
    return np.zeros(count, dtype)
