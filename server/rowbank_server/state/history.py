"""Which moments a shard's present state descends from."""

from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.storage_pb2 import StoredShard


class History:
    """The shard's starts. Each has a random id, since a restored copy repeats sequence numbers."""

    def __init__(self) -> None:
        self.boot = 0
        self._ends: dict[int, int] = {}  # By earlier boot: the last of its changes that survived.

    def start(self, boot: int, sequence: int) -> None:
        """Formats 1 and 2 give no `boot`. They count their starts instead."""
        self._ends[self.boot] = sequence
        self.boot = boot or len(self._ends)

    def includes(self, position: pb.Position, sequence: int) -> bool:
        """Whether every change up to `position` is among those up to the present `sequence`."""
        boot = position.boot
        return position.sequence <= (sequence if boot == self.boot else self._ends.get(boot, 0))

    def dump(self, stored: StoredShard) -> None:
        stored.boots[:] = self._ends.values()
        stored.boot_ids[:] = [*self._ends, self.boot][1:]

    def restore(self, stored: StoredShard) -> None:
        for boot, sequence in zip(stored.boot_ids or [0] * len(stored.boots), stored.boots):
            self.start(boot, sequence)
