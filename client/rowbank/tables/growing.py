"""Raising a table's `num_embeddings`, or opening its ids.

Neither a row's place nor its initial value depends on the size, so shards change only the limit
that they check ids against. They never lower it, so any number of ranks may ask, in any order.
"""

import logging
from collections.abc import Sequence

from rowbank_proto.errors import InvalidInput
from rowbank_proto.specs import covers
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.link import Link
from .bound import BoundTable
from .catalog import Catalog
from .survey import Survey

log = logging.getLogger("rowbank")


def resize(catalog: Catalog, bound: BoundTable, size: int) -> None:
    """Give an open table at least `size` ids, or all ids if that is zero."""
    action = f"resize table {bound.name!r}"
    catalog.connection.check_writable(action)
    # Checked before claiming, so that a mistake does not fence a running job.
    survey = catalog.survey([bound.name])
    record = catalog.find([bound.name], survey)[0].table
    stored = record.spec.num_embeddings
    if not covers(size, stored) and not is_ahead(catalog, survey, record, size):
        raise InvalidInput(
            f"table {bound.name!r} has {stored or 'open'} ids and cannot shrink to {size}; delete"
            " the rows that you do not need, or open it with if_exists='reset'"
        )
    if not covers(stored, size):
        with catalog.job.changing(action):
            catalog.following(lambda: _grow_bound(catalog, bound, size))
    bound.ask_shards()
    catalog.asked_sizes[record.lineage] = size


def _grow_bound(catalog: Catalog, bound: BoundTable, size: int) -> None:
    bound.check()
    grow(catalog, [(bound.record, size)])


def grow(catalog: Catalog, wanted: Sequence[tuple[table_pb2.Table, int]]) -> None:
    """Tell the shards each table's new size. Call this inside `job.changing`."""

    def send(link: Link, trial: bool) -> None:
        own = [
            pb.Resizing(generation=record.generation, num_embeddings=size, trial=trial)
            for record, size in wanted
            if link.identity in record.shards
        ]
        if own:
            link.call("Alter", pb.AlterRequest(resize=own))

    # One shard must not set room aside for a size that another refuses.
    if any(record.spec.resident for record, _ in wanted):
        catalog.connection.each(lambda link: send(link, True))
    catalog.connection.each(lambda link: send(link, False))
    for record, size in wanted:
        old = record.spec.num_embeddings
        log.info("table %r grew from %d to %s ids", record.spec.name, old, size or "open")


def is_ahead(catalog: Catalog, survey: Survey, record: table_pb2.Table, size: int) -> bool:
    """Whether the table is beyond `size` only because another rank is further on in the program."""
    job, asked = catalog.job, catalog.asked_sizes.get(record.lineage, 1)
    if catalog.connection.options.read_only or job.peers == 1 or not covers(size, asked):
        return False
    return any((x.job, x.epoch) == (job.team.job, record.grown_in) for x in survey.listings)
