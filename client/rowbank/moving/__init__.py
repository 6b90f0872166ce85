"""Moving tables between shards while they are trained. shard.proto explains the phases."""

import contextlib

from rowbank_proto.errors import InvalidInput
from rowbank_proto.sizes import parse_size

from ..net.connection import Connection
from ..sharding import Sharding
from ..tables.config import sharding_text
from .mover import Mover
from .participants import Participants, abort_move

__all__ = ["Mover", "Participants", "abort_move", "move_table", "parse_rate", "reshard"]


def parse_rate(rate: str | int | None) -> int | None:
    """Bytes a second, from a size such as 100MB or 100MB/s."""
    if rate is None:
        return None
    if not (size := parse_size(rate.removesuffix("/s") if isinstance(rate, str) else rate)):
        raise InvalidInput("the rate must be above 0; leave it out for no limit")
    return size


def reshard(connection: Connection, addresses: list[str], rate: int | None) -> None:
    former = [link.address for link in connection.dialled if link.identity]
    participants = Participants(
        _addresses(connection), connection.options, addresses, former=former
    )
    _run(connection, participants, rate)


def move_table(connection: Connection, name: str, sharding: Sharding | None) -> None:
    table = (name, sharding_text(sharding))
    _run(connection, Participants(_addresses(connection), connection.options, None, table), None)


def _addresses(connection: Connection) -> list[str]:
    return [link.address for link in connection.links]


def _run(connection: Connection, participants: Participants, rate: int | None) -> None:
    with contextlib.closing(participants):
        Mover(participants, rate).run()
    connection.fleet.look_around()
