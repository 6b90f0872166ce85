"""Host memory that is registered with CUDA, which is slow, and so done once for each block."""

import contextlib
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.
_BLOCK_WORDS = 8 << 20  # Sizes are rounded up to this, so that similar requests share a block.
_MOST_IDLE_BYTES = 3 << 30
_MOST_MAPPED_BYTES = 2 << 30
_failures: list[int] = []  # CUDA's status for each block that it would not unpin.


def check_unpinned() -> None:
    """If other memory got such a block's address, the device would copy the old pages instead."""
    if _failures:
        raise RuntimeError(f"host memory could not be unpinned (CUDA error {_failures[0]})")


class PinnedBlocks:
    """Lends large arrays, to any thread. A block is free again once all views of its loan die."""

    def __init__(self) -> None:
        self._blocks: list[tuple[NDArray[np.float32], weakref.ref[Any]]] = []
        self._lock = threading.Lock()

    def lend(self, words: int) -> NDArray[np.float32]:
        with self._lock:
            idle = sorted((block for block, loan in self._blocks if loan() is None), key=len)
            block = next((own for own in idle if words <= len(own) <= 2 * words), None)
            unwanted = [block]
            if block is None:
                while sum(own.nbytes for own in idle) + 4 * words > _MOST_IDLE_BYTES and idle:
                    unwanted.append(idle.pop(0))
                block = registered_empty(-(-words // _BLOCK_WORDS) * _BLOCK_WORDS)
            # Made through a memoryview, it is what NumPy keeps alive for each of its views.
            loan = np.frombuffer(block.data, np.float32, words)
            kept = [pair for pair in self._blocks if all(pair[0] is not own for own in unwanted)]
            self._blocks = [*kept, (block, weakref.ref(loan))]
        return loan


class PinnedMappings:
    """Pins memory that others mapped, such as a client's, until its owner is collected."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # By address. Zero if CUDA refused it.

    def pin(self, memory: memoryview) -> None:
        whole = np.frombuffer(memory.obj, np.uint8)  # type: ignore[call-overload]
        address = whole.ctypes.data
        if address not in self._sizes:
            fits = sum(list(self._sizes.values())) + whole.nbytes <= _MOST_MAPPED_BYTES
            self._sizes[address] = whole.nbytes * (fits and not _register(address, whole.nbytes))
            # The latest finalizer runs first, so this comes before the owner's own unmaps it.
            weakref.finalize(memory.obj, self._unpin, address).atexit = False

    def _unpin(self, address: int) -> None:
        if self._sizes.pop(address):
            _unregister(address)


def _register(address: int, size: int) -> int:
    """Returns CUDA's status, which is zero for success."""
    status = int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
    if status and torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # The next launch reports the error, and clears it.
            torch.ones(1, device="cuda")
    return status


def registered_empty(words: int) -> NDArray[np.float32]:
    """Host memory that stays pinned until the array and all its views are gone."""
    size = 4 * words
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # CUDA pins whole pages.
    except OSError as error:
        raise MemoryError(f"the host has no room for {size:,} bytes") from error
    array = np.frombuffer(pages, np.float32)
    if status := pin_pages(pages, array):
        raise MemoryError(f"cannot pin {size:,} bytes of host memory (CUDA error {status})")
    return array


def pin_pages(pages: mmap.mmap, owner: object) -> int:
    """Pin a mapping until its owner is collected. Returns CUDA's status."""
    address, pid = np.frombuffer(pages, np.uint8).ctypes.data, os.getpid()
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def unpin() -> None:
        if pid == os.getpid():  # A forked child must leave CUDA alone.
            with torch.cuda.device(device):  # This may be any thread, whose device may be another.
                _unregister(address, pages)

    if not (status := _register(address, len(pages))):
        weakref.finalize(owner, unpin).atexit = False  # At exit, CUDA may be gone already.
    return status


def _unregister(address: int, pages: mmap.mmap | None = None) -> None:
    """Holds `pages`, so that they are unmapped only after they are unpinned."""
    if status := int(torch.cuda.cudart().cudaHostUnregister(address)):
        _failures.append(status)
