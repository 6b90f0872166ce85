"""The log of changes. Segment N holds those made after recovery point N."""

import os
from collections.abc import Iterator
from pathlib import Path

from rowbank_proto.errors import StorageError

from .directory import numbered, sync
from .records import Kind, Record, read_records, write_record

_SUFFIX = ".log"


class Log:
    def __init__(self, folder: Path, first: int) -> None:
        """Call `replay` to its end before anything else."""
        self._folder = folder
        self._first = self.number = first
        self._fd = -1
        self._size = 0
        self._torn = False

    def replay(self) -> Iterator[tuple[Path, Record]]:
        """Every record since the first segment; then the log is open, less any torn record."""
        self.forget_before(self._first)
        segments = numbered(self._folder, _SUFFIX)
        self.number = max(segments, default=self._first)
        for number in range(self._first, self.number + 1) if segments or self._first else ():
            path, self._size = self._path(number), 0
            if number not in segments:
                raise StorageError(f"{path} is missing, or else recovery point {self.number} is")
            for record in read_records(path, may_be_torn=number == self.number):
                self._size = record.end
                yield path, record
        self._fd = self._open(self.number)
        os.ftruncate(self._fd, self._size)

    def append(self, kind: Kind, sequence: int, data: bytes, durable: bool) -> None:
        """Either the record is in the log, or StorageError is raised and it is not."""
        try:
            self._mend()
            self._torn = True
            size = write_record(self._fd, kind, sequence, data)
            if durable:
                os.fdatasync(self._fd)
        except OSError as error:
            try:
                self._mend()
            finally:
                raise StorageError(
                    f"{self._path(self.number)} cannot be written ({error.strerror}), so the"
                    " update was refused; if the disk is full, free some space and try again"
                ) from None
        self._size += size
        self._torn = False

    def start_segment(self, durable: bool) -> None:
        self._mend()
        if durable:
            os.fdatasync(self._fd)
        old, self._fd = self._fd, self._open(self.number + 1)
        self.number, self._size = self.number + 1, 0
        os.close(old)

    def forget_before(self, number: int) -> None:
        """May be called from another thread."""
        for old, path in numbered(self._folder, _SUFFIX).items():
            if old < number:
                path.unlink()

    def disk_bytes(self) -> int:
        total = 0
        for path in numbered(self._folder, _SUFFIX).values():
            try:
                total += path.stat().st_size
            except FileNotFoundError:
                continue
        return total

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)

    def _mend(self) -> None:
        if self._torn:
            os.ftruncate(self._fd, self._size)
            self._torn = False

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:010}{_SUFFIX}"

    def _open(self, number: int) -> int:
        fd = os.open(self._path(number), os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o644)
        sync(self._folder)
        return fd
