"""A shard's part in `max_rows`: it reports its rows' ages, and the trainer picks the horizon."""

from collections.abc import Mapping

import numpy as np

from rowbank_proto.arrays import STORED
from rowbank_proto.limits import MAX_AGES
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.shard_state import ShardState
from ..state.staged_messages import StagedMessage
from .snapshots import ShardSnapshot


def report_ages(state: ShardState, messages: list[StagedMessage], verdict: pb.Verdict) -> None:
    """Add those of the step's tables to its verdict."""
    catalog, numbers = state.catalog, set[int]()
    for cells in (message.share.segments["cell"] for message in messages):
        numbers.update(cells[catalog.cells["max_rows"][cells] > 0].tolist())
    for local in {catalog.owners[number] for number in numbers}:
        if not (own := catalog.first_slice(local)):
            continue
        for number in set(own) - catalog.ages.counted.keys():
            _count(state, number)
        live, report = list(map(catalog.ages.live, own)), verdict.ages[local.name]
        report.max_rows = local.table.spec.max_rows
        report.rows = sum(int(counts[1].sum()) for counts in live)
        oldest = np.hstack([counts[:, np.flatnonzero(counts[1])[:MAX_AGES]] for counts in live])
        steps, places = np.unique(oldest[0], return_inverse=True)
        report.steps[:] = steps[:MAX_AGES].tolist()
        report.counts[:] = np.bincount(places, oldest[1])[:MAX_AGES].astype(np.int64).tolist()


def raise_horizons(state: ShardState, namespace: str, horizons: Mapping[str, int]) -> None:
    cells = state.catalog.cells
    for name, horizon in horizons.items():
        if (local := state.catalog.named(namespace, name)) and local.table.spec.max_rows:
            for number in local.numbers:
                reachable = min(horizon, int(cells["step"][number]))
                cells["horizon"][number] = max(cells["horizon"][number], reachable)


def _count(state: ShardState, number: int) -> None:
    """Read a cell that has just been given `max_rows`, or has lost buckets in a move."""
    state.store.settle()
    ages, handle = state.catalog.ages, int(state.catalog.cells["handle"][number])
    snapshot = ShardSnapshot(state, {number: -1})
    snapshot.cell(handle).horizon = 0
    try:
        ages.start([number])
        for _, _, history in snapshot.pages(handle):
            ages.add_steps(number, history["step"][history["flags"] & STORED > 0], 1)
    except BaseException:
        ages.restore(number, None)
        raise
    finally:
        snapshot.close()
