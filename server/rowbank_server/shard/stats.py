"""A shard's figures, for `rowbank status` and Prometheus."""

import time

from rowbank_proto.calls import MIRROR_JOB
from rowbank_proto.v1 import shard_pb2 as pb

from ..recovery.journal import Journal
from ..state.catalog import LocalTable


def collect_stats(journal: Journal, counted: dict[int, int]) -> pb.ShardStats:
    """`counted` has the rows of some generations, as they were counted without the expired ones."""
    catalog, store = journal.state.catalog, journal.state.store
    cells = catalog.cells
    size = max(catalog.owners, default=0) + 1
    hot = store.hot.stored[:size]
    warm = store.warm.stored[:size] if store.warm else 0 * hot
    cold = cells["rows"][:size] - hot - warm
    stats = pb.ShardStats()
    for local in catalog:
        if not local.hidden:
            numbers = catalog.first_slice(local)
            rows = counted.get(local.table.generation, cells["rows"][numbers].sum())
            hot_rows = min(hot[numbers].sum(), rows)
            warm_rows = min(warm[numbers].sum(), rows - hot_rows)
            table = stats.tables.add(
                namespace=local.namespace,
                name=local.name,
                generation=local.table.generation,
                step=cells["step"][local.numbers].max(initial=0),
                hot_rows=hot_rows,
                warm_rows=warm_rows,
                cold_rows=rows - hot_rows - warm_rows,
            )
            if local.table.HasField("bookmark") and _is_mirrored(journal, local) and local.numbers:
                latest = max(own.table.bookmark.latest_step for own in catalog.namesakes(local))
                table.lag_steps = max(latest - table.step, 0)
                table.lag_seconds = max(time.time() - local.table.bookmark.time, 0)
    values = {
        "hot_rows": hot.sum(),
        "warm_rows": warm.sum(),
        "cold_rows": cold.sum(),
        "hot_bytes": 4 * store.hot.used,
        "warm_bytes": 4 * store.warm.used if store.warm else 0,
        "cold_bytes": store.cold.rocks.disk_bytes(),
        "hot_budget_bytes": 4 * store.hot.arena.words,
        "warm_budget_bytes": 4 * store.warm.arena.words if store.warm else 0,
        "requested_rows": store.requested,
        "hot_hits": store.hot_hits,
        "warm_hits": store.warm_hits,
        "hot_evictions": store.hot.evictions,
        "warm_evictions": store.warm.evictions if store.warm else 0,
        "cold_reads": store.cold.reads,
        "cold_writes": store.cold.writes,
        "log_bytes": journal.log.disk_bytes(),
        "recovery_points": journal.points,
        "recovery_point_pause_seconds": journal.pause,
        "recovery_point_bytes": journal.written,
        "recovery_point_running": journal.is_taking_point(),
        "scanned_rows": store.cold.rocks.scanned,
        "files_read_ahead": store.cold.rocks.read_ahead.files,
        "free_disk_bytes": journal.directory.free,
        "retired": journal.state.moves.is_retired(),
        "moving": bool(journal.state.moves.mover),
        "staged_bytes": journal.state.staged_bytes(),
    }
    stats.values.update({name: float(value) for name, value in values.items()})
    return stats


def _is_mirrored(journal: Journal, local: LocalTable) -> bool:
    """A trainer that has carried on from a mirror is behind nothing."""
    return journal.state.writers[local.namespace].job.startswith(MIRROR_JOB)
