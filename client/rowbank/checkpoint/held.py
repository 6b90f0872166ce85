"""Finding how much of a chain of increments the cluster holds already."""

from rowbank_proto.errors import DataLost, SnapshotLost, TableNotFound
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Table

from ..tables.catalog import Catalog
from ..tables.snapshot import Snapshot
from .manifest import Layers


def held_layers(catalog: Catalog, layers: dict[str, Layers]) -> dict[str, int]:
    """For the tables that are just as some base has them: how many of their layers that makes."""
    survey = catalog.survey(list(layers))
    names = [name for name, own in layers.items() if len(own) > 1 and name in survey.published]
    if not names:
        return {}

    def depth(record: Table) -> int:
        """An export is not what the table that it came from holds."""
        bases = list(enumerate(layers[record.spec.name][:-1], 1))
        for count, (manifest, table) in reversed(bases):
            if table.slices != layers[record.spec.name][-1][1].slices:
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
    try:
        names = [found.table.spec.name for found in map(survey.find, names) if depth(found.table)]
        if not names:
            return {}
        with Snapshot(catalog, names, since, lenient=True) as snapshot:
            for name, found in snapshot.tables.items():
                count = depth(found.table)
                sound = not (found.uneven or found.rolled_back or name in snapshot.incomplete)
                at_base = count and found.step == layers[name][count - 1][1].step
                if sound and at_base and not snapshot.has_changes(name):
                    held[name] = count
    except (DataLost, SnapshotLost, TableNotFound):  # Then a whole load is what it needs.
        return {}
    return held
