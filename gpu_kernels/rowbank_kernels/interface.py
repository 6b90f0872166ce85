"""The interface that the Triton, Numba and reference kernels share.

Rows live in device *buffers*: flat float32 arrays of records (see `layout`). Everything that
describes a call is a contiguous NumPy array on the host, possibly read-only, and one call covers
many tables: each *segment* has rows of one width, type and rule.

Kernels trust their arguments; the server checks requests before it builds them. Arithmetic is
FP32, and the same call always gives the same bits. Sums run in the order given, except that a GPU
adds up a very popular row's gradients in fixed chunks.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Buffer = Any  # A NumPy array on the CPU kernels; a torch tensor on the others.

KERNEL_SEGMENT = np.dtype(
    [
        ("dim", np.int64),
        ("row_type", np.int64),  # A layout.RowType.
        ("rule", np.int64),  # A layout.Rule; only `update` and `catch_up` read it.
        ("first", np.int64),  # The segment's first row, or first bag in `pool`.
        ("count", np.int64),  # How many rows or bags; may be zero.
        ("out", np.int64),  # Where its [count, dim] results start in `out`; any alignment.
    ]
)

# One record for each segment of an update. A rule reads only the fields that it needs.
_HYPER_FIELDS = (
    "lr",
    "eps",
    "beta1",  # Also the momentum of LARS, MOMENTUM and the RMSprops, and the beta of FTRL.
    "beta2",  # Also the alpha of the RMSprops.
    "rest1",  # 1 - beta1, rounded once: in FP32 the subtraction would lose four digits.
    "rest2",  # 1 - beta2. For MOMENTUM, the share of the gradient that dampening leaves.
    "unbias1",  # 1 / (1 - beta1 ** step).
    "unbias2",  # 1 / (1 - beta2 ** step).
    "l2",  # Decay that is added to the gradient: all but partial row-wise Adam and the LAMBs.
    "decay",  # Decoupled decay: row-wise Adagrad, the Adams, the LAMBs.
    "l1",  # FTRL. For the Adagrads, what a sum of zero stands for.
    "eta",  # LARS. For MOMENTUM, above zero means Nesterov momentum.
    "max_norm",  # Row-wise Adagrad; zero is off.
)
KERNEL_HYPER = np.dtype([(name, np.float32) for name in _HYPER_FIELDS])

# What the steps without a gradient have done to one row. `Kernels.catch_up` has the formulas.
KERNEL_SPAN = np.dtype(
    [
        *((name, np.float32) for name in ("keep", "shrink", "pull", "leak", "first", "second")),
        ("peak", np.float32),
        ("has_state", np.int32),  # Otherwise its state is zero, and its record may not hold any.
        ("first_node", np.int32),
        ("nodes", np.int32),
    ]
)


class Spans(NamedTuple):
    rows: NDArray[np.void]  # KERNEL_SPAN, parallel to the addresses.
    nodes: NDArray[np.float32]  # A weight and an offset for each node.


class Store(NamedTuple):
    """The rows that one call can address.

    An address `a >= 0` is the record at word `a` of `arena`; `a < 0` is the record at word `~a`
    of `scratch`, which holds rows that are not in the hot tier. Either word is a multiple of
    four. Both buffers start on 16 bytes, and neither is empty.
    """

    arena: Buffer
    scratch: Buffer


class Bags(NamedTuple):
    """Bag `b` is `addresses[starts[b] : starts[b] + lengths[b]]`, and may be empty."""

    starts: NDArray[np.int64]
    lengths: NDArray[np.int32]
    weights: NDArray[np.float32]  # Parallel to the addresses; empty if all are 1.


class RowGradients(NamedTuple):
    """Each row's gradient, still to be summed.

    Row `r` gets `scale * sum(weights[e] * values[sources[e] : sources[e] + dim])` over
    `e in range(starts[r], starts[r + 1])`. `starts[0]` need not be zero.
    """

    starts: NDArray[np.int64]
    sources: NDArray[np.int64]  # Any alignment.
    weights: NDArray[np.float32]  # Parallel to the sources; empty if all are 1.
    values: Buffer
    scale: float


class Metric(IntEnum):
    """How a row scores against a query. Higher is better."""

    DOT = 0
    COSINE = 1  # The dot product over the row's norm, or over LEAST_NORM if that is larger.
    L2 = 2  # Minus the distance.


LEAST_NORM = 1e-12


class Queries(NamedTuple):
    """Queries for rows of one kind. `in_blocks` of cpu/best.py lays them out."""

    values: Buffer  # In blocks of [dim, 16], each with 16 queries as its columns.
    dim: int
    row_type: int
    metric: int


class Hits(NamedTuple):
    """Pairs of a row and a query, by their places, with their scores."""

    rows: NDArray[np.int32]
    queries: NDArray[np.int32]
    scores: NDArray[np.float32]


class Kernels(Protocol):
    """A device's row kernels, for one thread. Calls run in order; only host results are awaited."""

    device: str
    is_host: bool  # Its buffers are NumPy arrays, so nothing is copied and no memory is reserved.

    def free_bytes(self) -> int:
        """How much of the device's memory nobody has taken."""

    def reserve(self, words: int) -> None:
        """Keep this much of the device's free memory for later calls of `empty`."""

    def check(self) -> None:
        """Raise if the device has failed for good. It does not wait for queued work."""

    def empty(self, words: int) -> Buffer:
        """Allocate on the device. Raises MemoryError if there is no room."""

    def host_empty(self, words: int) -> NDArray[np.float32]:
        """Allocate host memory that the device copies quickly (pinned, on a GPU)."""

    def upload(self, array: NDArray[np.float32]) -> Buffer:
        """Put an array on the device. It may be shared, so the caller must not use it again."""

    def send(self, array: NDArray[np.float32]) -> Buffer:
        """Like `upload`, for an array that the caller goes on reading, and that nobody changes."""

    def join(self, buffers: Sequence[Buffer]) -> Buffer:
        """A new buffer with the contents of these, one after another."""

    def download(self, buffer: Buffer) -> NDArray[np.float32]:
        """A buffer's contents on the host, possibly shared with it."""

    def download_all(self, buffers: Sequence[Buffer]) -> list[NDArray[np.float32]]:
        """The same for several, with one wait for them all."""

    def pin(self, memory: memoryview) -> None:
        """Let the device copy straight into this mapping from now on, if it can."""

    def prepare(self, dim: int, row_type: int, rule: int) -> None:
        """Compile what rows of this kind need, so that their first step does not wait.

        It may run beside any other method, on another thread.
        """

    def copy(
        self,
        source: Buffer,
        source_at: NDArray[np.int64],
        target: Buffer,
        target_at: NDArray[np.int64],
        words: NDArray[np.int64],
    ) -> None:
        """Copy records bit for bit between two buffers. All numbers are multiples of four."""

    def lookup(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        gathered: NDArray[np.void],
        pooled: NDArray[np.void],
        bags: Bags,
        out: NDArray[Any],
        wire_type: int = 0,
    ) -> None:
        """Fill `out`, on the host, with FP32 weights, or the bits of the nearest of `wire_type`.

        A `gathered` segment gives the rows at `addresses[first : first + count]`. A `pooled`
        segment gives the weighted sums of bags `first` to `first + count`. Together the segments
        cover `out`.
        """

    def score(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        queries: Queries,
        floors: NDArray[np.float32],
    ) -> Hits:
        """Score every row against every query, and return the pairs not below the query's floor.

        A score sums over the columns in order, so it depends on nothing but its row and query.
        """

    def update(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        hyper: NDArray[np.void],
        gradients: RowGradients,
        noise: NDArray[np.uint32],
    ) -> None:
        """Sum each row's gradient and apply its segment's rule, to weights and state in place.

        The addresses are distinct. A row whose address is `SKIP` is left out. FP16 and BF16
        weights are rounded stochastically from `noise[row]`, which is empty if all rows are FP32:

            bits = mix32(noise[row] + column * 0x9E3779B9)    in uint32
            mix32(x): x ^= x >> 16; x *= 0x7FEB352D; x ^= x >> 15; x *= 0x846CA68B; x ^= x >> 16

        With `m` the FP32 bit pattern of the weight's magnitude, the stored magnitude is

            BF16: min(m + (bits >> 16), 0x7F7F0000) & 0xFFFF0000
            FP16, 2**-14 and above: min(m + (bits >> 19), 0x477FE000) & 0xFFFFE000
            FP16, below: ((trunc(magnitude * 2**37) + (bits >> 19)) >> 13) * 2**-24

        so a weight saturates rather than becoming infinite. The sign bit is kept.
        """

    def catch_up(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        spans: Spans,
        noise: NDArray[np.uint32],
        out: tuple[Buffer, NDArray[np.int64]] | None = None,
    ) -> None:
        """Apply each row's span to its record in place, or put just its weights in `out`.

        That is a buffer, with each row's place in it. A row whose address is `SKIP` is left out.
        With `m`, `v` and `third` the state that `layout.moments_of` finds:

            third = max(third, peak * v) under AMSGrad, which then has it for the `v` below
            w' = keep * w - (shrink * w + pull * m + sum(weight * m / (sqrt(v) + offset)))
            m' = leak * w + first * m;  v' = second * v;  any other third' = second * third

        16-bit weights are rounded as in `update` or, if `noise` is empty, to the nearest.
        """


SKIP = np.iinfo(np.int64).min
