"""Disk space that is set aside, since even dropping a table needs some before it frees any."""

import contextlib
import os
from pathlib import Path


class ReservedSpace:
    def __init__(self, path: Path, size: int) -> None:
        self._path, self.size = path, size
        self._is_held = False
        self.release()  # A start on a full disk needs the room too.

    def hold(self) -> None:
        if not self._is_held and hasattr(os, "posix_fallocate"):
            self._is_held = True
            with contextlib.suppress(OSError), open(self._path, "wb") as file:
                os.posix_fallocate(file.fileno(), 0, self.size)

    def release(self) -> None:
        self._is_held = False
        with contextlib.suppress(OSError):
            self._path.unlink()
