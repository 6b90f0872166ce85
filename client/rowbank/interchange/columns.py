"""Arrow's columns as ids and vectors: finding them by type, and turning them into arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import InvalidInput

from ..tables.hashing import hash_ids

# Parquet has no BF16. Such rows are stored as FP32, with this in their field's metadata.
BF16_MARK = {b"rowbank.dtype": b"bf16"}
_PANDAS_INDEX = "__index_level_0__"  # What pandas calls an index that has no name.
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_TEXT = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType)


def _plain(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _id_kind(kind: Any) -> str | None:
    kind = _plain(kind)
    return "integers" if pa.types.is_integer(kind) else "strings" if str(kind) in _TEXT else None


def _value_type(kind: Any) -> Any:
    """The type of a vector's values, or None if this is no column of vectors."""
    kind = _plain(kind)
    if pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR:
        kind = kind.field("values").type
    return kind.value_type if isinstance(kind, _LISTS) else None


def _is_vector(kind: Any) -> bool:
    return (values := _value_type(kind)) is not None and pa.types.is_floating(values)


@dataclass(frozen=True)
class FileColumns:
    """The two columns of one file."""

    id: str
    vector: str
    id_kind: str
    id_range: range | None  # pandas stores evenly spaced ids as a range, without a column.
    dtype: torch.dtype  # A table's type that holds the values.
    dim: int | None  # If the type tells it.


def find_columns(
    schema: Any, rows: int, id_column: str | None, vector_column: str | None, where: str
) -> FileColumns:
    ranges = _pandas_ranges(schema, rows)
    kinds = {field.name: _id_kind(field.type) for field in schema}
    kinds = dict.fromkeys(ranges, "integers") | kinds
    ids = [name for name, kind in kinds.items() if kind]
    if id_column is None:  # Polars keeps the column that it partitioned by in each file.
        ids = [name for name in ids if f"/{name}=" not in where] or ids
    # Row numbers that pandas wrote unasked are ids only if nothing else could be. Floats could,
    # since a missing id turns a column of integers into floats.
    others = [f for f in schema if f.name != _PANDAS_INDEX and not _is_vector(f.type)]
    has_named_index, content = bool(ranges.keys() - {_PANDAS_INDEX}), "integers or strings"
    if id_column is None and kinds.get(_PANDAS_INDEX) == "integers" and (others or has_named_index):
        ids = [name for name in ids if name != _PANDAS_INDEX]
        content += f" (but for pandas' index, which is id_column={_PANDAS_INDEX!r})"
    id_name = _choose(schema, ids, id_column, "id", content, where)
    vectors = [field.name for field in schema if _is_vector(field.type)]
    field = schema.field(
        _choose(schema, vectors, vector_column, "vector", "lists of floats", where)
    )
    dtype = torch.float16 if pa.types.is_float16(_value_type(field.type)) else torch.float32
    if BF16_MARK.items() <= (field.metadata or {}).items():
        dtype = torch.bfloat16
    id_range = None if id_name in schema.names else ranges[id_name]
    dim = getattr(_plain(field.type), "list_size", None)
    return FileColumns(id_name, field.name, str(kinds[id_name]), id_range, dtype, dim)


def _pandas_ranges(schema: Any, rows: int) -> dict[str, range]:
    ranges = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["kind"] == "range":
            own = range(index["start"], index["stop"], index["step"])
            if len(own) == rows:  # Each file of a partitioned frame has the whole frame's range.
                ranges[index["name"] or _PANDAS_INDEX] = own
    return ranges


def _choose(
    schema: Any, fitting: list[str], named: str | None, role: str, content: str, where: str
) -> str:
    if named is None and len(fitting) > 1:
        raise InvalidInput(
            f"{where} has several columns that could hold the {role}s: {fitting}; name one with"
            f" {role}_column (--{role}-column)"
        )
    chosen = fitting[0] if named is None and fitting else named
    if chosen is None or chosen not in fitting:
        listed = ", ".join(f"{field.name!r} ({field.type})" for field in list(schema)[:20])
        which = "" if named is None else f" {named!r}"
        raise InvalidInput(
            f"{where} has no column{which} of {content} for the {role}s. It has {listed}; write it"
            " again with such a column"
        )
    if schema.names.count(chosen) > 1:
        raise InvalidInput(f"{where} has two columns named {chosen!r}; rename one of them")
    return chosen


def _unwrapped(column: Any) -> Any:
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _first_null(column: Any) -> int | None:
    return pc.index(column.is_null(), True).as_py() if column.null_count else None


def _bad_row(where: str, row: int, fault: str) -> InvalidInput:
    return InvalidInput(f"{where}, row {row}, {fault}; correct or remove that row")


def ids_in(column: Any, where: str, first: int) -> NDArray[np.int64]:
    """Unsigned ids keep their bits. `first` is the number of the first row in the file `where`."""
    if (row := _first_null(column := _unwrapped(column))) is not None:
        raise _bad_row(where, first + row, "has a null id")
    try:
        values = column.to_numpy(zero_copy_only=False)
    except (pa.ArrowException, UnicodeDecodeError):
        raw = column.cast(pa.large_binary()).to_pylist()
        is_text = [own.decode(errors="ignore").encode() == own for own in raw]
        if all(is_text):
            raise
        raise _bad_row(where, first + is_text.index(False), "has an id that is not UTF-8") from None
    return values.astype(np.int64) if values.dtype.kind in "iu" else hash_ids(values).numpy()


def vectors_in(column: Any, dim: int | None, where: str, first: int) -> torch.Tensor:
    """The values in their own type. Without `dim`, every row must be as long as the first."""
    if (row := _first_null(column := _unwrapped(column))) is not None:
        raise _bad_row(where, first + row, "has a null vector")
    if pa.types.is_struct(column.type):
        return _spark_vectors(column, dim, where, first)
    dim = _width(pc.list_value_length(column).to_numpy(), dim, where, first)
    if (place := _first_null(values := column.flatten())) is not None:
        raise _bad_row(where, first + place // dim, "has a null or a NaN in its vector")
    return torch.from_numpy(values.to_numpy().copy()).reshape(-1, dim)


def _width(lengths: NDArray[Any], dim: int | None, where: str, first: int) -> int:
    if not (dim := dim or int(lengths[0])) > 0:
        raise _bad_row(where, first, "has an empty vector")
    if (wrong := lengths != dim).any():
        row = int(wrong.argmax())
        fault = f"has a vector of {lengths[row]} values, where the first row has {dim}"
        raise _bad_row(where, first + row, fault)
    return dim


def _spark_vectors(column: Any, dim: int | None, where: str, first: int) -> torch.Tensor:
    """Spark ML's vectors. One of type 0 is sparse: it has a size, and an index for each value."""
    kinds, sizes, indices, values = column.flatten()
    is_sparse = kinds.fill_null(1).to_numpy() == 0
    counts, places = (pc.list_value_length(x).fill_null(0).to_numpy() for x in (values, indices))
    dim = _width(np.where(is_sparse, sizes.fill_null(0).to_numpy(), counts), dim, where, first)
    if (wrong := places != counts * is_sparse).any():
        raise _bad_row(where, first + int(wrong.argmax()), "does not have an index for each value")
    rows, flat = np.repeat(np.arange(len(column)), counts), values.flatten()
    if (place := _first_null(flat)) is not None:
        raise _bad_row(where, first + int(rows[place]), "has a null in its vector")
    at = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    at[is_sparse[rows]] = indices.flatten().fill_null(-1).to_numpy()
    if (wrong := (at < 0) | (at >= dim)).any():
        raise _bad_row(where, first + int(rows[wrong.argmax()]), "has an index outside its vector")
    dense = np.zeros((len(column), dim), flat.to_numpy().dtype)
    dense[rows, at] = flat.to_numpy()
    return torch.from_numpy(dense)
