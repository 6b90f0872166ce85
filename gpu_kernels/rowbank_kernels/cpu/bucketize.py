"""Input distribution: split a batch by cell, and choose the cheaper form for each lane."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ..routes import LANE, PIECE
from .distinct import number_ids, open_table
from .hashes import BUCKET_BITS, bucket
from .jit import F32, I32, I64, U16, OutF32, OutI32, OutI64, inline, kernel, reads, writes

Lanes = Annotated[NDArray[np.void], reads(LANE)]
Pieces = Annotated[NDArray[np.void], reads(PIECE)]
OutPieces = Annotated[NDArray[np.void], writes(PIECE)]


@inline
def _piece_of(lane: Any, piece_numbers: I64, bucket_maps: U16, row_id: int) -> int:
    part = bucket_maps[(lane["bucket_map"] << BUCKET_BITS) + bucket(row_id)]
    return piece_numbers[lane["first_part"] + part]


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
def bucketize(
    lanes: Lanes,
    piece_numbers: I64,
    bucket_maps: U16,
    offsets: I64,
    values: I64,
    pieces: OutPieces,
    counts: OutI32,
    ids: OutI64,
    origins: OutI32,
) -> None:
    """Sort `values` into `ids` by piece, keeping their order. `counts` starts at zero.

    `origins`, unless it is empty, receives each entry's position in `values`.
    """
    for lane in lanes:
        first = lane["first_bag"]
        if lane["parts"] == 1:
            piece = pieces[piece_numbers[lane["first_part"]]]
            piece["entries"] = offsets[first + lane["bags"]] - offsets[first]
            for bag in range(lane["bags"]):
                counts[piece["first_count"] + bag] = offsets[first + bag + 1] - offsets[first + bag]
            continue
        for bag in range(lane["bags"]):
            for at in range(offsets[first + bag], offsets[first + bag + 1]):
                piece = pieces[_piece_of(lane, piece_numbers, bucket_maps, values[at])]
                counts[piece["first_count"] + bag] += 1
                piece["entries"] += 1
    entries = 0
    for piece in pieces:
        piece["first_entry"] = entries
        piece["ids"] = entries  # A cursor, until the form is chosen.
        entries += piece["entries"]
    for lane in lanes:
        begin, end = offsets[lane["first_bag"]], offsets[lane["first_bag"] + lane["bags"]]
        if lane["parts"] == 1 and not len(origins):
            source = values[begin:end]
            target = ids[pieces[piece_numbers[lane["first_part"]]]["first_entry"] :]
            for at in range(len(source)):
                target[at] = source[at]
            continue
        for at in range(begin, end):
            piece = pieces[_piece_of(lane, piece_numbers, bucket_maps, values[at])]
            ids[piece["ids"]] = values[at]
            if len(origins):
                origins[piece["ids"]] = at
            piece["ids"] += 1


@kernel
def choose_forms(
    lanes: Lanes,
    piece_numbers: I64,
    pieces: OutPieces,
    counts: I32,
    ids: I64,
    value_bytes: int,
    weighted: bool,
    rows_only: bool,
    table: OutI32,
    distinct: OutI64,
    inverse: OutI32,
) -> None:
    """Number each piece's distinct ids, giving up on a lane once pooling is fewer bytes."""
    for lane in lanes:
        numbers = piece_numbers[lane["first_part"] : lane["first_part"] + lane["parts"]]
        vector_bytes = lane["dim"] * value_bytes
        pooled_bytes = 0
        for number in numbers:
            piece = pieces[number]
            own = counts[piece["first_count"] : piece["first_count"] + lane["bags"]]
            filled = 0
            for bag in range(len(own)):
                filled += own[bag] > 0
            piece["vectors"] = filled
            pooled_bytes += piece["entries"] * (12 if weighted else 8)
            pooled_bytes += filled * (4 + vector_bytes)
        room = len(ids) if rows_only else pooled_bytes // (8 + vector_bytes)
        for number in numbers:
            piece = pieces[number]
            first, entries = piece["first_entry"], piece["entries"]
            if room >= 0:
                bits = open_table(table, min(entries, room + 1))
                stop = first + entries
                end = number_ids(ids, first, stop, table, bits, distinct, first, room, inverse)
                piece["ids"] = end - first
                room -= piece["ids"]
        for number in numbers:
            piece = pieces[number]
            piece["pooled"] = room < 0
            if room < 0:
                piece["ids"] = piece["entries"]
            else:
                piece["vectors"] = piece["ids"]


@kernel
def emit(
    lanes: Lanes,
    pieces: Pieces,
    counts: I32,
    ids: I64,
    distinct: I64,
    origins: I32,
    weights: F32,
    wire_ids: OutI64,
    wire_lengths: OutI32,
    wire_weights: OutF32,
) -> None:
    """Write one shard's ids, bag lengths and, unless `wire_weights` is empty, weights."""
    id_at = length_at = 0
    for piece in pieces:
        first = piece["first_entry"]
        source = (ids if piece["pooled"] else distinct)[first : first + piece["ids"]]
        target = wire_ids[id_at:]
        for at in range(len(source)):
            target[at] = source[at]
        if len(wire_weights):
            for at in range(len(source)):
                wire_weights[id_at + at] = weights[origins[first + at]] if piece["pooled"] else 1
        id_at += len(source)
        if piece["pooled"]:
            for bag in range(lanes[piece["lane"]]["bags"]):
                if counts[piece["first_count"] + bag]:
                    wire_lengths[length_at] = counts[piece["first_count"] + bag]
                    length_at += 1
