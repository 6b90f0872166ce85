"""Recovery points: a RocksDB checkpoint, and a flat dump of everything that is only in memory."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from rowbank_proto.errors import StorageError
from rowbank_proto.v1 import storage_pb2

from .. import faults
from ..calls.steps import judge, restore_message
from ..state.jobs import Writers
from ..state.shard_state import ShardState
from ..tiers.entries import ENTRY, Rows
from .directory import DataDirectory, numbered, sync
from .records import FileRecord, Kind, damaged, read_ahead, read_records, write_record

_DRAFT = "draft"
_SAMPLE = 4096


def write_draft(directory: DataDirectory, state: ShardState) -> None:
    """Capture the state. It may change again as soon as this returns."""
    draft, store = directory.points / _DRAFT, state.store
    discard_draft(directory)
    draft.mkdir(parents=True)
    store.cold.drain()
    store.cold.rocks.checkpoint(draft / "rocks")
    files = {path.name: _describe(path) for path in sorted((draft / "rocks").iterdir())}
    stored = storage_pb2.StoredShard(sequence=state.sequence, boots=state.boots, era=store.era)
    for name, writers in state.writers.items():
        namespace = writers.dump(name)
        namespace.tables.extend(map(state.catalog.dump, state.catalog.tables(name).values()))
        stored.namespaces.append(namespace)
    directory.spares.take("memory", draft / "memory")
    with open(os.open(draft / "memory", os.O_CREAT | os.O_WRONLY, 0o644), "wb", 0) as file:

        def write(kind: Kind, *parts: object) -> None:
            write_record(file.fileno(), kind, state.sequence, *parts)

        write(Kind.FILES, json.dumps(files).encode())
        write(Kind.STATE, stored.SerializeToString())
        faults.reach("point")
        everything = np.ones(len(store.cells), bool)
        for tier in store.memory:
            for entries, data in tier.chunks(_scattered(tier.dirty(everything))):
                write(Kind.ROWS, len(entries).to_bytes(16, "little"), entries.view(np.uint8), data)
        for writers in state.writers.values():
            for session in writers.sessions.values():
                for share in session.shares.values():
                    for message in share.requests:
                        write(Kind.STAGE, message)
        write(Kind.END)
        file.truncate()


def _scattered(slots: NDArray[np.int64]) -> NDArray[np.int64]:
    """Reorder slots so that every stretch of them is spread over the whole index.

    Slot order is hash order. Restored in that order, rows would all crowd one end of an index that
    is still growing, and linear probing would take quadratic time.
    """
    stride = len(slots) // _SAMPLE + 1
    starts = np.random.default_rng(0).permutation(stride).tolist()
    return np.concatenate([slots[start::stride] for start in starts])


def _describe(path: Path) -> dict[str, int | str]:
    """A file's size and hash. SST files are too large to hash, and RocksDB checks them itself."""
    if path.suffix == ".sst":
        return {"size": path.stat().st_size}
    data = path.read_bytes()
    return {"size": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}


def publish_draft(directory: DataDirectory, number: int, keep: bool) -> None:
    """Make the draft durable, then the latest point. May run beside further changes."""
    draft = directory.points / _DRAFT
    for path in (*draft.rglob("*"), draft):
        sync(path)
    faults.reach("point-unpublished")
    draft.rename(directory.points / f"{number:010}")
    sync(directory.points)
    faults.reach("point-published")
    forget_before(directory, number, keep)


def discard_draft(directory: DataDirectory) -> None:
    shutil.rmtree(directory.points / _DRAFT, ignore_errors=True)


def forget_before(directory: DataDirectory, number: int, keep: bool = False) -> None:
    for old, path in numbered(directory.points).items():
        if old < number:
            if keep:
                directory.spares.keep(path / "memory", "memory")
            shutil.rmtree(path)


class LatestPoint:
    """The newest point, or 0 for an empty shard. Opening it replaces the live database."""

    def __init__(self, directory: DataDirectory) -> None:
        points = numbered(directory.points)
        self.number = max(points, default=0)
        self._records: Iterator[FileRecord] = iter(())
        files = []
        if points:
            self._path = points[self.number] / "memory"
            self._records = read_records(self._path)
            for name, description in json.loads(self._expect(Kind.FILES)).items():
                files.append(points[self.number] / "rocks" / name)
                _verify(files[-1], description)
            # A crash may have come before its name was flushed, and older files are about to go.
            sync(directory.points)
        # Only now, since the live database may hold the last link to a file that the point lost.
        discard_draft(directory)
        shutil.rmtree(directory.live, ignore_errors=True)
        directory.live.mkdir()
        for file in files:
            _bring(file, directory.live / file.name)

    def restore(self, state: ShardState) -> None:
        if not self.number:
            return
        stored = storage_pb2.StoredShard.FromString(self._expect(Kind.STATE))
        state.sequence, state.boots = stored.sequence, list(stored.boots)
        state.store.era = stored.era
        for namespace in stored.namespaces:
            state.writers[namespace.name] = Writers.restore(namespace)
            for table in namespace.tables:
                state.catalog.restore(namespace.name, table)
        for kind, _, data, _ in read_ahead(self._records):
            if kind == Kind.END:
                break
            if kind == Kind.STAGE:
                restore_message(state, data)
                continue
            entries = np.frombuffer(data, ENTRY, int.from_bytes(data[:16], "little"), 16).copy()
            records = np.frombuffer(data, np.float32, offset=16 + entries.nbytes)
            state.store.restore(Rows(entries, records))
        else:
            raise damaged(self._path, "it is cut short")
        for writers in state.writers.values():
            for session in writers.sessions.values():
                judge(state, session)

    def _expect(self, kind: Kind) -> bytes:
        record = next(self._records, None)
        if record is None or record.kind != kind:
            raise damaged(self._path, "it is cut short")
        return record.data


def _verify(path: Path, expected: dict[str, int | str]) -> None:
    if not path.exists():
        raise StorageError(f"{path} is missing")
    found = _describe(path)
    if found["size"] != expected["size"]:
        raise damaged(path, f"it has {found['size']} bytes, not {expected['size']}")
    if found != expected:
        raise damaged(path, "it fails its checksum")


def _bring(source: Path, target: Path) -> None:
    if source.suffix == ".sst":  # RocksDB never changes these, and does change the others.
        try:
            return os.link(source, target)
        except OSError:
            pass
    shutil.copyfile(source, target)
