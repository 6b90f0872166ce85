"""A checkpoint's folder: writing it so that it appears whole or not at all, and checking it."""

import contextlib
import json
import os
import posixpath
import re
import tempfile
import time
import urllib.parse
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from rowbank_proto.errors import CheckpointError, InvalidInput

from ..net.workers import Workers, results
from .locking import locked
from .manifest import DATA_FILE, DATA_FOLDER, NAME, File, Folder, reading
from .remote import Url, shown

_MARKER = "manifest.tmp"  # It is in a draft for as long as that may yet be committed.
_ABANDONED_SECONDS = 86_400.0  # After which a draft is taken to be that of a dead save.
_REMOVALS = 32  # At once, since each may be a round trip.


def as_folder(path: Any, what: str = "path") -> Folder:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if isinstance(text, str) and (url := re.fullmatch(r"(?i)file:(?://([^/]*)|(?=/))(.*)", text)):
        if (url[1] or "localhost").lower() != "localhost":
            raise InvalidInput(
                f"{what} {shown(text)} names another host; write file:///folder, or a plain path"
            )
        text = os.fsdecode(urllib.parse.unquote_to_bytes(url[2]))
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidInput(f"{what} must be the path or URL of a folder, not {shown(repr(path))}")
    if "://" in text:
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
        return folder.exists() and other.exists() and folder.samefile(other)
    return folder == other


class Draft:
    """New files in a folder of their own, which count only once `commit` names them."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.id = folder, name
        self.data = folder / f"data-{name}"
        self.marker = self.data / _MARKER
        self.is_in_doubt = False  # Whether an upload of its manifest may be on its way.

    def is_there(self) -> bool:
        """Whether this process sees the draft that another has begun."""
        try:
            return bool(self.marker.read_bytes())
        except OSError:
            return False

    def write(self, name: str, data: bytes, rows: int = 0) -> File:
        """Write a new file, and sync it."""
        (self.data / name).write_bytes(data)
        sync(self.data / name)
        return File(f"{self.data.name}/{name}", len(data), xxhash.xxh3_64_hexdigest(data), rows)

    @contextlib.contextmanager
    def local_path(self, name: str) -> Iterator[Path]:
        """Where to write, by other means, a file that `adopt` is to take."""
        if isinstance(self.data, Path):
            yield self.data / name
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield Path(folder, name)

    def adopt(self, source: Path) -> File:
        size, digest = source.stat().st_size, _digest(source)
        if isinstance(target := self.data / source.name, Url):
            target.upload(str(source))
        sync(target)
        return File(f"{self.data.name}/{source.name}", size, digest)

    def commit(self, manifest: bytes) -> None:
        """An object is replaced at once by its upload. A file is not, so it needs a rename."""
        target = self.folder / NAME
        if isinstance(target, Url) and target.is_object():
            self.is_in_doubt = True
            self.is_in_doubt = target.write_bytes(manifest) > 1
            return
        self.write(_MARKER, manifest)
        for folder in (self.data, self.folder, self.folder / ".."):
            sync(folder)
        self.marker.replace(target)  # type: ignore[arg-type]
        sync(self.folder)


@contextlib.contextmanager
def drafting(folder: Folder, kind: str, timeout: float) -> Iterator[Draft]:
    """Give a new draft. Afterwards the folder holds it if committed, or else what it did before."""
    draft = Draft(folder, uuid.uuid4().hex)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, timeout) as is_alone:
            if (text := manifest_text(folder)) is not None and f'"{kind}"' not in text:
                raise CheckpointError(
                    f"{folder / NAME} is not the manifest of a {kind.replace('-', ' ')};"
                    " choose another folder, or remove that file"
                )
            if is_alone:
                _tidy(folder, is_alone)
            try:
                draft.data.mkdir()
                draft.marker.write_bytes(b"begun")
                yield draft
            finally:
                with contextlib.suppress(OSError):
                    if not draft.is_in_doubt:
                        draft.marker.unlink(missing_ok=True)
                    _tidy(folder, is_alone)
    except OSError as error:
        raise CheckpointError(f"cannot save in {folder}: {error}") from None


def _tidy(folder: Folder, is_alone: bool) -> None:
    """Remove the files of earlier and interrupted saves, and nothing else.

    Without a lock, other saves may be under way. A draft that has lost its marker can no longer be
    committed, so it is of no use if the manifest, which must be read afterwards, does not name it.
    """
    uploads = folder.unfinished_uploads() if isinstance(folder, Url) else []
    drafts = {
        data: [name for name in sizes_in(folder / data) if DATA_FILE.fullmatch(name)]
        for data in filter(DATA_FOLDER.fullmatch, sizes_in(folder))
    }
    manifest, live = manifest_text(folder) or "", set()
    own = f"data-{id_in(manifest)}"  # It may have no part to be named by, and still hold notes.
    with contextlib.closing(Workers("rowbank-tidy", _REMOVALS)) as workers:
        for data, names in drafts.items():
            if _MARKER in names and not is_alone and not _is_abandoned(folder / data / max(names)):
                live.add(data)
            elif data != own and data not in manifest:
                results(workers.submit((folder / data / name).unlink, True) for name in names)
                with contextlib.suppress(OSError):  # Someone keeps a file of their own there.
                    (folder / data).rmdir()
    for data, abort in uploads:
        if DATA_FOLDER.fullmatch(data) and data not in live:
            abort()


def _is_abandoned(file: Folder) -> bool:
    modified = file.modified() if isinstance(file, Url) else file.stat().st_mtime
    return time.time() - modified > _ABANDONED_SECONDS


def manifest_text(folder: Folder) -> str | None:
    try:
        return (folder / NAME).read_bytes().decode("utf-8", "replace")
    except (FileNotFoundError, NotADirectoryError):
        return None


def id_in(manifest: str | None) -> str | None:
    """The id in a manifest's text, even if that cannot be loaded for another reason."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(manifest or "")["id"])
    return None


def sizes_in(folder: Folder) -> dict[str, int]:
    """What a folder holds, by name, apart from links to other folders. A missing one is empty."""
    try:
        if isinstance(folder, Url):
            return folder.sizes()
        return {
            path.name: path.stat().st_size
            for path in folder.iterdir()
            if path.is_file() or (path.is_dir() and not path.is_symlink())
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}


def sync(path: Folder) -> None:
    """Put a local file or folder on its disk."""
    if isinstance(path, Url):
        return
    # Not every file system can sync a folder.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            with contextlib.suppress(AttributeError, OSError):  # It would crowd a shard's cache.
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


def check_present(folder: Folder, files: Iterable[File]) -> None:
    """Check that files are there and have the right sizes, without a request for each."""
    listings: dict[str, dict[str, int]] = {}
    for file in files:
        data, name = file.file.split("/")
        with reading(folder / file.file):
            if data not in listings:
                listings[data] = sizes_in(folder / data)
            if name not in listings[data]:
                raise FileNotFoundError
        _check(folder, file, listings[data][name], file.xxh3)


def read_file(folder: Folder, file: File) -> bytes:
    """The bytes of a small file, checked against its size and checksum."""
    with reading(folder / file.file):
        data = (folder / file.file).read_bytes()
    _check(folder, file, len(data), xxhash.xxh3_64_hexdigest(data))
    return data


@contextlib.contextmanager
def local_copy(folder: Folder, file: File) -> Iterator[Path]:
    """A path to a file of any size, checked in the same way. One at a URL is downloaded."""
    with reading(path := folder / file.file), contextlib.ExitStack() as stack:
        if isinstance(path, Url):
            path = path.download(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        _check(folder, file, path.stat().st_size, _digest(path))
        yield path


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as source:
        while chunk := source.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _check(folder: Folder, file: File, size: int, digest: str) -> None:
    path = folder / file.file
    if size != file.bytes:
        raise CheckpointError(f"{path} is damaged: it has {size} bytes, not {file.bytes}")
    if digest != file.xxh3:
        raise CheckpointError(
            f"{path} does not match its checksum: it was altered, or exchanged for another file"
        )
