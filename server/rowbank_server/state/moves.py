"""Where the cluster's tables have moved to, and the move that is under way."""

from typing import Any

from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.storage_pb2 import StoredMoves


class Moves:
    def __init__(self, identity: str) -> None:
        self._identity = identity
        self.stored = StoredMoves()  # Replaced and never changed, so that any thread may read it.

    def update(self, **fields: Any) -> None:
        """A field that is given as None is cleared."""
        kept = {field.name: value for field, value in self.stored.ListFields()}
        self.stored = StoredMoves(**kept | fields)

    @property
    def mover(self) -> str:
        return self.stored.begun.header.mover

    @property
    def attempt(self) -> str:
        """The one that the shard is prepared for."""
        return self.stored.prepared.attempt

    def concerns(self, namespace: str) -> bool:
        """Whether the move that is under way takes in that namespace."""
        return self.stored.begun.goal.namespace in ("", namespace)

    def number_of(self, namespace: str) -> int:
        return _number_of(self.stored, namespace)

    def is_retired(self) -> bool:
        members = self.stored.roster.members
        return bool(members) and all(member.identity != self._identity for member in members)

    def whereabouts(self, namespace: str) -> pb.Whereabouts:
        stored = self.stored
        found = pb.Whereabouts(roster=stored.roster, attempt=stored.prepared.attempt)
        found.roster.number = _number_of(stored, namespace)
        found.latest = max([stored.roster.number, *stored.numbers.values()])
        if stored.HasField("begun"):
            found.goal.CopyFrom(stored.begun.goal)
            found.leader.CopyFrom(stored.prepared.leader)
        return found


def _number_of(stored: StoredMoves, namespace: str) -> int:
    return stored.numbers.get(namespace, stored.roster.number)
