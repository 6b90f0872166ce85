"""Keeping a table that has gone back from replacing its newer copies, and accepting a loss."""

import time
from collections.abc import Iterable, Mapping, Sequence

from rowbank_proto.errors import PositionLost, RolledBack, TableNotFound
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.link import Link
from .catalog import Catalog


def descends_from(
    catalog: Catalog, positions: Mapping[str, pb.Position], steps: Mapping[int, int]
) -> bool:
    """Whether the shards still have every change of a copy with those positions and table steps.

    A shard that was restored from a copy of its directory shows it in no other way. Once it has
    been retired nobody knows its positions, and only the `steps`, by generation, are left.
    """

    def ask(link: Link) -> bool:
        request = pb.ListRequest(header=link.header(), names=[""])
        request.header.seen.CopyFrom(positions.get(link.identity, pb.Position()))
        try:
            link.call("List", request)
        except PositionLost:
            return False
        return True

    if not all(catalog.connection.following(lambda: catalog.connection.each(ask))):
        return False
    survey = catalog.survey()
    names = [name for name, known in survey.published.items() if steps.keys() & known]
    return all(
        found.step >= steps.get(found.table.generation, 0) for found in catalog.find(names, survey)
    )


def check_replacing(
    catalog: Catalog, names: Iterable[str], copy: str, made: float, action: str
) -> None:
    """Refuse to replace a copy of those tables that has changes which the shards have lost.

    It may go once they have been loaded or reset, or their loss accepted, since it was `made`.
    """
    survey, namespace = catalog.survey(), catalog.connection.options.namespace
    confirmed = {name: survey.record(survey.newest(name)).confirmed for name in survey.published}
    for name in names:
        if confirmed.get(name, max(confirmed.values(), default=0)) <= made:
            cause = f"a shard has gone back, and {copy} has changes that it has lost"
            raise RolledBack.of(namespace, name, action, cause)


def accept_loss(catalog: Catalog, names: Sequence[str] | None) -> None:
    """Take the tables as they are, at the highest step and size that any of their shards has."""

    def accept() -> None:
        survey, creations = catalog.survey(), []
        for found in catalog.find(names or list(survey.published), survey):
            records = (state.table for state in survey.states[found.table.generation].values())
            largest = max(records, key=lambda record: record.spec.num_embeddings or 2**63)
            creations.append(pb.Creation(table=largest, step=found.step, horizon=found.horizon))
            creations[-1].table.confirmed = time.time()
        catalog.alter(advance=creations)

    catalog.connection.check_writable("accept a loss")
    # Checked before claiming, so that a mistake does not fence a running job.
    if not catalog.find(names or list(catalog.survey().published)):
        namespace = catalog.connection.options.namespace
        raise TableNotFound(f"namespace {namespace!r} has no tables")
    with catalog.job.changing("accept a loss"):
        catalog.connection.following(accept)
