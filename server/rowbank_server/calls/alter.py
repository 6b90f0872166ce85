"""Creating, publishing, changing and dropping tables."""

from rowbank_proto import limits
from rowbank_proto.errors import InvalidInput, LimitExceeded
from rowbank_proto.specs import check_spec, check_table, covers, extent_of, handle_of
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Table

from ..state.catalog import LocalTable, planned_bytes
from ..state.jobs import Writers
from ..state.shard_state import DISK_BYTES_PER_ID, RECLAIM_BYTES, Change, ShardState
from .patches import check_continues, merge


def prepare_alter(state: ShardState, request: pb.AlterRequest, data: bytes) -> Change:
    catalog, namespace = state.catalog, request.header.namespace
    existing = catalog.tables(namespace)
    new = {c.table.generation: c for c in request.create if c.table.generation not in existing}
    if not state.replaying:
        _check(state, request, new)

    def change() -> None:
        for creation in new.values():
            numbers = catalog.add(
                namespace, creation.table, [] if creation.table.resets else None
            ).numbers
            catalog.cells["step"][numbers] = creation.step
            catalog.cells["horizon"][numbers] = creation.horizon
            catalog.cells["created"][numbers] = state.sequence
            if creation.table.moves:  # To an increment, every row that arrives is a change.
                catalog.cells["published"][numbers] = state.sequence
                state.writers.setdefault(namespace, Writers())
        published = (catalog.generations[g] for g in sorted(_published(state, request)))
        if patches := [local for local in published if local.table.patches]:
            merge(state, patches)
            remove(state, patches)
        for publication in request.publish:
            local = catalog.tables(namespace).get(publication.generation)
            rival = catalog.named(namespace, local.name) if local else None
            if local and rival and local.table.resets == rival.table.generation:
                _reset(state, rival, local)
            elif local and local is not rival and (publication.replace or not rival):
                remove(state, [rival] if rival else [])
                catalog.publish(local, state.sequence)
        tables = catalog.tables(namespace)
        for wanted in request.configure:
            if wanted.generation in tables:
                catalog.configure(tables[wanted.generation], wanted)
        remove(state, [tables[g] for g in sorted(set(request.drop)) if g in tables])
        for resizing in request.resize:
            local, size = tables.get(resizing.generation), resizing.num_embeddings
            if local and not resizing.trial and not covers(local.table.spec.num_embeddings, size):
                catalog.resize(local, size, request.header.epoch)

        for creation in request.advance:
            if local := tables.get(creation.table.generation):
                catalog.advance(local, creation.table, creation.step, creation.horizon)

    return change


def prepare_saved(state: ShardState, request: pb.SavedRequest, data: bytes) -> Change:
    """Only the first note of a table is a change, so a reader cannot fill the log with them."""
    tables, lineages = state.catalog.tables(request.header.namespace), set(request.lineages)
    due = [t.table for t in tables.values() if t.table.unsaved and t.table.lineage in lineages]
    if not state.replaying and len(data) > 8 * limits.MAX_TABLES + limits.MAX_SPEC_BYTES:
        raise LimitExceeded(f"a checkpoint cannot have more than {limits.MAX_TABLES} tables")

    def change() -> None:
        for table in due:
            table.unsaved = False

    return change if due else None


def _check(state: ShardState, request: pb.AlterRequest, new: dict[int, pb.Creation]) -> None:
    catalog, namespace = state.catalog, request.header.namespace
    _check_creations(state, list(new.values()))
    _check_copies(state, request, new)
    for publication in request.publish:
        if publication.generation not in new and not catalog.took(
            namespace, publication.generation
        ):
            catalog.require(namespace, publication.generation)
    for wanted in request.configure:
        check_spec(wanted.spec)
        catalog.require(namespace, wanted.generation)
    _check_residents(state, request, list(new.values()), _resized(state, request))


def _check_copies(state: ShardState, request: pb.AlterRequest, new: dict[int, pb.Creation]) -> None:
    catalog, namespace = state.catalog, request.header.namespace
    known = {g: catalog.generations[g].table for g in _published(state, request)}
    for table in [*(creation.table for creation in new.values()), *known.values()]:
        published = any(own.generation == table.generation for own in request.publish)
        if table.moves and (published or not request.header.mover):
            raise InvalidInput(f"only a move can give table {table.spec.name!r} other cells")
        if table.resets:
            old = catalog.require(namespace, table.resets)
            check_continues(table, old.table)
            misfit = table.rewinds and table.spec.optimizer.rule != old.table.spec.optimizer.rule
            is_placed = _placed(table) == _placed(old.table)
            if old.hidden or table.patches or table.moves or misfit or not is_placed:
                raise InvalidInput(f"table {old.name!r} can be reset only in its own cells")
        if table.patches:
            base = catalog.require(namespace, table.patches)
            if base.hidden:
                raise InvalidInput(f"table {base.name!r} is hidden, and needs no patch")
            check_continues(table, base.table)
    for creation in request.advance:
        check_spec(creation.table.spec)
        _check_step(creation)
        check_continues(creation.table, catalog.require(namespace, creation.table.generation).table)


def _placed(table: Table) -> list[tuple[object, ...]]:
    return [(handle_of(table, at), *extent_of(cell)) for at, cell in enumerate(table.cells)]


def _published(state: ShardState, request: pb.AlterRequest) -> set[int]:
    """The existing tables that the request publishes."""
    wanted = {publication.generation for publication in request.publish}
    return wanted & state.catalog.tables(request.header.namespace).keys()


def _check_step(creation: pb.Creation) -> None:
    table = creation.table
    if (
        not max(creation.horizon, table.optimizer_start) <= creation.step <= limits.MAX_STEP
        or table.optimizer_start < -limits.MAX_STEP
    ):
        raise InvalidInput(f"table {table.spec.name!r} cannot start at step {creation.step}")


def _resized(state: ShardState, request: pb.AlterRequest) -> dict[int, Table]:
    """Copies of the tables that the request makes larger, as it would leave them."""
    grown: dict[int, Table] = {}
    for resizing in request.resize:
        generation, size = resizing.generation, resizing.num_embeddings
        stored = state.catalog.require(request.header.namespace, generation).table
        if not covers(grown.get(generation, stored).spec.num_embeddings, size):
            table = grown[generation] = Table()
            table.CopyFrom(stored)
            table.spec.num_embeddings = size
            check_spec(table.spec)
    return grown


def _check_creations(state: ShardState, creations: list[pb.Creation]) -> None:
    catalog, cells = state.catalog, 0
    for creation in creations:
        table = creation.table
        check_table(table)
        if table.generation in catalog.generations or catalog.identity not in table.shards:
            raise InvalidInput(f"table {table.spec.name!r} was not made for this shard")
        _check_step(creation)
        cells += sum(cell.shard == catalog.identity for cell in table.cells)
    for what, count, limit in (
        ("tables", len(catalog.generations) + len(creations), limits.MAX_TABLES),
        ("cells", len(catalog.owners) + cells, limits.MAX_CELLS),
    ):
        if count > limit:
            raise LimitExceeded(f"a shard would hold {count} {what}; the limit is {limit}")


def _check_residents(
    state: ShardState, request: pb.AlterRequest, new: list[pb.Creation], grown: dict[int, Table]
) -> None:
    """Check that resident tables fit the hot tier. A replacement takes the old table's room."""
    catalog, namespace, configured = state.catalog, request.header.namespace, request.configure
    changed = [(c.table, c.table.spec.resident) for c in new]
    residence = {g: table.spec.resident for g, table in grown.items()}
    residence |= {table.generation: table.spec.resident for table in configured}
    changed += [(grown.get(g, catalog.generations[g].table), r) for g, r in residence.items()]
    names = [table.spec.name for table, resident in changed if resident]
    if names:
        sizes = {
            (local.namespace, local.name): planned_bytes(local.table, catalog.identity)
            for local in catalog
            if local.table.spec.resident and not local.hidden
        }
        for table, resident in changed:
            sizes[namespace, table.spec.name] = resident * planned_bytes(table, catalog.identity)
        state.check_resident_bytes(names[-1], sum(sizes.values()))


def _reset(state: ShardState, old: LocalTable, new: LocalTable) -> None:
    remove(state, [other for other in _meant_for(state, old) if other is not new])
    _abort_steps(state, old.namespace, old.numbers)
    state.catalog.reset(old, new, state.sequence)
    state.recent.clear()
    state.store.drops += 1  # A read of cold rows that is under way may lack room for them.


def remove(state: ShardState, tables: list[LocalTable]) -> None:
    """Drop tables of one namespace, and any hidden ones that were meant for them."""
    meant = [other for local in tables for other in _meant_for(state, local)]
    tables = list(dict.fromkeys([*tables, *meant]))
    if numbers := [number for local in tables for number in local.numbers]:
        _abort_steps(state, tables[0].namespace, numbers)
        drop_rows(state, numbers)
    for local in tables:
        state.catalog.remove(local)


def _meant_for(state: ShardState, local: LocalTable) -> list[LocalTable]:
    return [
        other
        for other in state.catalog.namesakes(local)
        if local.table.generation in (other.table.patches, other.table.moves, other.table.resets)
    ]


def _abort_steps(state: ShardState, namespace: str, numbers: list[int]) -> None:
    wanted = state.catalog.mask(numbers)
    for session in state.writers[namespace].sessions.values():
        if session.touches(wanted):
            reason = "a table was dropped or replaced in the middle of the step"
            session.end(pb.FinishRequest(step=session.step, reason=reason))


def drop_rows(state: ShardState, numbers: list[int]) -> None:
    """Empty cells that are about to leave the catalog."""
    held = sum(tier.used for tier in state.store.memory)
    cells, wanted = state.catalog.cells[numbers], state.catalog.mask(numbers)
    state.store.drop(wanted, cells["created"].min() - 1 if cells["is_patch"].all() else None)
    held -= sum(tier.used for tier in state.store.memory)
    # A patch that never left memory is too short-lived to be worth a recovery point.
    for cell in cells[(cells["is_patch"] == 0) | (cells["spilled"] > 0)]:
        # RocksDB may hold any number of its admission counts and deletions, which are not rows.
        size = cell["rows"] * (4 * cell["words"] + DISK_BYTES_PER_ID) + 4 * held // len(numbers)
        state.freed[int(cell["handle"])] += int(size + cell["spilled"] * RECLAIM_BYTES)
    state.recent.clear()
