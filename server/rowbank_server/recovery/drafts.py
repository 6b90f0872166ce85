"""Taking a recovery point beside training.

Its moment is fixed at once. The rows that only memory has are then copied in slices between calls,
and a thread of its own writes them, adds RocksDB's checkpoint, and publishes the point.

If calls leave it no gaps, it takes a quarter as much time as they do, or just as much if it is
giving space back. It writes only the rows that changed since the last point, until those layers add
up to twice what memory holds.
"""

import functools
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait

import numpy as np

from rowbank_kernels.idle.history import SettingsHistory
from rowbank_proto.errors import StorageError
from rowbank_proto.v1.storage_pb2 import StoredLayer, StoredShard

from .. import faults
from ..state.shard_state import ShardState
from ..tiers.departures import Departures
from ..tiers.entries import DIRTY, ENTRY, Rows
from ..tiers.file_chores import uncache
from ..tiers.index import BYTES_PER_ROW, Filter
from ..tiers.store import RowStore
from . import points
from .directory import DataDirectory
from .records import Kind, write_record

_SLICE_SECONDS, _WAIT_SECONDS = 0.004, 0.001
_QUEUED, _MOST_QUEUED = 16, 64  # Batches of rows. At the first the walk waits, and then calls do.
_DIRTY_BYTES = 256 << 20  # The most that waits for a flush while RocksDB makes its checkpoint.
_FLUSH_BYTES = 32 << 20
_SAMPLE = 1 << 14
_MOST_LAYERS = 32
# A point starts afresh if its layers would weigh this many times the rows that they stand for.
_SLACK, _TIGHT_SLACK = 2.0, 1.125


class PointDraft:
    """Use it under the shard's lock: `start` it, and `advance` until that returns False."""

    def __init__(
        self, directory: DataDirectory, state: ShardState, below: list[StoredLayer], shrink: bool
    ) -> None:
        """`below` has the last point's layers. With `shrink`, only lean ones are kept."""
        self._directory, self._store = directory, state.store
        self.failure = ""
        self.is_published = False
        self.written = 0  # Bytes of rows.
        self.layers, self.is_lean = _layers_to_keep(directory, state.store, below, shrink)
        self._stored = _describe_state(state)
        sessions = (s for writers in state.writers.values() for s in writers.sessions.values())
        self._staged = [
            m for s in sessions for share in s.shares.values() for m in share.requests.values()
        ]
        self._queue: queue.Queue[Rows | None] = queue.Queue(_MOST_QUEUED)
        self._departures, self._thread = Departures(), threading.Thread()
        after = np.full(len(state.store.cells), self.layers[-1].sequence if self.layers else -1)
        self._capture = state.store.capture(
            Filter(after, state.sequence, DIRTY), self._queue.put, True
        )
        self._is_copying = False

    def start(self, number: int, publish: Callable[[], None]) -> None:
        """Call this before anything changes. `publish` is the thread's last act."""
        self._path = points.new_draft(self._directory)
        self._departures, self._store.departures = self._store.departures, Departures()
        self._rocks = self._store.cold.checkpoint(self._path / "rocks")
        thread = threading.Thread(target=self._write, args=[number, publish], daemon=True)
        try:
            thread.start()
        except BaseException:
            self._discard()
            raise
        self._thread, self._is_copying = thread, True

    def advance(self, patient: bool = False) -> bool:
        """Copy some rows, and say whether any are left. A `patient` call may rest for the disk."""
        if not self._is_copying:
            return False
        capture, end = self._capture, time.monotonic() + _SLICE_SECONDS
        try:
            while not (capture.is_walked or capture.failure or self.failure):
                if self._queue.qsize() >= _QUEUED:
                    if patient:
                        time.sleep(_WAIT_SECONDS)
                    return True
                for tier, slots in capture.walk():
                    self._queue.put(tier.read(slots))
                if time.monotonic() > end and not capture.is_walked:
                    return True
        except Exception as error:  # A lack of host or device memory, say.
            capture.failure = str(error) or repr(error)
        self._stop_copying()
        return False

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Wait for its thread. If rows were left to copy, the point is given up."""
        if self._is_copying:
            self._capture.failure = "the shard is stopping"
        self._stop_copying()
        if self.is_running():
            self._thread.join()
        if not self.is_published:  # The next point builds on the last one still.
            self._store.departures.extend(self._departures)

    def _stop_copying(self) -> None:
        self._store.captures.discard(self._capture)
        if self._is_copying:
            self.failure, self._is_copying = self.failure or self._capture.failure, False
            self._queue.put(None)

    def _write(self, number: int, publish: Callable[[], None]) -> None:
        batches = iter(self._queue.get, None)
        try:
            self._write_layer(number, batches)
            while not wait([self._rocks], 0.05).done:
                if failure := self._store.cold.failure:
                    raise failure
            self._rocks.result()
            self._write_state()
            points.publish_draft(self._directory, number, self.layers)
            self.is_published = True
            publish()
        except BaseException as error:
            self.failure = self.failure or str(error) or repr(error)
            for _ in batches:  # No call may be left waiting for room in the queue.
                pass
            self._discard()

    def _write_layer(self, number: int, batches: Iterator[Rows]) -> None:
        sequence, flushed = self._stored.sequence, 0
        departures = self._departures.parts if self.layers else []
        with open(points.layer_file(self._path, number), "wb", 0) as file:
            write = functools.partial(write_record, file.fileno())
            faults.reach("point")
            for entries, data in batches:
                count = len(entries).to_bytes(16, "little")
                self.written += write(Kind.ROWS, sequence, count, entries.view(np.uint8), data)
                # RocksDB's checkpoint holds the GIL, so its own flushes should not wait for these.
                if self.written > flushed + (_FLUSH_BYTES if self._rocks.done() else _DIRTY_BYTES):
                    flushed = self.written
                    _write_out(file.fileno())
            if self.failure:
                raise StorageError(self.failure)
            for part in departures:
                write(Kind.DEPARTURES, sequence, part.view(np.uint8))
            write(Kind.END, sequence)
        weight = self.written + BYTES_PER_ROW * sum(map(len, departures))
        self.layers.append(StoredLayer(point=number, sequence=sequence, weight=weight))

    def _write_state(self) -> None:
        files = {own.name: points.describe(own) for own in sorted((self._path / "rocks").iterdir())}
        self._stored.layers.extend(self.layers)
        with open(self._path / "memory", "wb", 0) as file:
            write, sequence = functools.partial(write_record, file.fileno()), self._stored.sequence
            write(Kind.FILES, sequence, json.dumps(files).encode())
            write(Kind.STATE, sequence, self._stored.SerializeToString())
            for message in self._staged:
                write(Kind.STAGE, sequence, message)
            write(Kind.END, sequence)

    def _discard(self) -> None:
        if not self._rocks.cancel():
            self._rocks.exception()  # It must not be writing into the folder.
        points.discard_draft(self._directory)


def _write_out(fd: int) -> None:
    """Dirty pages would make the log's writes wait, and clean ones would crowd out cold rows."""
    os.fdatasync(fd)
    uncache(fd)


def _describe_state(state: ShardState) -> StoredShard:
    stored = StoredShard(sequence=state.sequence, era=state.store.era)
    state.history.dump(stored)
    stored.freed.update(state.freed)
    stored.moves.CopyFrom(state.moves.stored)
    stored.lists_start = state.store.cold.lists.start
    histories: dict[SettingsHistory, int] = {}
    for name, writers in state.writers.items():
        namespace, tables = writers.dump(name), state.catalog.tables(name).values()
        namespace.tables.extend(state.catalog.dump(local, histories) for local in tables)
        stored.namespaces.append(namespace)
    for history in histories:
        changes = history.changes.tobytes()
        stored.histories.add(rule=history.rule, step=history.step, changes=changes)  # type: ignore[arg-type]
    return stored


def _layers_to_keep(
    directory: DataDirectory, store: RowStore, below: list[StoredLayer], shrink: bool
) -> tuple[list[StoredLayer], bool]:
    """The layers to build on, which may be none, and whether room did not force that choice."""
    if not below or not store.departures.is_complete:
        return [], True
    whole, changed = _weigh(store, -1), _weigh(store, below[-1].sequence)
    weight = sum(layer.weight for layer in below) + changed + BYTES_PER_ROW * store.departures.count
    if weight <= whole * (_TIGHT_SLACK if shrink else _SLACK) and len(below) < _MOST_LAYERS:
        return list(below), True
    return ([], True) if _TIGHT_SLACK * whole < directory.free else (list(below), False)


def _weigh(store: RowStore, after: int) -> float:
    """About how many bytes the rows take that only memory has, and that changed after then."""
    total = 0.0
    for tier in store.memory:
        sample = tier.index.slots[:_SAMPLE]  # Slots are in the order of a hash.
        wanted = (sample["cell"] > 0) & (sample["flags"] & DIRTY > 0) & (sample["sequence"] > after)
        size = (4 * store.pasts.record_sizes(sample) + ENTRY.itemsize) @ wanted
        total += size * len(tier.index.slots) / len(sample)
    return total
