"""Bringing RocksDB's files into the page cache before a scan or a compaction reads them.

They are mapped for random access, which suits lookups. Read in order without this help, they would
cost a page fault for every 4 KiB. It only saves time, so no failure here is an error.
"""

import contextlib
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

_STARTED = re.compile(rb'"event": "compaction_started".*')
_INPUTS = re.compile(rb'"files_L\d+": \[([\d, ]*)\]')
_CHUNK_BYTES = 8 << 20


class ReadAhead:
    def __init__(self, folder: Path) -> None:
        self.files = 0  # How many it has been asked for.
        self._folder = folder
        self._pool = ThreadPoolExecutor(4, "read-ahead")
        self._seen = (0, 0)  # The inode of RocksDB's own log, and how much of it has been read.

    def fetch(self, name: str) -> Future[None]:
        self.files += 1
        return self._pool.submit(_read_through, self._folder / name.lstrip("/"))

    def follow_compactions(self) -> None:
        """Fetch the inputs of compactions that have begun. Only RocksDB's own log names them."""
        with contextlib.suppress(OSError), open(self._folder / "LOG", "rb") as file:
            inode = os.fstat(file.fileno()).st_ino
            start = file.seek(self._seen[1] if inode == self._seen[0] else 0)
            lines = file.read().rpartition(b"\n")[0]
            self._seen = (inode, start + len(lines))
            for event in _STARTED.findall(lines):
                for number in re.findall(rb"\d+", b",".join(_INPUTS.findall(event))):
                    self.fetch(f"{int(number):06}.sst")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Trail:
    """Keeps a file ahead of one scan, on each of RocksDB's levels."""

    def __init__(self, read_ahead: ReadAhead, files: list[dict[str, Any]]) -> None:
        self._read_ahead = read_ahead
        self._files = sorted(files, key=lambda file: file["start_key"])
        self._fetched: dict[str, Future[None]] = {}

    def reach(self, handle: int, first: int) -> list[Future[None]]:
        """The scan has come to this unsigned id. Returns the fetches that it should wait for."""
        prefix, levels, needed = handle.to_bytes(8, "big"), set(), []
        key = prefix + first.to_bytes(8, "big")
        for file in self._files:
            here, name = file["start_key"] <= key, file["name"]
            if file["end_key"] < key or file["start_key"][:8] > prefix or file["level"] in levels:
                continue
            if name not in self._fetched:
                self._fetched[name] = self._read_ahead.fetch(name)
            if here:
                needed.append(self._fetched[name])
            elif file["level"]:  # On level 0, files overlap.
                levels.add(file["level"])
        return [fetch for fetch in needed if not fetch.done()]


def _read_through(path: Path) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file, open(os.devnull, "wb") as sink:
        for offset in range(0, path.stat().st_size, _CHUNK_BYTES):
            os.sendfile(sink.fileno(), file.fileno(), offset, _CHUNK_BYTES)
