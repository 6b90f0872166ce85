"""Where tensors lie in `.npy` and safetensors files, from their headers alone.

The safetensors library maps a whole local file, so it can read neither a URL nor a large tensor in
bounded memory. Its header is plain JSON, which says where each tensor's bytes are.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rowbank_proto.errors import CheckpointError, InvalidInput

from ..checkpoint.files import as_folder
from ..checkpoint.manifest import Folder
from .sources import RangeReader, SourceFile, entries_of, size_of

_INDEX, _WHOLE = ".safetensors.index.json", "model.safetensors"
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class StoredTensor:
    name: str  # Empty in a .npy file.
    source: SourceFile
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for one that torch lacks.
    start: int  # Of its bytes in the file.
    is_big_endian: bool = False
    is_by_columns: bool = False

    @property
    def file(self) -> Folder:
        return self.source.path

    def __str__(self) -> str:
        return f"tensor {self.name!r} of {self.file}" if self.name else str(self.file)

    def check_whole(self) -> None:
        assert self.dtype is not None
        width, there = math.prod(self.shape[1:]), self.source.size - self.start
        values = max(there, 0) // self.dtype.itemsize
        if values < math.prod(self.shape):
            rows = self.shape[0] if self.shape else 1
            row = max(values - rows * (width - 1), 0) if self.is_by_columns else values // width
            raise CheckpointError(
                f"{self} is cut short at row {row} of {rows}; copy or download the file again"
            )

    def read(self, first: int = 0, end: int | None = None) -> torch.Tensor:
        """Those rows as they are stored, by default all. A scalar counts as one row."""
        assert self.dtype is not None
        rows, *rest = self.shape or (1,)
        count, width = (rows if end is None else end) - first, math.prod(rest)
        if not count * width:
            return torch.empty(count, *rest, dtype=self.dtype, device="cpu")
        if self.is_by_columns:
            return torch.stack([self._values(at * rows + first, count) for at in range(width)], 1)
        return self._values(first * width, count * width).reshape(count, *rest)

    def _values(self, first: int, count: int) -> torch.Tensor:
        assert self.dtype is not None
        size = self.dtype.itemsize
        data = self.source.read(self.start + first * size, count * size)
        if self.is_big_endian:
            data.view(f"u{size}").byteswap(inplace=True)
        return torch.from_numpy(data).view(self.dtype)


def npy_tensor(file: SourceFile) -> StoredTensor:
    stream, npy = RangeReader(file), np.lib.format
    try:
        version = npy.read_magic(stream)
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
    except Exception as error:  # A damaged header fails in Python's parser, in many ways.
        raise CheckpointError(f"{file} is cut short, or is not a .npy file: {error}") from None
    if dtype.hasobject:
        raise InvalidInput(
            f"{file} holds pickled Python objects, which are never loaded; save one array of"
            " floats instead, as in np.save(path, np.stack(vectors))"
        )
    if dtype.kind != "f" or dtype.itemsize > 8:
        raise InvalidInput(f"{file} holds {dtype}; save it as float16, float32 or float64")
    kind, is_big = _TYPES[f"F{8 * dtype.itemsize}"], dtype.str[0] == ">"
    tensor = StoredTensor("", file, shape, kind, stream.tell(), is_big, by_columns)
    if min(shape, default=0) < 0 or tensor.start + math.prod(shape) * kind.itemsize < file.size:
        raise CheckpointError(
            f"{file} has more than the array of shape {shape} that its header describes; save all"
            " the rows with one call of np.save"
        )
    return tensor


def _header(file: SourceFile) -> dict[str, StoredTensor]:
    length, tensors = int.from_bytes(file.head(8), "little"), {}
    try:
        if length > min(file.size - 8, _MOST_HEADER_BYTES):
            raise ValueError("its header is not whole")
        entries = json.loads(file.read(8, length).tobytes())
        entries.pop("__metadata__", None)
        reached = 0
        for name, entry in sorted(entries.items(), key=lambda own: own[1]["data_offsets"]):
            shape, dtype = tuple(entry["shape"]), _TYPES.get(entry["dtype"])
            start, end = entry["data_offsets"]
            if (
                not all(type(number) is int and number >= 0 for number in (*shape, start, end))
                or start != reached
                or (dtype is not None and end - start != math.prod(shape) * dtype.itemsize)
            ):
                raise ValueError(f"the place of tensor {name!r} does not suit its shape")
            tensors[name], reached = StoredTensor(name, file, shape, dtype, 8 + length + start), end
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{file} is cut short, or is not safetensors: {error}") from None
    for tensor in tensors.values():
        if tensor.dtype is not None:
            tensor.check_whole()
    return tensors


def read_json(file: SourceFile) -> Any:
    try:
        return json.loads(file.head(_MOST_HEADER_BYTES))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is cut short, or is not JSON: {error}") from None


def has_safetensors(names: Mapping[str, Any]) -> bool:
    return any(name.endswith((".safetensors", _INDEX)) for name in names)


def is_index(source: Any) -> bool:
    return str(source).endswith(_INDEX)


class TensorIndex(Mapping[str, StoredTensor]):
    """The tensors of a safetensors file or folder. With an index, only files in use are read."""

    def __init__(self, source: Any) -> None:
        self.path = as_folder(source, "source")
        self._headers: dict[Folder, dict[str, StoredTensor]] = {}
        self._files: dict[str, list[Folder]] = {}
        if is_index(source):  # It may be a link into a cache, away from the files that it names.
            folder, slash, name = str(source).rpartition("/")
            self.folder = as_folder(folder + slash or ".", "source")
            self._follow(self.folder / name)
        elif size_of(self.path) is None:
            self.folder = self.path
            self._list()
        else:
            self.folder = self.path.parent
            self._add(self.path)

    def _list(self) -> None:
        names = [name for name in entries_of(self.folder) if not name.startswith(".")]
        indexes = [name for name in names if name.endswith(_INDEX)]
        if indexes and _WHOLE in names:  # Saving whole over a sharded model may leave its index.
            return self._add(self.folder / _WHOLE)
        if len(indexes) > 1:
            raise InvalidInput(f"{self.folder} has the indexes {indexes}; give one as the source")
        if indexes:
            return self._follow(self.folder / indexes[0])
        if not (names := [name for name in names if name.endswith(".safetensors")]):
            raise InvalidInput(f"{self.folder} has no safetensors file")
        for name in names:
            if shard := re.fullmatch(r"(.*-)\d+(-of-(\d+)\.safetensors)", name):
                found = sum(n.startswith(shard[1]) and n.endswith(shard[2]) for n in names)
                if found < int(shard[3]):
                    raise CheckpointError(
                        f"{self.folder} has no index, and only {found} of the {int(shard[3])} files"
                        f" of which {name} is one; add the index or the missing files"
                    )
            self._add(self.folder / name)

    def _follow(self, index: Folder) -> None:
        content = read_json(SourceFile.at(index))
        files = content.get("weight_map") if isinstance(content, dict) else None
        if not isinstance(files, dict):
            raise CheckpointError(f"{index} is not an index: it has no weight_map")
        for name, file in files.items():
            if not isinstance(file, str) or {"", ".."} & set(file.split("/")) or "\0" in file:
                raise CheckpointError(f"{index} names {file!r}, which is not a file in its folder")
            self._files[name] = [self.folder / file]

    def _add(self, file: Folder) -> None:
        for name in self._header(file):
            self._files.setdefault(name, []).append(file)

    def _header(self, file: Folder) -> dict[str, StoredTensor]:
        if file not in self._headers:
            self._headers[file] = _header(SourceFile.at(file))
        return self._headers[file]

    def __getitem__(self, name: str) -> StoredTensor:
        file, *others = self._files[name]
        if others:
            raise InvalidInput(
                f"tensor {name!r} is in both {file} and {others[0]}; give one of them as the source"
            )
        if name not in self._header(file):
            raise CheckpointError(f"{file} lacks tensor {name!r}, which its index says it has")
        return self._header(file)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
