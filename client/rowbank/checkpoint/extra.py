"""`extra`: the caller's own state, in torch's format but never able to run code."""

import collections
import importlib
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rowbank_proto.errors import CheckpointError, Error

from ..utils.dtensors import is_dtensor, is_partial_copy
from .files import as_folder, local_copy
from .manifest import Manifest, read_manifest

_DTENSORS = "torch.distributed.tensor"
_WITHOUT = "To load the rows alone, pass extra=False"
# What torch loads in every process, whatever that one has given to `add_safe_globals`.
_PLAIN = {type(None), bool, int, float, complex, str, bytes, bytearray, list, tuple, set, dict}
_PLAIN |= {collections.OrderedDict, collections.Counter, torch.Tensor, torch.nn.Parameter}
_PLAIN |= {torch.Size, torch.dtype, torch.device, torch.layout, torch.qscheme}


def _cause(error: Exception) -> str:
    """Why a load failed, without torch's advice to turn the protection off."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError):
        return f"it holds a {found[1]}" if found else "it holds more than tensors and plain values"
    return f"{type(error).__name__}: {error}"


def _unreadable(cause: str) -> CheckpointError:
    return CheckpointError(
        f"extra could not be read back without running code: {cause}. Use only plain tensors,"
        " numbers, strings, None, and lists, tuples and dicts of those"
    )


def _values_in(extra: Any) -> Iterator[Any]:
    """It, and everything inside it."""
    waiting, seen = [extra], set()
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, dict | list | tuple | set):
                waiting += [*value, *value.values()] if isinstance(value, dict) else value
            if not isinstance(value, type):
                waiting += getattr(value, "__dict__", {}).values()


def write_extra(path: Path, extra: Any) -> None:
    """Write it to a local file, and check that any process could read that back."""
    try:
        with open(path, "wb") as out:
            torch.save(extra, out)
        copy = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (Error, OSError):
        raise
    except Exception as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk.
            raise error.__context__ from None
        raise _unreadable(_cause(error)) from None
    for value in _values_in(copy):
        if is_dtensor(value):
            raise CheckpointError(
                "extra holds a DTensor, of which only rank 0's part would be saved. On every rank,"
                " use rb.dense_state_dict(model) and rb.dense_state_dict(optimizer) in place of"
                " state_dict(), or the tensor's full_tensor()"
            )
        if (kind := type(value)) not in _PLAIN:
            raise _unreadable(f"it holds a {kind.__module__}.{kind.__qualname__}")


def read_extra(path: Any) -> Any:
    """The `extra` that was saved with a checkpoint, or None if it has none. It needs no cluster."""
    return extra_of(read_manifest(as_folder(path)))


def extra_of(manifest: Manifest) -> Any:
    if not manifest.extra:
        return None
    path = manifest.folder / manifest.extra.file
    with local_copy(manifest.folder, manifest.extra) as source:
        try:
            # Version 1 of the format may hold DTensors, which load only once they are imported.
            names = torch.serialization.get_unsafe_globals_in_checkpoint(source)
            if any(name.startswith(f"{_DTENSORS}.") for name in names):
                importlib.import_module(_DTENSORS)
            extra = torch.load(source, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:
            raise CheckpointError(
                f"{path} cannot be loaded safely: {_cause(error)}. {_WITHOUT}"
            ) from None
    if any(map(is_partial_copy, _values_in(extra))):
        raise CheckpointError(
            f"{path} holds only rank 0's part of a DTensor, and the other ranks' parts were never"
            f" saved. {_WITHOUT}"
        )
    return extra
