"""Making one operation fail inside a shard. `arm` runs in the shard's process, before it starts."""

import errno
import itertools
import os

import rocksdict

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_server.calls import lookup
from rowbank_server.tiers import index

FIRED = "injected failure fired"
KINDS = ("allocation", "device copy", "file write", "RocksDB call")
_ROCKS_CALLS = {"get", "write", "flush", "iter", "compact_range", "property_int_value"}


class PanicException(BaseException):
    """What a panic in a Rust library becomes in Python."""


def arm(kind, nth, marker):
    """The nth operation of the kind fails, and leaves the file `marker` to show that it did."""
    calls = itertools.count(1)

    def failing(function, error, before=lambda *args: None):
        def call(*args, **kwargs):
            if next(calls) == nth:
                marker.touch()
                before(*args)
                raise error
            return function(*args, **kwargs)

        return call

    def patch(owner, names, error, **options):
        for name in names:
            call = failing(getattr(owner, name), error, **options)
            setattr(owner, name, staticmethod(call) if name == "copy" else call)

    if kind == "allocation":
        patch(CpuKernels, ["empty", "host_empty"], MemoryError(FIRED))
        patch(index, ["_empty_slots"], MemoryError(FIRED))
        patch(lookup, ["frame"], MemoryError(FIRED))
    elif kind == "device copy":
        error = MemoryError(FIRED) if nth % 2 else RuntimeError(FIRED)
        patch(CpuKernels, ["upload", "download", "copy", "lookup", "update"], error)
    elif kind == "file write":
        error = OSError(errno.EIO if nth % 2 else errno.ENOSPC, FIRED)
        patch(os, ["writev"], error, before=lambda fd, views: os.write(fd, views[0][:17]))
        patch(os, ["fsync", "fdatasync", "ftruncate", "rename", "replace", "link"], error)
    else:
        _arm_rocksdb(lambda call: failing(call, (Exception if nth % 2 else PanicException)(FIRED)))


def _arm_rocksdb(failing):
    open_database, checkpoint = failing(rocksdict.Rdict), failing(rocksdict.Checkpoint)

    class Database:
        def __init__(self, *args, **kwargs):
            self.real = open_database(*args, **kwargs)

        def __getattr__(self, name):
            method = getattr(self.real, name)
            return failing(method) if name in _ROCKS_CALLS else method

    rocksdict.Rdict, rocksdict.Checkpoint = Database, lambda database: checkpoint(database.real)
