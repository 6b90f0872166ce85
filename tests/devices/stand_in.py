"""A stand-in for a trainer's GPU, as a device of torch's own. Installing it is for good.

Its tensors refuse `.numpy()` and mixing with the host's. It counts copies and syncs, holds back an
asynchronous copy until that is awaited, and refuses to let one stream race with another.
"""

import collections
import contextlib
import functools
import os
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from rowbank.exchange import device_transfer as transfer
from rowbank.parameters.parameter import RemoteParameter
from rowbank.parameters.table import REAL_SHAPE

ON_GPU = os.environ.get("ROWBANK_TEST_DEVICE") == "cuda"  # The tests then need no stand-in.
counted = pytest.mark.skipif(ON_GPU, reason="only the stand-in counts, and fails on request")
NAME = "standin"
LOST = "CUDA error: device-side assert triggered"
counts = collections.Counter()
state = SimpleNamespace(is_lost=False)
aten = torch.ops.aten
_local, _lock, _pinned, _late = threading.local(), threading.RLock(), set(), []
_shared = weakref.WeakKeyDictionary()  # The start and size of each shared buffer that is pinned.
_TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)


class Event:
    def __init__(self, seen):
        self.seen = dict(seen)

    def query(self):
        return not any(self.covers(*copy[:2]) for copy in _late)

    def synchronize(self):
        counts["syncs"] += 1
        with _lock:
            for _, _, host, values in (copy for copy in _late if self.covers(*copy[:2])):
                host.copy_(values)
            _late[:] = [copy for copy in _late if not self.covers(*copy[:2])]

    def covers(self, stream, tick):
        return self.seen.get(stream, 0) >= tick


class Stream:
    """`seen` has how much of each stream's work is sure to come before this one's next."""

    def __init__(self, device=None):
        self.seen = {self: 0}

    def record_event(self):
        return Event(self.seen)

    def wait_event(self, event):
        for stream, tick in event.seen.items():
            self.seen[stream] = max(self.seen.get(stream, 0), tick)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


_DEFAULT = Stream()


def current_stream(device=None):
    return getattr(_local, "stream", _DEFAULT)


@contextlib.contextmanager
def stream(chosen):
    if threading.current_thread() is not threading.main_thread() and not vars(_local).get("guards"):
        counts["other devices opened"] += 1  # As CUDA does with the thread's first device.
    before, _local.stream = current_stream(), chosen
    try:
        yield
    finally:
        _local.stream = before


@contextlib.contextmanager
def device(chosen):
    _local.guards = vars(_local).get("guards", 0) + 1
    try:
        yield
    finally:
        _local.guards -= 1


STREAMS = {"device": device, "Stream": Stream, "stream": stream, "current_stream": current_stream}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, memory=None):
        shape = (inner.shape, inner.stride(), inner.storage_offset())
        made = cls._make_wrapper_subclass(cls, *shape, dtype=inner.dtype, device=f"{NAME}:0")
        made.inner = inner
        made.memory = memory or SimpleNamespace(written=(_DEFAULT, 0), streams={current_stream()})
        return made

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def numpy(self, force=False):
        raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, other):
        self.memory.streams.add(other)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, now = dict(kwargs or {}), current_stream()
        tensors = [own for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor)]
        ours = [own for own in tensors if isinstance(own, cls)]
        if not func.is_view:
            _check_order(now, ours)
        if func is aten.copy_.default and len(ours) == 1:
            return _cross(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            now.record_event().synchronize()
        if func not in _TAKE_HOST_INDICES and any(own.is_cpu and own.dim() for own in tensors):
            raise RuntimeError(f"{func}: expected all tensors to be on the same device")
        target = kwargs.get("device")
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map(lambda x: x.inner if isinstance(x, cls) else x, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.dtype == torch.int64:
            counts["most indices"] = max(counts["most indices"], result.numel())
        if target is not None and target.type == "cpu":
            if func is aten._to_copy.default:
                counts["bytes down"] += result.nbytes
                now.record_event().synchronize()
            return result

        def wrap(inner):
            if not isinstance(inner, torch.Tensor):
                return inner
            if func.is_view or func is aten._unsafe_view.default:
                return cls(inner, ours[0].memory)
            made = next((own for own in ours if own.inner is inner), None)
            made = cls(inner) if made is None else made
            made.memory.written = (now, now.seen[now])
            return made

        return tree_map(wrap, result)


def _check_order(now, tensors):
    if state.is_lost:
        raise RuntimeError(LOST)
    for memory in (tensor.memory for tensor in tensors):
        assert now.record_event().covers(*memory.written), "a stream read another's result early"
        assert now in memory.streams, "memory was used on a stream that was not recorded for it"
    now.seen[now] += 1


def _cross(target, source, non_blocking=False):
    now, up = current_stream(), isinstance(target, DeviceTensor)
    address = (source if up else target).untyped_storage().data_ptr()
    is_shared = any(0 <= address - start < size for start, size in _shared.values())
    is_pinned = is_shared or address in _pinned
    counts["shared bytes"] += target.nbytes * is_shared
    counts["bytes up" if up else "bytes down"] += target.nbytes
    counts["pageable bytes"] += target.nbytes * (not is_pinned)
    counts["copies on the default stream"] += now is _DEFAULT
    if up:
        target.inner.copy_(source)
        target.memory.written = (now, now.seen[now])
    else:
        with _lock:
            _late.append((now, now.seen[now], target, source.inner.clone()))
        target.fill_(float("nan") if target.is_floating_point() else -1)
    if not non_blocking or not (up or is_pinned):
        now.record_event().synchronize()
    return target


def _make_pinned(words):
    host = torch.full((words,), float("nan"), device="cpu")
    _pinned.add(address := host.untyped_storage().data_ptr())
    weakref.finalize(host.untyped_storage(), _pinned.discard, address)
    return host


def _pin_shared(buffer, device):
    _shared[buffer] = np.frombuffer(buffer.memory, np.uint8).ctypes.data, buffer.size
    return True


def _factory(func, *args, **kwargs):
    return DeviceTensor(func(*args, **kwargs | {"device": torch.device("cpu")}))


def _move_in_place(usual, module, convert, recurse=True):
    """Torch keeps a parameter that it moves to a GPU, but replaces one that it moves here."""
    remote = {n: own for n, own in module._parameters.items() if isinstance(own, RemoteParameter)}
    for name, parameter in remote.items():
        moved = convert(torch.zeros(REAL_SHAPE, dtype=parameter.dtype, device=parameter.device))
        if not (moved.is_cpu and parameter.is_cpu):
            real = (
                moved
                if moved.is_cpu
                else torch._C._acc.create_empty_tensor(REAL_SHAPE, moved.dtype)
            )
            torch._C._swap_tensor_impl(parameter, real.requires_grad_(parameter.requires_grad))
            module._parameters[name] = None
    usual(module, convert, recurse)
    module._parameters.update(remote)
    return module


@functools.cache
def install():
    """Returns the device, and the libraries that must be kept for it to work."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(NAME)
    vars(getattr(torch, NAME)).update(STREAMS, get_amp_supported_dtype=lambda: [torch.float16])
    library = torch.library.Library("aten", "IMPL")
    for name in (
        "empty.memory_format",
        "empty_strided",
        "arange",
        "arange.start",
        "arange.start_step",
    ):
        packet, _, overload = name.partition(".")
        func = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, functools.partial(_factory, func), "PrivateUse1")
    transfer.pinned, transfer.pin, usual = _make_pinned, _pin_shared, torch.nn.Module._apply
    torch.nn.Module._apply = lambda *args, **kwargs: _move_in_place(usual, *args, **kwargs)
    autocast = torch.library.Library("_", "IMPL")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return torch.device(NAME, 0), library, autocast
