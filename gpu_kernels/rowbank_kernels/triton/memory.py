"""Device and pinned memory, and the copies between them."""

import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout import padded

# Torch's pinned allocator is quick because it caches, but it rounds sizes up to a power of two and
# never gives them back. From this size on, exactly what was asked for is pinned instead.
_REGISTER_FROM_BYTES = 128 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.

_TORCH_TYPES = {
    np.dtype(np.float32): torch.float32,
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
}


class DeviceMemory:
    """Allocates and copies on the device's current stream. Only `fetch` and `download` wait."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._gpu = self._device.type == "cuda"
        # Torch cannot keep a NumPy array alive for a copy that is still under way.
        self._uploading: deque[tuple[torch.cuda.Event, NDArray[np.float32]]] = deque()

    def current(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's device, which is where Triton launches."""
        return torch.cuda.device(self._device) if self._gpu else nullcontext()

    def empty(self, words: int) -> Tensor:
        try:
            return torch.empty(words, dtype=torch.float32, device=self._device)
        except RuntimeError as error:
            # The CPU allocator has no error class of its own.
            if self._gpu and not isinstance(error, torch.OutOfMemoryError):
                raise
            raise MemoryError(f"{self._device} has no room for {4 * words:,} bytes") from error

    def host_empty(self, words: int) -> NDArray[np.float32]:
        if not self._gpu:
            return np.empty(words, np.float32)
        with self.current():
            if 4 * words >= _REGISTER_FROM_BYTES:
                return registered_empty(words)
            return self._staging(words).numpy()

    def upload(self, array: NDArray[np.float32]) -> Tensor:
        # Torch warns about a read-only array, and a copy from pageable memory can wait for the
        # device. That wait is accepted only where pinning a second copy would cost more.
        if not array.flags.writeable or (
            self._gpu
            and array.nbytes < _REGISTER_FROM_BYTES
            and not torch.from_numpy(array).is_pinned()
        ):
            original, array = array, self.host_empty(len(array))
            array[:] = original
        buffer = self._send(torch.from_numpy(array))
        if self._gpu:
            self._release_uploaded()
            self._uploading.append((torch.cuda.current_stream(self._device).record_event(), array))
        return buffer

    def upload_packed(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Send arrays in one copy. They are free on return, and come out flat and aligned."""
        # An empty array still gets room, so that every pointer is a real one.
        sizes = [padded(max(1, array.nbytes // 4)) for array in arrays]
        staging = self._staging(sum(sizes))
        for part, array in zip(staging.split(sizes), arrays):
            part.numpy().view(array.dtype)[: array.size] = array.reshape(-1)
        parts = self._send(staging).split(sizes)
        return [part.view(_TORCH_TYPES[array.dtype]) for part, array in zip(parts, arrays)]

    def fetch(self, buffer: Tensor, out: NDArray[np.float32]) -> None:
        torch.from_numpy(out).copy_(buffer)
        self._release_uploaded()

    def download(self, buffer: Tensor) -> NDArray[np.float32]:
        out = self.host_empty(len(buffer))
        self.fetch(buffer, out)
        return out

    def _staging(self, words: int) -> Tensor:
        """Allocate pinned memory, which torch does not reuse until copies from it have finished."""
        with self.current():
            return torch.empty(words, dtype=torch.float32, device="cpu", pin_memory=self._gpu)

    def _send(self, host: Tensor) -> Tensor:
        return self.empty(len(host)).copy_(host, non_blocking=True)

    def _release_uploaded(self) -> None:
        while self._uploading and self._uploading[0][0].query():
            self._uploading.popleft()


def registered_empty(words: int) -> NDArray[np.float32]:
    """Host memory that stays pinned until the array and all its views are gone."""
    size = 4 * words
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # CUDA pins whole pages.
    except OSError as error:
        raise MemoryError(f"the host has no room for {size:,} bytes") from error
    array = np.frombuffer(pages, np.float32)
    status = int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, size, _PORTABLE))
    if status != 0:
        raise MemoryError(f"cannot pin {size:,} bytes of host memory (CUDA error {status})")
    # At exit, CUDA may be gone before the array is.
    weakref.finalize(array, _unregister, array.ctypes.data, pages).atexit = False
    return array


def _unregister(address: int, pages: mmap.mmap) -> None:
    """Holds `pages`, so that they are unmapped only after they are unpinned."""
    torch.cuda.cudart().cudaHostUnregister(address)
