"""One table's rows on their way into a hidden table, in passes that can be resumed."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Bookmark, Table

from .catalog import Catalog
from .idle_rows import write_history
from .pages import EVERY_ID
from .rows import RowBlock, column_slices, slice_of, write_rows
from .snapshot import BEFORE_ARRIVAL, Snapshot
from .survey import Found, Survey

_BOOKMARK_SECONDS = 2.0  # A first pass that is cut short loses at most this much work.


def oldest_record(survey: Survey, generation: int) -> Table | None:
    """A copy's record with the bookmark that all its shards have reached, if they all have it."""
    states = survey.states[generation]
    oldest = min((state.table for state in states.values()), key=lambda t: t.bookmark.serial)
    if not oldest.HasField("bookmark") or set(oldest.shards) - {link.identity for link in states}:
        return None
    record = Table()
    record.CopyFrom(oldest)
    record.bookmark.serial = max(state.table.bookmark.serial for state in states.values())
    return record


def positions_of(bookmark: Bookmark) -> dict[str, pb.Position]:
    places = bookmark.positions.items()
    return {shard: pb.Position(boot=at.boot, sequence=at.sequence) for shard, at in places}


class CopiedPart(NamedTuple):
    source: Table
    target: Table
    buckets: bytes = b""  # As in a ScanRequest.


class TableCopy:
    """The first pass brings every row, and each later one what has changed since its bookmark.

    A first pass may go on from a later snapshot than it began with. Its bookmark keeps the earlier
    positions, so the next pass puts right whatever changed in between.
    """

    def __init__(self, record: Table) -> None:
        """`record` is the target's. A new one has a bookmark without positions."""
        self.record, self.name = record, record.spec.name
        self.known_step = 0 if self.is_in_first_pass else self.bookmark.step  # Of its history.

    @property
    def bookmark(self) -> Bookmark:
        return self.record.bookmark

    @property
    def is_in_first_pass(self) -> bool:
        return not self.bookmark.positions or self.bookmark.HasField("slice")

    def since(self, source: Table, shard: str) -> pb.Position | None:
        if self.is_in_first_pass:
            return None
        return positions_of(self.bookmark).get(shard, BEFORE_ARRIVAL)

    def mark(self, snapshot: Snapshot) -> None:
        """Note that the target has, or is about to have, all changes up to the snapshot."""
        self.bookmark.ClearField("positions")
        for shard, position in snapshot.positions.items():
            place = self.bookmark.positions[shard]
            place.boot, place.sequence = position.boot, position.sequence
        self.bookmark.time, self.bookmark.step = snapshot.time, snapshot.tables[self.name].step

    def creation(self, found: Found) -> pb.Creation:
        """What creates the target, or advances it, at the source's step."""
        self.bookmark.serial += 1
        self.bookmark.latest_step = found.step
        return pb.Creation(table=self.record, step=found.step, horizon=found.horizon)

    def parts(self, source: Table) -> list[CopiedPart]:
        """Slices go one by one, so no row can be torn."""
        slices = column_slices(source)
        return [CopiedPart(slice_of(source, own), slice_of(self.record, own)) for own in slices]

    def convert(self, block: RowBlock) -> RowBlock:
        return block

    def send(
        self, snapshot: Snapshot, target: Catalog, on_block: Callable[[RowBlock], None]
    ) -> None:
        """Write the rows of one pass. The target must be at the snapshot's step already."""
        found, bookmark, first = snapshot.tables[self.name], self.bookmark, self.is_in_first_pass
        write_history(target.connection, self.record, snapshot.changes(self.name, self.known_step))
        start, after = bookmark.slice, bookmark.after if bookmark.HasField("after") else -1
        due = time.monotonic() + _BOOKMARK_SECONDS
        for index, (source, part, buckets) in list(enumerate(self.parts(found.table)))[start:]:
            span = (after if index == start else -1, EVERY_ID[1])
            for block in snapshot.blocks(self.name, source, span, buckets):
                last = int(block.ids[-1]) % 2**64
                write_rows(target.connection, part, block := self.convert(block))
                if first and time.monotonic() > due:
                    bookmark.slice, bookmark.after = index, last
                    target.alter(advance=[self.creation(found)])
                    due = time.monotonic() + _BOOKMARK_SECONDS
                on_block(block)


def make_pass(
    snapshot: Snapshot,
    target: Catalog,
    copies: Sequence[TableCopy],
    on_block: Callable[[RowBlock], None],
) -> None:
    """Bring hidden tables up to the snapshot, and create those that have no bookmark yet."""
    new = [copy for copy in copies if not copy.bookmark.positions]
    for copy in new:
        copy.mark(snapshot)
        copy.bookmark.slice = 0

    def creations(own: Sequence[TableCopy]) -> list[pb.Creation]:
        return [copy.creation(snapshot.tables[copy.name]) for copy in own]

    target.alter(create=creations(new), advance=creations([c for c in copies if c not in new]))
    done, due = [], time.monotonic() + _BOOKMARK_SECONDS
    for copy in copies:
        copy.send(snapshot, target, on_block)
        if not copy.is_in_first_pass:
            copy.mark(snapshot)
        copy.bookmark.ClearField("slice")
        copy.bookmark.ClearField("after")
        done.append(copy)
        if copy is copies[-1] or time.monotonic() > due:
            target.alter(advance=creations(done))
            done, due = [], time.monotonic() + _BOOKMARK_SECONDS
