"""`cluster.resume`: going back to a checkpoint or, if there is none yet, to the start."""

from typing import Any

from rowbank_proto.errors import CheckpointError

from ..parameters.table import RemoteTable
from ..tables.catalog import Catalog
from ..tables.opening import Opening
from ..tables.starts import start_again
from .files import as_folder, manifest_text
from .load import load
from .manifest import NAME, Folder, reading


def resume(catalog: Catalog, path: Any) -> Any:
    folder, job = as_folder(path), catalog.job
    catalog.connection.check_writable("resume")
    job.finish_saves()
    with reading(folder / NAME):
        is_there = manifest_text(folder) is not None
    if job.barrier("there" * is_there):  # Rank 0 decides, in case the ranks see other files.
        return load(catalog, path, None, False, True, None)
    tables = [table for bound in catalog.bound.values() for table in bound.parameters]
    job.on_rank_zero(lambda: catalog.connection.following(lambda: _start(catalog, folder, tables)))
    job.note_change()
    catalog.refresh()
    for table in tables:
        table.note_load()
    return None


def _start(catalog: Catalog, folder: Folder, tables: list[RemoteTable]) -> None:
    tables = [table for table in tables if not table.refusal]
    due: dict[str, Opening | None] = {}
    for table, found in zip(tables, catalog.find([table.name for table in tables])):
        wanted = table.wanted if table.unwanted_rows > 0 else None
        if not wanted and not (table.may_be_trained and table.can_train and found.step):
            continue
        start = f"there is no checkpoint at {folder}, and table {table.name!r}"
        if not found.table.unsaved:
            raise CheckpointError(
                f"{start} has been saved elsewhere, loaded or imported, so it was left as it is."
                ' Check the path; or, to start over, open the table with if_exists="reset"'
            )
        if not wanted and found.table.seeded:
            raise CheckpointError(
                f"{start} began with rows that this program no longer has. Call resume straight"
                ' after rb.offload, with no if_exists; or open the table with if_exists="reset"'
            )
        due[table.name] = wanted or due.get(table.name)
    if due:
        with catalog.job.changing("start the tables again"):
            start_again(catalog, due)
