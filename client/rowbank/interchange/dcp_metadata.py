"""The pickles of torch.distributed.checkpoint, read without importing or calling what they name."""

import io
import math
import operator
import pickle
from typing import Any, NamedTuple

import torch

from rowbank_proto.errors import CheckpointError

from ..checkpoint.files import sizes_in
from ..checkpoint.manifest import Folder, reading

METADATA = ".metadata"
# Where DCP's own classes are, with the tensors' layouts and the folder's path.
_ADMITTED = {
    *("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem"),
    *("torch.serialization", "pathlib"),
}


class DcpChunk(NamedTuple):
    """A box of a tensor, and the bytes of a file that `torch.save` wrote it to."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: Folder
    start: int
    length: int


class DcpEntry(NamedTuple):
    """A value of the flattened state dict. One that is no tensor has no `dtype`, and one chunk."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    chunks: list[DcpChunk]


class _InertUnpickler(pickle.Unpickler):
    """Each class or function becomes a stand-in that only keeps its arguments and its state."""

    def find_class(self, module: str, name: str) -> Any:
        def keep_arguments(own: Any, *arguments: Any) -> None:
            own.arguments = arguments

        def keep_state(own: Any, state: Any) -> None:
            own.state = state

        return type(name, (), {"__init__": keep_arguments, "__setstate__": keep_state})

    def persistent_load(self, storage: Any) -> Any:
        return storage


class _MetadataUnpickler(_InertUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module not in _ADMITTED and not module.startswith("pathlib."):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not one of DCP's")
        return super().find_class(module, name)


def is_plain_layout(pickled: bytes, sizes: tuple[int, ...]) -> bool:
    """Whether `torch.save`'s pickle is of a tensor that fills its storage, row after row."""
    _, offset, shape, strides, *_ = _InertUnpickler(io.BytesIO(pickled)).load().arguments
    dense = (math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    in_order = all(size == 1 or a == b for size, a, b in zip(sizes, strides, dense))
    return (offset, shape) == (0, sizes) and in_order


def read_entries(folder: Folder) -> dict[str, DcpEntry]:
    """What a checkpoint holds, by key. Every file that it names is there, and long enough."""
    missing = f"there is no checkpoint of torch.distributed.checkpoint at {folder}: "
    with reading(path := folder / METADATA, missing):
        data, sizes = path.read_bytes(), sizes_in(folder)
    try:
        metadata = _MetadataUnpickler(io.BytesIO(data)).load().state
        places = {
            (index.state["fqn"], index.state.get("offset") or ()): place.state
            for index, place in metadata["storage_data"].items()
        }

        def chunk(key: str, offsets: Any, box: Any) -> DcpChunk:
            place = places[key, offsets]
            name, start, length = place["relative_path"], place["offset"], place["length"]
            if name not in sizes:
                raise CheckpointError(f"{folder / name} is missing")
            if sizes[name] < start + length:
                raise CheckpointError(
                    f"{folder / name} is cut: it has {sizes[name]} bytes, and {key!r} reaches to"
                    f" {start + length}"
                )
            if place.get("transform_descriptors"):
                raise CheckpointError(
                    f"{folder / name} was written through {place['transform_descriptors']}; save"
                    " the checkpoint again without DCP's extensions"
                )
            return DcpChunk(_whole(offsets), _whole(box), folder / name, *_whole((start, length)))

        entries = {}
        for key, value in metadata["state_dict_metadata"].items():
            if type(value).__name__ == "BytesStorageMetadata":
                entries[key] = DcpEntry((), None, [chunk(key, (), ())])
                continue
            boxes = [(own.state["offsets"], own.state["sizes"]) for own in value.state["chunks"]]
            chunks = [chunk(key, *box) for box in sorted(boxes) if all(box[1])]
            dtype = value.state["properties"].state[0]
            entries[key] = DcpEntry(_whole(value.state["size"]), dtype, chunks)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read: {type(error).__name__}: {error}") from None
    return entries


def _whole(numbers: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))
