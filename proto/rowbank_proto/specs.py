"""The checks on names, specs and placements that clients and shards both make."""

import itertools
import math

from . import limits
from .errors import InvalidInput, LimitExceeded
from .routing import BUCKETS
from .v1.table_pb2 import Cell, Initialiser, Optimizer, RowType, Table, TableSpec

_LARGEST = {RowType.FP32: 3.4e38, RowType.FP16: 65504.0, RowType.BF16: 3.38e38}
_NORMAL_REACH = 6.8  # No normal draw is more standard deviations than this from the mean.


def cell_traffic(spec: TableSpec, cell: Cell) -> float:
    """The values that a cell sends for each sample, if every bag has one id."""
    share = bucket_count(cell) / BUCKETS
    return max(len(spec.feature_names), 1) * (cell.column_end - cell.column_start) * share


def handle_of(table: Table, index: int) -> int:
    """What requests call the table's cell with that index."""
    return table.cells[index].handle or table.generation + index


def extent_of(cell: Cell) -> tuple[str, int, int, int, int]:
    return cell.shard, cell.column_start, cell.column_end, cell.bucket_start, cell.bucket_end


def bucket_count(cell: Cell) -> int:
    return cell.bucket_end - cell.bucket_start


def covers(size: int, other: int) -> bool:
    """Whether one `num_embeddings` allows every id that another does. Zero allows any id."""
    return size == 0 or 0 < other <= size


def continues(table: Table, base: Table, in_place: bool = True) -> bool:
    """Whether `base` can take on the table's settings and rows, `in_place` in the same cells.

    A table that resets it may have another rule.
    """

    def fixed(own: Table) -> list[object]:
        spec = own.spec
        initial = [
            spec.name,
            spec.dim,
            spec.seed,
            spec.init,
            spec.HasField("padding_id"),
            spec.padding_id,
        ]
        cells = [(c.shard, c.column_end, c.bucket_end) for c in own.cells if in_place]
        rule = None if table.resets == base.generation else spec.optimizer.rule
        return [spec.row_type, rule, own.hash_version, initial, cells]

    return fixed(table) == fixed(base) and covers(
        table.spec.num_embeddings, base.spec.num_embeddings
    )


def take_settings(spec: TableSpec, wanted: TableSpec) -> None:
    """Copy the settings that whoever opens a table for training decides, but for the optimizer."""
    for name in ("resident", "admit_after", "expire_after_steps", "pooling", "frozen"):
        setattr(spec, name, getattr(wanted, name))
    spec.feature_names[:] = wanted.feature_names
    spec.ClearField("max_rows")  # It is absent unless it is set, so older readers load the rest.
    if wanted.max_rows:
        spec.max_rows = wanted.max_rows


def check_protocol(client: int) -> None:
    """A shard refuses a client that speaks another version. Version 1 has none in its headers."""
    if client != (shard := limits.PROTOCOL_VERSION):
        older = "this client" if client < shard else "the shards"
        raise InvalidInput(
            f"the client speaks protocol version {client or 1} and the shard version {shard};"
            f" upgrade rowbank on {older}"
        )


def check_name(name: str, what: str) -> None:
    """Check a name's length and encoding. Any text will do, as no name goes into a path."""
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"a {what} must be a non-empty string, not {name!r}")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} {name!r} is not valid Unicode") from None
    limit = limits.MAX_NAME_BYTES
    if size > limit:
        raise LimitExceeded(f"{what} {name[:40]!r}... has {size} bytes; the limit is {limit}")


def check_spec(spec: TableSpec) -> None:
    check_name(spec.name, "table name")
    table, init = f"table {spec.name!r}", spec.init
    if spec.ByteSize() > limits.MAX_SPEC_BYTES:
        raise LimitExceeded(f"the spec of {table} is over {limits.MAX_SPEC_BYTES} bytes")
    for name, value, low, high in (
        ("embedding_dim", spec.dim, 1, limits.MAX_DIM),
        ("num_embeddings", spec.num_embeddings, 0, 2**63 - 1),
        ("admit_after", spec.admit_after, 1, limits.MAX_ADMIT_AFTER),
        ("expire_after_steps", spec.expire_after_steps, 0, limits.MAX_STEP),
        ("max_rows", spec.max_rows, 0, 2**63 - 1),
    ):
        if not low <= value <= high:
            raise LimitExceeded(f"{table} has {name} {value}; it must be from {low} to {high}")
    for name, value, known in (
        ("row type", spec.row_type, RowType.values()),
        ("optimizer", spec.optimizer.rule, Optimizer.Rule.values()),
        ("initialiser", init.kind, Initialiser.Kind.values()),
    ):
        if value not in known:
            raise InvalidInput(f"{table} has the unknown {name} {value}")
    reach = max(abs(init.a), abs(init.b))
    if init.kind == Initialiser.NORMAL:
        reach = abs(init.a) + _NORMAL_REACH * abs(init.b)
    if not math.isfinite(init.a + init.b) or reach > _LARGEST[spec.row_type]:
        raise InvalidInput(
            f"the initialiser of {table} ({init.a}, {init.b}) gives values that"
            f" {RowType.Name(spec.row_type)} cannot hold"
        )


def check_table(table: Table, is_new: bool = True) -> None:
    """Check a spec, and that its cells cover every column and bucket exactly once."""
    check_spec(table.spec)
    name = table.spec.name
    if table.hash_version != limits.HASH_VERSION:
        raise InvalidInput(f"table {name!r} uses the unknown hash version {table.hash_version}")
    if not 0 < table.generation < 2**63 or table.generation & 0xFFFF:
        raise InvalidInput(f"table {name!r} has the malformed generation {table.generation}")
    if max(len(table.cells), len(table.shards)) > limits.MAX_CELLS or table.ByteSize() > 4 << 20:
        raise LimitExceeded(f"table {name!r} has too many cells; the limit is {limits.MAX_CELLS}")
    column, whole = 0, True
    for (start, end), cells in itertools.groupby(
        table.destination if table.moves else table.cells,
        lambda cell: (cell.column_start, cell.column_end),
    ):
        bucket = 0
        for cell in cells:
            whole &= bucket == cell.bucket_start < cell.bucket_end
            bucket = cell.bucket_end
        whole &= bucket == BUCKETS and column == start < end
        column = end
    if not whole or column != table.spec.dim:
        raise InvalidInput(f"the cells of table {name!r} do not cover it exactly once")
    planned = set(map(extent_of, table.destination))
    if table.moves and (table.patches or not planned.issuperset(map(extent_of, table.cells))):
        raise InvalidInput(f"the new cells of table {name!r} are not among those it is to have")
    if is_new and not table.resets and any(cell.handle for cell in table.cells):
        raise InvalidInput(f"a new table such as {name!r} cannot choose its cells' handles")
    if not {cell.shard for cell in table.cells} <= set(table.shards):
        raise InvalidInput(f"table {name!r} has a cell outside its own list of shards")


def can_step_every_row(spec: TableSpec) -> bool:
    """Whether the shards may update all of a table's rows at each step."""
    size = spec.num_embeddings * spec.dim * (2 if spec.row_type else 4)
    keeps_all = spec.admit_after == 1 and not spec.expire_after_steps and not spec.max_rows
    return keeps_all and 0 < size <= limits.MAX_STEPPED_BYTES
