"""Giving a table another optimizer, state or count of steps, on all shards or on none."""

import contextlib
from collections.abc import Callable, Iterator

from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Table

from .catalog import Catalog, in_place_of
from .config import optimizer_spec
from .idle_rows import write_history
from .rows import RowBlock, write_rows
from .snapshot import Snapshot
from .survey import Found
from .update_rules import Optimizer


def reset_optimizer(catalog: Catalog, name: str, optimizer: Optimizer) -> None:
    """No row is touched: each gets the new rule's state when it next changes."""
    with _replacing(catalog, name) as (record, found):
        in_place_of(record, found.table)
        record.optimizer_start = found.step
        record.spec.optimizer.CopyFrom(optimizer_spec(optimizer))


def set_step_count(catalog: Catalog, name: str, updates: int) -> None:
    """Say how many steps the optimizer has taken, for its bias correction and its decay."""
    with _replacing(catalog, name) as (record, found):
        record.patches, record.optimizer_start = found.table.generation, found.step - updates


@contextlib.contextmanager
def _replacing(catalog: Catalog, name: str) -> Iterator[tuple[Table, Found]]:
    """Gives a copy of the table's record to change, and then publishes it without rows."""
    with catalog.job.changing(f"change the optimizer of table {name!r}"):
        (found,) = catalog.find([name])
        namespace = catalog.connection.options.namespace
        found.check_sound(namespace, "given another optimizer", catalog.job.is_synchronous)
        yield (record := catalog.renew(found.table)), found
        creation = pb.Creation(table=record, step=found.step, horizon=found.horizon)
        with catalog.creating([creation], replace=True):
            pass


@contextlib.contextmanager
def rebuilding(
    catalog: Catalog, name: str, optimizer: Optimizer, updates: int = 0
) -> Iterator[tuple[Snapshot, Callable[[RowBlock], None]]]:
    """Gives the old rows and a way to write up-to-date ones, which take over as the block ends.

    `updates` is how many steps the optimizer has taken, for its bias correction. A table that has
    had fewer moves on to that step, and its rows keep their ages.
    """
    action = f"change the optimizer of table {name!r}"
    with catalog.job.changing(action), Snapshot(catalog, [name]) as snapshot:
        snapshot.check_sound("given another optimizer")
        found = snapshot.tables[name]
        shift = max(updates - found.step, 0)
        record = catalog.renew(found.table)
        record.spec.optimizer.CopyFrom(optimizer_spec(optimizer))
        record.optimizer_start = found.step + shift - updates
        horizon = found.horizon and found.horizon + shift

        def write(block: RowBlock) -> None:
            assert block.history is not None
            block.history["step"] += shift
            write_rows(catalog.connection, record, block)

        creation = pb.Creation(table=record, step=found.step + shift, horizon=horizon)
        with catalog.creating([creation], replace=True):
            write_history(catalog.connection, record, snapshot.settled(name, found.step + shift))
            yield snapshot, write
