"""The phases of a move that are logged (see shard.proto)."""

import logging

from rowbank_kernels.idle.history import SettingsHistory
from rowbank_proto import limits
from rowbank_proto.errors import InvalidInput, SnapshotLost
from rowbank_proto.specs import check_name, check_table, continues, handle_of
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.storage_pb2 import StoredCell, StoredTable
from rowbank_proto.v1.table_pb2 import Table

from ..state.catalog import LocalTable
from ..state.jobs import Writers
from ..state.shard_state import Change, ShardState
from .alter import drop_rows, remove

log = logging.getLogger(__name__)

Phase = pb.MoveRequest
_REMEMBERED_ATTEMPTS = 64


def prepare_move(state: ShardState, request: pb.MoveRequest, data: bytes) -> Change:
    moves, phase = state.moves, request.phase
    if phase in (Phase.SWITCH, Phase.THAW):
        if not request.attempt or request.attempt != moves.attempt:
            return None
        return lambda: _switch(state) if phase == Phase.SWITCH else moves.update(prepared=None)
    if phase == Phase.FORWARD:
        roster, own = request.roster, moves.stored.roster
        is_newer = roster.cluster == own.cluster and own.number < roster.number < 2**63
        leaves_it_out = all(member.identity != state.catalog.identity for member in roster.members)
        if is_newer and roster.members and leaves_it_out and moves.is_retired() and not moves.mover:
            return lambda: moves.update(roster=roster)
        return None
    if phase == Phase.PREPARE and request.attempt == moves.attempt:
        return None
    if not state.replaying:
        _check(state, request)
    if phase == Phase.ABORT:
        return (lambda: _abort(state)) if moves.mover else None
    return lambda: moves.update(**{"begun" if phase == Phase.BEGIN else "prepared": request})


def _check(state: ShardState, request: pb.MoveRequest) -> None:
    moves = state.moves
    if request.phase not in (Phase.BEGIN, Phase.PREPARE, Phase.ABORT):
        raise InvalidInput(f"a move has no phase {request.phase}")
    if moves.attempt:
        raise SnapshotLost("the shard is prepared for a switch, which must be settled first")
    if request.phase == Phase.BEGIN:
        check_name(request.header.mover, "mover")
        if request.ByteSize() > limits.MAX_SPEC_BYTES + 512 * len(request.goal.members):
            raise InvalidInput("the goal of the move is too long")
    elif request.phase == Phase.PREPARE:
        if not moves.whereabouts("").latest < request.roster.number < 2**63:
            raise InvalidInput(f"a move cannot lead to roster {request.roster.number}")
        handovers = {own.namespace: own for own in request.namespaces}
        missing = set(filter(moves.concerns, state.writers)) - handovers.keys()
        if missing or len(handovers) < len(request.namespaces):
            raise InvalidInput("a move must hand over each of its namespaces once")
        for handover in request.namespaces:
            _check_handover(state, handover)


def _check_handover(state: ShardState, handover: pb.Handover) -> None:
    """Check that the shard has the rows for every cell that it is to have."""
    catalog, namespace = state.catalog, handover.namespace
    check_name(namespace, "namespace")
    records = {own.table.generation: own.table for own in handover.tables}
    published = {g for g, local in catalog.tables(namespace).items() if not local.hidden}
    distinct = len({own.spec.name for own in records.values()}) == len(handover.tables)
    if not (distinct and state.moves.concerns(namespace) and published <= records.keys()):
        raise InvalidInput(f"the move does not account for the tables of namespace {namespace!r}")
    for own in handover.tables:
        record, parts = own.table, _parts_of(state, namespace, own.table)
        check_table(record, is_new=False)
        held = {
            handle_of(local.table, index): cell
            for local in parts
            for index, cell in enumerate(local.table.cells)
            if cell.shard == catalog.identity
        }
        sound = (
            not (record.moves or record.patches or record.resets)
            and own.horizon <= own.step <= limits.MAX_STEP
        )
        known = catalog.generations.get(record.generation)
        sound &= known is None or known in parts
        sound &= all(_is_alike(record, local.table) for local in parts)
        for index, cell in enumerate(record.cells):
            if cell.shard == catalog.identity:
                old = held.pop(handle_of(record, index), None)
                sound &= old is not None and (
                    (old.column_start, old.column_end) == (cell.column_start, cell.column_end)
                    and old.bucket_start <= cell.bucket_start < cell.bucket_end <= old.bucket_end
                )
        if not sound:
            raise InvalidInput(f"the shard lacks the rows of table {record.spec.name!r} to switch")


def _is_alike(record: Table, other: Table) -> bool:
    """Either may be the larger, since a resize may have reached only some shards."""
    return continues(record, other, False) or continues(other, record, False)


def _parts_of(state: ShardState, namespace: str, record: Table) -> list[LocalTable]:
    """The table as the shard has it now, if it does, and its arrivals."""
    return [
        local
        for local in state.catalog.all_named(namespace, record.spec.name)
        if record.generation == (local.table.moves if local.hidden else local.table.generation)
    ]


def _switch(state: ShardState) -> None:
    moves = state.moves
    request, scope = moves.stored.prepared, moves.stored.begun.goal.namespace
    for handover in request.namespaces:
        _hand_over(state, handover)
    switched = [*moves.stored.switched, request.attempt][-_REMEMBERED_ATTEMPTS:]
    numbers = {**moves.stored.numbers, scope: request.roster.number} if scope else None
    roster = moves.stored.roster if scope else request.roster
    moves.update(roster=roster, numbers=numbers, switched=switched, begun=None, prepared=None)
    if moves.is_retired():
        log.warning("this shard is retired: its rows are on other shards, and it can be stopped")
    else:
        log.info("switched to the new placement of %d namespaces", len(request.namespaces))


def _hand_over(state: ShardState, handover: pb.Handover) -> None:
    catalog, namespace = state.catalog, handover.namespace
    state.writers[namespace] = Writers.take_on(handover)
    state.recent.clear()
    old = list(catalog.tables(namespace).values())
    own = (table for table in handover.tables if catalog.identity in table.table.shards)
    histories: dict[SettingsHistory, int] = {}
    new = [_moved(state, namespace, table, histories) for table in own]
    staying = {cell.number for stored in new for cell in stored.cells}
    if leaving := [number for local in old for number in local.numbers if number not in staying]:
        drop_rows(state, leaving)
    for local in old:
        catalog.remove(local)
    for stored in new:
        catalog.restore(namespace, stored, list(histories))


def _moved(
    state: ShardState, namespace: str, given: pb.TableState, histories: dict[SettingsHistory, int]
) -> StoredTable:
    """The table's new record, with the counters of the cells that stay and of those that arrive."""
    catalog, record = state.catalog, given.table
    stored, cells = StoredTable(table=record), dict[int, StoredCell]()
    for local in _parts_of(state, namespace, record):
        stored.rolled_back |= local.rolled_back and not local.hidden
        for cell in catalog.dump(local, histories).cells:
            cells[cell.handle] = cell
            if local.hidden and given.has_forgotten:
                cell.forgotten = state.sequence
    for index, wanted in enumerate(record.cells):
        if wanted.shard == catalog.identity:
            cell = cells[handle_of(record, index)]
            now = catalog.cells[cell.number]
            if now["bucket_end"] - now["bucket_start"] > wanted.bucket_end - wanted.bucket_start:
                cell.strays = state.sequence
                cell.ClearField("ages")
            stored.cells.append(cell)
    return stored


def _abort(state: ShardState) -> None:
    for local in [local for local in state.catalog if local.table.moves]:
        remove(state, [local])
    state.moves.update(begun=None)
