"""The calls of the protocol. Clients and shards read this table, whatever carries the calls."""

from typing import Any, NamedTuple

from google.protobuf.message_factory import GetMessageClass

from .v1 import shard_pb2 as pb

CHANGES = {"Claim", "Alter", "Write", "Stage", "Finish", "Move", "Saved"}  # A shard logs these.
WRITES = {*CHANGES, "Heartbeat", "Await", "Switch"} - {"Saved"}  # These need the read-write token.
PAIR_CALLS = ("Status", "Seed", "Fetch", "Follow")  # Of pair.proto. They need that token too.
NO_ROSTER = 1  # What a header says before the first move.
MIRROR_JOB = "mirror/"  # How the name of a mirror's job begins.


class Call(NamedTuple):
    request: Any  # The classes of its two messages.
    reply: Any


CALLS = {
    method.name: Call(GetMessageClass(method.input_type), GetMessageClass(method.output_type))
    for method in pb.DESCRIPTOR.services_by_name["Shard"].methods
}
