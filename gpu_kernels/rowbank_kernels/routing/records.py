"""The records that describe a batch's way to the shards, for the trainer's kernels.

A *lane* is one feature on one column slice of its table. A *segment* is the ids of a lane that
one shard holds. Segments are ordered by shard, so those of one share are consecutive.
"""

import numpy as np


def _record(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])


LANE = _record(
    "dim",
    "mean",
    "limit",  # Valid ids are below this; zero admits every id.
    "segments",  # How many segments it has.
    "first_segment",  # Where their numbers are listed.
    "bucket_map",  # Where its map from bucket to segment starts.
    "first_bag",
    "bags",
    "out",  # Bag b's result is at `out + b * stride`.
    "stride",
)

ROUTED_SEGMENT = _record(
    "lane",
    "opens",  # It is the lane's first segment, so it overwrites the output.
    "closes",  # It is the lane's last segment, so it divides means.
    "first_count",  # Where it lists how many of each bag's ids it holds.
    "first_entry",
    "entries",  # How many of the lane's ids it holds, repeats included.
    "pooled",  # It travels as bags, not as distinct rows.
    "ids",  # How many ids travel.
    "vectors",  # How many vectors travel: non-empty bags, or distinct rows.
)

# A feature of a variable batch: its distinct bags start at `block`, its output at `column`.
EXPANSION = _record("block", "dim", "column", "first_index")
