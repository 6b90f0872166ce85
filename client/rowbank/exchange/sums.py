"""A route as sums over matrices, which torch works out on the trainer's GPU.

The lanes of each width are handled together. Their shards' *vectors* are summed into a *row* for
each bag. A variable batch then *picks* a row for each sample, and the results take their places
in the output. A gradient goes the same way back. Every sum has a fixed order, so results repeat.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.routing.terms import list_terms
from rowbank_proto.arrays import starts_of

from .route import Route

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, torch.Tensor]

_CHUNK = 256  # Terms. One thread of a GPU walks a sum, so a longer one is made from chunks.


class Sums(NamedTuple):
    """The lanes of one width. Their results are by sample in a matrix, or else lane after lane."""

    dim: int
    segments: NDArray[np.intp]  # Those of the route, whose vectors follow one another.
    sizes: tuple[int, int]  # How many vectors there are, and rows.
    sources: NDArray[
        np.int32
    ]  # The place of each term's weight in the batch, if there are weights.
    lanes: NDArray[np.intp]  # In the order of the output.
    # Each term's "rows" and "vectors". Where needed, "divisors", "picks", and a matrix's "columns".
    fixed: Arrays
    # In a flat output that has other widths too: each lane's start, bags, stride and column.
    blocks: list[tuple[int, int, int, int]] | None

    def arrays(self, weights: NDArray[np.float32]) -> Arrays:
        if not len(self.sources):
            return dict(self.fixed)
        return self.fixed | {"weights": np.append(weights, np.float32(1)).take(self.sources)}

    def blocks_in(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [
            flat[start : start + bags * stride].view(bags, stride)[:, column : column + self.dim]
            for start, bags, stride, column in self.blocks or ()
        ]


def sums_of(route: Route) -> list[Sums]:
    """What the route's `merge` and `split` do. They are worked out once, and kept with it."""
    if route.sums is None:
        route.sums = [_sums(route, dim) for dim in np.unique(route.lanes["dim"]).tolist()]
    return route.sums


def for_results(route: Route, own: NDArray[np.intp], values: NDArray[Any]) -> NDArray[Any]:
    """From a value for each of the route's lanes, one for each result of its `own`."""
    if len(route.shape.output) == 2:
        return np.tile(values[own], route.shape.output[0])
    return values[own].repeat(route.lanes["bags"][own])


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

    fixed: Arrays = {"rows": rows[:terms], "vectors": vectors[:terms]}
    if lanes["mean"].any():
        fixed["divisors"] = divisors = np.ones(count, np.float32)
        for row, (first, bags, mean) in zip(
            first_rows[own], lanes[["first_bag", "bags", "mean"]].tolist()
        ):
            if mean:
                divisors[row::step][:bags] = np.diff(route.offsets[first : first + bags + 1]).clip(
                    1
                )
    starts, blocks = lanes["out"], None
    if shape.expansion is not None:
        features, indices = shape.expansion[layout.feature_of_lane[own]], shape.indices
        assert indices is not None
        picks = indices.take(features["first_index"] + np.arange(shape.output[0])[:, None])
        fixed["picks"] = (first_rows[own] + picks).astype(np.int32).ravel()
        starts = features["column"] + layout.lane_columns[own]
    if len(shape.output) == 2:
        columns = (starts[:, None] + np.arange(dim)).ravel()
        if not np.array_equal(columns, np.arange(shape.output[1])):
            fixed["columns"] = columns
    elif count * dim != shape.size or (lanes["stride"] != dim).any():
        columns = layout.lane_columns[own]
        blocks = np.stack([starts - columns, lanes["bags"], lanes["stride"], columns], 1).tolist()
    return Sums(
        dim, segments, (int(routed["vectors"].sum()), count), sources[:terms], own, fixed, blocks
    )


def add_up(
    matrix: torch.Tensor,
    into: torch.Tensor,
    count: int,
    taken: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    may_be_long: bool = True,
) -> torch.Tensor:
    """Make `count` sums. Term t adds the matrix's row `taken[t]`, or else t, to sum `into[t]`."""
    if not len(into):
        return matrix.new_zeros(count, matrix.shape[1])

    def numbers(*limits: int) -> torch.Tensor:
        return torch.arange(*limits, dtype=torch.int32, device=matrix.device)

    def sums(terms: Any, rows: torch.Tensor, starts: torch.Tensor, weights: Any = None) -> Any:
        return torch.nn.functional.embedding_bag(
            terms, rows, starts, mode="sum", per_sample_weights=weights
        )

    into, order = into.sort(stable=True)
    starts = torch.searchsorted(into, numbers(count), out_int32=True)
    terms = order.int() if taken is None else taken.index_select(0, order)
    weights = None if weights is None else weights.index_select(0, order)
    if not may_be_long or len(terms) <= _CHUNK:
        return sums(terms, matrix, starts, weights)
    # A sum is cut wherever it crosses a multiple of the chunk, so no size depends on the values.
    cuts = torch.cat([starts, numbers(0, len(terms), _CHUNK)]).sort().values
    chunks = sums(terms, matrix, cuts, weights)
    return sums(numbers(len(cuts)), chunks, torch.searchsorted(cuts, starts, out_int32=True))
