"""Finding how much of a checkpoint the cluster holds already, and what has changed since."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from rowbank_proto.errors import DataLost, TableNotFound
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Table

from ..tables.catalog import Catalog
from ..tables.increments import Increments
from ..tables.rows import column_slices
from ..tables.snapshot import NoSnapshot, Snapshot
from ..tables.survey import Found
from .manifest import Layers


class Held(NamedTuple):
    """A table that descends from one of a checkpoint's layers."""

    layers: int  # Up to and with that one.
    has_moved_on: bool
    found: Found
    snapshot: str  # It has the rows that have changed since.


@contextlib.contextmanager
def holding(
    catalog: Catalog, layers: dict[str, Layers], increments: Increments
) -> Iterator[dict[str, Held]]:
    """Gives the tables that need only some of the checkpoint's rows."""

    def depth(record: Table) -> int:
        """An export is not what the table that it came from holds."""
        own = layers[record.spec.name]
        for count, (manifest, table) in reversed(list(enumerate(own, 1))):
            if record.generation in increments.whole or table.slices != own[-1][1].slices:
                break  # Loading the whole chain would average its per-row statistics.
            from_here = table.generation == record.generation and not table.exported
            if from_here or (
                record.origin == manifest.id and table.generation != record.generation
            ):
                return count
        return 0

    def since(record: Table, shard: str) -> pb.Position | None:
        count = depth(record)
        return layers[record.spec.name][count - 1][0].since(record, shard) if count else None

    held = {}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(DataLost, NoSnapshot, TableNotFound):  # Then it needs them all.
            survey = catalog.survey(list(layers))
            tables = (survey.find(name).table for name in layers if name in survey.published)
            if names := [record.spec.name for record in tables if depth(record)]:
                taking = increments.snapshot(catalog, names, since, lenient=True)
                snapshot = stack.enter_context(taking)
                for name in snapshot.incremental:
                    count = depth(snapshot.tables[name].table)
                    if own := _held(snapshot, name, layers[name][:count]):
                        held[name] = own
        yield held


def _held(snapshot: Snapshot, name: str, layers: Layers) -> Held | None:
    found, saved = snapshot.tables[name], layers[-1][1]
    # Past that horizon, rows that changed since may have expired unseen. So have all the saved.
    if found.uneven or found.rolled_back or not found.horizon <= saved.step <= found.step:
        return None
    # The shards take a patch in one pause, so a large one is no gain.
    rows = sum(part.rows for _, table in layers for part in table.parts)
    most, changed = rows * len(column_slices(found.table)) // 2, 0
    for ids in snapshot.ids(name):
        if (changed := changed + len(ids)) > most:
            return None
    return Held(len(layers), changed > 0 or found.step > saved.step, found, snapshot.name)
