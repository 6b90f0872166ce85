"""The commands `rowbank save`, `load`, `export` and `accept-loss`."""

from typing import Annotated

import typer

from ..checkpoint.remote import shown
from ..cluster.connecting import connect
from .arguments import Namespace, Shards, Timeout

Folder = Annotated[str, typer.Argument(help="The folder or URL.", show_default=False)]
Since = Annotated[str | None, typer.Option(help="Write only what changed since.")]
Tables = Annotated[
    list[str] | None, typer.Option("--table", help="Only this table. May be repeated.")
]


def save(
    path: Folder,
    shards: Shards = None,
    namespace: Namespace = "default",
    base: Since = None,
    timeout: Timeout = 120,
) -> None:
    """Write a checkpoint of a namespace's tables, all from one step. Training may go on."""
    with connect(shards, namespace, timeout, read_only=True) as cluster:
        cluster.save(path, base)
    typer.echo(f"saved namespace {namespace!r} in {shown(str(path))}")


def load(
    path: Folder,
    shards: Shards = None,
    namespace: Namespace = "default",
    tables: Tables = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Start the optimizers from zero state.")
    ] = False,
    dtype: Annotated[str | None, typer.Option(help="Convert to fp32, fp16 or bf16.")] = None,
    timeout: Timeout = 120,
) -> None:
    """Replace tables by those of a checkpoint or export. A job that trains there is stopped."""
    with connect(shards, namespace, timeout) as cluster:
        cluster.load(path, tables or None, weights_only, extra=False, dtype=dtype)
    typer.echo(f"loaded {shown(str(path))} into namespace {namespace!r}")


def export(
    path: Folder,
    shards: Shards = None,
    namespace: Namespace = "default",
    tables: Tables = None,
    dtype: Annotated[str | None, typer.Option(help="fp32, fp16, bf16, int8 or int4.")] = None,
    base: Since = None,
    format: Annotated[str, typer.Option(help="rowbank or parquet.")] = "rowbank",
    timeout: Timeout = 120,
) -> None:
    """Write ids and weights for serving, with every id of a bounded table. Training may go on."""
    with connect(shards, namespace, timeout, read_only=True) as cluster:
        cluster.export(path, tables or None, dtype, base, format=format)
    typer.echo(f"exported namespace {namespace!r} to {shown(str(path))}")


def accept_loss(
    shards: Shards = None,
    namespace: Namespace = "default",
    tables: Tables = None,
    timeout: Timeout = 120,
) -> None:
    """Go on with the rows as they are after a rollback. A job that trains there is stopped."""
    with connect(shards, namespace, timeout) as cluster:
        cluster.accept_loss(tables or None)
        for name in tables or cluster.tables():
            typer.echo(f"table {name!r} goes on from step {cluster.table(name).step:,}")
