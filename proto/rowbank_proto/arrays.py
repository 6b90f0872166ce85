"""The layouts of the arrays in bulk messages."""

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidInput

WIRE_SEGMENT = np.dtype([("cell", "<i8"), ("ids", "<i8"), ("bags", "<i8")])
ROWS_FORM = -1  # As a segment's `bags`.

# Every step carries these for each cell, and a rule ignores those that it does not read. A shard
# refuses the step if the table has another `rule`. `moves_idle_rows` is 1 if rows without a
# gradient take the step too, and `sparse_adam` is 1 for SparseAdam's use of `eps`. `l2` is weight
# decay that is added to the gradient, and `decay` is decoupled. `initial_sum` is Adagrad's, `alpha`
# is RMSprop's, `eta` is LARS's, and `beta` and `l1` are FTRL's.
HYPER_NAMES = (
    *("rule", "moves_idle_rows", "lr", "lr_decay", "eps", "sparse_adam", "initial_sum"),
    *("beta1", "beta2", "momentum", "dampening", "nesterov", "alpha", "eta", "beta"),
    *("l1", "l2", "decay", "max_norm"),
)
WIRE_HYPER = np.dtype([(name, "<f8") for name in HYPER_NAMES])

# What a row carries besides its record, in scans and loads.
HISTORY = np.dtype([("step", "<u8"), ("count", "<u4"), ("flags", "<u4")])
STORED = 1  # The id has a row. Otherwise it has only an admission count, or is deleted.
DELETED = 2


def value_type(wire_type: int) -> type[np.generic]:
    """The NumPy type that carries vectors; FP16 and BF16 travel as their bits."""
    if wire_type not in (0, 1, 2):
        raise InvalidInput(f"wire type {wire_type} is unknown")
    return np.uint16 if wire_type else np.float32


def vector_counts(segments: NDArray[np.void]) -> NDArray[np.int64]:
    return np.where(segments["bags"] == ROWS_FORM, segments["ids"], segments["bags"])


def starts_of(counts: NDArray[np.integer]) -> NDArray[np.int64]:
    """Where each block starts, when blocks of these sizes are laid end to end."""
    return counts.cumsum(dtype=np.int64) - counts
