"""The commands `rowbank save`, `load` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from ..checkpoint.save import export as export_tables
from ..cluster import connect

Shards = Annotated[
    str | None, typer.Option(help="HOST:PORT,HOST:PORT. By default $ROWBANK_SHARDS.")
]
Namespace = Annotated[str, typer.Option(help="The namespace of the tables.")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for a shard.")]
Folder = Annotated[Path, typer.Argument(help="The folder.", show_default=False)]
Tables = Annotated[
    list[str] | None, typer.Option("--table", help="Only this table. May be repeated.")
]


def save(
    path: Folder,
    shards: Shards = None,
    namespace: Namespace = "default",
    base: Annotated[Path | None, typer.Option(help="Write only what changed since.")] = None,
    timeout: Timeout = 120,
) -> None:
    """Write a checkpoint of a namespace's tables, all from one step. Training may go on."""
    with connect(shards, namespace, timeout, read_only=True) as cluster:
        cluster.save(path, base)
    typer.echo(f"saved namespace {namespace!r} in {path}")


def load(
    path: Folder,
    shards: Shards = None,
    namespace: Namespace = "default",
    tables: Tables = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Start the optimizers from zero state.")
    ] = False,
    timeout: Timeout = 120,
) -> None:
    """Replace tables by those of a checkpoint. A job that trains in the namespace is stopped."""
    with connect(shards, namespace, timeout) as cluster:
        cluster.load(path, tables or None, weights_only, extra=False)
    typer.echo(f"loaded {path} into namespace {namespace!r}")


def export(
    path: Folder,
    shards: Shards = None,
    namespace: Namespace = "default",
    tables: Tables = None,
    timeout: Timeout = 120,
) -> None:
    """Write ids and weights for serving, with every id of a bounded table. Training may go on."""
    with connect(shards, namespace, timeout, read_only=True) as cluster:
        export_tables(cluster._catalog, path, tables or None)
    typer.echo(f"exported namespace {namespace!r} to {path}")
