"""`rowbank reshard`."""

import contextlib
import time
from typing import Annotated

import typer

from rowbank_proto.errors import InvalidInput
from rowbank_proto.sizes import format_size

from ..moving import Mover, Participants, abort_move, parse_rate
from ..net.options import make_options, parse_addresses
from .arguments import Shards, Timeout
from .text import columns, inert, show


def reshard(
    to: Annotated[
        str | None, typer.Option(help="All the shards to have, as trainers reach them.")
    ] = None,
    shards: Shards = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would move.")] = False,
    rate: Annotated[str | None, typer.Option(help="Copy at most this much, as in 100MB/s.")] = None,
    abort: Annotated[bool, typer.Option("--abort", help="Undo an unfinished move.")] = False,
    timeout: Timeout = 120,
) -> None:
    """Move every namespace onto a new list of shards. Training may go on."""
    old, options = parse_addresses(shards), make_options(timeout=timeout, read_only=dry_run)
    if abort:
        if dry_run:
            raise InvalidInput("--abort has no dry run")
        undone = abort_move(old, options)
        return show(inert(f"undid {undone}") if undone else "no move is under way")
    if not to:
        raise InvalidInput("give the new list of shards with --to, or undo a move with --abort")
    limit, started = parse_rate(rate), time.monotonic()
    with contextlib.closing(Participants(old, options, parse_addresses(to))) as participants:
        mover, new = Mover(participants, limit), ",".join(link.address for link in participants.new)
        if not mover.is_needed():
            return show(f"nothing needs to move: the cluster is {new}")
        show(_plan(mover))
        retired = [link.address for link in participants.old if link not in participants.new]
        if dry_run:
            mover.check_room()
            return show(f"there is room; {', '.join(retired) or 'no shard'} would be retired")
        mover.run()
    show(
        f"moved {format_size(mover.bytes)} in {time.monotonic() - started:.1f} s, and paused"
        f" training for {mover.pause:.2f} s; the cluster is now {new}"
    )
    for address in retired:
        show(f"{address} is retired and empty, and can be stopped")


def _plan(mover: Mover) -> str:
    transfers = mover.transfers()
    rows = [
        [*own[:2], own.link.address, f"{own.rows:,}", format_size(own.bytes)] for own in transfers
    ]
    total = format_size(sum(own.bytes for own in transfers))
    lines = columns([["namespace", "table", "to", "rows", "size"], *rows], 3) if rows else ()
    return "\n".join([*lines, f"about {total} to move"])
