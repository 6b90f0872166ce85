"""`module.plan`: what went where."""

import io
from collections.abc import Sequence
from typing import NamedTuple

from rowbank_proto.routing import BUCKETS
from rowbank_proto.sizes import format_size
from rowbank_proto.specs import bucket_count
from rowbank_proto.v1 import table_pb2

from ..net.connection import Connection
from .config import stored_sharding
from .planner import cell_bytes


class Placement(NamedTuple):
    """One cell of a table."""

    table: str
    sharding: str
    shard: int  # Its place in the address list.
    address: str
    host: str
    columns: tuple[int, int]
    share: float  # The fraction of the table's ids that it holds.
    bytes: int | None  # With every row stored; None for open ids.


def printable(name: str) -> str:
    """A name as plain text, whose control characters cannot drive the terminal."""
    return name if name.isprintable() else repr(name)[1:-1]


class Plan(tuple[Placement, ...]):
    def __new__(cls, connection: Connection, records: Sequence[table_pb2.Table]) -> "Plan":
        cells = []
        for record in records:
            spec, asked = record.spec, stored_sharding(record.spec)
            planned = "RowWise" if len(record.cells) > 1 else "TableWise"
            for cell in record.cells:
                link = connection.by_identity[cell.shard]
                placement = Placement(
                    spec.name,
                    type(asked).__name__ if asked else planned,
                    connection.links.index(link),
                    link.address,
                    link.info.host,
                    (cell.column_start, cell.column_end),
                    bucket_count(cell) / BUCKETS,
                    int(cell_bytes(spec, cell)) if spec.num_embeddings else None,
                )
                cells.append(placement)
        return super().__new__(cls, cells)

    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        headings = ("table", "sharding", "shard", "address", "host", "columns", "ids", "size")
        grid = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
        for cell in self:
            size = "open" if cell.bytes is None else format_size(cell.bytes)
            row = (*cell[:5], "{}:{}".format(*cell.columns), f"{cell.share:.0%}", size)
            grid.add_row(*(Text(printable(str(value))) for value in row))
        text = io.StringIO()
        Console(file=text, width=1000, color_system=None).print(grid)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
