"""One batch's way to the shards, and back into one output.

Importing this loads Numba, so a lookup does it on first use, and `import rowbank` stays quick.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.distinct import table_for
from rowbank_kernels.cpu.spanning import spanning
from rowbank_kernels.routing import bucketize, gathering
from rowbank_kernels.routing.records import EXPANSION
from rowbank_proto.arrays import WIRE_SEGMENT, starts_of
from rowbank_proto.errors import InvalidInput, LimitExceeded

from ..net.link import Link
from ..net.workers import threads_for
from ..utils.checks import float_array
from .inputs import Inputs
from .layout import Layout
from .messages import Carried, Floats, Share, messages_of, runs_of
from .repeats import find_repeats

ByShard = dict[Link, list[Carried]]

_NO_PLACES = np.empty(0, np.int64)
_VALUES_AN_ID = 2  # Routing an id takes about as long as copying this many values does, or longer.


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

        numbers, repeats = layout.segment_numbers, find_repeats(inputs)
        self.counts = counts = np.zeros(bags, np.int32)
        self.origins = origins = np.empty(entries if weighted or len(repeats) else 0, np.int32)
        self.inverse = np.empty(entries, np.int32)
        ids, distinct = np.empty(entries, np.int64), np.empty(entries, np.int64)
        batch = (numbers, layout.bucket_maps, self.offsets, inputs.values, segments)

        def sort(own: NDArray[np.void]) -> None:
            bucketize.bucketize(own, *batch, ids, origins)
            given = (segments, counts, ids, origins, repeats, value_bytes, weighted, rows_only)
            bucketize.choose_forms(own, numbers, *given, table_for(longest), distinct, self.inverse)

        threads = threads_for(_VALUES_AN_ID * entries)
        parts = [lanes] if threads == 1 else np.array_split(lanes, min(4 * threads, len(lanes)))
        layout.workers.spread(
            lambda own: bucketize.count_entries(own, *batch, counts), parts, threads
        )
        bucketize.place_entries(segments)
        layout.workers.spread(sort, parts, threads)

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
        self.messages = {link: messages_of(share) for link, share in self.shares.items()}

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

    def blanks(self) -> ByShard:
        """New arrays for the values of every message."""
        return {
            link: [
                Carried(segments, np.empty(own.values, np.float32)) for own, segments in messages
            ]
            for link, messages in self.messages.items()
        }

    def _of(self, link: Link, own: slice, lanes: Any = None) -> tuple[Any, Any, Any, Any, Any, Any]:
        segments, lanes = (
            self.segments[self.layout.shards[link]][own],
            self.lanes if lanes is None else lanes,
        )
        return lanes, segments, self.offsets, self.counts, self.inverse, self.origins

    def _addressed(self, link: Link, own: slice, parts: list[Floats]) -> tuple[Any, Floats]:
        """The places and the values that a kernel needs for those segments of a share."""
        if len(parts) == 1:
            return _NO_PLACES, parts[0]
        (values, starts), dim = spanning(parts), self.shares[link].dims[own.start]
        places = [np.arange(start, start + len(part), dim) for start, part in zip(starts, parts)]
        return np.concatenate(places), values

    def merge(self, replies: dict[Link, list[Callable[[], Floats]]], bags: Floats) -> None:
        """Add up the replies, each as soon as it has come. Every thread takes some of the bags."""
        runs = [
            (turn, link, *run)
            for link, own in replies.items()
            for turn, run in enumerate(
                runs_of([(m.segments, r) for m, r in zip(self.messages[link], own)])
            )
        ]
        if self.layout.is_disjoint:  # Otherwise the shards' order is that of the sums.
            runs.sort(key=lambda run: run[0])
        threads = threads_for(len(bags))

        def merge(part: int) -> None:
            for _, link, own, waits in runs:
                values = self._addressed(link, own, [wait() for wait in waits])
                gathering.merge(*self._of(link, own), self.weights, *values, part, threads, bags)

        self.layout.workers.spread(merge, range(threads), threads)

    def patch(
        self, link: Link, own: slice, changed: NDArray[np.int32], fresh: Floats, reply: Floats
    ) -> None:
        gathering.patch(*self._of(link, own)[:2], changed, fresh, reply)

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

    def split(self, wire: ByShard, gradient: Floats, scale: float, bounds: Floats) -> None:
        """Write those shards' gradients into `wire`. `bounds` has one for each lane."""
        runs = [(link, *run) for link, carried in wire.items() for run in runs_of(carried)]
        threads, parts = threads_for(len(gradient)), []
        for link, own, arrays in runs:
            given = (*self._of(link, own), self.weights, *self._addressed(link, own, arrays))
            count = own.stop - own.start
            cuts = min(count, 1 if len(runs) % threads == 0 else threads)
            edges = itertools.pairwise(count * at // cuts for at in range(cuts + 1))
            parts += [(*given, gradient, scale, bounds, *span) for span in edges]
        self.layout.workers.spread(lambda part: gathering.split(*part), parts, threads)

    def feature_splitter(self, wire: ByShard, scale: float) -> Callable[[int, Floats, int], None]:
        """What writes one feature's part of `wire` from its own gradient and that one's stride."""
        lanes, unbounded = _copy(self.lanes), np.full(len(self.lanes), np.inf, np.float32)
        lanes["out"], strides, found = self.layout.lane_columns, lanes["stride"], {}
        for link, carried in wire.items():
            for own, arrays in runs_of(carried):
                given = (
                    *self._of(link, own, lanes),
                    self.weights,
                    *self._addressed(link, own, arrays),
                )
                found.update(
                    {(link, at): (given, at - own.start) for at in range(own.start, own.stop)}
                )

        def split(feature: int, gradient: Floats, stride: int) -> None:
            parts = []
            for link, place, lane in self.layout.segments_of_features[feature]:
                (given, at), strides[lane] = found[link, place], stride
                parts.append((*given, gradient, scale, unbounded, at, at + 1))
            threads = threads_for(int(self.shape.bags[feature]) * self.layout.widths[feature])
            self.layout.workers.spread(lambda part: gathering.split(*part), parts, threads)

        return split

    def weight_gradients(self, replies: ByShard, gradient: Floats) -> Floats:
        if self.shape.expansion is not None:
            gradient = self.collapse(gradient, 1.0, np.full(len(self.shape.bags), np.inf, "f4"))
        out = np.zeros(len(self.weights), np.float32)
        for link, carried in replies.items():
            for own, arrays in runs_of(carried):
                values = self._addressed(link, own, arrays)
                gathering.weight_gradients(*self._of(link, own), *values, gradient, out)
        return out
