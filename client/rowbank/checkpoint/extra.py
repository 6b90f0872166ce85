"""`extra`: the caller's own state, in torch's format but never able to run code."""

import pickle
import re
from pathlib import Path
from typing import Any, BinaryIO

import torch

from rowbank_proto.errors import CheckpointError, Error

from .files import Draft, check_digest, chunks_of, opened
from .manifest import File, Manifest


def _load(source: Path | BinaryIO, mmap: bool = False) -> Any:
    return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


def _cause(error: Exception) -> str:
    """Without torch's advice to turn the protection off."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError):
        return f"it holds a {found[1]}" if found else "it holds more than tensors and plain values"
    return f"{type(error).__name__}: {error}"


def write_extra(draft: Draft, extra: Any) -> File | None:
    if extra is None:
        return None
    with open(draft.data / "extra.pt", "w+b") as out:
        try:
            torch.save(extra, out)
            out.flush()
            _load(draft.data / "extra.pt", mmap=True)
        except (Error, OSError):
            raise
        except Exception as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk.
                raise error.__context__ from None
            raise CheckpointError(
                f"extra could not be read back without running code: {_cause(error)}. Use only"
                " tensors, numbers, strings, None, and lists, tuples and dicts of those"
            ) from None
    return draft.adopt("extra.pt")


def read_extra(manifest: Manifest) -> Any:
    if not manifest.extra:
        return None
    with opened(manifest.folder, manifest.extra) as source:
        check_digest(manifest.folder, manifest.extra, chunks_of(source))
        source.seek(0)
        try:
            return _load(source)
        except Exception as error:
            path = manifest.folder / manifest.extra.file
            raise CheckpointError(f"{path} cannot be loaded safely: {_cause(error)}") from None
