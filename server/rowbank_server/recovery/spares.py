"""Large files that are kept to be written over.

Overwriting pages that are in the page cache is several times faster than adding pages to a file.
"""

import contextlib
import shutil
from pathlib import Path

_SLACK = 2  # Nor is one kept that is more than this many times as long as is wanted.
_FREE_FRACTION = 1 / 8  # Of the disk's free space, above which a file is not worth keeping.


class Spares:
    """Keeps at most one spare file of each name. None is needed, so no failure is an error."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.clear()

    def keep(self, path: Path, name: str, wanted_bytes: int) -> None:
        """Move the file among the spares, if it is worth keeping for one of about that size."""
        with contextlib.suppress(OSError):
            stat = path.stat()
            most = min(_SLACK * wanted_bytes, _FREE_FRACTION * shutil.disk_usage(path).free)
            # A second link would be someone's backup.
            if stat.st_nlink == 1 and 0 < stat.st_size <= most:
                self._folder.mkdir(exist_ok=True)
                path.replace(self._folder / name)

    def take(self, name: str, path: Path) -> None:
        """Move the spare of this name, with its old contents, to `path`, if there is one."""
        with contextlib.suppress(OSError):
            (self._folder / name).replace(path)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
