"""`cluster.export(format="parquet")`: a folder for each table, with the columns id and vector."""

import contextlib
import itertools
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from rowbank_proto.errors import CheckpointError, InvalidInput, SnapshotLost

from ..checkpoint.files import as_folder, sync
from ..checkpoint.locking import locked
from ..checkpoint.manifest import Folder
from ..checkpoint.remote import Url
from ..checkpoint.save import check_worth_saving
from ..tables.catalog import Catalog
from ..tables.increments import Increments
from ..tables.quantising import PACKINGS
from ..tables.rows import RowBlock, converted
from ..tables.snapshot import Snapshot, repeat
from ..utils.checks import ROW_TYPES, TYPE_NAMES, names_in, type_name
from ..utils.progress import progress
from .columns import BF16_MARK
from .creating import led_by_rank_zero
from .parquet_folders import UNFINISHED, folder_name
from .sources import block_rows

_FILE_BYTES = 256 << 20  # A file ends with the row group that takes it past this.
_PART = re.compile(r"part-\d+-[0-9a-f]{8}\.parquet")
_NOTICE = b"The export of this table has not ended, or was interrupted. Run it again.\n"


def export_parquet(catalog: Catalog, path: Any, tables: Any, dtype: Any, base: Any) -> None:
    """Every rank calls this, and rank 0 writes the files."""
    folder = as_folder(path)
    names = None if tables is None else list(dict.fromkeys(names_in(tables, "tables")))
    if names == []:
        raise InvalidInput("tables is empty; leave it out to export every table")
    if base is not None:
        raise InvalidInput("a Parquet export is always whole; leave out base, or format")
    if (kind := None if dtype is None else type_name(dtype, *PACKINGS)) in PACKINGS:
        raise InvalidInput(f"a Parquet export holds floats; for {kind}, leave out format")
    wanted = None if kind is None else ROW_TYPES[TYPE_NAMES.index(kind)]

    def attempt() -> None:
        with Increments().snapshot(catalog, names, lambda record, shard: None) as snapshot:
            check_worth_saving(catalog, snapshot)
            _write(snapshot, folder, wanted, catalog.connection.options.timeout)

    def run() -> None:
        try:
            repeat(attempt)
        except (SnapshotLost, OSError) as error:
            raise CheckpointError(f"cannot export to {folder}: {error}") from None

    led_by_rank_zero(catalog.job, run)


def _write(snapshot: Snapshot, root: Folder, dtype: torch.dtype | None, timeout: float) -> None:
    folders = {name: root / folder_name(name) for name in snapshot.tables}
    total = sum(own.table.spec.num_embeddings or own.rows for own in snapshot.tables.values())
    root.mkdir(parents=True, exist_ok=True)
    with (
        locked(root, timeout),
        _unfinished(list(folders.values())) as new_file,
        progress("exporting", total) as advance,
    ):
        for name, folder in folders.items():
            spec = snapshot.tables[name].table.spec
            kind = dtype or ROW_TYPES[spec.row_type]
            schema = _schema(spec.dim, kind)
            blocks = _regrouped(snapshot.served_blocks(name), block_rows(spec.dim))
            block = next(blocks, None)
            for number in itertools.count():  # A table without rows gets one file, with its schema.
                with _local(new_file(folder, number)) as path, _writer(path, schema) as writer:
                    size = 0
                    while block and size < _FILE_BYTES:
                        writer.write_batch(batch := _batch(schema, name, block, kind))
                        advance(len(batch))
                        size, block = size + batch.nbytes, next(blocks, None)
                if not block:
                    break


def _schema(dim: int, dtype: torch.dtype) -> Any:
    values = pa.float16() if dtype == torch.float16 else pa.float32()
    mark = BF16_MARK if dtype == torch.bfloat16 else None
    return pa.schema([("id", pa.int64()), pa.field("vector", pa.list_(values, dim), metadata=mark)])


def _writer(path: Path, schema: Any) -> Any:
    """Trained floats neither repeat nor compress."""
    options = {"use_dictionary": False, "compression": "none", "write_page_checksum": True}
    return pq.ParquetWriter(str(path), schema, write_statistics=["id"], **options)


def _batch(schema: Any, name: str, block: RowBlock, dtype: torch.dtype) -> Any:
    weights = converted(name, block, dtype)
    values = (weights if dtype == torch.float16 else weights.float()).reshape(-1).numpy()
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(values), weights.shape[1])
    return pa.record_batch([pa.array(block.ids), vectors], schema=schema)


def _regrouped(blocks: Iterator[RowBlock], rows: int) -> Iterator[RowBlock]:
    """Blocks of that many rows, each for a row group. They all share one buffer."""
    ids, weights, filled = np.empty(rows, np.int64), None, 0
    for block in blocks:
        if weights is None:
            weights = block.weights.new_empty(rows, block.weights.shape[1])
        done = 0
        while count := min(len(block.ids) - done, rows - filled):
            own, place = slice(done, done + count), slice(filled, filled + count)
            ids[place], weights[place] = block.ids[own], block.weights[own]
            done, filled = own.stop, place.stop % rows
            if not filled:
                yield RowBlock(ids, weights)
    if weights is not None and filled:
        yield RowBlock(ids[:filled], weights[:filled])


@contextlib.contextmanager
def _local(target: Folder) -> Iterator[Path]:
    """Where to write a file that is to end up at `target`."""
    if isinstance(target, Url):
        with tempfile.TemporaryDirectory() as folder:
            yield (path := Path(folder, target.name))
            target.upload(str(path))
    else:
        yield target
        sync(target)


def _names_in(folder: Folder) -> set[str]:
    with contextlib.suppress(FileNotFoundError):
        return set(
            folder.entries() if isinstance(folder, Url) else (p.name for p in folder.iterdir())
        )
    return set()


@contextlib.contextmanager
def _unfinished(folders: Sequence[Folder]) -> Iterator[Callable[[Folder, int], Folder]]:
    """Mark the folders as incomplete until the block has ended. Gives a function to name files."""
    left = {folder: _names_in(folder) for folder in folders}
    for folder, names in left.items():
        if names and not (UNFINISHED in names and all(map(_PART.fullmatch, names - {UNFINISHED}))):
            raise CheckpointError(
                f"{folder} is not empty, and a Parquet export replaces nothing; choose another"
                " folder, or remove that one"
            )
    token, written = uuid.uuid4().hex[:8], {folder: set[str]() for folder in folders}

    def new_file(folder: Folder, number: int) -> Folder:
        written[folder].add(name := f"part-{number:05}-{token}.parquet")
        return folder / name

    try:
        for folder, names in left.items():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / UNFINISHED).write_bytes(_NOTICE)
            sync(folder)
            for name in names - {UNFINISHED}:  # An interrupted export's.
                (folder / name).unlink(missing_ok=True)
        yield new_file
        for folder in folders:
            if set(filter(_PART.fullmatch, _names_in(folder))) != written[folder]:
                raise OSError(f"another export has written to {folder} meanwhile")
    except BaseException:
        with contextlib.suppress(OSError):
            for folder in folders:
                _withdraw(folder, written[folder])
        raise
    for folder in folders:
        (folder / UNFINISHED).unlink(missing_ok=True)
        sync(folder)


def _withdraw(folder: Folder, names: set[str]) -> None:
    """The mark goes last, and stays if another export's files are there."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    if _names_in(folder) == {UNFINISHED}:
        (folder / UNFINISHED).unlink(missing_ok=True)
        folder.rmdir()
