"""`extra`: the caller's own state, in torch's format but never able to run code."""

import importlib
import pickle
import re
from pathlib import Path
from typing import Any, BinaryIO

import torch

from rowbank_proto.errors import CheckpointError, Error

from ..dtensors import is_partial_copy
from .files import AnyDraft, as_folder, check_digest, chunks_of, opened
from .manifest import Manifest, read_manifest
from .screening import foreign_names

_DTENSORS = "torch.distributed.tensor"
_WITHOUT = "To load the rows alone, pass extra=False"


def _load(source: Path | BinaryIO, mmap: bool = False) -> Any:
    return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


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


def _names_dtensors(names: list[str]) -> bool:
    return any(name.startswith(f"{_DTENSORS}.") for name in names)


def _holds_a_part(extra: Any) -> bool:
    """Whether there is a DTensor anywhere in it that was saved without the other ranks' parts."""
    waiting, seen = [extra], set()
    while waiting:
        if id(value := waiting.pop()) in seen or isinstance(value, type):
            continue
        if is_partial_copy(value):
            return True
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | set):
            waiting += value.values() if isinstance(value, dict) else value
        waiting += getattr(value, "__dict__", {}).values()
    return False


def write_extra(draft: AnyDraft, extra: Any) -> None:
    """Leave it as a file for the draft to adopt."""
    with open(draft.data / "extra.pt", "w+b") as out:
        try:
            torch.save(extra, out)
            out.flush()
            if not (foreign := foreign_names(out)):
                _load(draft.data / "extra.pt", mmap=True)
        except (Error, OSError):
            raise
        except Exception as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk.
                raise error.__context__ from None
            raise _unreadable(_cause(error)) from None
    if _names_dtensors(foreign):
        raise CheckpointError(
            "extra holds a DTensor, of which only rank 0's part would be saved. On every rank, use"
            " rb.dense_state_dict(model) and rb.dense_state_dict(optimizer) in place of"
            " state_dict(), or the tensor's full_tensor()"
        )
    if foreign:  # This process may have allowed it, but the one that loads need not have.
        raise _unreadable(f"it holds a {foreign[0]}")


def read_extra(path: Any) -> Any:
    """The `extra` that was saved with a checkpoint, or None if it has none. It needs no cluster."""
    return extra_of(read_manifest(as_folder(path)))


def extra_of(manifest: Manifest) -> Any:
    if not manifest.extra:
        return None
    path = manifest.folder / manifest.extra.file
    with opened(manifest.folder, manifest.extra) as source:
        check_digest(manifest.folder, manifest.extra, chunks_of(source))
        try:
            if has_dtensors := _names_dtensors(foreign_names(source)):  # Release 1 saved them.
                importlib.import_module(_DTENSORS)
            extra = _load(source)
        except Exception as error:
            raise CheckpointError(
                f"{path} cannot be loaded safely: {_cause(error)}. {_WITHOUT}"
            ) from None
    if has_dtensors and _holds_a_part(extra):
        raise CheckpointError(
            f"{path} holds only rank 0's part of a DTensor, and the other ranks' parts were never"
            f" saved. {_WITHOUT}"
        )
    return extra
