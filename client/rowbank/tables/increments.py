"""Copying tables as increments, or else whole. Saves, loads, mirrors and moves all run on this."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from rowbank_proto.errors import PositionLost, SnapshotLost, TableNotFound
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Table

from .catalog import Catalog
from .pages import TornRow
from .rows import column_slices
from .snapshot import NoSnapshot, Since, Snapshot

log = logging.getLogger("rowbank")

T = TypeVar("T")
_PAUSE_SECONDS = 0.05


class Increments:
    """Takes snapshots of what has changed, and learns which tables must be read whole instead."""

    def __init__(self) -> None:
        self.whole: set[int] = set()  # Those tables' generations.

    @contextlib.contextmanager
    def snapshot(
        self,
        catalog: Catalog,
        names: Sequence[str] | None,
        since: Since,
        lenient: bool = False,
        for_move: bool = False,
    ) -> Iterator[Snapshot]:
        """Raises SnapshotLost if a table turns out to be needed whole, which the next one has."""
        continued = set()

        def start(record: Table, shard: str) -> pb.Position | None:
            position = None if record.generation in self.whole else since(record, shard)
            if position is not None:
                continued.add(record.generation)
            return position

        try:
            snapshot = Snapshot(catalog, names, start, lenient, for_move)
        except SnapshotLost as error:
            raise NoSnapshot(str(error)) from None
        except PositionLost as error:
            if not for_move:  # Any other copy may be the best that is left of the table.
                raise
            self.whole |= continued
            raise SnapshotLost(str(error)) from None
        with snapshot:
            self.start_over(snapshot, snapshot.incomplete, "too many of its ids were deleted")
            try:
                yield snapshot
            except TornRow:
                records = (snapshot.tables[name].table for name in snapshot.incremental)
                self.whole |= {own.generation for own in records if len(column_slices(own)) > 1}
                raise

    def start_over(self, snapshot: Snapshot, names: Iterable[str], cause: str) -> None:
        """Give up the snapshot, if it has only the changes of any of these tables."""
        if spoiled := sorted(set(names).intersection(snapshot.incremental)):
            self.whole |= {snapshot.tables[name].table.generation for name in spoiled}
            raise SnapshotLost(f"table {spoiled[0]!r} must be copied whole, since {cause}")


def persist(
    attempt: Callable[[], T | None],
    done: Callable[[], int],
    timeout: float,
    recover: Callable[[], None] = lambda: None,
) -> T:
    """For a copy that keeps its bookmarks: make passes until one gives a result.

    It fails only after `timeout` seconds of failures in which `done` has not risen.
    """
    failing, reached = math.inf, -1
    while True:
        try:
            if (result := attempt()) is not None:
                return result
        except (SnapshotLost, TableNotFound) as error:  # A shard restarted, or a table changed.
            log.info("the copy will try again: %s", error)
            if reached != done():
                failing, reached = time.monotonic(), done()
            if time.monotonic() > failing + timeout:
                raise
            time.sleep(_PAUSE_SECONDS)
            recover()
