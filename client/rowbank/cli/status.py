"""`rowbank status`."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from rowbank_proto.sizes import format_size

from ..cluster.stats import PATIENCE_SECONDS, collect_stats
from ..net.connection import Connection
from ..net.options import Options, make_options, parse_addresses
from ..utils.checks import number
from .text import columns, inert, show

_TIERS = ("hot", "warm", "cold")


def status(
    shards: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESSES", help="As HOST:PORT,HOST:PORT.", show_default="$ROWBANK_SHARDS"
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until Ctrl-C.")] = False,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="Between the reports of --watch.")
    ] = 2.0,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, a line for each report.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="After which a silent shard counts as down.")
    ] = PATIENCE_SECONDS,
) -> None:
    """Show shards and tables. Exits with 1 if a shard is down.

    Takes its token and certificates from ROWBANK_TOKEN, ROWBANK_TOKEN_FILE and ROWBANK_TLS_*.
    """
    interval = min(number(interval, "--interval", positive=True), 1e8)
    addresses = parse_addresses(shards)
    options = make_options(timeout=timeout, read_only=True)
    healthy = False
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            stats = _collect(addresses, options)
            healthy = all(shard["up"] for shard in stats["shards"])
            if as_json:
                typer.echo(json.dumps(stats, indent=None if watch else 2))
            else:
                clear = "\x1b[H\x1b[J" if watch and sys.stdout.isatty() else ""
                stamp = [time.strftime("%H:%M:%S")] if watch else []
                show(clear + "\n".join([*stamp, *_report(stats)]) + "\n" * watch)
            if not watch:
                break
            time.sleep(interval)
    raise typer.Exit(0 if healthy else 1)


def _collect(addresses: list[str], options: Options) -> dict[str, Any]:
    # A new connection each time, since a shard may come back with other flags or another directory.
    with contextlib.closing(Connection(addresses, options)) as connection:
        return collect_stats(connection, options.timeout)


def _report(stats: dict[str, Any]) -> Iterator[str]:
    shards = stats["shards"]
    tiers = [t for t in _TIERS if t != "warm" or any(s.get("warm_budget_bytes") for s in shards)]
    counts = [f"{tier}_rows" for tier in tiers]
    headings = ["shard", "state", "device", "transport", *(f"{tier} rows" for tier in tiers)]
    headings += ["hot memory", "hits", "disk", "log"]
    yield from columns([headings, *(_shard_row(shard, counts) for shard in shards)], 4)
    yield ""
    if pairs := [_pair_row(shard) for shard in shards if "pair" in shard]:
        yield from columns([["pair", "primary", "standby", "etcd"], *pairs], 4)
        yield ""
    tables = [
        [namespace, name, *(f"{table[key]:,}" for key in ("step", "rows", *counts)), *_lag(table)]
        for namespace, tables in sorted(stats["namespaces"].items())
        for name, table in sorted(tables.items())
    ]
    headings = ["namespace", "table", "step", "rows", *tiers]
    headings += ["mirror's lag"] * any(len(row) > len(headings) for row in tables)
    errors = [shard["error"] for shard in shards if not shard["up"]]
    if tables:
        yield from columns([headings, *tables], 2)
        if errors:
            yield from ("", "Rows on shards that are down are not counted.")
    elif not errors:
        yield "There are no tables."
    yield from map(inert, errors)
    for shard in shards:
        if shard.get("retired"):
            yield inert(f"{shard['address']} is retired and empty, and can be stopped.")


def _pair_row(shard: dict[str, Any]) -> list[str]:
    behind = f"none in sync: {shard['pair_lag_changes']:,} changes behind"
    standby = "in sync" if shard["pair_in_sync"] else behind if shard["pair_peer_up"] else "none"
    return [shard["pair"], shard["primary"], standby, "up" if shard["pair_arbiter_up"] else "down"]


def _lag(table: dict[str, Any]) -> list[str]:
    mirrored = "lag_steps" in table
    return [f"{table['lag_steps']:,} steps, {table['lag_seconds']:,.1f} s"] if mirrored else []


def _shard_row(shard: dict[str, Any], counts: list[str]) -> list[str]:
    if not shard["up"]:
        return [shard["address"], "down"]
    return [
        shard["address"],
        "retired" if shard.get("retired") else "moving" if shard.get("moving") else "up",
        shard["device"],
        shard["transport"],
        *(f"{shard[key]:,}" for key in counts),
        f"{format_size(shard['hot_bytes'])} of {format_size(shard['hot_budget_bytes'])}",
        "-" if shard["hit_rate"] is None else f"{shard['hit_rate']:.1%}",
        format_size(shard["cold_bytes"]),
        format_size(shard["log_bytes"]),
    ]
