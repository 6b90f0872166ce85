"""One batch's way to the shards, and back into one output.

Importing this loads Numba, so a lookup does it on first use, and `import rowbank` stays quick.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.distinct import table_for
from rowbank_kernels.routing import bucketize, gathering
from rowbank_kernels.routing.records import EXPANSION
from rowbank_proto.arrays import WIRE_SEGMENT, starts_of
from rowbank_proto.errors import InvalidInput, LimitExceeded

from ..net.link import Link
from ..utils.checks import float_array
from .inputs import Inputs
from .layout import Layout
from .messages import Share

Floats = NDArray[np.float32]


class OutputShape(NamedTuple):
    """Where each feature's bags go.

    They are the columns of one matrix, or else a block each in a flat buffer. A variable batch's
    blocks are then expanded into a matrix.
    """

    bags: NDArray[np.int64]
    starts: NDArray[np.int64]
    strides: NDArray[np.int64]
    size: int
    output: tuple[int, ...]
    expansion: NDArray[np.void] | None = None
    indices: NDArray[np.int64] | None = None

    def only(self, features: NDArray[np.int64]) -> "OutputShape":
        expansion = None if self.expansion is None else self.expansion[features]
        own = (self.bags[features], self.starts[features], self.strides[features])
        return OutputShape(*own, self.size, self.output, expansion, self.indices)


def shape_of(layout: Layout, inputs: Inputs, blocks: bool) -> OutputShape:
    bags, dims = inputs.strides[layout.places(inputs.keys)], layout.dims
    width, samples = layout.width, int(bags[0])
    if not blocks and inputs.inverse is None and len(set(bags.tolist())) == 1:
        return OutputShape(bags, layout.columns, layout.strides, samples * width, (samples, width))
    starts, size = starts_of(bags * dims), int(bags @ dims)
    if inputs.inverse is None:
        return OutputShape(bags, starts, dims, size, (size,))
    keys, indices = inputs.inverse
    samples, expansion = indices.shape[1], np.empty(len(dims), EXPANSION)
    expansion["block"], expansion["dim"], expansion["column"] = starts, dims, layout.columns
    expansion["first_index"] = layout.places(keys, "inverse_indices") * samples
    return OutputShape(bags, starts, dims, size, (samples, width), expansion, indices.flatten())


def _weights_of(inputs: Inputs) -> Floats:
    if inputs.weights is None:
        return np.empty(0, np.float32)
    return float_array(inputs.weights, "weights").copy()


def _copy(records: NDArray[np.void]) -> NDArray[np.void]:
    """NumPy would copy them field by field."""
    return records.view(np.int64).copy().view(records.dtype)


class Route:
    """A batch as a share for each shard. The caller's tensors may change, so none is kept."""

    def __init__(
        self, layout: Layout, inputs: Inputs, shape: OutputShape, value_bytes: int, rows_only: bool
    ) -> None:
        self.layout, self.shape, self.offsets = layout, shape, inputs.offsets
        self.weights = _weights_of(inputs)
        self.sums: list[Any] | None = None  # For a trainer that pools on its GPU; see sums.py.
        self.lanes = lanes = _copy(layout.lanes)
        self.segments = segments = _copy(layout.segments)
        first_bags = starts_of(inputs.strides)[layout.places(inputs.keys)]
        features = (first_bags, shape.bags, shape.starts, shape.strides)
        entries, longest, bags = bucketize.place(
            layout.feature_of_lane, layout.lane_columns, *features, self.offsets, lanes, segments
        )
        weighted = inputs.weights is not None
        self._check(inputs, entries)

        numbers = layout.segment_numbers
        self.counts = counts = np.zeros(bags, np.int32)
        self.origins = np.empty(entries if weighted else 0, np.int32)
        self.inverse = np.empty(entries, np.int32)
        ids, distinct = np.empty(entries, np.int64), np.empty(entries, np.int64)
        batch = (self.offsets, inputs.values)
        bucketize.bucketize(
            lanes, numbers, layout.bucket_maps, *batch, segments, counts, ids, self.origins
        )
        space = (table_for(longest), distinct, self.inverse)
        bucketize.choose_forms(
            lanes, numbers, segments, counts, ids, value_bytes, weighted, rows_only, *space
        )

        self.shares: dict[Link, Share] = {}
        for link, span in layout.shards.items():
            own, on_wire = segments[span], np.empty(span.stop - span.start, WIRE_SEGMENT)
            described = (layout.handles[span], on_wire.view(np.int64))
            count, pooled, values, first = bucketize.measure(lanes, own, *described)
            wire: Any = (np.empty(count if first < 0 else 0, np.int64), np.empty(pooled, np.int32))
            wire += (np.empty(count if weighted and pooled else 0, np.float32),)
            bucketize.emit(lanes, own, counts, ids, distinct, self.origins, self.weights, *wire)
            if first >= 0:
                wire = (ids[first : first + count], *wire[1:])
            self.shares[link] = Share(on_wire, *wire, layout.segment_dims[span], values)  # type: ignore[call-arg]

    def reweighed(self, inputs: Inputs) -> "Route":
        """A copy with other weights. The shards must pool nothing, so that no weights travel."""
        route = copy.copy(self)
        route.weights = _weights_of(inputs)
        return route

    def _check(self, inputs: Inputs, entries: int) -> None:
        if max(entries, len(inputs.values)) >= 2**31:
            raise LimitExceeded(f"a batch has {entries} ids; the limit is {2**31 - 1}")
        while (at := bucketize.first_out_of_range(self.lanes, self.offsets, inputs.values)) >= 0:
            feature = self.layout.features[self.layout.feature_of_lane[at]]
            first, bags = self.lanes["first_bag"][at], self.lanes["bags"][at]
            ids = inputs.values[self.offsets[first] : self.offsets[first + bags]]
            try:
                feature.table.check_ids(ids)
            except InvalidInput as error:
                raise InvalidInput(f"feature {feature.key!r}: {error}") from None
            self.lanes["limit"][at] = feature.table.spec.num_embeddings  # The table has grown.

    def _of(self, link: Link) -> tuple[Any, Any, Any, Any, Any, Any]:
        segments = self.segments[self.layout.shards[link]]
        return self.lanes, segments, self.offsets, self.counts, self.inverse, self.origins

    def merge(self, link: Link, reply: Floats, bags: Floats) -> None:
        """Add a shard's reply to the bags. Call this for every shard, in the order of `shares`."""
        gathering.merge(*self._of(link), self.weights, reply, bags)

    def patch(self, link: Link, changed: NDArray[np.int32], fresh: Floats, reply: Floats) -> None:
        gathering.patch(*self._of(link)[:2], changed, fresh, reply)

    def expand(self, bags: Floats, out: Floats) -> None:
        shape: Any = self.shape
        samples, width = shape.output
        gathering.expand(shape.expansion, shape.indices, bags, samples, width, out)

    def collapse(self, gradient: Floats, scale: float, bounds: Floats) -> Floats:
        """The gradient of a variable batch's distinct bags. `bounds` has one for each feature."""
        shape: Any = self.shape
        bags, (samples, width) = np.zeros(shape.size, np.float32), shape.output
        gathering.collapse(
            shape.expansion, shape.indices, gradient, samples, width, scale, bounds, bags
        )
        return bags

    def split(
        self, link: Link, gradient: Floats, scale: float, bounds: Floats, wire: Floats
    ) -> None:
        """Write a shard's share of the gradient into `wire`. `bounds` has one for each lane."""
        gathering.split(*self._of(link), self.weights, gradient, scale, bounds, wire)

    def weight_gradients(self, replies: dict[Link, Floats], gradient: Floats) -> Floats:
        if self.shape.expansion is not None:
            gradient = self.collapse(gradient, 1.0, np.full(len(self.shape.bags), np.inf, "f4"))
        out = np.zeros(len(self.weights), np.float32)
        for link, reply in replies.items():
            gathering.weight_gradients(*self._of(link), reply, gradient, out)
        return out
