"""A shard's device that is as unforgiving as a GPU, and counts what a GPU would be slow at.

Run as a module, it is `rowbank-server` on that device. It then keeps its counts in the data
directory's neighbour `.counts`, and fails for good once a neighbour `.fail` exists.
"""

import collections
import json
import sys
import weakref
from pathlib import Path

import numpy as np

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_kernels.interface import Bags, Store

LOST = "CUDA error: an illegal memory access was encountered"
_AHEAD = 512  # It runs the oldest of its queued work once it is this far behind.


class DeviceBuffer:
    """Nothing but the device can see into it."""

    def __init__(self, words):
        self._words = (
            np.full(words, np.nan, np.float32) if words < 1 << 22 else np.empty(words, "f4")
        )

    def __len__(self):
        return len(self._words)

    def __array__(self, *args, **kwargs):
        raise TypeError("a device buffer is not a NumPy array")


def _inside(buffer):
    assert isinstance(buffer, DeviceBuffer), "a host array was given in place of a device buffer"
    return buffer._words


class StrictKernels:
    """With `greedy_neighbour`, another process takes all the memory that start-up left free."""

    device, is_host = "cpu", False

    def __init__(self, greedy_neighbour=False, folder=None):
        self.counts, self.is_lost = collections.Counter(), False
        self.uncompilable = {13 * 13}  # Widths.
        self._host, self._queue = CpuKernels(), collections.deque()
        self._used, self._capacity, self._greedy = 0, 2**40, greedy_neighbour
        self._pinned = {}  # Sizes, by address.
        self._folder = folder

    def free_bytes(self):
        return self._capacity - self._used

    def reserve(self, words):
        if self._greedy:
            self._capacity = self._used + 4 * words

    def check(self):
        self.is_lost |= bool(self._folder and self._folder.with_suffix(".fail").exists())
        if self.is_lost:
            raise RuntimeError(LOST)

    def empty(self, words):
        self.check()
        self._claim(4 * words)
        self._used += 4 * words
        weakref.finalize(buffer := DeviceBuffer(words), self._free, 4 * words)
        return buffer

    def host_empty(self, words):
        array = np.empty(words, np.float32)
        array[: 1 << 22] = np.nan
        self._pin(array, array)
        return array

    def pin(self, memory):
        self._pin(np.frombuffer(memory.obj, np.uint8), memory.obj)

    def upload(self, array):
        buffer = self._uploaded(array, array.copy())
        if array.flags.writeable:
            array[:] = np.nan
        return buffer

    def send(self, array):
        return self._uploaded(array, array)

    def join(self, buffers):
        joined = self.empty(sum(map(len, buffers)))
        parts, out = list(map(_inside, buffers)), _inside(joined)
        self._later(lambda: np.concatenate(parts, out=out))
        return joined

    def download(self, buffer):
        return self.download_all([buffer])[0]

    def download_all(self, buffers):
        if buffers:
            self._wait()
        self.counts["bytes down"] += 4 * sum(map(len, buffers))
        return [_inside(buffer).copy() for buffer in buffers]

    def prepare(self, dim, row_type, rule):
        self.check()
        if dim in self.uncompilable:
            raise RuntimeError("ptxas fatal: out of registers")
        self._host.prepare(dim, row_type, rule)

    def copy(self, source, source_at, target, target_at, words):
        reads, writes, sizes = self._arguments(source_at, target_at, words)
        assert not ((reads | writes | sizes) & 3).any()
        self._later(self._host.copy, _inside(source), reads, _inside(target), writes, sizes)

    def lookup(self, store, addresses, gathered, pooled, bags, out, wire_type=0):
        results = self.empty(len(out) + len(out) // 2 * bool(wire_type))
        *arrays, starts, lengths, weights = self._arguments(addresses, gathered, pooled, *bags)
        given = (Store(*map(_inside, store)), *arrays, Bags(starts, lengths, weights))
        self._later(self._host.lookup, *given, out, wire_type)
        self.counts["bytes down"] += out.nbytes
        self.counts["pageable bytes"] += out.nbytes * (not self._is_pinned(out))
        self._wait()
        del results

    def score(self, store, addresses, queries, floors):
        self._claim(17 * len(addresses) * len(floors))
        self._wait()
        queries = queries._replace(values=_inside(queries.values))
        hits = self._host.score(Store(*map(_inside, store)), addresses, queries, floors)
        self.counts["bytes down"] += 8 * len(hits.rows)
        return hits

    def update(self, store, addresses, segments, hyper, gradients, noise):
        *arrays, starts, sources, weights, noise = self._arguments(
            addresses, segments, hyper, *gradients[:3], noise
        )
        terms = type(gradients)(
            starts, sources, weights, _inside(gradients.values), gradients.scale
        )
        self._later(self._host.update, Store(*map(_inside, store)), *arrays, terms, noise)

    def catch_up(self, store, addresses, segments, spans, noise, out=None):
        *arrays, rows, nodes, noise = self._arguments(addresses, segments, *spans, noise)
        out = out and (_inside(out[0]), *self._arguments(out[1]))
        given = (Store(*map(_inside, store)), *arrays, type(spans)(rows, nodes), noise, out)
        self._later(self._host.catch_up, *given)

    def _uploaded(self, array, source):
        buffer = self.empty(len(array))
        self.counts["bytes up"] += array.nbytes
        self.counts["pageable bytes"] += array.nbytes * (not self._is_pinned(array))
        self._later(np.copyto, _inside(buffer), source)
        return buffer

    def _arguments(self, *arrays):
        """A call's arrays go to the device too, and are the caller's again when it returns."""
        self._claim(sum(array.nbytes for array in arrays))
        return [array.copy() for array in arrays]

    def _claim(self, size):
        if self._used + size > self._capacity:
            raise MemoryError(f"the device has no room for {size:,} bytes")

    def _free(self, size):
        self._used -= size

    def _pin(self, array, owner):
        if array.size and array.ctypes.data not in self._pinned:
            self._pinned[array.ctypes.data] = array.nbytes
            weakref.finalize(owner, self._pinned.pop, array.ctypes.data)

    def _is_pinned(self, array):
        return any(0 <= array.ctypes.data - at < size for at, size in self._pinned.copy().items())

    def _later(self, work, *arguments):
        self.check()
        self._queue.append((work, arguments))
        self._run(len(self._queue) - _AHEAD)

    def _wait(self):
        self.check()
        self.counts["syncs"] += 1
        self._run(len(self._queue))
        if self._folder:
            self._folder.with_suffix(".counts").write_text(json.dumps(self.counts))

    def _run(self, count):
        for _ in range(count):
            work, arguments = self._queue.popleft()
            work(*arguments)


def install():
    """Make the server in this process use the strict device in place of the CPU kernels."""
    from rowbank_server.process import server

    flags = dict(argument.partition("=")[::2] for argument in sys.argv)
    usual, folder = server.load_kernels, Path(flags["--data-dir"])

    def load_kernels(device, kernels, threads):
        return StrictKernels(True, folder) if kernels == "numba" else usual(device, kernels)

    server.load_kernels = load_kernels


if __name__ == "__main__":
    from rowbank_server.cli import main

    install()
    main()
