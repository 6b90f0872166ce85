"""The log of changes. Log file N holds those made after recovery point N."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from rowbank_proto.errors import StorageError

from ..faults import Broken
from ..tiers.file_chores import WriteBehind, sync
from .directory import LOG_SUFFIX, DataDirectory, numbered
from .records import FileRecord, Kind, read_ahead, read_records, write_record

log = logging.getLogger(__name__)


class Log:
    def __init__(self, directory: DataDirectory, first: int) -> None:
        """Begin at log file `first`. Call `replay` to its end before anything else."""
        self._folder, self.path = directory.log, directory.log_file
        self._progress, self._directory = directory.progress, directory
        # For those who read it meanwhile: the position at the start of each file that they may,
        self.starts: dict[int, tuple[int, int]] = {}
        self.end = (first, 0)  # the last file's number and size,
        self.grown = threading.Condition()  # and word that it has grown.
        self._first = self.number = first
        self._fd = -1
        self._size = 0
        self._is_named = True  # The file's name has been flushed.
        self._behind = WriteBehind(is_cached=False)

    def replay(self, sequence: int) -> Iterator[tuple[Path, FileRecord]]:
        """Yield every record since the point at `sequence`, then drop any torn one and open."""
        files = self._files()
        self.number = max([self._first, *files])
        for number in range(self._first, self.number + 1):
            path, self._size = self.path(number), 0
            if number not in files:
                later = min((n for n in files if n > number), default=None)
                other = f", or else recovery point {later} is" if later else ""
                raise StorageError(f"{path} is missing{other}")
            records = read_records(path, sequence if number == self.number else None)
            for record in read_ahead(self._progress.count(records)):
                if record.kind == Kind.END and record.sequence >= sequence:
                    self.starts.clear()  # Only a replay knows to stop here.
                    break
                self._size, sequence = record.end, record.sequence
                yield path, record
        self._fd = self._open(self.number, durable=True)
        if torn := os.fstat(self._fd).st_size - self._size:
            log.warning(
                "dropped a torn record or unused space: %d bytes from the end of %s", torn, path
            )
        self._cut()
        self.end = self.number, self._size

    def append(self, kind: Kind, sequence: int, data: bytes, durable: bool) -> None:
        """Add a record. After StorageError it is not in the log; after `Broken` it may be."""
        try:
            self._append(kind, sequence, data, durable)
        except StorageError:
            raise
        except BaseException as error:
            # A record whose flush failed can be readable and yet never reach the disk. If it were
            # left there, the next start would replay it and build on it.
            with contextlib.suppress(OSError):
                self._cut()
            raise Broken(f"{self.path(self.number)} cannot be written: {error!r}") from error

    def _append(self, kind: Kind, sequence: int, data: bytes, durable: bool) -> None:
        try:
            size = write_record(self._fd, kind, sequence, data)
        except OSError as error:
            self._cut()
            raise StorageError(
                f"{self.path(self.number)} cannot be written ({error.strerror});"
                " if the disk is full, free some space"
            ) from None
        if durable:
            os.fdatasync(self._fd)
            if not self._is_named:
                sync(self._folder)
                self._is_named = True
        self._size += size
        self.end = self.number, self._size
        with self.grown:
            self.grown.notify_all()
        self._behind.follow(self._fd, self._size)

    def start_file(self, durable: bool, position: tuple[int, int]) -> None:
        """After any failure but `Broken`, the log goes on in the log file that it was in."""
        if durable:
            os.fdatasync(self._fd)
        path = self.path(self.number + 1)
        try:
            fd = self._open(self.number + 1, durable)
        except BaseException:
            self._remove_unused(path)
            raise
        old, self._fd, self.number, self._size = self._fd, fd, self.number + 1, 0
        self._is_named, self.starts[self.number], self.end = durable, position, (self.number, 0)
        self._behind = WriteBehind(is_cached=False)
        with contextlib.suppress(OSError):
            os.close(old)

    def _remove_unused(self, path: Path) -> None:
        """Remove a file that was never used, since only the last may end in a torn record."""
        try:
            if path.exists():
                path.unlink()
                sync(self._folder)
        except BaseException as error:
            raise Broken(f"the unused {path} cannot be removed: {error!r}") from error

    def forget_before(self, number: int) -> None:
        """Remove the log files before `number`. This may be called from another thread."""
        for old, path in self._files().items():
            if old < min(number, self._directory.kept):
                self.starts.pop(old, None)
                path.unlink(missing_ok=True)

    def flush(self) -> None:
        """Put every log file on the disk."""
        self._cut()
        for path in self._files().values():
            sync(path)
        sync(self._folder)

    def disk_bytes(self) -> int:
        total = 0
        for path in self._files().values():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def close(self) -> None:
        if self._fd >= 0:
            with contextlib.suppress(OSError):
                self._cut()
            os.close(self._fd)

    def _cut(self) -> None:
        """End the file after its last whole record."""
        os.ftruncate(self._fd, self._size)
        os.lseek(self._fd, self._size, os.SEEK_SET)

    def _files(self) -> dict[int, Path]:
        return numbered(self._folder, LOG_SUFFIX)

    def _open(self, number: int, durable: bool) -> int:
        fd = os.open(self.path(number), os.O_CREAT | os.O_WRONLY, 0o600)
        try:
            if durable:  # Otherwise no call waits for this, which is slow on a busy disk.
                sync(self._folder)
        except BaseException:
            os.close(fd)
            raise
        return fd
