"""A checkpoint's folder: writing it so that it appears whole or not at all, and checking it."""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from rowbank_proto.errors import CheckpointError, InvalidInput

from .manifest import DATA_FILE, DATA_FOLDER, NAME, File


def as_folder(path: Any, what: str = "path") -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidInput(f"{what} must be the path of a folder, not {path!r}")
    if "://" in text:
        raise InvalidInput(f"{what} must be on a mounted file system, and {text!r} is a URL")
    return Path(os.path.realpath(os.path.expanduser(text)))


class Draft:
    """New files in a folder of their own, which count only once `commit` names them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.id = folder, uuid.uuid4().hex
        self.data = folder / f"data-{self.id}"

    def write(self, name: str, chunks: Iterable[Any], rows: int = 0) -> File:
        """Write buffers of bytes to a new file, and sync it."""
        with open(self.data / name, "wb") as out:

            def written() -> Iterator[Any]:
                for chunk in chunks:
                    out.write(chunk)
                    yield chunk

            return self._finish(name, out, _digest(written()), rows)

    def adopt(self, name: str) -> File:
        """Take a file that was written into `data` by other means."""
        with open(self.data / name, "r+b") as file:
            return self._finish(name, file, _digest(chunks_of(file)), 0)

    def _finish(self, name: str, file: BinaryIO, digest: str, rows: int) -> File:
        file.flush()
        os.fsync(file.fileno())
        return File(f"{self.data.name}/{name}", file.tell(), digest, rows)

    def commit(self, manifest: bytes) -> None:
        self.write("manifest.tmp", [manifest])
        for folder in (self.data, self.folder, self.folder.parent):
            _sync(folder)
        os.replace(self.data / "manifest.tmp", self.folder / NAME)
        _sync(self.folder)


@contextlib.contextmanager
def drafting(folder: Path, kind: str) -> Iterator[Draft]:
    """Give a new draft. Afterwards the folder holds it if committed, or else what it did before."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            if (folder / NAME).exists() and f'"{kind}"' not in _manifest_text(folder):
                raise CheckpointError(
                    f"{folder / NAME} is not the manifest of a {kind.replace('-', ' ')};"
                    " choose another folder, or remove that file"
                )
            _tidy(folder)
            try:
                draft = Draft(folder)
                draft.data.mkdir()
                yield draft
            finally:
                with contextlib.suppress(OSError):
                    _tidy(folder)
    except OSError as error:
        raise CheckpointError(f"cannot save in {folder}: {error}") from None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Saves to one folder take turns, or each would clear away the other's draft."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child may share the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _manifest_text(folder: Path) -> str:
    try:
        return (folder / NAME).read_text("utf-8", "replace")
    except FileNotFoundError:
        return ""


def _tidy(folder: Path) -> None:
    """Remove the files of earlier and interrupted saves, and nothing else."""
    manifest = _manifest_text(folder)
    for data in folder.iterdir():
        ours = DATA_FOLDER.fullmatch(data.name) and data.is_dir() and not data.is_symlink()
        if ours and data.name not in manifest:
            for file in data.iterdir():
                if DATA_FILE.fullmatch(file.name):
                    file.unlink()
            with contextlib.suppress(OSError):  # Someone keeps a file of their own there.
                data.rmdir()


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def chunks_of(source: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: source.read(1 << 20), b"")


@contextlib.contextmanager
def opened(folder: Path, file: File) -> Iterator[BinaryIO]:
    """Open a checkpoint's file, checking that it is there and has the right size."""
    path = folder / file.file
    try:
        with open(path, "rb") as source:
            if (size := os.fstat(source.fileno()).st_size) != file.bytes:
                raise CheckpointError(f"{path} is damaged: it has {size} bytes, not {file.bytes}")
            yield source
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None


def _digest(chunks: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def check_digest(folder: Path, file: File, chunks: Iterable[Any]) -> None:
    if _digest(chunks) != file.xxh3:
        raise CheckpointError(
            f"{folder / file.file} does not match its checksum: it was altered, or exchanged for"
            " another file"
        )
