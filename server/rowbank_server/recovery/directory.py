"""A shard's data directory: its lock, identity and layout (docs/formats.md)."""

import contextlib
import fcntl
import json
import math
import os
import shutil
import uuid
from pathlib import Path

from rowbank_proto.errors import StorageError
from rowbank_proto.sizes import format_size

from ..tiers.file_chores import replace_file, sync
from .power import UnflushedMark
from .progress import Progress
from .records import damaged
from .reserved_space import ReservedSpace

FORMAT = 3
LOG_SUFFIX = ".log"
_RESERVED_BYTES = 128 << 20
_SHORT_BYTES = 4 << 30  # A disk with less free could soon be filled by someone else.
_FOLDERS = ("log", "points", "live")
_OURS = {*_FOLDERS, "LOCK", "shard.json", "pair.json", "UNFLUSHED", "ballast", "lost+found"}
_PRIVATE = 0o700


def numbered(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries named by a number, in order."""
    names = ((path.name.removesuffix(suffix), path) for path in folder.glob(f"*{suffix}"))
    return dict(sorted((int(name), path) for name, path in names if name.isdecimal()))


class DataDirectory:
    """A shard's directory, which stays locked until the process ends or `close` is called."""

    def __init__(self, path: Path) -> None:
        self.path, self._format = path, FORMAT
        self.log, self.points, self.live = (path / name for name in _FOLDERS)
        self.pair_file = path / "pair.json"
        self.kept = math.inf  # A standby needs the points and log files from this one on.
        try:
            path.mkdir(_PRIVATE, parents=True, exist_ok=True)
            self._lock = os.open(path / "LOCK", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.identity = self._identify()
                self._make_private()
            except BaseException:
                self.close()
                raise
        except BlockingIOError:
            raise StorageError(f"the data directory {path} is in use by another server") from None
        except OSError as error:
            raise StorageError(f"cannot use the data directory {path}: {error}") from None
        self.progress = Progress()
        disk = shutil.disk_usage(path)
        self._reserve = min(256 << 20, disk.total // 20)
        self.free = disk.free  # As of the last `check_space` or `watch_space`.
        self._reserved = ReservedSpace(path / "ballast", min(self._reserve, _RESERVED_BYTES))

    def log_file(self, number: int) -> Path:
        return self.log / f"{number:010}{LOG_SUFFIX}"

    def empty(self, identity: str, point: int) -> None:
        """Drop everything, to become a copy of that shard from that point on."""
        for folder in (self.log, self.points, self.live):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(_PRIVATE)
        UnflushedMark(self.path).clear()
        self.log_file(point).touch()
        sync(self.log)
        self._describe(identity)
        self.identity, self._format = identity, FORMAT

    def upgrade(self) -> None:
        """Raise the format's version. Call it once the directory is read, before any change."""
        if self._format < FORMAT:
            shutil.rmtree(self.points / "spare", ignore_errors=True)  # An old log file.
            self._describe(self.identity)
            self._format = FORMAT

    def _make_private(self) -> None:
        """Shut other users out of the rows, and out of the directory unless it has other uses."""
        for folder in filter(Path.exists, (self.log, self.points)):
            folder.chmod(_PRIVATE)
        if {entry.name for entry in self.path.iterdir()} <= _OURS:
            with contextlib.suppress(PermissionError):  # A mounted volume may be root's.
                self.path.chmod(_PRIVATE)

    def _describe(self, identity: str) -> None:
        description = json.dumps({"format": FORMAT, "identity": identity}) + "\n"
        replace_file(self.path / "shard.json", description.encode())

    def _identify(self) -> str:
        file = self.path / "shard.json"
        if not file.exists():
            for folder in (self.log, self.points, self.live):
                if any(entry.stat().st_size for entry in folder.glob("*")):
                    raise StorageError(
                        f"{file} is missing, yet {folder} has files; restore it, or use an empty"
                        " data directory"
                    )
            self.log.mkdir(exist_ok=True)
            self.points.mkdir(exist_ok=True)
            # From here on there is always a log file, so a shard without one has lost its log.
            self.log_file(0).touch()
            sync(self.log)
            sync(self.path)
            self._describe(uuid.uuid4().hex)
        # At every start, since the one that made these names may have crashed before this line.
        sync(self.path)
        for parent in self.path.resolve().parents:
            with contextlib.suppress(OSError):  # It may be someone else's, or read-only.
                if parent.stat().st_dev == self.path.stat().st_dev:
                    sync(parent)
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] > FORMAT:
                raise StorageError(
                    f"{self.path} has format version {stored['format']}, and this rowbank reads"
                    f" versions up to {FORMAT}; upgrade rowbank"
                )
            self._format = stored["format"]
            return uuid.UUID(stored["identity"]).hex
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(file, repr(error)) from None

    def check_space(self, needed: int) -> None:
        """Refuse new work early, leaving room to finish steps, drop tables and restart."""
        self.free = free = shutil.disk_usage(self.path).free
        if free < needed + self._reserve:
            raise StorageError(
                f"the disk of {self.path} is full ({format_size(free)} left), so the update was"
                " refused; free some space and try again"
            )

    def watch_space(self) -> None:
        """While the disk is short of room but not yet full, set some aside for `make_room`."""
        self.free = shutil.disk_usage(self.path).free
        if self._reserve + 2 * self._reserved.size < self.free < _SHORT_BYTES:
            self._reserved.hold()

    def make_room(self) -> None:
        """If the disk is full, give up what was set aside, so that more can be freed."""
        if shutil.disk_usage(self.path).free < self._reserve:
            self._reserved.release()
        self.free = shutil.disk_usage(self.path).free

    def close(self) -> None:
        os.close(self._lock)
