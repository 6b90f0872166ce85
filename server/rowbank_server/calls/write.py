"""Writing and deleting rows directly."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.grouping import CHECKED_SEGMENT, group
from rowbank_kernels.idle.settings import MAX_MOVING_STEPS, SETTING_CHANGE, are_changes
from rowbank_kernels.layout import RowType, weight_words
from rowbank_proto import limits
from rowbank_proto.arrays import DELETED, HISTORY, STORED
from rowbank_proto.errors import InvalidInput, LimitExceeded, TableNotFound
from rowbank_proto.framing import unframe, unpack
from rowbank_proto.specs import check_name
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.checked_share import check_ids
from ..state.shard_state import Change, ShardState
from ..tiers.entries import ENTRY, has_history, take
from ..tiers.lease import Keys

_EXPONENT = {RowType.FP16: 0x7C00, RowType.BF16: 0x7F80}


def prepare_write(state: ShardState, request: pb.WriteRequest, data: bytes) -> Change:
    catalog, writers = state.catalog, state.writers[request.header.namespace]
    if request.number <= writers.writes.get(request.client, -1):
        return None
    payload = unframe(pb.WriteRequest, data)[1]
    handles = np.array([request.cell], np.uint64).view(np.int64)
    number = int(catalog.resolve(request.header.namespace, handles)[0])
    if request.settings:
        return _prepare_settings(state, request, number, *unpack(request, payload, SETTING_CHANGE))
    ids, records, given = unpack(request, payload, np.int64, np.float32, HISTORY)
    if not state.replaying:
        _check(state, request, number, ids, records, given)

    def change() -> None:
        writers.note_write(request.client, request.number)
        step = catalog.cells["step"][number]
        catalog.owners[number].table.seeded |= not (step or request.delete)
        if request.delete:
            _delete(state, number, ids, np.full(len(ids), step))
        elif len(given):
            copy_in(state, number, ids, records, given)
        else:
            history = np.full(len(ids), np.array((step, 0, STORED), HISTORY))
            _store(state, number, ids, records, history, request.weights_only)

    return change if len(ids) else None


def _prepare_settings(
    state: ShardState, request: pb.WriteRequest, number: int, changes: NDArray[np.void]
) -> Change:
    owner, step = state.catalog.owners[number], state.catalog.cells["step"][number]
    if not state.replaying:
        check_name(request.client, "client")
        fits = owner.hidden and are_changes(changes) and changes["step"].max(initial=0) <= step + 1
        if not fits or (len(changes) and step > MAX_MOVING_STEPS + int(changes["step"][0])):
            raise InvalidInput(f"the history of settings does not suit table {owner.name!r}")

    def change() -> None:
        state.writers[request.header.namespace].note_write(request.client, request.number)
        state.catalog.splice(owner, changes)

    return change


def copy_in(
    state: ShardState,
    number: int,
    ids: NDArray[np.int64],
    records: NDArray[np.float32],
    history: NDArray[np.void],
) -> None:
    """Take copies of rows, and of deletions, which a patch keeps for the table that it patches."""
    deleted = history["flags"] == DELETED
    if deleted.any() and not state.catalog.cells["is_patch"][number]:
        _delete(state, number, ids[deleted], history["step"][deleted])
        records = records.reshape(len(ids), -1)[~deleted].reshape(-1)
        ids, history = ids[~deleted], history[~deleted]
    if len(ids):
        _store(state, number, ids, records, history)


def _store(
    state: ShardState,
    number: int,
    ids: NDArray[np.int64],
    records: NDArray[np.float32],
    given: NDArray[np.void],
    weights_only: bool = False,
) -> None:
    cell, history, words = state.catalog.cells[number], np.zeros(len(ids), ENTRY), None
    for name in ("step", "count", "flags"):
        history[name] = given[name]
    history["sequence"] = state.sequence
    # Under new weights, an id with no row, or an expired one, needs its initial zero state.
    expiring = weights_only and bool(cell["horizon"])
    keys = Keys(np.full(len(ids), number, np.uint16), ids)
    lease = state.store.lease(
        keys, expiring=expiring, initialise=weights_only, resizing=bool(cell["reset"])
    )
    if weights_only:
        history["count"] = lease.field("count")
        words = np.full(len(ids), _weight_words(cell), np.int64)
    state.store.overwrite(lease, np.arange(len(ids)), history, records, words)
    lease.only_writes = not (cell["resident"] or cell["is_patch"])


def _delete(state: ShardState, number: int, ids: NDArray[np.int64], steps: NDArray[Any]) -> None:
    cell, store = state.catalog.cells[number], state.store
    keys = Keys(np.full(len(ids), number, np.uint16), ids)
    lease = store.lease(keys, resizing=bool(cell["reset"]))
    entries = lease.entries()
    # An increment must learn of a deletion from the cell that now has the id's bucket.
    which = np.flatnonzero(has_history(entries) | (state.catalog.owners[number].table.moves > 0))
    marks = np.zeros(len(which), ENTRY)
    marks["step"], marks["flags"], marks["sequence"] = steps[which], DELETED, state.sequence
    store.overwrite(lease, which, marks)
    store.discard(lease)
    state.note_freed(take(entries, which))
    if cell["deleted"] >= 0:
        cell["deleted"] += len(which)


def _check(
    state: ShardState,
    request: pb.WriteRequest,
    number: int,
    ids: NDArray[np.int64],
    records: NDArray[np.float32],
    given: NDArray[np.void],
) -> None:
    check_name(request.client, "client")
    catalog = state.catalog
    cell, owner = catalog.cells[number], catalog.owners[number]
    table = f"table {owner.name!r}"
    if len(ids) > limits.MAX_IDS or 4 * len(ids) * cell["words"] > limits.MAX_LOOKUP_BYTES:
        raise LimitExceeded(f"{len(ids)} ids are too many for one write to {table}")
    state.store.device.check_room("a write", 4 * len(ids) * int(cell["room"]), 32 * len(ids))
    segments = np.zeros(1, CHECKED_SEGMENT)
    segments["cell"], segments["ids"] = number, len(ids)
    check_ids(catalog, segments, ids)
    if len(group(segments, ids).ids) < len(ids):
        raise InvalidInput(f"a write to {table} names an id twice")
    if request.weights_only and (request.delete or len(given)):
        raise InvalidInput(f"a write of only weights to {table} cannot delete or carry histories")
    words = _weight_words(cell) if request.weights_only else int(cell["words"])
    words *= not request.delete
    if len(records) != len(ids) * words:
        refusal = TableNotFound if cell["reset"] else InvalidInput  # The client may not know of it.
        raise refusal(f"{len(ids)} rows of {table} are not {4 * len(records)} bytes")
    # Rows with histories are copies, which must load even if training made them overflow.
    if len(records) and not len(given) and not _are_finite(records.reshape(-1, words), cell):
        raise InvalidInput(f"a row for {table} has a NaN or an infinity")
    if len(given) and (
        request.delete
        or not owner.hidden
        or len(given) != len(ids)
        or given["step"].max() > cell["step"]
        or given["count"].max() > limits.MAX_ADMIT_AFTER
        or given["flags"].max() > DELETED
    ):
        raise InvalidInput(f"the histories do not suit the rows of {table}")
    if cell["is_patch"] and not len(given):
        raise InvalidInput(f"a patch for {table} takes only rows with their histories")
    if not request.delete:
        state.check_resident_rows(segments["cell"], segments["ids"], ids)


def _weight_words(cell: np.void) -> int:
    return weight_words(int(cell["dim"]), int(cell["row_type"]))


def _are_finite(records: NDArray[np.float32], cell: np.void) -> bool:
    row_type = RowType(int(cell["row_type"]))
    weights = records[:, : _weight_words(cell)]
    if row_type == RowType.FP32:
        return bool(np.isfinite(weights).all())
    return bool((weights.view(np.uint16) & _EXPONENT[row_type]).max() < _EXPONENT[row_type])
