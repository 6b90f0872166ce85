"""Parquet files, as the rows of a table with open ids."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import CheckpointError, Error, InvalidInput

from ..tables.rows import RowBlock
from ..utils.progress import progress
from .columns import FileColumns, find_columns, ids_in, vectors_in
from .repeats import repeated_id
from .sources import RangeReader, SourceFile, block_rows, finite_rows

_BUFFER_BYTES = 4 << 20  # Without a buffer, pyarrow reads all that a row group has of a column.
_ID_ROWS = 1 << 16


class _ParquetPart(NamedTuple):
    file: SourceFile
    rows: int
    columns: FileColumns


@contextlib.contextmanager
def _opened(file: SourceFile, row: Callable[[], int] | None = None) -> Iterator[Any]:
    """`row` tells how far the reading has got, for the message if it fails."""
    try:
        is_local = isinstance(file.path, Path)
        with pa.OSFile(str(file)) if is_local else RangeReader(file) as stream:
            yield pq.ParquetFile(
                stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
    except Error:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        place = (
            f"in the rows from row {row()} on" if row else "in its footer, so no row can be read"
        )
        raise CheckpointError(
            f"{file} is cut short, damaged or unreadable {place}: {error}"
        ) from None


def _batches(part: _ParquetPart, names: list[str], rows: int) -> Iterator[tuple[int, Any]]:
    """Each batch of those columns, after the number of its first row."""
    first = 0
    with _opened(part.file, lambda: first) as reader:
        for batch in reader.iter_batches(rows, columns=names, use_threads=False):
            yield first, batch
            first += len(batch)
        if first != part.rows:
            raise OSError(f"it should have {part.rows} rows")


def _ids(part: _ParquetPart, first: int, batch: Any) -> NDArray[np.int64]:
    if (ids := part.columns.id_range) is not None:
        return ids.start + ids.step * np.arange(first, first + len(batch))
    return ids_in(batch[part.columns.id], str(part.file), first)


class ParquetRows:
    """Like `TensorRows`. The columns of the first file with rows must be in all the others."""

    def __init__(
        self, files: Sequence[SourceFile], id_column: str | None, vector_column: str | None
    ) -> None:
        self._parts: list[_ParquetPart] = []
        for file in files:
            with _opened(file) as reader:
                # Spark writes files without rows, and their columns may have no type.
                if (rows := reader.metadata.num_rows) or (file is files[-1] and not self._parts):
                    schema = reader.schema_arrow
                    columns = find_columns(schema, rows, id_column, vector_column, str(file))
                    self._parts.append(_ParquetPart(file, rows, columns))
                    id_column, vector_column = columns.id, columns.vector
        first = self._parts[0]
        for part in self._parts:
            if part.columns.id_kind != first.columns.id_kind:
                raise InvalidInput(
                    f"{part.file} has {part.columns.id_kind} as ids from row 0 on, and {first.file}"
                    f" has {first.columns.id_kind}; write them all with one type"
                )
        self.rows = sum(part.rows for part in self._parts)
        self.dim = first.columns.dim or self._first_width()
        kind, *others = {part.columns.dtype for part in self._parts}
        self.dtype = torch.float32 if others else kind

    def _first_width(self) -> int:
        part = self._parts[0]
        for first, batch in _batches(part, [part.columns.vector], 1):
            return vectors_in(batch[part.columns.vector], None, str(part.file), first).shape[1]
        raise InvalidInput(f"{part.file} has no rows, so the width of its vectors is not known")

    def blocks(self, dtype: torch.dtype | None = None) -> Iterator[RowBlock]:
        """Every row in order, checked to be finite in `dtype` or its own."""
        for part in self._parts:
            columns, where = part.columns, str(part.file)
            names = [columns.vector] + [columns.id] * (columns.id_range is None)
            for first, batch in _batches(part, names, block_rows(self.dim)):
                values = vectors_in(batch[columns.vector], self.dim, where, first)
                rows = finite_rows(values, dtype or self.dtype, where, first)
                is_marked = dtype is None and self.dtype == torch.bfloat16
                if is_marked and not torch.equal(rows.to(values.dtype), values):
                    raise InvalidInput(
                        f"{where}, row {first + int((rows != values).nonzero()[0, 0])}, is no"
                        " longer BF16, as it was when it was exported; choose a dtype"
                    )
                yield RowBlock(_ids(part, first, batch), rows)

    def check_ids(self, num_embeddings: int | None) -> None:
        """Refuse an id that is null, repeated or out of range. It reads no vectors."""

        def batches() -> Iterator[NDArray[np.int64]]:
            for part, first, _, ids in self._id_batches():
                if num_embeddings and (beyond := ids.view(np.uint64) >= num_embeddings).any():
                    raise InvalidInput(
                        f"{part.file}, row {first + beyond.argmax()}, has the id"
                        f" {ids[beyond.argmax()]}, which num_embeddings={num_embeddings} has no"
                        " room for; leave that setting out for open ids"
                    )
                advance(len(ids))
                yield ids

        with progress("checking ids", self.rows) as advance:
            repeated = repeated_id(batches(), self.rows)
        if repeated is not None:
            self._refuse(repeated)

    def _id_batches(self) -> Iterator[tuple[_ParquetPart, int, Any, NDArray[np.int64]]]:
        for part in self._parts:
            if (stored := part.columns.id_range) is None:
                own = ((at, b, b[0]) for at, b in _batches(part, [part.columns.id], _ID_ROWS))
            else:
                pieces = ((at, stored[at : at + _ID_ROWS]) for at in range(0, part.rows, _ID_ROWS))
                own = ((at, piece, piece) for at, piece in pieces)
            for first, batch, values in own:
                yield part, first, values, _ids(part, first, batch)

    def _refuse(self, repeated: int) -> NoReturn:
        places: list[tuple[str, Any]] = []
        for part, first, values, ids in self._id_batches():
            for row in np.flatnonzero(ids == repeated)[:2].tolist():
                value = values[row] if isinstance(values, range) else values[row].as_py()
                places.append((f"{part.file}, row {first + row}", value))
            if len(places) > 1:
                (earlier, one), (later, other) = places[:2]
                alike = "" if one == other else f", whose id {one!r:.80} has the same hash"
                raise InvalidInput(
                    f"{later}, repeats the id {other!r:.80} of {earlier}{alike}; keep one row for"
                    " each id"
                )
        raise CheckpointError(f"{self._parts[0].file} or a file beside it changed as it was read")
