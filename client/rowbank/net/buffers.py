"""Memory that a client shares with one shard. It has no name, so nobody else can open it."""

import fcntl
import mmap
import os
import resource
import threading
import weakref
from typing import Any

import numpy as np

from rowbank_proto import memfd
from rowbank_proto.streams import SLOTS

_LEAST_BYTES = 16 << 10  # A smaller message costs less on the socket itself.
_MOST_BYTES = 2 << 30  # In all of a pool's buffers. Further messages go over the socket.
_SURE_SLOTS = 16  # A pool has more only while all buffers take under a quarter of the open files.
_all: weakref.WeakSet["SharedBuffer"] = weakref.WeakSet()


class SharedBuffer:
    def __init__(self, slot: int, size: int) -> None:
        self.slot, self.size = slot, size
        self.file = memfd.create()
        weakref.finalize(self, os.close, self.file).atexit = False
        os.fchmod(self.file, 0o600)
        os.ftruncate(self.file, size)
        fcntl.fcntl(self.file, memfd.ADD_SEALS, memfd.SEAL_SHRINK | memfd.SEAL_GROW)
        self.memory = mmap.mmap(self.file, size)
        _all.add(self)  # It has two files open, since mmap keeps one of its own.
        self.loan: Any = lambda: None
        self.calls = 0  # Those that have had no answer, so that the shard may still use it.
        self.is_pinned: bool | None = None  # For the trainer's GPU, once that has been tried.


class _Loan(np.ndarray[Any, Any]):
    """Every view of a buffer keeps this alive, and the buffer is lent again once it has died."""

    buffer: SharedBuffer


def buffer_of(data: bytes | memoryview | None) -> SharedBuffer | None:
    return data.obj.buffer if isinstance(data, memoryview) and type(data.obj) is _Loan else None


def buffer_under(array: Any) -> SharedBuffer | None:
    """The one that an array of a frame lies in."""
    while isinstance(array, np.ndarray) and type(array) is not _Loan:
        array = array.base
    return array.buffer if type(array) is _Loan else buffer_of(array)


class BufferPool:
    def __init__(self) -> None:
        self._buffers: dict[int, SharedBuffer] = {}
        self._lock = threading.Lock()

    def lend(self, size: int) -> memoryview | None:
        """That many bytes, or None if the socket should carry them."""
        if size < _LEAST_BYTES:
            return None
        with self._lock:
            free = [own for own in self._buffers.values() if own.loan() is None]
            fitting = [own for own in free if own.size >= size and not own.calls]
            buffer = min(fitting, key=lambda own: own.size) if fitting else self._new(size, free)
            if buffer is None:
                return None
            loan = _Loan(size, np.uint8, buffer.memory)
            loan.buffer, buffer.loan = buffer, weakref.ref(loan)
        return loan.data

    def holds(self, buffer: SharedBuffer) -> bool:
        return self._buffers.get(buffer.slot) is buffer

    def _new(self, size: int, free: list[SharedBuffer]) -> SharedBuffer | None:
        """It takes the place of a free one, since those are too small or are not safe to reuse."""
        slot, size = free[0].slot if free else len(self._buffers), size + size // 4
        others = sum(own.size for own in self._buffers.values() if own.slot != slot)
        slots = (
            SLOTS if 8 * len(_all) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] else _SURE_SLOTS
        )
        if (slot >= slots and not free) or others + size > _MOST_BYTES:
            return None
        try:
            self._buffers[slot] = SharedBuffer(slot, size)
        except OSError:
            return None
        return self._buffers[slot]
