"""The options that several commands share."""

from typing import Annotated

import typer

Shards = Annotated[
    str | None, typer.Option(help="HOST:PORT,HOST:PORT. By default $ROWBANK_SHARDS.")
]
Namespace = Annotated[str, typer.Option(help="The namespace of the tables.")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for a shard.")]
