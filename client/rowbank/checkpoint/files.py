"""A checkpoint's folder: writing it so that it appears whole or not at all, and checking it."""

import contextlib
import fcntl
import functools
import io
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from rowbank_proto.errors import CheckpointError, InvalidInput

from .manifest import DATA_FILE, DATA_FOLDER, NAME, File, Folder
from .remote import Url, shown

_ABANDONED_SECONDS = 86_400.0  # After which a draft at a URL is taken to be that of a dead save.


def as_folder(path: Any, what: str = "path") -> Folder:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidInput(f"{what} must be the path or URL of a folder, not {shown(repr(path))}")
    if "://" in (text := text.removeprefix("file://")):
        return Url.parse(text)
    if re.match(r"(s3a?|gc?s|az|abfss?):/", text):  # Or this would make a local folder "s3:".
        raise InvalidInput(f"{what} is a URL that has lost a slash; give it as text, not as a Path")
    return Path(os.path.realpath(os.path.expanduser(text)))


def path_between(folder: Folder, base: Folder) -> str:
    """How an increment in the folder names its base."""
    if isinstance(folder, Path) and isinstance(base, Path):
        return os.path.relpath(base, folder)
    if isinstance(folder, Url) and isinstance(base, Url) and folder.root == base.root:
        return posixpath.relpath(f"/{base.path}", f"/{folder.path}")
    raise InvalidInput(f"an increment in {folder} needs a base in the same store, not {base}")


def is_same(folder: Folder, other: Folder) -> bool:
    if isinstance(folder, Path) and isinstance(other, Path):
        return folder.exists() and folder.samefile(other)
    return folder == other


class Draft:
    """New files in a folder of their own, which count only once `commit` names them."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.id = folder, name
        self.data = folder / f"data-{self.id}"

    def is_there(self) -> bool:
        """Whether this process sees the draft that another has begun."""
        return self.data.is_dir()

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
        with contextlib.suppress(AttributeError, OSError):  # It would crowd out a shard's files.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return File(f"{self.data.name}/{name}", file.tell(), digest, rows)

    def commit(self, manifest: bytes) -> None:
        self.write("manifest.tmp", [manifest])
        for folder in (self.data, self.folder, self.folder.parent):
            _sync(folder)
        os.replace(self.data / "manifest.tmp", self.folder / NAME)
        _sync(self.folder)


class RemoteDraft:
    """A draft at a URL. There is no lock, so it removes only what cannot be another's draft."""

    data: Path  # A local folder for files to adopt, in the process that began it.

    def __init__(self, folder: Url, name: str) -> None:
        self.folder, self.id = folder, name
        self._files = folder / f"data-{self.id}"
        self._marker = self._files / "manifest.tmp"
        self._replaced: str | None = None  # The manifest before this one, once it commits.

    def begin(self) -> None:
        self._files.make_folder()
        self._marker.write_bytes(b"begun")

    def is_there(self) -> bool:
        try:
            return self._marker.size() > 0
        except OSError:
            return False

    def write(self, name: str, chunks: Iterable[Any], rows: int = 0) -> File:
        (self._files / name).write_bytes(data := b"".join(chunks))
        return File(f"{self._files.name}/{name}", len(data), _digest([data]), rows)

    def adopt(self, name: str) -> File:
        (self._files / name).upload(str(self.data / name))
        with open(self.data / name, "rb") as file:
            digest = _digest(chunks_of(file))
            return File(f"{self._files.name}/{name}", file.tell(), digest, 0)

    def commit(self, manifest: bytes) -> None:
        self._replaced = _manifest_text(self.folder)
        (self.folder / NAME).replace_whole(manifest, self._marker)

    def tidy(self) -> None:
        """A commit that failed may yet arrive, so its files are left for a later save to judge."""
        manifest, is_abandoned = _manifest_text(self.folder), dict[str, bool]()
        for file in sorted(self.folder.files(), key=lambda own: own.path, reverse=True):
            data = file.path.split("/")[-2]
            if not (DATA_FOLDER.fullmatch(data) and DATA_FILE.fullmatch(file.name)):
                continue
            if data in manifest:
                is_due = file == self._marker
            elif data == self._files.name:
                is_due = self._replaced is None
            elif not (is_due := data in (self._replaced or "")):
                if data not in is_abandoned:
                    is_abandoned[data] = file.age() > _ABANDONED_SECONDS
                is_due = is_abandoned[data]
            if is_due:
                file.remove()


AnyDraft = Draft | RemoteDraft


def draft_in(folder: Folder, name: str) -> AnyDraft:
    return Draft(folder, name) if isinstance(folder, Path) else RemoteDraft(folder, name)


@contextlib.contextmanager
def drafting(folder: Folder, kind: str) -> Iterator[AnyDraft]:
    """Give a new draft. Afterwards the folder holds it if committed, or else what it did before."""
    draft = draft_in(folder, uuid.uuid4().hex)
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(draft, Draft):
                draft.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(draft.folder))
            if (text := _manifest_text(folder, None)) is not None and f'"{kind}"' not in text:
                raise CheckpointError(
                    f"{folder / NAME} is not the manifest of a {kind.replace('-', ' ')};"
                    " choose another folder, or remove that file"
                )
            if isinstance(draft, Draft):
                _tidy(draft.folder)
                stack.callback(_quietly, functools.partial(_tidy, draft.folder))
                draft.data.mkdir()
            else:
                draft.data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                draft.begin()
                stack.callback(_quietly, draft.tidy)
            yield draft
    except OSError as error:
        raise CheckpointError(f"cannot save in {folder}: {error}") from None


def _quietly(tidy: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        tidy()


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


def _manifest_text(folder: Folder, missing: Any = "") -> Any:
    try:
        return (folder / NAME).read_bytes().decode("utf-8", "replace")
    except FileNotFoundError:
        return missing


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
def _reading(path: Folder) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from None


def _check_size(path: Folder, size: int, file: File) -> None:
    if size != file.bytes:
        raise CheckpointError(f"{path} is damaged: it has {size} bytes, not {file.bytes}")


def check_present(folder: Folder, file: File) -> None:
    """Check that a checkpoint's file is there and has the right size."""
    if isinstance(path := folder / file.file, Path):
        with opened(folder, file):
            return
    with _reading(path):
        _check_size(path, path.size(), file)


@contextlib.contextmanager
def opened(folder: Folder, file: File) -> Iterator[BinaryIO]:
    """Open a checkpoint's file, checking that it is there and has the right size."""
    path = folder / file.file
    with _reading(path), contextlib.ExitStack() as stack:
        source: BinaryIO
        if isinstance(path, Path):
            source = stack.enter_context(open(path, "rb"))
        elif file.rows:  # A part is small, and `extra` need not be.
            source = io.BytesIO(path.read_bytes())
        else:
            local = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
            path.download(str(local))
            source = stack.enter_context(open(local, "rb"))
        _check_size(path, source.seek(0, os.SEEK_END), file)
        source.seek(0)
        yield source


def _digest(chunks: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def check_digest(folder: Folder, file: File, chunks: Iterable[Any]) -> None:
    if _digest(chunks) != file.xxh3:
        raise CheckpointError(
            f"{folder / file.file} does not match its checksum: it was altered, or exchanged for"
            " another file"
        )
