"""Splitting a batch into segments, and choosing the cheaper form for each lane."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.distinct import number_ids, open_table
from ..cpu.hashes import BUCKET_BITS, bucket
from ..cpu.jit import F32, I32, I64, U16, OutF32, OutI32, OutI64, inline, kernel, reads, writes
from .records import LANE, ROUTED_SEGMENT

Lanes = Annotated[NDArray[np.void], reads(LANE)]
OutLanes = Annotated[NDArray[np.void], writes(LANE)]
RoutedSegments = Annotated[NDArray[np.void], reads(ROUTED_SEGMENT)]
OutRoutedSegments = Annotated[NDArray[np.void], writes(ROUTED_SEGMENT)]


@inline
def _segment_of(lane: Any, segment_numbers: I64, bucket_maps: U16, row_id: int) -> int:
    place = bucket_maps[(lane["bucket_map"] << BUCKET_BITS) + bucket(row_id)]
    return segment_numbers[lane["first_segment"] + place]


@kernel
def find_offsets(lengths: I64, most: int, offsets: OutI64) -> int:
    """Write the bags' edges. Returns the first bag that is not from 0 to `most` long, or -1."""
    end = offsets[0] = 0
    for bag in range(len(lengths)):
        if np.uint64(lengths[bag]) > np.uint64(most):
            return bag
        end += lengths[bag]
        offsets[bag + 1] = end
    return -1


@kernel
def place(
    features: I64,
    columns: I64,
    first_bags: I64,
    bags: I64,
    starts: I64,
    strides: I64,
    offsets: I64,
    lanes: OutLanes,
    segments: OutRoutedSegments,
) -> tuple[int, int, int]:
    """Give each lane its feature's bags in the batch, and their place in the output.

    Returns how many ids all lanes have, how many the longest has, and the bags of all segments.
    """
    entries = longest = count = 0
    for at in range(len(lanes)):
        lane, feature = lanes[at], features[at]
        lane["first_bag"], lane["bags"] = first_bags[feature], bags[feature]
        lane["out"], lane["stride"] = starts[feature] + columns[at], strides[feature]
        size = offsets[lane["first_bag"] + lane["bags"]] - offsets[lane["first_bag"]]
        entries, longest = entries + size, max(longest, size)
    for segment in segments:
        segment["first_count"], count = count, count + lanes[segment["lane"]]["bags"]
    return entries, longest, count


@kernel
def first_out_of_range(lanes: Lanes, offsets: I64, values: I64) -> int:
    """The first lane with an id beyond its limit, or -1."""
    for index in range(len(lanes)):
        lane = lanes[index]
        if lane["limit"]:
            largest = np.uint64(0)
            ids = values[offsets[lane["first_bag"]] : offsets[lane["first_bag"] + lane["bags"]]]
            for at in range(len(ids)):
                largest = max(largest, np.uint64(ids[at]))
            if largest >= np.uint64(lane["limit"]):
                return index
    return -1


@kernel
def count_entries(
    lanes: Lanes,
    segment_numbers: I64,
    bucket_maps: U16,
    offsets: I64,
    values: I64,
    segments: OutRoutedSegments,
    counts: OutI32,
) -> None:
    """Count each bag's ids in each segment of these lanes. `counts` starts at zero."""
    for lane in lanes:
        first = lane["first_bag"]
        if lane["segments"] == 1:
            segment = segments[segment_numbers[lane["first_segment"]]]
            segment["entries"] = offsets[first + lane["bags"]] - offsets[first]
            edges, own = offsets[first : first + lane["bags"] + 1], counts[segment["first_count"] :]
            for bag in range(len(edges) - 1):
                own[bag] = edges[bag + 1] - edges[bag]
            continue
        for bag in range(lane["bags"]):
            for at in range(offsets[first + bag], offsets[first + bag + 1]):
                segment = segments[_segment_of(lane, segment_numbers, bucket_maps, values[at])]
                counts[segment["first_count"] + bag] += 1
                segment["entries"] += 1


@kernel
def place_entries(segments: OutRoutedSegments) -> None:
    entries = 0
    for segment in segments:
        segment["first_entry"] = entries
        segment["ids"] = entries  # A cursor, until the form is chosen.
        entries += segment["entries"]


@kernel
def bucketize(
    lanes: Lanes,
    segment_numbers: I64,
    bucket_maps: U16,
    offsets: I64,
    values: I64,
    segments: OutRoutedSegments,
    ids: OutI64,
    origins: OutI32,
) -> None:
    """Sort these lanes' `values` into `ids` by segment, keeping their order.

    `origins`, unless it is empty, receives each entry's position in `values`.
    """
    for lane in lanes:
        begin, end = offsets[lane["first_bag"]], offsets[lane["first_bag"] + lane["bags"]]
        if lane["segments"] == 1:
            first = segments[segment_numbers[lane["first_segment"]]]["first_entry"]
            source, target, places = values[begin:end], ids[first:], origins[first:]
            for at in range(len(source)):
                target[at] = source[at]
            for at in range(len(source) if len(origins) else 0):
                places[at] = begin + at
            continue
        for at in range(begin, end):
            segment = segments[_segment_of(lane, segment_numbers, bucket_maps, values[at])]
            ids[segment["ids"]] = values[at]
            if len(origins):
                origins[segment["ids"]] = at
            segment["ids"] += 1


@inline
def _number_known(
    ids: I64,
    begin: int,
    stop: int,
    origins: I32,
    repeats: I32,
    table: Any,
    distinct: Any,
    inverse: Any,
) -> int:
    """What `number_ids` does, where it is known how far back in the batch each id first came."""
    end, mask = begin, len(table) - 1
    for at in range(begin, stop):
        origin = origins[at]
        table[origin & mask], distinct[end] = end, ids[at]
        inverse[at] = table[(origin - repeats[origin]) & mask]
        end += repeats[origin] == 0
    return end


@kernel
def choose_forms(
    lanes: Lanes,
    segment_numbers: I64,
    segments: OutRoutedSegments,
    counts: I32,
    ids: I64,
    origins: I32,
    repeats: I32,
    value_bytes: int,
    weighted: bool,
    rows_only: bool,
    table: OutI32,
    distinct: OutI64,
    inverse: OutI32,
) -> None:
    """Number each segment's distinct ids, giving up on a lane once pooling is fewer bytes.

    `repeats`, unless it is empty, has each id's distance from its first place in its feature.
    """
    for lane in lanes:
        numbers = segment_numbers[lane["first_segment"] : lane["first_segment"] + lane["segments"]]
        vector_bytes = lane["dim"] * value_bytes
        pooled_bytes = 0
        for number in numbers:
            segment = segments[number]
            own = counts[segment["first_count"] : segment["first_count"] + lane["bags"]]
            filled = 0
            for bag in range(len(own)):
                filled += own[bag] > 0
            segment["vectors"] = filled
            pooled_bytes += segment["entries"] * (12 if weighted else 8)
            pooled_bytes += filled * (4 + vector_bytes)
        room = len(ids) if rows_only else pooled_bytes // (8 + vector_bytes)
        for number in numbers:
            segment = segments[number]
            first, entries = segment["first_entry"], segment["entries"]
            if room >= 0:
                stop = first + entries
                if len(repeats):
                    end = _number_known(
                        ids, first, stop, origins, repeats, table, distinct, inverse
                    )
                else:
                    bits = open_table(table, min(entries, room + 1))
                    end = number_ids(ids, first, stop, table, bits, distinct, first, room, inverse)
                segment["ids"] = end - first
                room -= segment["ids"]
        for number in numbers:
            segment = segments[number]
            segment["pooled"] = room < 0
            if room < 0:
                segment["ids"] = segment["entries"]
            else:
                segment["vectors"] = segment["ids"]


@kernel
def measure(
    lanes: Lanes, segments: RoutedSegments, handles: I64, wire: OutI64
) -> tuple[int, int, int, int]:
    """Write one shard's segments as they travel, and count its ids, bags and values.

    If all are pooled, its ids lie together already. The last result is their start, or else -1.
    """
    ids = bags = values = 0
    first = segments[0]["first_entry"]
    for at in range(len(segments)):
        segment = segments[at]
        wire[3 * at], wire[3 * at + 1] = handles[at], segment["ids"]
        wire[3 * at + 2] = segment["vectors"] if segment["pooled"] else -1
        ids, bags = ids + segment["ids"], bags + segment["vectors"] * segment["pooled"]
        values += segment["vectors"] * lanes[segment["lane"]]["dim"]
        first = first if segment["pooled"] else -1
    return ids, bags, values, first


@kernel
def emit(
    lanes: Lanes,
    segments: RoutedSegments,
    counts: I32,
    ids: I64,
    distinct: I64,
    origins: I32,
    weights: F32,
    wire_ids: OutI64,
    wire_lengths: OutI32,
    wire_weights: OutF32,
) -> None:
    """Write one shard's bag lengths and, unless their arrays are empty, its ids and weights."""
    id_at = length_at = 0
    for segment in segments:
        first = segment["first_entry"]
        source = (ids if segment["pooled"] else distinct)[first : first + segment["ids"]]
        target = wire_ids[id_at:]
        for at in range(len(source) if len(wire_ids) else 0):
            target[at] = source[at]
        if len(wire_weights):
            for at in range(len(source)):
                wire_weights[id_at + at] = weights[origins[first + at]] if segment["pooled"] else 1
        id_at += len(source)
        if segment["pooled"]:
            for bag in range(lanes[segment["lane"]]["bags"]):
                if counts[segment["first_count"] + bag]:
                    wire_lengths[length_at] = counts[segment["first_count"] + bag]
                    length_at += 1
