"""`cluster.import_table`: a file or a folder in someone else's format becomes a table."""

import dataclasses
import functools
from typing import Any

from rowbank_proto.errors import InvalidInput
from rowbank_proto.limits import MAX_DIM
from rowbank_proto.specs import check_name

from ..checkpoint.files import as_folder
from ..tables.catalog import Catalog
from ..tables.config import Table
from ..utils.checks import ROW_TYPES, row_type_of
from .creating import check_name_is_free, create_table, led_by_rank_zero
from .tensors import open_tensor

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
        found = open_tensor(source, key)
        size = given.num_embeddings if "num_embeddings" in settings else found.rows
        if size is not None and size < found.rows:
            raise InvalidInput(
                f"{path} has {found.rows} rows, so num_embeddings={size} has no room for row {size}"
            )
        if found.dim > MAX_DIM:
            raise InvalidInput(
                f"the rows of {path} have {found.dim} values, and the limit is {MAX_DIM}; if its"
                " columns are the vectors, save it transposed"
            )
        table = dataclasses.replace(
            given, embedding_dim=found.dim, num_embeddings=size, dtype=wanted or found.dtype
        )
        create_table(catalog, table, functools.partial(found.blocks, wanted), found.rows, str(path))

    led_by_rank_zero(catalog.job, run)
    catalog.job.note_change()
