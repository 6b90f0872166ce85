"""Copies between the host and a trainer's GPU: pinned, on side streams, and awaited by events."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_TYPES = {"f4": torch.float32, "i4": torch.int32, "i8": torch.int64}
_returns = itertools.count()


def pinned(words: int) -> torch.Tensor:
    """Torch does not use it again before the copies from it have ended."""
    return torch.empty(words, dtype=torch.float32, device="cpu", pin_memory=True)


@functools.cache
def conveyor_to(device: torch.device) -> "DeviceTransfer | None":
    """None for the host, and for a device without streams, to which whole outputs are copied."""
    module = getattr(torch, device.type, None)
    has_streams = device.type != "cpu" and hasattr(module, "current_stream")
    return DeviceTransfer(device, module) if has_streams else None


def wait_for_gpus() -> None:
    """Wait for this thread's stream on every GPU that has a tensor, and touch no other GPU."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):
            torch.cuda.current_stream(index).synchronize()


class DeviceTransfer:
    def __init__(self, device: torch.device, module: Any) -> None:
        self.device, self.module = device, module
        # Two, so that the next batch's rows do not queue behind a backward pass.
        self._up, self._down = module.Stream(device), module.Stream(device)

    def upload(self, arrays: Sequence[Sequence[NDArray[Any]]]) -> "Arrival":
        """Start one copy, from any thread. Each list of arrays becomes one flat tensor."""
        sizes = [sum(part.nbytes for part in parts) // 4 for parts in arrays]
        edges = np.cumsum([0, *((size + 3) & ~3 for size in sizes)]).tolist()
        with self.module.device(self.device):
            host = pinned(max(edges[-1], 1))
        memory, places = host.numpy(), []
        for parts, start, size in zip(arrays, edges, sizes):
            np.concatenate(parts, out=memory[start : start + size].view(parts[0].dtype))
            places.append((start, size, _TYPES[parts[0].dtype.str[1:]]))
        with self._on(self._up):
            buffer = host.to(self.device, non_blocking=True)
        return Arrival(self, buffer, places, self._up.record_event())

    def download(self, tensor: torch.Tensor) -> "Return":
        """Start copying a flat tensor, once the calling thread's stream has computed it."""
        self._down.wait_event(self.module.current_stream(self.device).record_event())
        tensor.record_stream(self._down)
        with self._on(self._down):
            host = pinned(len(tensor))
            host.copy_(tensor, non_blocking=True)
        return Return(host, self._down.record_event())

    @contextlib.contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        """Leaving a stream selects the thread's earlier device, and a new thread's is GPU 0."""
        with self.module.device(self.device), self.module.stream(stream):
            yield


class Arrival:
    """Arrays on their way to the device."""

    def __init__(
        self, transfer: DeviceTransfer, buffer: torch.Tensor, places: Any, event: Any
    ) -> None:
        self._transfer, self._buffer, self._places, self._event = transfer, buffer, places, event

    def tensors(self) -> list[torch.Tensor]:
        """For use on the calling thread's stream, which waits for them. The host does not."""
        stream = self._transfer.module.current_stream(self._transfer.device)
        stream.wait_event(self._event)
        self._buffer.record_stream(stream)
        return [self._buffer[at : at + size].view(kind) for at, size, kind in self._places]


class Return:
    """A tensor on its way to the host."""

    def __init__(self, host: torch.Tensor, event: Any) -> None:
        self._host, self._event, self.number = host, event, next(_returns)

    def array(self) -> NDArray[np.float32]:
        if not self._event.query():
            self._event.synchronize()
        return self._host.numpy()
