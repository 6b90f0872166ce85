"""Replacing a table by a copy with other optimizer state."""

import contextlib
from collections.abc import Callable, Iterator

from rowbank_proto.v1 import shard_pb2 as pb

from .catalog import Catalog
from .config import optimizer_spec
from .rows import RowBlock, write_rows
from .snapshot import Snapshot
from .update_rules import Optimizer


@contextlib.contextmanager
def rebuilding(
    catalog: Catalog, name: str, optimizer: Optimizer, updates: int = 0
) -> Iterator[tuple[Snapshot, Callable[[RowBlock], None]]]:
    """Gives the old rows and a way to write the new ones, which take over when the block ends.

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
            yield snapshot, write
