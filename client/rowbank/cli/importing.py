"""The command `rowbank import`."""

from typing import Annotated

import typer

from ..checkpoint.remote import shown
from ..cluster.connecting import connect
from .arguments import Namespace, Shards, Timeout


def import_table(
    name: Annotated[str, typer.Argument(help="The new table's name.", show_default=False)],
    source: Annotated[str, typer.Argument(help="The file, folder or URL.", show_default=False)],
    shards: Shards = None,
    namespace: Namespace = "default",
    key: Annotated[
        str | None, typer.Option(help="A safetensors tensor, or a pattern for its pieces.")
    ] = None,
    id_column: Annotated[str | None, typer.Option(help="Parquet's column of ids.")] = None,
    vector_column: Annotated[str | None, typer.Option(help="Parquet's column of vectors.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Convert to fp32, fp16 or bf16.")] = None,
    num_embeddings: Annotated[
        int | None, typer.Option(help="Bound the ids. By default a matrix's rows, or open ids.")
    ] = None,
    timeout: Timeout = 120,
) -> None:
    """Make a table from .npy, safetensors or Parquet files. A job that trains there is stopped."""
    settings = {} if num_embeddings is None else {"num_embeddings": num_embeddings}
    with connect(shards, namespace, timeout) as cluster:
        table = cluster.import_table(
            name, source, key, dtype, id_column=id_column, vector_column=vector_column, **settings
        )
        rows, dim = len(table), table.config.embedding_dim
    typer.echo(f"imported {rows:,} rows of {dim} values from {shown(source)} as table {name!r}")
