"""Finding what a file in `torch.save`'s format holds, without building any of it.

Before version 2.10, torch's `weights_only` loader could be made to corrupt memory (CVE-2026-24747),
by assigning to the items of a tensor or by misstating the size of a storage. A rehearsal of the
load with stand-ins that do nothing refuses both, on every version.
"""

import io
import pickle
from typing import Any, BinaryIO

import torch
from torch._weights_only_unpickler import _get_allowed_globals

_MAPPINGS = ("collections.OrderedDict", "collections.Counter")


def foreign_names(source: BinaryIO) -> list[str]:
    """The classes and functions in the file that torch loads only where a process allowed them.

    Raises if the file is malformed.
    """
    source.seek(0)
    if source.read(4) != b"PK\x03\x04":  # torch would read anything else in an older format.
        raise ValueError("it is not in torch's zip format")
    source.seek(0)
    rehearsal = _Rehearsal(torch._C.PyTorchFileReader(source))
    rehearsal.load()
    source.seek(0)
    return [name for name in rehearsal.names.values() if name not in _get_allowed_globals()]


class _StandIn:
    """Takes any arguments and any state, but has no items."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Rehearsal(pickle.Unpickler):
    def __init__(self, archive: Any) -> None:
        super().__init__(io.BytesIO(archive.get_record("data.pkl")), encoding="utf-8")
        self._archive = archive
        self.names: dict[type, str] = {}  # The real name behind each stand-in.

    def find_class(self, module: str, name: str) -> type:
        name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        stand_in = type("StandIn", (_StandIn, dict) if name in _MAPPINGS else (_StandIn,), {})
        self.names[stand_in] = name
        return stand_in

    def persistent_load(self, pid: Any) -> _StandIn:
        _, kind, key, _, count = pid
        if not isinstance(key, str):
            raise ValueError("a storage has no name")
        storage = _get_allowed_globals()[self.names[kind]]
        width = 1 if storage is torch.UntypedStorage else storage.dtype.itemsize
        if count * width != self._size(f"data/{key}"):
            raise ValueError(f"storage {key} does not have the size that it claims")
        return _StandIn()

    def _size(self, record: str) -> int:
        if hasattr(self._archive, "get_record_size"):
            return self._archive.get_record_size(record)
        return len(self._archive.get_record(record))
