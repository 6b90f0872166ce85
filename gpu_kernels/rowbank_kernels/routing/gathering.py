"""Building outputs from replies, and the reverse for gradients, one message at a time.

A segment's vectors follow one another in its message. If it took several messages, it comes alone,
and `places` says where each of its vectors is.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.jit import F32, I32, I64, OutF32, inline, kernel, reads
from ..cpu.rows import FP32, fetch, read_row
from ..cpu.simd import LANES, copysign, load, magnitude, splat, store, total, where_above
from .bucketize import Lanes, RoutedSegments
from .records import EXPANSION

Expansions = Annotated[NDArray[np.void], reads(EXPANSION)]

_AHEAD = 8  # Bags to prefetch: a lane's results are too far apart for the hardware to do it.


@inline
def _divisor(lane: Any, offsets: I64, bag: int) -> Any:
    if not lane["mean"]:
        return np.float32(1)
    at = lane["first_bag"] + bag
    return np.float32(max(offsets[at + 1] - offsets[at], 1))


@inline
def _clipped(values: Any, bound: Any) -> Any:
    """Clamp finite values alone, so that clipping never hides an overflow."""
    size = magnitude(values)
    clamped = where_above(np.inf, size, copysign(bound, values), values)
    return where_above(size, bound, clamped, values)


@inline
def _place(places: I64, base: int, vector: int, dim: int) -> int:
    return places[np.uint64(vector)] if len(places) else base + vector * dim


@inline
def _later_row(inverse: I32, entry: int, segment: Any) -> int:
    """The vector of an entry some places ahead, to prefetch, since rows are met in no order."""
    first = segment["first_entry"]
    return inverse[np.uint64(min(entry + 2 * _AHEAD, first + segment["entries"] - 1))] - first


@kernel
def merge(
    lanes: Lanes,
    segments: RoutedSegments,
    offsets: I64,
    counts: I32,
    inverse: I32,
    origins: I32,
    weights: F32,
    places: I64,
    reply: F32,
    part: int,
    parts: int,
    out: OutF32,
) -> None:
    """Add a reply into `out`, for one of that many equal parts of each lane's bags."""
    base = 0
    for segment in segments:
        lane = lanes[segment["lane"]]
        dim, stride, first = lane["dim"], lane["stride"], segment["first_entry"]
        pooled, opens = segment["pooled"], segment["opens"]
        weighted = len(weights) > 0 and not pooled
        entry, vector, own = first, 0, counts[segment["first_count"] :]
        start, end = lane["bags"] * part // parts, lane["bags"] * (part + 1) // parts
        for bag in range(start):
            entry, vector = entry + own[bag], vector + (own[bag] > 0)
        for bag in range(start, end):
            at = lane["out"] + bag * stride
            fetch(out, at + _AHEAD * stride, dim)
            count = own[np.uint64(bag)]
            divisor = _divisor(lane, offsets, bag) if segment["closes"] else np.float32(1)
            terms = min(count, 1) if pooled else count
            if terms and not pooled:
                fetch(reply, _place(places, base, _later_row(inverse, entry, segment), dim), dim)
            if opens and terms == 1 and divisor == 1 and not weighted:
                source = _place(places, base, vector if pooled else inverse[entry] - first, dim)
                read_row(reply, source, dim, FP32, out, at)
            elif opens or terms or divisor != 1:
                for c in range(0, dim, LANES):
                    sums = splat(0.0) if opens else load(out, at + c, dim - c)
                    for term in range(entry, entry + terms):
                        source = _place(
                            places, base, vector if pooled else inverse[term] - first, dim
                        )
                        weight = weights[origins[term]] if weighted else np.float32(1)
                        sums = sums + weight * load(reply, source + c, dim - c)
                    store(out, at + c, dim - c, sums if divisor == 1 else sums / divisor)
            entry += count
            vector += count > 0
        base += segment["vectors"] * dim


@kernel
def split(
    lanes: Lanes,
    segments: RoutedSegments,
    offsets: I64,
    counts: I32,
    inverse: I32,
    origins: I32,
    weights: F32,
    places: I64,
    wire: OutF32,
    gradient: F32,
    scale: float,
    bounds: F32,
    start: int,
    end: int,
) -> None:
    """Write the gradient of segments `start` to `end` of a reply: scaled, clipped, then summed."""
    base = 0
    factor = np.float32(scale)
    for segment in segments[:start]:
        base += segment["vectors"] * lanes[segment["lane"]]["dim"]
    for segment in segments[start:end]:
        lane = lanes[segment["lane"]]
        dim, stride, first = lane["dim"], lane["stride"], segment["first_entry"]
        pooled, bound = segment["pooled"], bounds[segment["lane"]]
        weighted = len(weights) > 0 and not pooled
        entry, written = first, 0
        for bag in range(lane["bags"]):
            at = lane["out"] + bag * stride
            fetch(gradient, at + _AHEAD * stride, dim)
            count = counts[segment["first_count"] + bag]
            divisor = _divisor(lane, offsets, bag)
            if count and not pooled:
                fetch(wire, _place(places, base, _later_row(inverse, entry, segment), dim), dim)
            for term in range(entry, entry + (min(count, 1) if pooled else count)):
                # Distinct rows are numbered as they first appear, so nothing needs zeroing.
                vector = written if pooled else inverse[term] - first
                fresh = vector == written
                written += fresh
                weight = weights[origins[term]] if weighted else np.float32(1)
                target = _place(places, base, vector, dim)
                for c in range(0, dim, LANES):
                    value = load(gradient, at + c, dim - c) * factor
                    if bound < np.inf:
                        value = _clipped(value, bound)
                    if divisor != 1:
                        value = value / divisor
                    before = splat(0.0) if fresh else load(wire, target + c, dim - c)
                    store(wire, target + c, dim - c, before + weight * value)
            entry += count
        base += segment["vectors"] * dim


@kernel
def weight_gradients(
    lanes: Lanes,
    segments: RoutedSegments,
    offsets: I64,
    counts: I32,
    inverse: I32,
    origins: I32,
    places: I64,
    reply: F32,
    gradient: F32,
    out: OutF32,
) -> None:
    """Add each id's row, dotted with its bag's gradient, into `out`. No segment is pooled."""
    base = 0
    for segment in segments:
        lane = lanes[segment["lane"]]
        dim, first = lane["dim"], segment["first_entry"]
        entry = first
        for bag in range(lane["bags"]):
            at = lane["out"] + bag * lane["stride"]
            for _ in range(counts[segment["first_count"] + bag]):
                row = _place(places, base, inverse[entry] - first, dim)
                sums = splat(0.0)
                for c in range(0, dim, LANES):
                    sums = sums + load(gradient, at + c, dim - c) * load(reply, row + c, dim - c)
                out[origins[entry]] += total(sums) / _divisor(lane, offsets, bag)
                entry += 1
        base += segment["vectors"] * dim


@kernel
def expand(
    features: Expansions, indices: I64, bags: F32, samples: int, width: int, out: OutF32
) -> None:
    """Give every sample of a variable batch a copy of its bags."""
    for sample in range(samples):
        for feature in features:
            dim = feature["dim"]
            source = feature["block"] + indices[feature["first_index"] + sample] * dim
            read_row(bags, source, dim, FP32, out, sample * width + feature["column"])


@kernel
def collapse(
    features: Expansions,
    indices: I64,
    gradient: F32,
    samples: int,
    width: int,
    scale: float,
    bounds: F32,
    bags: OutF32,
) -> None:
    """Add the samples' gradients, scaled and clipped, into those of their bags."""
    factor = np.float32(scale)
    for sample in range(samples):
        for index in range(len(features)):
            feature = features[index]
            dim, at = feature["dim"], sample * width + feature["column"]
            target = feature["block"] + indices[feature["first_index"] + sample] * dim
            bound = bounds[index]
            fetch(gradient, at + _AHEAD * width, dim)
            for c in range(0, dim, LANES):
                value = load(gradient, at + c, dim - c) * factor
                if bound < np.inf:
                    value = _clipped(value, bound)
                store(bags, target + c, dim - c, load(bags, target + c, dim - c) + value)


@kernel
def patch(lanes: Lanes, segments: RoutedSegments, changed: I32, fresh: F32, reply: OutF32) -> None:
    """Replace the vectors of `reply` whose ascending numbers are `changed` with `fresh` ones."""
    base = first = done = source = 0
    for segment in segments:
        dim = lanes[segment["lane"]]["dim"]
        while done < len(changed) and changed[done] < first + segment["vectors"]:
            read_row(fresh, source, dim, FP32, reply, base + (changed[done] - first) * dim)
            source += dim
            done += 1
        first += segment["vectors"]
        base += segment["vectors"] * dim
