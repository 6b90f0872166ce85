"""The `Kernels` interface on a GPU, or on Triton's interpreter."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ..interface import Bags, Hits, Queries, RowGradients, Spans, Store
from .copy import copy_kernel
from .launches import Launch, LaunchPlanner
from .memory import DeviceMemory
from .tiles import GPU_TILE_SIZE, INTERPRETER_TILE_SIZE

# Triton reads TRITON_INTERPRET when a kernel is defined, so ask a kernel and not the environment.
INTERPRETED = not isinstance(copy_kernel, triton.JITFunction)
_WIRE_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class TritonKernels(DeviceMemory):
    """See `rowbank_kernels.interface.Kernels`. Buffers are tensors on `device`.

    `device` is a CUDA device, or "cpu" if TRITON_INTERPRET=1 was set before Triton was imported.
    The interpreter patches Triton while it runs, so a process must use it from one thread at a
    time. `tile_size`, a power of two, is how many values one program handles.

    To time the kernels without the copies, get launches from `plan` and pass them to `run`.
    """

    is_host = False

    def __init__(self, device: str, tile_size: int | None = None) -> None:
        if torch.device(device).type != "cuda" and not INTERPRETED:
            raise ValueError(
                f"Triton kernels cannot run on {device!r}; choose a CUDA device, "
                "or set TRITON_INTERPRET=1 before Triton is imported"
            )
        super().__init__(device)
        self.device = device
        default_size = INTERPRETER_TILE_SIZE if INTERPRETED else GPU_TILE_SIZE
        self.plan = LaunchPlanner(self, tile_size or default_size)

    def send(self, array: NDArray[np.float32]) -> Tensor:
        return self.upload(array)

    def join(self, buffers: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(buffers), out=self.empty(sum(map(len, buffers))))

    def download(self, buffer: Tensor) -> NDArray[np.float32]:
        return self.download_all([buffer])[0]

    def download_all(self, buffers: Sequence[Tensor]) -> list[NDArray[np.float32]]:
        outs = [self.host_empty(len(buffer)) for buffer in buffers]
        self.fetch(buffers, outs)
        return outs

    def prepare(self, dim: int, row_type: int, rule: int) -> None:
        # Real launches, because compiling alone neither loads the code nor builds its launcher.
        # Their buffers are their own, and `plan` keeps no state, so other calls may go on.
        if not INTERPRETED:
            self.run(self.plan.rehearsal(dim, row_type, rule))

    def copy(
        self,
        source: Tensor,
        source_at: NDArray[np.int64],
        target: Tensor,
        target_at: NDArray[np.int64],
        words: NDArray[np.int64],
    ) -> None:
        self.run(self.plan.copy(source, source_at, target, target_at, words))

    def lookup(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        gathered: NDArray[np.void],
        pooled: NDArray[np.void],
        bags: Bags,
        out: NDArray[Any],
        wire_type: int = 0,
    ) -> None:
        if len(out) == 0:
            return
        results = self.empty(len(out))
        self.run(self.plan.lookup(store, addresses, gathered, pooled, bags, results))
        if wire_type:
            narrow = self.empty((len(out) + 1) // 2).view(_WIRE_TYPES[wire_type])[: len(out)]
            results, out = narrow.copy_(results).view(torch.int16), out.view(np.int16)
        self.fetch([results], [out])

    def score(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        queries: Queries,
        floors: NDArray[np.float32],
    ) -> Hits:
        scores = self.empty(len(addresses) * len(floors)).view(-1, len(floors))
        self.run(self.plan.score(store, addresses, queries, scores))
        places = (scores < self.send(floors)).logical_not_().view(-1).nonzero().view(-1)
        found = [places.int().view(torch.float32), scores.view(-1)[places]]
        flat, values = self.download_all(found)
        return Hits(*np.divmod(flat.view(np.int32), np.int32(len(floors))), values)

    def update(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        hyper: NDArray[np.void],
        gradients: RowGradients,
        noise: NDArray[np.uint32],
    ) -> None:
        self.run(self.plan.update(store, addresses, segments, hyper, gradients, noise))

    def catch_up(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        spans: Spans,
        noise: NDArray[np.uint32],
        out: tuple[Tensor, NDArray[np.int64]] | None = None,
    ) -> None:
        self.run(self.plan.catch_up(store, addresses, segments, spans, noise, out))

    def run(self, launches: Iterable[Launch]) -> None:
        """Queue launches on the device, without waiting for them."""
        # The interpreter computes with NumPy, which would warn about elements that are discarded.
        with self.current(), np.errstate(all="ignore"):
            for kernel, programs, arguments, constants in launches:
                kernel[(programs,)](*arguments, **constants)
