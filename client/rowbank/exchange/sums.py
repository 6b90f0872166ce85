"""A route as sums over matrices, which torch works out on the trainer's GPU.

The lanes of each width are handled together. Their shards' *vectors* are summed into a *row* for
each bag. A variable batch then *picks* a row for each sample, and the results take their places
in the output. A gradient goes the same way back. Every sum has a fixed order, so results repeat.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.routing.terms import list_terms, order_by
from rowbank_proto.arrays import starts_of

from .route import Route

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, torch.Tensor]


class Sums(NamedTuple):
    """The lanes of one width."""

    dim: int
    segments: NDArray[np.intp]  # Those of the route, whose vectors follow one another.
    sizes: tuple[int, int]  # How many vectors there are, and rows.
    rows: NDArray[np.int32]  # Each term's row,
    vectors: NDArray[np.int32]  # its vector,
    sources: NDArray[np.int32]  # and the place of its weight in the batch, if there are weights.
    lanes: NDArray[np.intp]  # Each result's lane.
    fixed: Arrays  # "divisors", "picks" and "places", where they are needed.

    def forward(self, weights: NDArray[np.float32]) -> Arrays:
        return self.fixed | self._terms(self.rows, self.sizes[1], self.vectors, weights)

    def backward(self, weights: NDArray[np.float32]) -> Arrays:
        arrays = self.fixed | self._terms(self.vectors, self.sizes[0], self.rows, weights)
        if "picks" in arrays:
            arrays["samples"], arrays["sample_starts"] = sorted_by(
                arrays.pop("picks"), self.sizes[1]
            )
        return arrays

    def _terms(self, into: Any, count: int, taken: Any, weights: NDArray[np.float32]) -> Arrays:
        order, starts = sorted_by(into, count)
        arrays: Arrays = {"terms": taken.take(order), "starts": starts}
        if len(self.sources):
            arrays["weights"] = np.append(weights, np.float32(1)).take(self.sources.take(order))
        return arrays


def sorted_by(keys: NDArray[np.int32], count: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The keys' stable order, and where each of `count` values starts in it."""
    starts, order = np.zeros(count + 2, np.int32), np.empty(len(keys), np.int32)
    order_by(keys, starts, order)
    return order, starts[:count]


def sums_of(route: Route) -> list[Sums]:
    """What the route's `merge` and `split` do. They are worked out once, and kept with it."""
    if route.sums is None:
        route.sums = [_sums(route, dim) for dim in np.unique(route.lanes["dim"]).tolist()]
    return route.sums


def _sums(route: Route, dim: int) -> Sums:
    shape, layout = route.shape, route.layout
    own = np.flatnonzero(route.lanes["dim"] == dim)
    own = own[np.argsort(route.lanes["out"][own], kind="stable")]
    lanes, first_rows = route.lanes[own], np.zeros(len(route.lanes), np.int64)
    # Rows are in the order of the output, so that with one width they are the output.
    across = shape.expansion is None and len(shape.output) == 2
    first_rows[own] = np.arange(len(own)) if across else starts_of(lanes["bags"])
    step, count = len(own) if across else 1, int(lanes["bags"].sum())
    segments = np.flatnonzero(route.lanes["dim"][route.segments["lane"]] == dim)
    routed = route.segments[segments]
    rows, vectors, sources = np.empty((3, routed["entries"].sum()), np.int32)
    sources = sources[: len(sources) if len(route.weights) else 0]
    given = (routed, route.counts, route.inverse, route.origins, route.lanes["bags"].copy())
    terms = list_terms(*given, first_rows, np.full(len(first_rows), step), rows, vectors, sources)

    if across:
        lane, bag = np.tile(np.arange(step), count // step), np.arange(count) // step
    else:
        lane = np.repeat(np.arange(len(own)), lanes["bags"])
        bag = np.arange(count) - first_rows[own][lane]
    fixed: Arrays = {}
    if lanes["mean"].any():
        sizes = np.diff(route.offsets).take(lanes["first_bag"][lane] + bag).clip(1)
        fixed["divisors"] = np.where(lanes["mean"][lane], sizes, 1).astype(np.float32)
    if shape.expansion is None:
        places = lanes["out"][lane] + bag * lanes["stride"][lane]
    else:
        features, indices = shape.expansion[layout.feature_of_lane[own]], shape.indices
        samples, width = np.arange(shape.output[0])[:, None], shape.output[1]
        assert indices is not None
        picks = first_rows[own] + indices.take(features["first_index"] + samples)
        fixed["picks"], lane = picks.astype(np.int32).ravel(), np.tile(range(len(own)), len(picks))
        places = (samples * width + features["column"] + layout.lane_columns[own]).ravel()
    whole = len(places) * dim == np.prod(shape.output)
    if not (whole and np.array_equal(places, np.arange(0, len(places) * dim, dim))):
        fixed["places"] = places
    sizes = (int(routed["vectors"].sum()), count)
    return Sums(
        dim, segments, sizes, rows[:terms], vectors[:terms], sources[:terms], own[lane], fixed
    )


def add_up(matrix: torch.Tensor, terms: Any, starts: Any, weights: Any = None) -> torch.Tensor:
    """For each start, the sum of the matrix's rows that its terms name."""
    if not len(terms):
        return matrix.new_zeros(len(starts), matrix.shape[1])
    return torch.nn.functional.embedding_bag(
        terms, matrix, starts, mode="sum", per_sample_weights=weights
    )


def flat_places(places: torch.Tensor, dim: int) -> torch.Tensor:
    return (places[:, None] + torch.arange(dim, device=places.device)).view(-1)
