"""Where `rowbank-server` begins. It imports almost nothing before it handles signals."""

import os
import signal


def main() -> None:
    # As a container's first process, a server never hears of a signal that has no handler. Until
    # `Server.run` installs its own there is nothing to save, and an exception could be swallowed
    # by whichever import it interrupts, so these leave at once.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    from .process.command import app

    app(prog_name="rowbank-server")
