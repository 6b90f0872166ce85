"""The figures behind `cluster.stats()` and `rowbank status`."""

from typing import Any

from rowbank_proto.errors import Error
from rowbank_proto.v1 import shard_pb2 as pb

from .net.connection import Connection
from .net.link import Link

_TIERS = ("hot_rows", "warm_rows", "cold_rows")
PATIENCE_SECONDS = 5.0  # For a shard that takes the call and is slow to answer.


def _ask(link: Link, timeout: float) -> pb.ShardStats | str:
    try:
        if not link.identity:
            link.greet(timeout, patient=False)
        return link.call("Stats", pb.StatsRequest(), timeout, patient=False)
    except Error as error:
        return str(error)


def collect_stats(connection: Connection, timeout: float | None = None) -> dict[str, Any]:
    """Ask every shard for its figures. The connection need not have greeted them."""
    timeout = timeout or min(connection.options.timeout, PATIENCE_SECONDS)
    shards: list[dict[str, Any]] = []
    namespaces: dict[str, dict[str, dict[str, float]]] = {}
    first: dict[str, Link] = {}
    for link, reply in zip(connection.links, connection.each(lambda link: _ask(link, timeout))):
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
        name: sum(getattr(link, name) for link in connection.links)
        for name in ("calls", "bytes_sent", "bytes_received")
    }
    tables = namespaces.get(connection.options.namespace, {})
    return {"shards": shards, "tables": tables, "namespaces": namespaces, "client": client}
