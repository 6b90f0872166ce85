"""A shard's whole state, which only the changes in its log alter."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.interface import Kernels
from rowbank_proto.arrays import STORED
from rowbank_proto.errors import LimitExceeded
from rowbank_proto.limits import RESIDENT_FRACTION
from rowbank_proto.sizes import format_size
from rowbank_proto.v1 import shard_pb2 as pb

from ..settings import Settings
from ..tiers.store import RowStore
from .catalog import ShardCatalog
from .history import History
from .jobs import Writers
from .moves import Moves
from .recent_shares import RecentShares

# A change is made in two phases. A `prepare_*` function checks the request and changes nothing. It
# returns the rest, which runs once the request is in the log and does the same again on replay,
# or None if there is nothing to do.
Change = Callable[[], None] | None

DISK_BYTES_PER_ID = 48  # Beside its record.
RECLAIM_BYTES = 1 << 18  # Less freed space than this is not worth a compaction and a point.


@dataclass
class ShardState:
    catalog: ShardCatalog
    store: RowStore
    writers: dict[str, Writers] = field(default_factory=dict)
    sequence: int = 0  # Of the latest change, or of the one being made.
    history: History = field(default_factory=History)
    # Set while replaying, as a standby always is. The log holds only requests that were accepted,
    # perhaps under other limits, so none of them is checked again.
    replaying: bool = False
    freed: Counter[int] = field(default_factory=Counter)  # Bytes to reclaim, by cell handle.
    # A commit is answered once it is in the log. This applies it, before anything else is done.
    unapplied: Change = None
    # Tells a standby of a snapshot that its primary opens or releases. None ends them all.
    on_reader: Callable[[pb.SnapshotRequest | None], None] = lambda request: None

    def __post_init__(self) -> None:
        self.moves = Moves(self.catalog.identity)
        self.recent = RecentShares(self.catalog, self.store.crew)

    @classmethod
    def empty(cls, identity: str, kernels: Kernels, settings: Settings, live: Path) -> "ShardState":
        catalog = ShardCatalog(identity)
        return cls(catalog, RowStore(kernels, catalog.pasts, catalog.ages, settings, live))

    def position(self, into: pb.Position | None = None) -> pb.Position:
        """Filling a reply's own field is quicker than copying a new message `into` it."""
        position = pb.Position() if into is None else into
        position.boot, position.sequence = self.history.boot, self.sequence
        return position

    def staged_bytes(self) -> int:
        sessions = (s for writers in self.writers.values() for s in writers.sessions.values())
        return sum(session.staged_bytes() for session in sessions if session.shares)

    def sent_bytes(self) -> int:
        """The gradients that await their commit on the device."""
        sessions = (s for writers in self.writers.values() for s in writers.sessions.values())
        messages = (message for session in sessions for message in session.messages())
        return sum(message.values.nbytes for message in messages if message.sent is not None)

    def note_freed(self, entries: NDArray[np.void]) -> None:
        """Note that these entries' space on the disk can be had back."""
        cells = self.catalog.cells
        records = 4 * self.catalog.pasts.record_sizes(entries) * (entries["flags"] & STORED)
        sizes = np.bincount(entries["cell"], records + DISK_BYTES_PER_ID)
        for number in np.flatnonzero(sizes):
            self.freed[int(cells["handle"][number])] += int(sizes[number])

    def check_resident_bytes(self, name: str, needed: int) -> None:
        budget = 4 * self.store.hot.arena.words
        if needed > budget * RESIDENT_FRACTION:
            raise LimitExceeded(
                f"with table {name!r}, resident tables need {format_size(needed)} of a shard whose"
                f" hot tier has {format_size(budget)}, and may use {RESIDENT_FRACTION:.0%} of it;"
                " raise --hot-memory, add shards, or let a table spill"
            )

    def check_resident_rows(
        self, owners: NDArray[np.int64], counts: NDArray[np.int64], ids: NDArray[np.int64]
    ) -> None:
        """Refuse ids that would outgrow the hot tier. Bounded tables were checked on creation.

        They come in runs of `counts`, whose cells are `owners`.
        """
        cells, hot = self.catalog.cells, self.store.hot
        if not any(cells["resident"][owners].tolist()):
            return
        growing = (cells["resident"][owners] > 0) & (cells["limit"][owners] == 0)
        if not growing.any():
            return
        numbers = np.repeat(owners * growing, counts).astype(np.uint16)
        slots = hot.index.find(numbers, ids)
        new = (numbers > 0) & ((slots < 0) | (hot.index.slots["count"][slots] == 0))
        resident = [n for t in self.catalog if t.table.spec.resident for n in t.numbers]
        words = hot.cost(cells["words"][resident]) @ cells["rows"][resident]
        words += hot.cost(cells["words"][numbers[new]]).sum()
        if new.any():
            self.check_resident_bytes(self.catalog.owners[numbers[new][0]].name, 4 * int(words))
