"""The calls of the protocol. Clients and shards read this table, whatever carries the calls.

To add a call:
1. Add it to shard.proto, and run `make proto`. Its request needs a `header`, and a repeat of it
   must be harmless.
2. Write its work in the server's calls/, and add a handler to `_HANDLERS` in shard/handlers.py.
3. If only writers may call it, name it in `WRITES`. If it changes state, name it in `CHANGES`
   instead, give its reply a `position`, and have its handler call `_change`. Write it as a
   `prepare_` function, which checks the request and returns the change, and give it a `Kind` in
   recovery/records.py and a line in `_CHANGES` of recovery/journal.py. That changes the format.
4. Call it with `link.call`, inside `connection.following` so that it is repeated after a move.
5. Raise `PROTOCOL_VERSION` if the last release has the present one.
6. Give it a valid request in tests/security/test_fuzz.py and, if readers may call it, name it in
   `READS` of tests/security/test_access.py.
"""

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
