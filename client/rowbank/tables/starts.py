"""Putting tables back to their first rows, which is safe only while no checkpoint has them."""

import logging
import time
from collections.abc import Mapping, Sequence

from rowbank_proto.errors import Error
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Table

from ..net.link import Link
from .catalog import Catalog
from .config import to_spec
from .opening import Opening

log = logging.getLogger("rowbank")

_NOTE_SECONDS = 10.0


def note_saved(catalog: Catalog, records: Sequence[Table]) -> None:
    """Tell the shards of a finished checkpoint. It is enough that one of them hears."""
    if not (lineages := [record.lineage for record in records if record.unsaved]):
        return
    connection = catalog.connection

    def note(link: Link) -> None:
        link.call("Saved", pb.SavedRequest(lineages=lineages), _NOTE_SECONDS)

    try:
        connection.following(lambda: connection.each(note))
    except Error as error:
        log.warning("the checkpoint is whole, but the shards may not know of it: %s", error)


def start_again(catalog: Catalog, openings: Mapping[str, Opening | None]) -> None:
    """Make the tables anew, all at once, as their openings would or else empty."""
    creations = []
    for found in catalog.find(list(openings)):
        record = catalog.renew(found.table)
        if opening := openings[record.spec.name]:
            size, sharding = record.spec.num_embeddings, record.spec.sharding
            record.spec.CopyFrom(to_spec(opening.table, opening.padding_id))
            record.spec.num_embeddings, record.spec.sharding = size, sharding
        record.optimizer_start, record.confirmed, record.seeded = 0, time.time(), False
        creations.append(pb.Creation(table=record))
    with catalog.creating(creations, replace=True):
        for record in (creation.table for creation in creations):
            if (opening := openings[record.spec.name]) and opening.fill:
                opening.fill(record)
