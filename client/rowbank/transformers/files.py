"""A pretrained model's files. Of those at a URL, only what transformers must read is downloaded."""

import contextlib
import os
import tempfile
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from rowbank_proto.errors import CheckpointError

from ..checkpoint.files import as_folder
from ..checkpoint.manifest import Folder, reading
from ..checkpoint.remote import Url
from ..interchange.sources import SourceFile, entries_of
from ..interchange.stored import StoredTensor, TensorIndex

_SMALL = (".json", ".py")  # Configurations, indexes, and a model's own code.
_CHUNK_BYTES = 32 << 20


class WeightFiles(TensorIndex):
    """The tensors of the very files that transformers has chosen, by variant and revision."""

    def __init__(self, local: Sequence[str], url: Url | None) -> None:
        folder = url or as_folder(os.path.dirname(local[0]) or ".")
        self._copies: dict[Folder, str] = {folder / os.path.basename(own): own for own in local}
        self.path = self.folder = folder
        self._headers, self._files = {}, {}
        for file in self._copies:
            self._add(file)

    def download(self, but: Container[str]) -> None:
        """Fill in the other tensors, in the copies that `hollow_copy` has made."""
        for name, tensor in self.items():
            if name not in but:
                with open(self._copies[tensor.file], "r+b") as copy:
                    copy.seek(tensor.start)
                    end = self._end_of(tensor)
                    for at in range(tensor.start, end, _CHUNK_BYTES):
                        copy.write(tensor.source.read(at, min(_CHUNK_BYTES, end - at)).data)

    def _end_of(self, tensor: StoredTensor) -> int:
        """Not from its shape, since torch may lack its type. Tensors lie end to end."""
        starts = [own.start for own in self._header(tensor.file).values()]
        if 0 in tensor.shape:
            return tensor.start
        return min((at for at in starts if at > tensor.start), default=tensor.source.size)


@contextlib.contextmanager
def hollow_copy(url: Url) -> Iterator[Path]:
    """A local folder like that one, whose safetensors files are sparse and have only headers."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        sizes = {own: size for own, size in entries_of(url).items() if size is not None}
        if not any(own.endswith(".safetensors") for own in sizes):
            raise CheckpointError(f"{url} has no safetensors file; give the model's own folder")
        for own, size in sizes.items():
            if own.endswith(_SMALL):
                with reading(url / own):
                    (url / own).download(Path(name))
            elif own.endswith(".safetensors"):
                file = SourceFile(url / own, size)
                with open(Path(name, own), "wb") as copy:
                    copy.write(file.head(8 + min(int.from_bytes(file.head(8), "little"), 10**8)))
                    copy.truncate(size)
        yield Path(name)
