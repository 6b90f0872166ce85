"""Copies between the host and a trainer's GPU: pinned, on side streams, and awaited by events."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.pinned import check_unpinned, pin_pages

from ..net.buffers import SharedBuffer, buffer_under
from .messages import side_by_side

_TYPES = {"f4": torch.float32, "i4": torch.int32, "i8": torch.int64}
_returns = itertools.count()
LEAST_DIRECT_BYTES = 4 << 20  # Fewer go through one pinned block, in one copy.


def pinned(words: int) -> torch.Tensor:
    """Torch does not use it again before the copies from it have ended."""
    return torch.empty(words, dtype=torch.float32, device="cpu", pin_memory=True)


def pin(buffer: SharedBuffer, device: torch.device) -> bool:
    return device.type == "cuda" and not pin_pages(buffer.memory, buffer)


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
        self._in_use: collections.deque[tuple[Any, Any]] = collections.deque()  # Until an event.

    def upload(self, arrays: Sequence[Sequence[NDArray[Any]]]) -> "Arrival":
        """Start copying, from any thread. Each list of arrays becomes one flat tensor."""
        sizes = [sum(part.nbytes for part in parts) // 4 for parts in arrays]
        direct = [
            4 * n >= LEAST_DIRECT_BYTES and self.can_reach(own) for n, own in zip(sizes, arrays)
        ]
        starts, end, packed = [0] * len(arrays), 0, 0
        for at in sorted(range(len(arrays)), key=direct.__getitem__):
            starts[at], end = end, end + (sizes[at] + 3 & ~3)
            packed = packed if direct[at] else end
        with self._on(self._up):
            host = pinned(max(packed, 1))
            buffer = torch.empty(max(end, 1), dtype=torch.float32, device=self.device)
            for parts, start, size, is_direct in zip(arrays, starts, sizes, direct):
                if not is_direct:
                    np.concatenate(
                        parts, out=host.numpy()[start : start + size].view(parts[0].dtype)
                    )
                for part in filter(len, parts) if is_direct else ():
                    target = buffer[start : (start := start + part.nbytes // 4)]
                    target.copy_(torch.from_numpy(part.view(np.float32)), non_blocking=True)
            buffer[:packed].copy_(host[:packed], non_blocking=True)
        event, kinds = self._up.record_event(), [_TYPES[own[0].dtype.str[1:]] for own in arrays]
        self._hold(list(itertools.compress(arrays, direct)), event)
        return Arrival(self, buffer, list(zip(starts, sizes, kinds)), event)

    def download(self, tensor: torch.Tensor, at_once: bool = True) -> "Return":
        """Copy a flat tensor once the calling thread's stream has computed it, or when asked."""
        self._down.wait_event(self.module.current_stream(self.device).record_event())
        tensor.record_stream(self._down)
        return Return(self, tensor, at_once)

    def start_return(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Start copying each source to its target on the host. Returns the event of their end."""
        with self._on(self._down):
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        return self._down.record_event()

    def can_reach(self, arrays: Sequence[NDArray[Any]]) -> bool:
        """Whether they are in memory that is shared with shards, and the device can copy there."""
        check_unpinned()
        for buffer in map(buffer_under, filter(len, arrays)):
            if buffer and buffer.is_pinned is None:
                with self.module.device(self.device):
                    buffer.is_pinned = pin(buffer, self.device)
            if not (buffer and buffer.is_pinned):
                return False
        return True

    def _hold(self, arrays: list[Any], event: Any) -> None:
        """Keep shared memory from being lent again while the device reads it."""
        with contextlib.suppress(IndexError):
            while (oldest := self._in_use.popleft())[1].query():
                pass
            self._in_use.appendleft(oldest)
        self._in_use += [(arrays, event)] if arrays else []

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

    def wait(self) -> None:
        """Afterwards the arrays on the host may change."""
        _wait(self._event)


class Return:
    """A tensor on its way to the host."""

    def __init__(self, transfer: DeviceTransfer, tensor: torch.Tensor, at_once: bool) -> None:
        self._transfer, self._tensor, self.number = transfer, tensor, next(_returns)
        self._event = self._start() if at_once else None

    @property
    def has_begun(self) -> bool:
        return self._event is not None

    def array(self) -> NDArray[np.float32]:
        self._event = self._event or self._start()
        _wait(self._event)
        return self._tensor.numpy()

    def copy_to(self, spans: list[slice], targets: list[NDArray[np.float32]]) -> bool:
        """Put those parts straight into shared memory, if it can, and say whether it has."""
        if self.has_begun or not self._transfer.can_reach(targets):
            return False
        pairs = side_by_side([self._tensor[span] for span in spans], targets)
        _wait(self._transfer.start_return((s, torch.from_numpy(t)) for s, t in pairs))
        return True

    def _start(self) -> Any:
        with self._transfer.module.device(self._transfer.device):
            source, self._tensor = self._tensor, pinned(len(self._tensor))
        return self._transfer.start_return([(source, self._tensor)])


def _wait(event: Any) -> None:
    if not event.query():
        event.synchronize()
