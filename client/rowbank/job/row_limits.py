"""The trainer's part in `max_rows`: choosing which steps' rows expire, from the shards' counts."""

import collections
from collections.abc import Sequence

from rowbank_proto.limits import MAX_AGES
from rowbank_proto.v1 import shard_pb2 as pb


def horizons_after(verdicts: Sequence[pb.Verdict]) -> dict[str, int]:
    """For each table: the oldest steps' rows go, for as long as `max_rows` others remain.

    Each shard tells of its first MAX_AGES steps, so that many of the table's are known exactly.
    Going no further makes the result the same in every layout.
    """
    horizons = {}
    for name in {name for verdict in verdicts for name in verdict.ages}:
        reports = [verdict.ages[name] for verdict in verdicts if name in verdict.ages]
        spare = sum(report.rows for report in reports) - reports[0].max_rows
        counts = collections.Counter[int]()
        for report in reports if spare > 0 else ():
            counts.update(dict(zip(report.steps, report.counts)))
        for step in sorted(counts)[:MAX_AGES]:
            if (spare := spare - counts[step]) < 0:
                break
            horizons[name] = step + 1
    return horizons
