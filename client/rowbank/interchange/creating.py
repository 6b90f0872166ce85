"""Making a table from blocks of rows, all or nothing."""

import collections
import contextlib
from collections.abc import Callable, Iterable

from rowbank_proto.errors import InvalidInput
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..checkpoint.helpers import Helpers
from ..checkpoint.together import meet
from ..job.job import Job
from ..net.connection import Connection
from ..net.workers import Task, Workers, results
from ..tables.catalog import Catalog
from ..tables.config import Table, to_spec
from ..tables.planner import plan
from ..tables.rows import RowBlock, write_rows
from ..tables.survey import Survey
from ..utils.progress import progress

_BLOCKS_AT_ONCE = 4  # So that the reader and several shards are all busy.


def led_by_rank_zero(job: Job, action: Callable[[], None]) -> None:
    """Every rank calls, rank 0 acts, and all share its fate. The meeting itself fences no job."""
    job.finish_saves()
    meet(job)
    Helpers(job).run(action, lambda plan: contextlib.nullcontext())


def write_blocks(
    connection: Connection,
    record: table_pb2.Table,
    blocks: Iterable[RowBlock],
    rows: int | None = None,
    action: str = "importing",
) -> int:
    """Write blocks while the next are read, and count their rows. `rows` is the total, if known."""
    running: collections.deque[Task[None]] = collections.deque()
    workers, written = Workers("rowbank-import", _BLOCKS_AT_ONCE), 0
    try:
        with progress(action, rows, rows != 0) as advance:
            for block in blocks:
                if len(running) == _BLOCKS_AT_ONCE:
                    running[0].result()
                    running.popleft()
                running.append(workers.submit(write_rows, connection, record, block))
                written += len(block.ids)
                advance(len(block.ids))
            results(running)
    finally:  # After a failure too, nothing may go on writing.
        workers.close()
        for task in running:
            task.exception()
    return written


def check_name_is_free(survey: Survey, name: str, origin: str) -> None:
    if name in survey.published:
        raise InvalidInput(
            f"table {name!r} already exists, so {origin} was not imported; choose another name, or"
            " drop that table first"
        )


def create_table(
    catalog: Catalog,
    table: Table,
    blocks: Callable[[], Iterable[RowBlock]],
    rows: int | None = None,
    origin: str = "the source",
) -> None:
    """Make a new table of these rows, whose ids are distinct. On one rank: see `led_by_rank_zero`.

    `blocks` may be called more than once, and raises for a bad row. `origin` is for messages.
    """
    job, name, spec = catalog.job, table.name, to_spec(table)
    survey = catalog.survey()
    check_name_is_free(survey, name, origin)
    plan([spec], survey.loads({name}))  # Raises if the sharding cannot be met.
    if survey.published and not job.epoch:  # A job may be training, which a bad row must not fence.
        with progress("verifying", rows) as advance:
            for block in blocks():
                advance(len(block.ids))
    lineages: set[int] = set()

    def is_made(survey: Survey) -> bool:
        return any(survey.record(g).lineage in lineages for g in survey.published.get(name, ()))

    def attempt() -> None:
        if is_made(survey := catalog.survey([name])):  # A move interrupted its publication.
            return catalog.complete(survey, [name])
        check_name_is_free(survey, name, origin)
        (record,) = catalog.design(survey, [spec])
        lineages.add(record.lineage)
        with catalog.creating([pb.Creation(table=record)], replace=False):
            written = write_blocks(catalog.connection, record, blocks(), rows)
            states = catalog.survey([name]).states.get(record.generation, {})
            if (stored := sum(state.rows for state in states.values())) != written:
                raise InvalidInput(
                    f"{origin} gave {written} rows, and the shards hold {stored}: an id is"
                    " repeated, or a shard lost rows meanwhile"
                )
        if not is_made(survey := catalog.survey([name])):  # An asynchronous trainer was faster.
            check_name_is_free(survey, name, origin)

    with job.changing(f"import table {name!r}"):
        catalog.connection.following(attempt)
