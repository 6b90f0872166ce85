"""A safetensors file that is written as its rows arrive. The library needs them all in memory."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint.files import sync
from ..checkpoint.manifest import Folder
from ..checkpoint.remote import Url
from ..interchange.stored import _TYPES

_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class StreamedTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Iterable[torch.Tensor]  # Ranges of its rows, in order.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class RowCursor:
    """Divides one pass over a table's rows among the tensors that hold it."""

    def __init__(self, parts: Iterator[torch.Tensor], advance: Callable[[int], None]) -> None:
        self._parts, self._advance, self._left = parts, advance, torch.empty(0, device="cpu")

    def take(self, rows: int) -> Iterator[torch.Tensor]:
        while rows:
            if not len(self._left):
                self._left = next(self._parts)
            part, self._left = self._left[:rows], self._left[rows:]
            rows -= len(part)
            yield part
            self._advance(len(part))


def write_tensors(path: Folder, tensors: Mapping[str, StreamedTensor]) -> None:
    # Wider types go first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        place = [end, end := end + tensor.bytes]
        kind = _TYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[Any]:
        yield len(text).to_bytes(8, "little") + text
        for _, tensor in ordered:
            for part in tensor.parts:
                yield part.contiguous().view(-1).view(torch.uint8).numpy().data

    if isinstance(path, Path):
        with open(path, "wb") as file:
            file.writelines(chunks())
        sync(path)
    else:
        _upload(path, chunks())


def _upload(url: Url, chunks: Iterator[Any]) -> None:
    """The store's errors become OSErrors without credentials, and those of the shards stay."""

    def on_store(call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except Exception as error:
            cause = url._cause(error)
        raise OSError(cause)

    file = on_store(url.store.open, url.path, "wb")
    try:
        for chunk in chunks:
            on_store(file.write, chunk)
    finally:
        on_store(file.close)
