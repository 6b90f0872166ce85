"""Folders and files at fsspec URLs. No error that leaves this file shows a credential."""

import contextlib
import errno
import functools
import logging
import os
import posixpath
import re
import time
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from rowbank_proto.errors import CheckpointError, InvalidInput

log = logging.getLogger("rowbank")

T = TypeVar("T")
_RETRY_SECONDS, _FIRST_PAUSE_SECONDS = 60.0, 0.25
_LASTING = (FileNotFoundError, PermissionError, NotImplementedError, ValueError)
_LASTING_NAMES = ("Credential", "Validation", "NoRegion", "Profile")  # Of cloud libraries' errors.
_PASSING_REFUSALS = ("RequestTimeout", "IncompleteBody", "BadDigest")  # Of S3's codes for a 400.
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|FSSPEC)_.*(KEY|SECRET|TOKEN|PASSWORD|STRING)")
# An @ in a path is no credential, but a password may have a slash in it.
_USER = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:]*:(?!\d+/)\S*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def shown(text: str) -> str:
    """The text without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def _is_lasting(error: BaseException) -> bool:
    """Whether trying again is of no use. s3fs makes most refusals plain OSErrors."""
    if isinstance(reply := getattr(error.__cause__, "response", None), dict):
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        is_refusal = status == 501 or (300 <= status < 500 and status not in (408, 409, 429))
        return is_refusal and reply.get("Error", {}).get("Code") not in _PASSING_REFUSALS
    return (
        isinstance(error, _LASTING)
        or getattr(error, "errno", None) in (errno.EROFS, errno.ENOSPC, errno.EISDIR, errno.ENOTDIR)
        or any(name in type(error).__name__ for name in _LASTING_NAMES)
    )


def _size_of(entry: dict[str, Any]) -> int | None:
    return None if entry["type"] == "directory" else entry["size"]


@dataclass(frozen=True, repr=False)
class Url:
    """It has the few methods of `Path` that checkpoints use. Failures are OSErrors."""

    store: Any = field(compare=False)  # An fsspec file system.
    root: str  # The scheme and host, or bucket, as they may be shown.
    path: str  # As the store takes it.
    secrets: tuple[str, ...] = field(compare=False)

    @classmethod
    def parse(cls, url: str) -> "Url":
        secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)]
        for private in (*_USER.findall(url), url.partition("?")[2]):
            secrets += re.split(r"[:@&=]", private)
        secrets += list(map(urllib.parse.unquote, secrets))
        root = "/".join(shown(url).split("/")[:3])
        found = cls(None, root, "", tuple(sorted(filter(None, secrets), key=len, reverse=True)))
        if url.startswith(("s3://", "s3a://", "gs://", "gcs://")) and shown(url) != url:
            raise InvalidInput(
                f"{shown(url)} cannot have credentials or options in its URL; set them in the"
                " environment, as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
            )
        try:
            import fsspec

            store, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            raise CheckpointError(
                f"{root} needs a package that is missing ({error}); for S3, install rowbank[s3]"
            ) from None
        except Exception as error:
            kind = InvalidInput if isinstance(error, ValueError) else CheckpointError
            raise kind(f"{shown(url)} cannot be used: {found._cause(error)}") from None
        return replace(found, store=store, path=posixpath.normpath(path))

    def __truediv__(self, name: str) -> "Url":
        return replace(self, path=posixpath.normpath(posixpath.join(self.path, name)))

    def __str__(self) -> str:
        scheme, _, host = self.root.partition("://")
        path = shown(f"{scheme}://{self.path.lstrip('/')}").partition("://")[2]
        is_bucket = f"{path}/".startswith(f"{host}/")
        return f"{scheme}://{path}" if is_bucket else f"{self.root}/{path}"

    __repr__ = __str__

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Url":
        return replace(self, path=posixpath.dirname(self.path))

    def resolve(self) -> "Url":
        return self

    def read_bytes(self) -> bytes:
        return self._retry(self.store.cat_file, self.path)

    def read_range(self, start: int, end: int) -> bytes:
        return self._retry(lambda: self.store.cat_file(self.path, start=start, end=end))

    def size(self) -> int | None:
        """None for a folder."""
        return _size_of(self._retry(self.store.info, self.path))

    def entries(self) -> dict[str, int | None]:
        """The `size` of each thing in this folder, by name."""
        listed = self._retry(lambda: self.store.ls(self.path, detail=True))
        own = (entry for entry in listed if entry["name"].strip("/") != self.path.strip("/"))
        return {posixpath.basename(entry["name"].rstrip("/")): _size_of(entry) for entry in own}

    def write_bytes(self, data: bytes) -> int:
        """Returns how many times it was sent. If more than once, a copy may yet arrive."""
        sent = 0

        def send() -> Any:
            nonlocal sent
            sent += 1
            return self.store.pipe_file(self.path, data)

        reply = self._retry(send)  # botocore repeats requests too, and says so in its reply.
        said = reply.get("ResponseMetadata", {}) if isinstance(reply, dict) else {}
        return sent + said.get("RetryAttempts", 0)

    def upload(self, source: str) -> None:
        self._retry(self.store.put_file, source, self.path)

    def download(self, folder: Path) -> Path:
        self._retry(self.store.get_file, self.path, str(folder / self.name))
        return folder / self.name

    def is_object(self) -> bool:
        return bool(self.store.async_impl)  # As the libraries for S3, GCS and Azure say.

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        if not self.is_object():  # There it could make a bucket, from a misspelt name.
            self._retry(self.store.makedirs, self.path, exist_ok)

    def rmdir(self) -> None:
        if not self.is_object() and not self.sizes():
            self._retry(self.store.rmdir, self.path)

    def replace(self, target: "Url") -> None:
        self._retry(self.store.mv, self.path, target.path)

    def unlink(self, missing_ok: bool) -> None:
        with contextlib.suppress(FileNotFoundError if missing_ok else ()):  # type: ignore[arg-type]
            self._retry(self.store.rm_file, self.path)

    def sizes(self) -> dict[str, int]:
        """What this folder holds, by name. fsspec's `find` would hide a failure to list it."""
        entries = self._retry(lambda: self.store.ls(self.path, detail=True))
        return {posixpath.basename(e["name"].rstrip("/")): e["size"] for e in entries}

    def modified(self) -> float:
        return self._retry(self.store.modified, self.path).timestamp()

    def unfinished_uploads(self) -> list[tuple[str, Callable[[], None]]]:
        """S3's multipart uploads, which no listing shows: each one's subfolder, and its abort."""
        if not hasattr(self.store, "call_s3"):
            return []
        bucket, _, prefix = f"{self.path}/".partition("/")
        call = functools.partial(self.store.call_s3, Bucket=bucket)

        def abort(key: str, upload: str) -> None:
            self._retry(lambda: call("abort_multipart_upload", Key=key, UploadId=upload))

        try:
            reply = self._retry(lambda: call("list_multipart_uploads", Prefix=f"{prefix}data-"))
        except OSError as error:  # It needs a permission of its own.
            log.info("cannot list the unfinished uploads in %s: %s", self, error)
            return []
        return [
            (posixpath.dirname(key).removeprefix(prefix), functools.partial(abort, key, upload))
            for key, upload in ((u["Key"], u["UploadId"]) for u in reply.get("Uploads", []))
        ]

    def _cause(self, error: BaseException) -> str:
        text = shown(str(error) or type(error).__name__)
        for secret in self.secrets:
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text

    def _retry(self, call: Callable[..., T], *args: Any) -> T:
        deadline, pause = time.monotonic() + _RETRY_SECONDS, _FIRST_PAUSE_SECONDS
        while True:
            try:
                return call(*args)
            except Exception as error:
                cause, kind, lasting = self._cause(error), type(error), _is_lasting(error)
            if cause.endswith("Bad Request"):  # The answer to a HEAD has no body to say more.
                cause += "; the credentials may have expired, or be for another region"
            if lasting or time.monotonic() > deadline:
                # Raised out here, so that the library's own error is not attached to it.
                raise (FileNotFoundError if issubclass(kind, FileNotFoundError) else OSError)(cause)
            log.warning("trying %s again: %s", self, cause)
            time.sleep(pause)
            pause = min(2 * pause, 5)
