"""Folders and files at fsspec URLs. No error that leaves this file shows a credential."""

import logging
import os
import posixpath
import re
import time
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rowbank_proto.errors import CheckpointError, InvalidInput

log = logging.getLogger("rowbank")

T = TypeVar("T")
_RETRY_SECONDS, _FIRST_PAUSE_SECONDS = 60.0, 0.25
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError, ValueError)
_LASTING_NAMES = ("Credential", "Validation", "NoRegion", "Profile")  # Of cloud libraries' errors.
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|FSSPEC)_.*(KEY|SECRET|TOKEN|PASSWORD|STRING)")
# An @ in a path is no credential, but a password may have a slash in it.
_USER = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:]*:(?!\d+/)\S*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def shown(text: str) -> str:
    """The text without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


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

    def resolve(self) -> "Url":
        return self

    def read_bytes(self) -> bytes:
        return self._retry(self.store.cat_file, self.path)

    def write_bytes(self, data: bytes) -> None:
        self._retry(self.store.pipe_file, self.path, data)

    def size(self) -> int:
        return int(self._retry(self.store.info, self.path)["size"])

    def upload(self, source: str) -> None:
        self._retry(self.store.put_file, source, self.path)

    def download(self, target: str) -> None:
        self._retry(self.store.get_file, self.path, target)

    def make_folder(self) -> None:
        if not self._has_objects():  # There it could make a bucket, from a misspelt name.
            self._retry(self.store.makedirs, self.path, True)

    def replace_whole(self, data: bytes, spare: "Url") -> None:
        """An object is replaced at once by its upload. A file is not, so it needs a rename."""
        if self._has_objects():
            return self.write_bytes(data)
        spare.write_bytes(data)
        self._retry(self.store.mv, spare.path, self.path)

    def files(self) -> list["Url"]:
        """Those in its subfolders."""
        found = self._retry(lambda: self.store.find(self.path, maxdepth=2))
        return [self / "/".join(path.split("/")[-2:]) for path in found]

    def age(self) -> float:
        return time.time() - self._retry(self.store.modified, self.path).timestamp()

    def remove(self) -> None:
        self._retry(self.store.rm_file, self.path)

    def _has_objects(self) -> bool:
        return bool(self.store.async_impl)  # As the libraries for S3, GCS and Azure say.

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
                cause, kind = self._cause(error), type(error)
            lasting = issubclass(kind, _LASTING) or any(n in kind.__name__ for n in _LASTING_NAMES)
            if lasting or time.monotonic() > deadline:
                # Raised out here, so that the library's own error is not attached to it.
                raise (FileNotFoundError if issubclass(kind, FileNotFoundError) else OSError)(cause)
            log.warning("trying %s again: %s", self, cause)
            time.sleep(pause)
            pause = min(2 * pause, 5)
