"""Writing a checkpoint of torch.distributed.checkpoint from tensors that arrive in pieces.

DCP's own writer needs every piece's place beforehand, and holds all of a file's in memory.
"""

import contextlib
import io
import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, metadata

from rowbank_proto.errors import CheckpointError

from ..checkpoint.files import sizes_in, sync
from ..checkpoint.manifest import Folder
from ..checkpoint.remote import Url
from ..utils.torch_private import dcp_place
from .dcp_metadata import METADATA

_FILE_BYTES = 24 << 20  # A file is written once it has this many.

KeyPath = tuple[Any, ...]  # The keys that lead to a value in a nested state dict.


class DcpWriter:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._id = folder, uuid.uuid4().hex[:12]
        self._written = metadata.Metadata({}, {}, {}, metadata.StorageMeta(save_id=self._id))
        self._written.version = "1.0.0"
        self._buffer = io.BytesIO()
        self.files: list[Folder] = []

    def add_nested(self, state: Mapping[str, Any]) -> None:
        """Add a nested state dict's values, each whole."""
        planner = DefaultSavePlanner()
        planner.set_up_planner(dict(state))
        for key, value in planner.state_dict.items():
            path = planner.mappings[key]
            if isinstance(value, torch.Tensor):
                self.add_piece([path], value.shape, 0, value.detach().to("cpu", copy=True))
            else:
                self._written.state_dict_metadata[key] = metadata.BytesStorageMetadata()
                self._written.planner_data[key] = path
                self._written.storage_data[metadata.MetadataIndex(key)] = self._store(value)

    def add_piece(
        self, paths: Sequence[KeyPath], shape: Sequence[int], row: int, piece: torch.Tensor
    ) -> None:
        """Add rows of a tensor. They are stored once, however many `paths` lead to it."""
        place, offsets = self._store(piece), torch.Size([row, *[0] * len(shape)][: len(shape)])
        for path in paths:
            key, properties = ".".join(map(str, path)), metadata.TensorProperties(piece.dtype)
            empty = metadata.TensorStorageMetadata(properties, torch.Size(shape), [])
            entry: Any = self._written.state_dict_metadata.setdefault(key, empty)
            self._written.planner_data[key] = path
            index = metadata.MetadataIndex(key, offsets, len(entry.chunks))
            self._written.storage_data[index] = place
            entry.chunks.append(metadata.ChunkStorageMetadata(offsets, piece.shape))

    def commit(self) -> None:
        """An object appears at once by its upload. A file does not, so it needs a rename."""
        self._flush()
        target, data = self._folder / METADATA, pickle.dumps(self._written)
        if isinstance(target, Url) and target.is_object():
            self.files.clear()  # An upload that seems to fail may yet arrive, and name them.
            target.write_bytes(data)
            return
        self._write(f"{METADATA}-{self._id}", data).replace(target)  # type: ignore[arg-type]
        self.files.clear()
        sync(self._folder)

    def _store(self, value: Any) -> Any:
        if self._buffer.tell() >= _FILE_BYTES:
            self._flush()
        start = self._buffer.tell()
        torch.save(value, self._buffer)
        return dcp_place(self._next_file(), start, self._buffer.tell() - start)

    def _next_file(self) -> str:
        return f"{self._id}_{len(self.files)}.distcp"

    def _flush(self) -> None:
        self._write(self._next_file(), self._buffer.getvalue())
        self._buffer = io.BytesIO()

    def _write(self, name: str, data: bytes) -> Folder:
        self.files.append(file := self._folder / name)
        file.write_bytes(data)
        sync(file)
        return file


@contextlib.contextmanager
def writing_dcp(folder: Folder) -> Iterator[DcpWriter]:
    """The checkpoint appears as the block ends. If that fails, its files are removed."""
    writer = DcpWriter(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if METADATA in sizes_in(folder):
            raise CheckpointError(f"{folder} has a checkpoint already; choose another folder")
        yield writer
        writer.commit()
    except OSError as error:
        raise CheckpointError(f"cannot save in {folder}: {error}") from None
    finally:
        with contextlib.suppress(OSError):
            for file in writer.files:
                file.unlink(missing_ok=True)
