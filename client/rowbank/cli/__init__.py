"""The command `rowbank`."""

import sys

import typer

from rowbank_proto.errors import Error

from ..demo.command import demo
from .checkpoints import accept_loss, export, load, save
from .importing import import_table
from .inspect import inspect
from .mirror import mirror
from .reshard import reshard
from .status import status
from .switch import switch

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (demo, status, inspect, save, load, export, mirror, reshard, switch, accept_loss):
    app.command()(command)
app.command("import")(import_table)


@app.callback()
def _rowbank() -> None:
    """Embedding tables on shard servers. Start a shard with rowbank-server."""


def main() -> None:
    try:
        app(prog_name="rowbank")
    except Error as error:
        sys.exit(f"error: {error}")
