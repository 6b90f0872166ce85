"""Telling a loss of power, which loses unflushed writes, from a crash of the process alone."""

import uuid
from pathlib import Path

from ..tiers.file_chores import replace_file, sync

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def _boot_id() -> bytes:
    """The id that the kernel makes each time it starts. Without one, no two calls agree."""
    try:
        return BOOT_ID.read_bytes()
    except OSError:
        return f"{uuid.uuid4()}\n".encode()


class UnflushedMark:
    """A file that exists while the log may have acknowledged changes that are not on the disk.

    It holds the boot id of the kernel whose page cache has those changes.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "UNFLUSHED"

    def is_from_another_boot(self) -> bool:
        try:
            return self._path.read_bytes() != _boot_id()
        except FileNotFoundError:
            return False

    def set(self) -> None:
        replace_file(self._path, _boot_id())

    def clear(self) -> None:
        """Remove the mark. Call this once the whole log is on the disk."""
        if self._path.exists():
            self._path.unlink()
            sync(self._path.parent)
