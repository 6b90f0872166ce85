"""Other people's files, local or at a URL, read by ranges: mapped pages would count as memory."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import CheckpointError, InvalidInput

from ..checkpoint.manifest import Folder, reading
from ..checkpoint.remote import Url

_BLOCK_BYTES = 10 << 20


def block_rows(dim: int) -> int:
    """How many rows are read at a time."""
    return max(_BLOCK_BYTES // (4 * dim + 24), 1)


def natural_order(name: str) -> list[Any]:
    """A sort key that puts `part_2` before `part_10`."""
    return [int(own) if at % 2 else own for at, own in enumerate(re.split(r"(\d+)", name))]


def size_of(path: Folder) -> int | None:
    """None for a folder."""
    with reading(path):
        if isinstance(path, Url):
            return path.size()
        return None if path.is_dir() else path.stat().st_size


def entries_of(folder: Folder) -> dict[str, int | None]:
    """The `size_of` each thing in a folder, in natural order of their names."""
    with reading(folder):
        if isinstance(folder, Url):
            found = folder.entries()
        else:
            found = {path.name: size_of(path) for path in folder.iterdir()}
    return {name: found[name] for name in sorted(found, key=natural_order)}


@dataclass(frozen=True)
class SourceFile:
    path: Folder
    size: int

    @classmethod
    def at(cls, path: Folder) -> "SourceFile":
        if (size := size_of(path)) is None:
            raise InvalidInput(f"{path} is a folder, where a file was expected")
        return cls(path, size)

    def __str__(self) -> str:
        return str(self.path)

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        """Exactly that many bytes, in an array of their own."""
        with reading(self.path):
            if isinstance(self.path, Path):
                data = np.fromfile(self.path, np.uint8, count, offset=start)
            else:
                fetched = self.path.read_range(start, start + count) if count else b""
                data = np.frombuffer(fetched, np.uint8).copy()
        if len(data) != count:
            raise CheckpointError(f"{self} was cut or replaced while it was being read")
        return data

    def head(self, count: int) -> bytes:
        """Its first bytes, or all if it has fewer."""
        return self.read(0, min(count, self.size)).tobytes()

    def kind(self, by_name: bool = False) -> str | None:
        """The format by its first bytes, or else by its name. `by_name` reverses that order."""
        suffix = self.path.name.rpartition(".")[2].lower()
        named = suffix if suffix in ("npy", "parquet", "safetensors") else None
        head = b"" if by_name and named else self.head(9)
        if head[8:] == b"{" and not any(head[4:8]):
            return "safetensors"
        for kind, magic in (("npy", b"\x93NUMPY"), ("parquet", b"PAR1")):
            if head.startswith(magic):
                return kind
        return named


class RangeReader(io.RawIOBase):
    """A file object, for libraries that want one."""

    def __init__(self, file: SourceFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._file.size - self._at), 0)
        buffer[:count] = self._file.read(self._at, count).data
        self._at += count
        return count


def finite_rows(values: torch.Tensor, dtype: torch.dtype, where: str, first: int) -> torch.Tensor:
    """Rows in that type. `first` is the number of the first of them in the file `where`."""
    rows = values.to(dtype)
    # torch's own reductions start threads, which then spin on the cores that the writers need.
    if (good := np.isfinite(rows.float().numpy())).all():
        return rows
    row, column = np.argwhere(~good)[0].tolist()
    place, value = f"{where}, row {first + row},", values[row, column].item()
    if values[row, column].isfinite():
        wider = "correct" if dtype == torch.float32 else "choose a wider dtype, or correct"
        raise InvalidInput(f"{place} has {value:g}, which {dtype} cannot hold; {wider} that row")
    raise InvalidInput(f"{place} has the value {value}, which is not finite; correct that row")
