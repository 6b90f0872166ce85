"""The snapshots that readers have open, and the holds with which they take them at one step."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rowbank_proto.errors import LimitExceeded, PositionLost, SnapshotLost
from rowbank_proto.limits import MAX_SNAPSHOTS
from rowbank_proto.v1 import shard_pb2 as pb

from ..calls.snapshots import ShardSnapshot
from ..state.shard_state import ShardState

_HOLD_SECONDS = 10.0  # After which a reader that never came back stops holding up training.
_SILENT_SECONDS = 12.0  # After which a snapshot's reader counts as dead.
_LONGEST_TICK_SECONDS = 2.0  # Time beyond this between two rounds of upkeep is no reader's fault.


class _Open(NamedTuple):
    snapshot: ShardSnapshot
    namespace: str
    kind: str  # Each kind has a limit of its own, so that none can crowd out another.
    listing: pb.Listing  # The reply that announced it, for a request that is repeated.


class Readers:
    def __init__(self, state: ShardState, announce: Callable[[pb.SnapshotRequest], None]) -> None:
        """`announce` passes a snapshot or its release on to the standby, if there may be one."""
        self._state, self._announce = state, announce
        self._holds: dict[str, tuple[str, float]] = {}  # By namespace: a name and a deadline.
        self._open: dict[str, _Open] = {}
        self._announced: set[str] = set()
        self._ticked = time.monotonic()

    def holder(self, namespace: str) -> str:
        """The snapshot for which the namespace's changes are paused, if there is one."""
        name, deadline = self._holds.get(namespace, ("", 0.0))
        return name if deadline > time.monotonic() else ""

    def hold(self, namespace: str, name: str) -> None:
        if self.holder(namespace) not in ("", name):
            raise SnapshotLost("another reader is taking a snapshot")
        if namespace in self._state.writers:
            self._holds[namespace] = (name, time.monotonic() + _HOLD_SECONDS)

    def take(self, request: pb.SnapshotRequest, listing: pb.Listing) -> pb.Listing:
        """Take a snapshot and end its hold. `listing` describes the namespace as it is now."""
        namespace, taken = request.header.namespace, self._open.get(request.name)
        is_held = self.holder(namespace) == request.name
        if taken and taken.namespace == namespace and not is_held:
            return taken.listing
        if not (is_held or request.unheld):
            raise SnapshotLost("the shard restarted or stopped waiting before the snapshot")
        self.release(namespace, request.name)
        kind = "copies" if request.for_copy else "rankings" if request.unheld else "scans"
        if sum(other.kind == kind for other in self._open.values()) >= MAX_SNAPSHOTS:
            raise LimitExceeded(f"a shard serves at most {MAX_SNAPSHOTS} {kind} at once")
        snapshot = ShardSnapshot(self._state, self._starts(request, listing), request.marks)
        self._open[request.name] = _Open(snapshot, namespace, kind, listing)
        if request.tables and not request.unheld:  # Those are brief, and their readers try again.
            self._announced.add(request.name)
            self._announce(request)
        return listing

    def find(self, namespace: str, name: str) -> ShardSnapshot:
        taken = self._open.get(name)
        if taken is None or taken.namespace != namespace:
            raise SnapshotLost("the snapshot is gone: the shard restarted, or lost its reader")
        return taken.snapshot

    def renew(self, name: str) -> None:
        """Note that a snapshot's reader is alive. Any thread may call this."""
        if taken := self._open.get(name):
            taken.snapshot.silence = 0.0

    def release(self, namespace: str, name: str) -> None:
        if self.holder(namespace) == name:
            self._holds.pop(namespace, None)
        if taken := self._open.pop(name, None):
            taken.snapshot.close()
        if name in self._announced:
            self._announced.remove(name)
            self._announce(pb.SnapshotRequest(header=pb.Header(namespace=namespace), name=name))

    def read_ahead(self) -> None:
        for taken in self._open.values():
            taken.snapshot.anticipate()

    def drop_the_silent(self) -> None:
        now = time.monotonic()
        self._holds = {space: hold for space, hold in self._holds.items() if hold[1] > now}
        tick, self._ticked = min(now - self._ticked, _LONGEST_TICK_SECONDS), now
        for name, taken in list(self._open.items()):
            taken.snapshot.silence += tick * (not self._state.replaying)  # Only a primary is told.
            if taken.snapshot.silence > _SILENT_SECONDS:
                self.release(taken.namespace, name)

    def close(self) -> None:
        for taken in self._open.values():
            taken.snapshot.close()
        self._open, self._holds, self._announced = {}, {}, set()

    def _starts(self, request: pb.SnapshotRequest, listing: pb.Listing) -> dict[int, int]:
        """By cell: the sequence number after which changes are wanted, or -1 for all rows.

        A table whose deletions since then cannot all be told is named in the listing.
        """
        state, starts = self._state, dict[int, int]()
        for selection in request.tables:
            local = state.catalog.require(request.header.namespace, selection.generation)
            if local.table.resets:
                raise SnapshotLost(f"table {local.name!r} is being given another optimizer")
            # A ranking may need these, which are cheap only until the next step.
            for number in local.numbers if request.unheld else ():
                state.catalog.pasts[number].history.present()
            if not state.history.includes(selection.since, state.sequence):
                raise PositionLost(
                    f"table {local.name!r} rolled back after the base was saved; save it in full"
                )
            # The rows that a table starts with are no changes to it.
            cells = state.catalog.cells[local.numbers]
            start = selection.since.sequence if selection.since.boot else cells["loaded"]
            after = np.where(selection.HasField("since"), np.maximum(start, cells["published"]), -1)
            if ((after >= 0) & (after < cells["forgotten"])).any():
                listing.incomplete.append(selection.generation)
            starts.update(zip(local.numbers, after.tolist()))
        return starts
