"""Ways to lay a table over the shards. A shard is named by its place in the address list.

A table is cut into column slices, and each slice into ranges of id buckets. Whatever is left as
None is chosen to balance the shards. Each column slice keeps its own per-row optimizer statistics,
so slicing changes the result of the row-wise optimizers, LAMB and LARS; nothing else here does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rowbank_proto.errors import InvalidInput

from .utils.checks import integer

__all__ = ["ColumnWise", "Grid", "RowWise", "TableColumnWise", "TableRowWise", "TableWise"]


@dataclass(frozen=True)
class Sharding:
    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if value is None:
                continue
            if name == "shards":
                listed = value if isinstance(value, Sequence) else ()
                numbers = tuple(integer(shard, "a shard number", 0) for shard in listed)
                if not numbers or len(set(numbers)) < len(numbers):
                    raise InvalidInput(f"shards must list different shard numbers, not {value!r}")
                value = numbers
            elif name == "host":
                if not isinstance(value, str):
                    raise InvalidInput(f"host must be a server's --host-label, not {value!r}")
            else:
                value = integer(value, name, 1 if name == "slices" else 0)
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class TableWise(Sharding):
    """The whole table on one shard."""

    shard: int | None = None


@dataclass(frozen=True)
class RowWise(Sharding):
    """Ids spread evenly over the shards; all of them by default."""

    shards: Sequence[int] | None = None


@dataclass(frozen=True)
class ColumnWise(Sharding):
    """Column slices dealt out over the shards; one for each by default."""

    slices: int | None = None
    shards: Sequence[int] | None = None


@dataclass(frozen=True)
class TableRowWise(Sharding):
    """Row-wise over the shards of one host, given by its `--host-label`."""

    host: str | None = None


@dataclass(frozen=True)
class TableColumnWise(Sharding):
    """Column-wise over the shards of one host."""

    slices: int | None = None
    host: str | None = None


@dataclass(frozen=True)
class Grid(Sharding):
    """Column slices dealt out over the hosts, each row-wise within its host."""

    slices: int | None = None
