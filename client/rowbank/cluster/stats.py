"""The figures behind `cluster.stats()` and `rowbank status`."""

from typing import Any

from rowbank_proto.errors import Error
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.connection import Connection
from ..net.link import Link

_TIERS = ("hot_rows", "warm_rows", "cold_rows")
PATIENCE_SECONDS = 5.0  # For a shard that takes the call and is slow to answer.


def _ask(link: Link, timeout: float) -> pb.ShardStats | str:
    try:
        if not link.identity:
            link.greet(timeout, patient=False)
        return link.call("Stats", pb.StatsRequest(), timeout, patient=False)
    except Error as error:
        return str(error)


def _replies(connection: Connection, timeout: float) -> dict[Link, pb.ShardStats | str]:
    """Those of the listed shards, and of any others that are in their roster."""

    def ask(links: list[Link]) -> dict[Link, pb.ShardStats | str]:
        return dict(zip(links, connection.each(lambda link: _ask(link, timeout), links)))

    if connection.by_identity:  # It has greeted them, and follows moves by itself.
        return ask(connection.links)
    replies = ask(connection.links)
    while True:
        roster = max((link.info.whereabouts.roster for link in replies), key=lambda own: own.number)
        known = {name for link in replies for name in (link.identity, link.address)}
        new = [
            own.address for own in roster.members if known.isdisjoint([own.identity, own.address])
        ]
        if not new:
            break
        replies |= ask(list(map(connection.fleet.dial, new)))
    # A listed shard that has been retired and stopped is not missed.
    answered, members = {link.identity for link in replies}, {m.identity for m in roster.members}
    is_whole = bool(members) and members <= answered
    return {link: reply for link, reply in replies.items() if link.identity or not is_whole}


def collect_stats(connection: Connection, timeout: float | None = None) -> dict[str, Any]:
    """Ask every shard for its figures. The connection need not have greeted them."""
    timeout = timeout or min(connection.options.timeout, PATIENCE_SECONDS)
    shards: list[dict[str, Any]] = []
    namespaces: dict[str, dict[str, dict[str, float]]] = {}
    first: dict[str, Link] = {}
    for link, reply in _replies(connection, timeout).items():
        if not isinstance(reply, str) and first.setdefault(link.identity, link) is not link:
            twin = first[link.identity].address
            reply = f"{link.address} is the same shard as {twin}, or a copy of its data directory"
        shard: dict[str, Any] = {"address": link.address, "up": not isinstance(reply, str)}
        shards.append(shard)
        if isinstance(reply, str):
            shard["error"] = reply
            continue
        for name in ("identity", "host", "device", "durability", "version"):
            shard[name] = getattr(link.info, name)
        shard["transport"] = link.transports.name
        if link.info.pair:
            shard["pair"], shard["primary"] = link.info.pair, link.transports.address
        for name, value in sorted(reply.values.items()):
            shard[name] = value if name.endswith("seconds") else int(value)
        requested = shard["requested_rows"]
        shard["hit_rate"] = shard["hot_hits"] / requested if requested else None
        for table in reply.tables:
            tables = namespaces.setdefault(table.namespace, {})
            totals = tables.setdefault(table.name, dict.fromkeys(("step", "rows", *_TIERS), 0))
            totals["step"] = max(totals["step"], table.step)
            if table.HasField("lag_steps"):
                totals["lag_steps"] = max(totals.get("lag_steps", 0), table.lag_steps)
                totals["lag_seconds"] = max(totals.get("lag_seconds", 0), table.lag_seconds)
            for tier in _TIERS:
                totals[tier] += getattr(table, tier)
                totals["rows"] += getattr(table, tier)
    client = {
        name: sum(getattr(link, name) for link in connection.dialled)
        for name in ("calls", "bytes_sent", "bytes_received")
    }
    tables = namespaces.get(connection.options.namespace, {})
    return {"shards": shards, "tables": tables, "namespaces": namespaces, "client": client}
