"""`rowbank switch`."""

import contextlib
from typing import Annotated

import typer

from rowbank_proto.errors import InvalidInput
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.connection import Connection
from ..net.options import make_options, parse_addresses
from .arguments import Shards, Timeout
from .text import inert, show


def switch(
    name: Annotated[str, typer.Argument(help="The pair, as in --pair.", show_default=False)],
    shards: Shards = None,
    timeout: Timeout = 120,
) -> None:
    """Make a pair's standby its primary. Training pauses for a moment."""
    options = make_options(timeout=timeout)
    with contextlib.closing(Connection(parse_addresses(shards), options)) as connection:
        connection.greet()
        pairs = {link.info.pair: link for link in connection.links if link.info.pair}
        if not (link := pairs.get(name)):
            raise InvalidInput(f"there is no pair {name!r}; the shards have {sorted(pairs)}")
        if "+" not in link.address:
            raise InvalidInput(f"list both servers of pair {name!r}, as in {link.address}+b:7400")
        link.call("Switch", pb.SwitchRequest(copy=link.info.copy))
        show(inert(f"{link.transports.address} is now the primary of pair {name!r}"))
