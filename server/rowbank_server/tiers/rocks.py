"""Rows as RocksDB keys and values (docs/formats.md), and the database that holds them."""

import collections
import contextlib
import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rocksdict
from numpy.typing import NDArray

from rowbank_kernels.cpu.crew import Crew
from rowbank_kernels.cpu.rows import copy
from rowbank_proto.arrays import DELETED, STORED, starts_of
from rowbank_proto.errors import StorageError

from .. import faults
from . import open_files
from .entries import ENTRY, GRAIN, Rows, addresses_of, has_history, put, take
from .file_chores import sync
from .read_ahead import ReadAhead, Trail

KEY = np.dtype([("cell", ">u8"), ("id", ">i8")])
# The record follows, if the flags say STORED. `uses` and `era` only guide eviction.
HEADER = np.dtype(
    [
        ("sequence", "<u8"),
        ("step", "<u8"),
        ("count", "<u4"),
        ("flags", "<u2"),
        ("uses", "u1"),
        ("era", "u1"),
    ]
)
HEADER_WORDS = HEADER.itemsize // 4
_SHARED_FIELDS = ("sequence", "step", "count", "flags", "uses")
_Batch = rocksdict.WriteBatch
_BATCH = 4096  # Rows a write. rocksdict holds the GIL while it writes.
_READERS, _LEAST_READS = 16, 256  # A disk serves many threads' page faults at once.
_LISTS = 1 << 63  # Added to a cell's handle, it gives the keys of that cell's change list.
_FORMAT_VERSION = 6  # Of SST files. It is part of the format, whatever RocksDB's default.


def _options(disk_bytes: int) -> rocksdict.Options:
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_format_version(_FORMAT_VERSION)
    blocks.set_block_size(1024)
    blocks.set_bloom_filter(10, False)
    # Mapped, uncompressed files are read in place, indexes and filters included. So the page
    # cache is the only cache, and this process does not grow with the table.
    blocks.disable_cache()
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(blocks)
    options.set_allow_mmap_reads(True)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    # After a full disk, RocksDB writes again only once there is room for one such file.
    file_bytes = min(max(disk_bytes // 128, 64 << 10), 64 << 20)
    options.set_write_buffer_size(file_bytes)
    options.set_target_file_size_base(file_bytes)
    options.set_max_bytes_for_level_base(4 * file_bytes)
    options.set_max_write_buffer_number(3)
    options.set_memtable_whole_key_filtering(True)
    options.set_memtable_prefix_bloom_ratio(0.03)  # type: ignore[attr-defined]
    options.set_level_compaction_dynamic_level_bytes(True)
    options.set_max_background_jobs(2)
    options.set_max_open_files(open_files.allowance_for_rocksdb())
    options.set_table_cache_num_shard_bits(0)  # Split into parts, that limit would be rounded up.
    options.set_max_log_file_size(1 << 20)
    options.set_keep_log_file_num(2)
    return options


@contextlib.contextmanager
def _translated(path: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # rocksdict raises nothing more specific, but for a Rust panic, which is no Exception.
        if type(error).__name__ not in ("Exception", "PanicException"):
            raise
        raise StorageError(f"RocksDB in {path}: {error}") from None


def _keys(handles: Any, ids: Any) -> list[bytes]:
    keys = np.empty(len(ids), KEY)
    keys["cell"], keys["id"] = handles, ids
    return keys.view(f"V{KEY.itemsize}").tolist()


def list_prefix(handle: int) -> bytes:
    return (handle + _LISTS).to_bytes(8, "big")


def _ranges(handle: int) -> list[tuple[bytes, bytes]]:
    """All the keys of a cell: those of its rows, and those of its change list."""
    return [
        (prefix, prefix + b"\xff" * 17)
        for prefix in (handle.to_bytes(8, "big"), list_prefix(handle))
    ]


def key_order(entries: NDArray[np.void]) -> NDArray[np.int64]:
    """Sorts by cell and then by unsigned id, as RocksDB keeps each cell's rows."""
    order = np.argsort(entries["id"].view(np.uint64))
    return order[np.argsort(entries["cell"][order], kind="stable")]


def _decode(
    values: list[bytes], entries: NDArray[np.void], words: Any, era: int
) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.int64]]:
    """Fill in the entries' history. Returns the values joined, and each record's start and size.

    `words` is the most that a record can have.
    """
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    joined = b"".join(values)
    starts = starts_of(sizes)
    sizes -= HEADER.itemsize
    if ((sizes < 0) | (sizes > 4 * words) | (sizes % (4 * GRAIN) > 0)).any():
        raise StorageError("RocksDB holds a row of the wrong size")
    windows = np.ndarray(len(joined) - HEADER.itemsize + 1, f"V{HEADER.itemsize}", joined, 0, 1)
    headers = windows[starts].view(HEADER)
    if not np.array_equal(sizes > 0, headers["flags"] & STORED > 0):
        raise StorageError("RocksDB holds a row whose flags and size disagree")
    for name in _SHARED_FIELDS:
        entries[name] = headers[name]
    entries["uses"] >>= np.minimum(np.uint8(era) - headers["era"], 7)
    return np.frombuffer(joined, np.float32), starts // 4 + HEADER_WORDS, sizes // 4


def _take_values(
    values: list[Any], rows: Rows, which: NDArray[np.int64], words: NDArray[np.int64], era: int
) -> None:
    """Put each value that is not None in its place among `rows`."""
    which = which[np.fromiter(map(bool, values), bool, len(values))]
    if len(which):
        entries, words = take(rows.entries, which), words[which]
        data, starts, sizes = _decode(list(filter(None, values)), entries, words, era)
        copy(data, starts, rows.data, addresses_of(entries), sizes)
        put(rows.entries, which, entries)


class Rocks:
    """The live database, which any thread may use. It is discarded at every start."""

    def __init__(self, path: Path) -> None:
        self._path = path
        options = _options(shutil.disk_usage(path if path.exists() else path.parent).total)
        with _translated(path):
            # Without `column_families`, reopening ignores the table options.
            self._db = rocksdict.Rdict(str(path), options, column_families={"default": options})
        self.scanned = 0  # Rows that its cursors have read.
        self._readers = Crew(_READERS)
        self.read_ahead = ReadAhead(path)
        self._writing = rocksdict.WriteOptions()
        self._writing.disable_wal = True  # type: ignore[method-assign, assignment]
        self._writing.no_slowdown = True  # A stall would hold the GIL.

    def get(
        self,
        rows: Rows,
        which: NDArray[np.int64],
        handles: NDArray[np.int64],
        words: NDArray[np.int64],
        era: int,
    ) -> None:
        """Fill in those of `which` that the database has. The arrays parallel `rows.entries`."""
        which = which[key_order(take(rows.entries, which))]
        keys: Any = _keys(handles[which], rows.entries["id"][which])
        spans = self._readers.spans(len(keys), _LEAST_READS)
        with _translated(self._path):
            parts: Any = self._readers.each(lambda start, end: self._db.get(keys[start:end]), spans)
        _take_values(list(itertools.chain.from_iterable(parts)), rows, which, words, era)

    def put(
        self, rows: Rows, handles: NDArray[np.int64], words: NDArray[np.int64], era: int
    ) -> None:
        """Store rows, and delete those with no history. The arrays parallel `rows.entries`."""
        order = key_order(rows.entries)
        sizes = np.where(rows.entries["flags"] & STORED, words, 0)
        sizes[~has_history(rows.entries)] = -1
        for size in np.unique(sizes).tolist():
            alike = order[sizes[order] == size]
            for start in range(0, len(alike), _BATCH):
                which = alike[start : start + _BATCH]
                entries = take(rows.entries, which)
                keys = _keys(handles[which], entries["id"])
                if size < 0:
                    self._write((_Batch.delete, keys))
                else:
                    self._write((_Batch.put, keys, _encode(entries, rows.data, size, era)))
                faults.reach("spill")

    def drop(self, handle: int) -> None:
        self._write((_Batch.delete_range, *zip(*_ranges(handle))))

    def get_one(self, key: bytes) -> bytes | None:
        with _translated(self._path):
            return self._db.get(key)

    def replace(self, values: dict[bytes, bytes], deleted: list[bytes]) -> None:
        """Put some keys and delete others, all at once."""
        self._write((_Batch.put, values, values.values()), (_Batch.delete, deleted))

    def _write(self, *operations: tuple[Any, ...]) -> None:
        """Each operation is a method of a batch, followed by a column for each of its arguments."""
        while True:
            batch = _Batch(raw_mode=True)
            for operation, *columns in operations:
                collections.deque(map(operation, itertools.repeat(batch), *columns), 0)
            try:
                with _translated(self._path):
                    return self._db.write(batch, self._writing)
            except StorageError as error:
                if "Write stall" not in str(error):
                    raise
            time.sleep(0.02)

    def compact(self, handle: int) -> None:
        """Its change list goes first, or those small files would set off a second compaction."""
        options = rocksdict.CompactOptions()
        options.set_exclusive_manual_compaction(False)
        forced = rocksdict.BottommostLevelCompaction.force_optimized()
        options.set_bottommost_level_compaction(forced)
        with _translated(self._path):
            for keys in reversed(_ranges(handle)):
                self._db.compact_range(*keys, options)

    def flush(self) -> None:
        with _translated(self._path):
            self._db.flush(True)

    def checkpoint(self, path: Path) -> None:
        self.flush()  # Unlike the checkpoint's own flush, this releases the GIL.
        with _translated(self._path):
            if not self._db.live_files():  # An empty folder opens as an empty database.
                return path.mkdir()
            # Wait for the disk's own cache here, or the checkpoint would while it holds the GIL.
            with contextlib.suppress(OSError):
                sync(self._path / "CURRENT")
            rocksdict.Checkpoint(self._db).create_checkpoint(str(path))

    def disk_bytes(self) -> int:
        with _translated(self._path):
            return self._db.property_int_value("rocksdb.total-sst-files-size") or 0

    def bytes_by_edge(self) -> dict[int, int]:
        """The size of the files that begin or end in each handle's rows."""
        sizes: collections.Counter[int] = collections.Counter()
        for file in self._db.live_files():
            for key in {file["start_key"][:8], file["end_key"][:8]}:
                sizes[int.from_bytes(key, "big") % _LISTS] += file["size"]
        return sizes

    def trail(self) -> Trail:
        with _translated(self._path):
            return Trail(self.read_ahead, self._db.live_files())

    def cursor(self) -> "Cursor":
        with _translated(self._path):
            return Cursor(self._db.iter(), self._path, self._count)

    def _count(self, rows: int) -> None:
        self.scanned += rows

    def close(self) -> None:
        self.read_ahead.close()
        # The second is raised if a lookup is still reading, and the process is about to end.
        with contextlib.suppress(StorageError, RuntimeError), _translated(self._path):
            self._db.close()


def _encode(entries: NDArray[np.void], data: Any, words: int, era: int) -> list[bytes]:
    width = HEADER_WORDS + words
    values = np.empty(len(entries) * width, np.float32)
    headers = np.ndarray(len(entries), HEADER, values, 0, 4 * width)
    for name in _SHARED_FIELDS:
        headers[name] = entries[name]
    headers["flags"] &= STORED | DELETED
    headers["era"] = era
    targets = np.arange(HEADER_WORDS, len(values) + 1, width)
    copy(data, addresses_of(entries), values, targets, np.full(len(entries), words))
    return values.view(f"V{4 * width}").tolist()


class Cursor:
    """Reads the database as it was when the cursor was made."""

    def __init__(self, iterator: Any, path: Path, count: Callable[[int], None]) -> None:
        self._count = count
        self._iterator = iterator
        self._path = path

    def items(self, start: bytes, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The keys from `start` on that have the prefix, with their values."""
        iterator = self._iterator
        with _translated(self._path):
            iterator.seek(start)
            while (key := iterator.key()) is not None and key.startswith(prefix):
                yield key, iterator.value()
                iterator.next()
            iterator.status()  # A damaged file otherwise looks like the end.

    def get(self, handle: int, rows: Rows, which: NDArray[np.int64], words: Any) -> None:
        """Fill in those of `which`, all of one cell, that the database had."""
        keys = _keys(handle, rows.entries["id"][which])
        values = [next((value for _, value in self.items(key, key)), None) for key in keys]
        _take_values(values, rows, which, words, 0)
        self._count(len(keys))

    def page(
        self, handle: int, words: int, first: int, last: int, limit: int
    ) -> tuple[NDArray[np.void], NDArray[np.float32]]:
        """Up to `limit` of a cell's entries with unsigned ids in [first, last], and records."""
        keys, values, iterator = [], [], self._iterator
        prefix = handle.to_bytes(8, "big")
        stop = prefix + last.to_bytes(8, "big")
        with _translated(self._path):
            iterator.seek(prefix + first.to_bytes(8, "big"))
            for _ in range(limit):
                key = iterator.key()
                if key is None or key > stop:
                    break
                keys.append(key)
                values.append(iterator.value())
                iterator.next()
            iterator.status()
        self._count(len(keys))
        entries = np.zeros(len(keys), ENTRY)
        records = np.zeros((len(keys), words), np.float32)
        if keys:
            entries["id"] = np.frombuffer(b"".join(keys), KEY)["id"]
            data, starts, sizes = _decode(values, entries, words, 0)
            copy(data, starts, records.reshape(-1), np.arange(len(keys)) * words, sizes)
        return entries, records
