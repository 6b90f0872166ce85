"""The files of a recovery point, and starting from one (docs/formats.md).

A point is a RocksDB checkpoint, the shard's state, and the rows that only memory had. Those rows
are in *layers*: the first has all of them, and each later one what changed after the one before.
"""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from rowbank_kernels.idle.history import SettingsHistory
from rowbank_kernels.idle.settings import SETTING_CHANGE
from rowbank_proto.errors import StorageError
from rowbank_proto.v1.storage_pb2 import StoredLayer, StoredShard

from .. import faults
from ..calls.steps import judge, restore_message
from ..state.jobs import Writers
from ..state.shard_state import ShardState
from ..tiers.departures import DEPARTURE
from ..tiers.entries import ENTRY, Rows, blank_entries, take
from ..tiers.file_chores import sync
from ..tiers.index import Index
from .directory import LOG_SUFFIX, DataDirectory, numbered
from .records import FileRecord, Kind, damaged, read_ahead, read_records
from .upgrades import upgrade_commit, upgraded

_DRAFT = "draft"


def layer_file(folder: Path, point: int) -> Path:
    return folder / f"{point:010}.rows"


def describe(path: Path) -> dict[str, int | str]:
    """A file's size and hash. SST files are too large to hash, and RocksDB checks them itself."""
    if path.suffix == ".sst":
        return {"size": path.stat().st_size}
    data = path.read_bytes()
    return {"size": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}


def new_draft(directory: DataDirectory) -> Path:
    discard_draft(directory)
    (draft := directory.points / _DRAFT).mkdir(parents=True)
    return draft


def publish_draft(directory: DataDirectory, number: int, layers: list[StoredLayer]) -> None:
    """Make the draft durable, then the latest point. May run beside further changes."""
    draft = directory.points / _DRAFT
    for layer in layers[:-1]:
        last = directory.points / f"{layers[-2].point:010}"
        _bring(layer_file(last, layer.point), layer_file(draft, layer.point))
    for path in (directory.log, *draft.rglob("*"), draft):
        sync(path)
    faults.reach("point-unpublished")
    draft.rename(directory.points / f"{number:010}")
    sync(directory.points)
    faults.reach("point-published")


def discard_draft(directory: DataDirectory) -> None:
    shutil.rmtree(directory.points / _DRAFT, ignore_errors=True)


def forget_before(directory: DataDirectory, number: int) -> None:
    for old, path in numbered(directory.points).items():
        if old < min(number, directory.kept):
            shutil.rmtree(path)


class LatestPoint:
    """The newest point, or 0 for an empty shard. Opening it replaces the live database."""

    def __init__(self, directory: DataDirectory) -> None:
        points = numbered(directory.points)
        self.number = max(points, default=0)
        self.layers: list[StoredLayer] = []
        self._progress = directory.progress
        self._records: Iterator[FileRecord] = iter(())
        files = []
        if points:
            self._path = points[self.number] / "memory"
            self._records = self._progress.count(read_records(self._path))
            for name, description in json.loads(self._expect(Kind.FILES)).items():
                files.append(points[self.number] / "rocks" / name)
                _verify(files[-1], description)
            # A crash may have come before its name was flushed, and older files are about to go.
            sync(directory.points)
        logs = [path for n, path in numbered(directory.log, LOG_SUFFIX).items() if n >= self.number]
        read = filter(Path.is_file, [*logs, *directory.points.glob(f"{self.number:010}/*")])
        self._progress.total = sum(path.stat().st_size for path in read)
        # Only now, since the live database may hold the last link to a file that the point lost.
        discard_draft(directory)
        shutil.rmtree(directory.live, ignore_errors=True)
        directory.live.mkdir(0o700)
        for file in files:
            _bring(file, directory.live / file.name)

    def restore(self, state: ShardState) -> None:
        if not self.number:
            return
        stored = StoredShard.FromString(self._expect(Kind.STATE))
        state.sequence = stored.sequence
        state.history.restore(stored)
        state.store.era, self.layers = stored.era, list(stored.layers)
        state.freed.update(dict(stored.freed))
        state.moves.stored = stored.moves
        state.store.cold.lists.start = stored.lists_start if self.layers else stored.sequence
        histories = [
            SettingsHistory.empty(own.rule).spliced(
                np.frombuffer(own.changes, SETTING_CHANGE), own.step
            )
            for own in stored.histories
        ]
        for namespace in stored.namespaces:
            for table in namespace.tables:
                state.catalog.restore(namespace.name, table, histories)
            for own in namespace.sessions:
                upgrade_commit(state.catalog, own.last)
            state.writers[namespace.name] = Writers.restore(namespace)
        cells = state.catalog.cells
        if not self.layers:  # Format 1 did not count the marks of deletions.
            cells["deleted"][np.flatnonzero(cells["spilled"])] = -1
        for kind, data in _until_end(self._path, self._records, stored.sequence):
            if kind == Kind.STAGE:
                restore_message(state, upgraded(state.catalog, kind, data))
            else:  # Format 1 has its rows here.
                state.store.restore(_rows_in(data))
        # This holds the keys that a later layer has settled. Growing it would take seconds, so it
        # starts with room for the largest such layer.
        largest = max((layer.weight for layer in self.layers[1:]), default=0)
        newer = Index(largest // (4 * int(cells["room"].max()) + ENTRY.itemsize))
        for layer in reversed(self.layers):
            self._restore_layer(state, layer, newer)
        for writers in state.writers.values():
            for session in writers.sessions.values():
                judge(state, session)

    def _restore_layer(self, state: ShardState, layer: StoredLayer, newer: Index) -> None:
        path, cells = layer_file(self._path.parent, layer.point), state.catalog.cells
        for kind, data in _until_end(
            path, self._progress.count(read_records(path)), layer.sequence
        ):
            if kind == Kind.DEPARTURES:
                keys = np.frombuffer(data, DEPARTURE)
                entries, records = blank_entries(keys["cell"], keys["id"]), None
            else:
                entries, records = _rows_in(data)
            entries = take(entries, newer.find_entries(entries) < 0)
            if layer is not self.layers[0]:
                newer.insert(entries)
            if records is not None:
                # A dropped cell's number may have gone to another, whose rows are all younger.
                numbers = entries["cell"]
                alive = (cells["handle"][numbers] > 0) & (
                    entries["sequence"] >= cells["created"][numbers]
                )
                state.store.restore(Rows(take(entries, alive), records))

    def _expect(self, kind: Kind) -> bytes:
        record = next(self._records, None)
        if record is None or record.kind != kind:
            raise damaged(self._path, "it is cut short")
        return record.data


def _until_end(
    path: Path, records: Iterator[FileRecord], sequence: int
) -> Iterator[tuple[int, bytes]]:
    for record in read_ahead(records):
        if record.sequence != sequence:
            raise damaged(path, "it belongs to another recovery point")
        if record.kind == Kind.END:
            return
        yield record.kind, record.data
    raise damaged(path, "it is cut short")


def _rows_in(data: bytes) -> Rows:
    entries = np.frombuffer(data, ENTRY, int.from_bytes(data[:16], "little"), 16).copy()
    return Rows(entries, np.frombuffer(data, np.float32, offset=16 + entries.nbytes))


def _verify(path: Path, expected: dict[str, int | str]) -> None:
    if not path.exists():
        raise StorageError(f"{path} is missing")
    found = describe(path)
    if found["size"] != expected["size"]:
        raise damaged(path, f"it has {found['size']} bytes, not {expected['size']}")
    if found != expected:
        raise damaged(path, "it fails its checksum")


def _bring(source: Path, target: Path) -> None:
    if source.suffix in (".sst", ".rows"):  # These never change, and RocksDB's other files do.
        try:
            return os.link(source, target)
        except OSError:
            pass
    shutil.copyfile(source, target)
