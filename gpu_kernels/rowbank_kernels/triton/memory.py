"""Device memory, and the copies to and from it."""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout import padded
from ..pinned import PinnedBlocks, PinnedMappings, check_unpinned

# Torch's pinned allocator is quick because it caches, but it rounds sizes up to a power of two and
# never gives them back. From this size on, `PinnedBlocks` serves instead.
_REGISTER_FROM_BYTES = 128 << 20
# Torch serves buffers of up to 1 MiB from a pool of their own.
_SMALL_WORDS, _SMALL_BUFFERS = 1 << 18, 32

_TORCH_TYPES = {
    np.dtype(np.float32): torch.float32,
    np.dtype(np.int32): torch.int32,
    np.dtype(np.int64): torch.int64,
}


class DeviceMemory:
    """Allocates and copies on the device's current stream. Only `fetch` waits."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._gpu = self._device.type == "cuda"
        # Torch cannot keep a NumPy array alive for a copy that is still under way.
        self._uploading: deque[tuple[torch.cuda.Event, NDArray[np.float32]]] = deque()
        self._blocks, self._mappings = PinnedBlocks(), PinnedMappings()

    def current(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's device, which is where Triton launches."""
        return torch.cuda.device(self._device) if self._gpu else nullcontext()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0] if self._gpu else sys.maxsize

    def reserve(self, words: int) -> None:
        """Torch keeps what is freed, and serves later requests from it."""
        if self._gpu:
            held = [self.empty(words), *(self.empty(_SMALL_WORDS) for _ in range(_SMALL_BUFFERS))]
            del held

    def check(self) -> None:
        if self._gpu:
            check_unpinned()
            torch.cuda.current_stream(self._device).query()

    def pin(self, memory: memoryview) -> None:
        if self._gpu:
            with self.current():
                self._mappings.pin(memory)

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
                return self._blocks.lend(words)
            return self._staging(words).numpy()

    def upload(self, array: NDArray[np.float32]) -> Tensor:
        # Torch warns about a read-only array, and a copy from pageable memory waits for the device.
        if not array.flags.writeable or (self._gpu and not torch.from_numpy(array).is_pinned()):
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

    def fetch(self, buffers: Sequence[Tensor], outs: Sequence[NDArray[Any]]) -> None:
        check_unpinned()
        for buffer, out in zip(buffers, outs):
            torch.from_numpy(out).copy_(buffer, non_blocking=True)
        if self._gpu and buffers:
            torch.cuda.current_stream(self._device).synchronize()
            self._release_uploaded()

    def _staging(self, words: int) -> Tensor:
        """Allocate pinned memory, which torch does not reuse until copies from it have finished."""
        try:
            with self.current():
                return torch.empty(words, dtype=torch.float32, device="cpu", pin_memory=self._gpu)
        except RuntimeError as error:
            self.check()  # Raises if the device itself has failed.
            raise MemoryError(f"cannot pin {4 * words:,} bytes of host memory") from error

    def _send(self, host: Tensor) -> Tensor:
        check_unpinned()
        return self.empty(len(host)).copy_(host, non_blocking=True)

    def _release_uploaded(self) -> None:
        while self._uploading and self._uploading[0][0].query():
            self._uploading.popleft()
