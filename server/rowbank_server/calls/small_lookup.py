"""A small read of rows that are all hot, as serving makes them, in one compiled call.

Such a lookup would spend most of its time between kernels. This calls the same checks and sums as
calls/lookup.py does, and leaves to that whatever is unusual, errors included.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.distinct import number_ids, open_table, table_for
from rowbank_kernels.cpu.grouping import CHECKED_SEGMENT
from rowbank_kernels.cpu.jit import F32, I32, I64, OutF32, OutI32, OutI64, inline, kernel
from rowbank_kernels.cpu.rows import read_row, sum_rows
from rowbank_proto.arrays import ROWS_FORM, STORED
from rowbank_proto.framing import joined
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.catalog import number_of
from ..state.checked_share import OutCheckedSegments, WireSegments, first_misplaced, lay_out
from ..state.shard_state import ShardState
from ..state.sibling_cells import cell_of
from ..tiers.entries import Cells, OutEntries
from ..tiers.index import OutFlags, count_use, probe

_MOST_IDS, _MOST_VALUES = 512, 1 << 15


class SmallLookups:
    def __init__(self, state: ShardState) -> None:
        self._state = state
        self._out, self._present = np.empty(_MOST_VALUES, np.float32), np.empty(_MOST_IDS, bool)
        slots, addresses, distinct = np.empty((3, _MOST_IDS), np.int64)
        numbering = (table_for(_MOST_IDS), distinct, np.empty(_MOST_IDS, np.int32))
        self._space: Any = (np.empty(_MOST_IDS, CHECKED_SEGMENT), slots, addresses, *numbering)

    def answer(self, request: pb.LookupRequest, share: list[NDArray[Any]]) -> bytes | None:
        """The reply, or None if the lookup is not of this kind, and then nothing has changed."""
        state, hot = self._state, self._state.store.hot
        if request.training or request.hint or request.wire_type or request.HasField("since"):
            return None
        if not hot.kernels.is_host or max(map(len, share)) > _MOST_IDS:
            return None
        cells = (state.catalog.cells, *state.catalog.directory(request.header.namespace))
        tier = (hot.index.slots, hot.arena.grain, hot.arena.buffer)
        arguments: Any = (*cells, *share, *tier, *self._space, self._present, self._out)
        values, rows = _read(*arguments)
        if values < 0:
            return None
        state.store.count_lookup(rows, 0)
        present = self._present[: len(share[1])].tobytes() if request.presence else b""
        reply = pb.LookupReply()
        state.position(reply.position)
        return joined(reply, [self._out[:values].tobytes(), b"", present])


@inline
def _resolve(cells: Any, handles: Any, numbers: Any, given: Any, segments: Any) -> bool:
    """Give each segment its cell's number, and say whether all hold their rows as they read."""
    for at in range(len(given)):
        number = number_of(handles, numbers, given[at]["cell"])
        cell = cells[number]
        if not number or cell["is_patch"] or cell["horizon"] or cell["drifts"]:
            return False
        segments[at]["cell"] = cell["first"]
    return True


@inline
def _fill(
    cells: Any, segment: Any, lengths: Any, weights: Any, arena: Any, addresses: Any, out: Any
) -> None:
    dim, kind = segment["dim"], cells[segment["cell"]]["row_type"]
    first, at, one = segment["first_id"], segment["first_value"], np.float32(1)
    if segment["bags"] == ROWS_FORM:
        for row in range(segment["ids"]):
            read_row(arena, addresses[first + row], dim, kind, out, at + row * dim)
    for bag in range(segment["bags"]):
        end = first + lengths[segment["first_bag"] + bag]
        sum_rows(arena, arena, addresses, weights, first, end, dim, kind, one, out, at + bag * dim)
        first = end


@kernel
def _read(
    cells: Cells,
    handles: I64,
    numbers: I64,
    given: WireSegments,
    ids: I64,
    lengths: I32,
    weights: F32,
    entries: OutEntries,
    grain: int,
    arena: F32,
    checked: OutCheckedSegments,
    slots: OutI64,
    addresses: OutI64,
    table: OutI32,
    distinct: OutI64,
    inverse: OutI32,
    present: OutFlags,
    out: OutF32,
) -> tuple[int, int]:
    """Returns how many values it wrote, or -1, and how many distinct rows it read."""
    segments, count = checked[: len(given)], len(ids)
    if 0 < len(weights) != count or not _resolve(cells, handles, numbers, given, segments):
        return -1, 0
    values = lay_out(cells, given, count, lengths, segments)
    if not 0 <= values <= len(out) or first_misplaced(cells, segments, ids, True) >= 0:
        return -1, 0
    for segment in segments:
        for at in range(segment["first_id"], segment["first_id"] + segment["ids"]):
            slots[at] = probe(entries, np.uint16(cell_of(cells, segment["cell"], ids[at])), ids[at])
            entry = entries[slots[at]]
            if not entry["cell"]:
                return -1, 0
            addresses[at], present[at] = entry["place"] * grain, entry["flags"] & STORED > 0
    for segment in segments:
        _fill(cells, segment, lengths, weights, arena, addresses[:count], out)
    rows = number_ids(slots, 0, count, table, open_table(table, count), distinct, 0, count, inverse)
    for row in range(rows):
        count_use(entries[distinct[row]])
    return values, rows
