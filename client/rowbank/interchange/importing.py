"""`cluster.import_table`: a file or a folder in someone else's format becomes a table."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from rowbank_proto.errors import InvalidInput
from rowbank_proto.limits import MAX_DIM
from rowbank_proto.specs import check_name

from ..checkpoint.files import as_folder
from ..tables.catalog import Catalog
from ..tables.config import Table
from ..utils.checks import ROW_TYPES, row_type_of
from .creating import check_name_is_free, create_table, led_by_rank_zero
from .parquet_folders import need_pyarrow, parquet_files
from .stored import is_index
from .tensors import TensorRows, open_tensor

if TYPE_CHECKING:
    from .parquet_rows import ParquetRows

_OWN = ("name", "embedding_dim", "dtype")
_SETTINGS = [field.name for field in dataclasses.fields(Table) if field.name not in _OWN]


def import_table(
    catalog: Catalog,
    name: str,
    source: Any,
    key: str | None = None,
    dtype: Any = None,
    id_column: str | None = None,
    vector_column: str | None = None,
    **settings: Any,
) -> None:
    """Every rank calls this, and rank 0 reads the files. `settings` are those of `rb.Table`."""
    check_name(name, "table name")
    path = as_folder(source, "source")
    wanted = None if dtype is None else ROW_TYPES[row_type_of(dtype)]
    if unknown := settings.keys() - _SETTINGS:
        raise InvalidInput(f"{min(unknown)!r} is none of a table's settings, which are {_SETTINGS}")
    given = Table(name, 1, **settings)
    catalog.connection.check_writable(f"import table {name!r}")

    def run() -> None:
        check_name_is_free(catalog.survey([name]), name, str(path))
        found, size = _open(source, key, id_column, vector_column), given.num_embeddings
        if found.dim > MAX_DIM:
            raise InvalidInput(
                f"the rows of {path} have {found.dim} values, and the limit is {MAX_DIM}; if its"
                " columns are the vectors, save it transposed"
            )
        if not isinstance(found, TensorRows):
            found.check_ids(size)
        elif "num_embeddings" not in settings:
            size = found.rows
        elif size is not None and size < found.rows:
            raise InvalidInput(
                f"{path} has {found.rows} rows, so num_embeddings={size} has no room for row {size}"
            )
        table = dataclasses.replace(
            given, embedding_dim=found.dim, num_embeddings=size, dtype=wanted or found.dtype
        )
        create_table(catalog, table, functools.partial(found.blocks, wanted), found.rows, str(path))

    led_by_rank_zero(catalog.job, run)
    catalog.job.note_change()


def _open(
    source: Any, key: str | None, id_column: str | None, vector_column: str | None
) -> "TensorRows | ParquetRows":
    path = as_folder(source, "source")
    if is_index(source) or not (files := parquet_files(path)):
        if (id_column, vector_column) != (None, None):
            raise InvalidInput(f"{path} is not Parquet, so it has no columns to name")
        return open_tensor(source, key)
    if key is not None:
        raise InvalidInput(
            f"{path} is Parquet, so it has no key; name its columns with id_column and"
            " vector_column (--id-column, --vector-column)"
        )
    need_pyarrow()
    from .parquet_rows import ParquetRows

    return ParquetRows(files, id_column, vector_column)
