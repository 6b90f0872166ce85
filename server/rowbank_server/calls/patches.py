"""Patches: hidden tables of changed rows, which a table takes all at once."""

from rowbank_kernels.idle.history import NO_CHANGES
from rowbank_proto.errors import InvalidInput
from rowbank_proto.specs import continues
from rowbank_proto.v1.table_pb2 import Table

from ..state.catalog import LocalTable
from ..state.shard_state import ShardState
from .snapshots import ShardSnapshot
from .write import copy_in


def check_continues(table: Table, base: Table) -> None:
    if not continues(table, base):
        raise InvalidInput(f"table {base.spec.name!r} cannot continue with other rows or cells")


def merge(state: ShardState, patches: list[LocalTable]) -> None:
    """Give tables their patches' rows, settings and steps. The patches can then be dropped."""
    # One snapshot serves them all, since each snapshot has to search the memory tiers.
    numbers = [number for patch in patches for number in patch.numbers]
    snapshot = ShardSnapshot(state, dict.fromkeys(numbers, -1), marks=True)
    try:
        for patch in patches:
            _merge_one(state, snapshot, patch, state.catalog.generations[patch.table.patches])
    finally:
        snapshot.close()


def _merge_one(
    state: ShardState, snapshot: ShardSnapshot, patch: LocalTable, base: LocalTable
) -> None:
    cells = state.catalog.cells
    for source, target in zip(patch.numbers, base.numbers):
        for page in snapshot.pages(int(cells["handle"][source])):
            copy_in(state, target, *page)
    if patch.table.rewinds:
        state.catalog.rewind(base, patch)
    changes = state.catalog.pasts[patch.numbers[0]].history.changes if patch.numbers else NO_CHANGES
    described = state.catalog.describe(patch)
    state.catalog.advance(base, patch.table, described.step, described.horizon, changes)
    base.table.last_patch = patch.table.generation
    if patch.table.origin:
        cells["loaded"][base.numbers] = state.sequence
