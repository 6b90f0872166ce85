"""Shards and ranks that start in a moment, for tests that start very many.

Each is a process of its own, forked from one that has imported everything and never used gRPC.
"""

import multiprocessing
import os
import socket
import sys

from tests.servers import DOUBLES, Server

CONTEXT = multiprocessing.get_context("forkserver")
_IMPORTS = [
    "pytest",  # Every child runs the imports of the main script again.
    "rowbank_kernels.cpu.backend",
    "rowbank.exchange.route",
    "rowbank_server.cli",
    "rowbank_server.process.server",
    "rowbank_server.shard.handlers",
    "tests.recovery.workload",
    "torch._dynamo",  # Which a torch optimizer imports when it is first made.
]


class Forked:
    """Runs `function(*arguments)`, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, log_path, function, *arguments):
        CONTEXT.set_forkserver_preload(_IMPORTS)
        given = [log_path, dict(os.environ), function, arguments]
        self._process = CONTEXT.Process(target=_run, args=given)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run(log_path, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    with open(log_path, "ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    function(*arguments)


class ForkedServer(Server):
    """`prepare` is called in the new process, before the server starts."""

    def launch(self, fault=None, prepare=None, **flags):
        self.kill()
        self._lifeline, theirs = socket.socketpair()
        self.flags |= flags
        flags = {"listen": self.address, "data_dir": self.data_dir} | self.flags
        with theirs:
            self.process = Forked(self.log_path, _serve, flags, theirs, prepare, fault or "")


def quick_server(data_dir, **flags):
    """A forked server, unless it needs an environment or a device of its own."""
    own = {"env", "strict"} & flags.keys() or os.environ.get("ROWBANK_TEST_DEVICE")
    return (Server if own else ForkedServer)(data_dir, **flags)


def _serve(flags, lifeline, prepare, fault):
    from rowbank_server import faults
    from rowbank_server.cli import main

    faults._POINT, _, faults._COUNT = fault.partition(":")  # It read them before the fork.
    if prepare:
        prepare()
    flags["parent_fd"] = lifeline.fileno()
    sys.argv[1:] = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in flags.items()
    ]
    if DOUBLES:
        from tests.devices.strict import install

        install()
    main()


def run_command(prepare, *arguments):
    """`rowbank ARGUMENTS`, with small pages and frequent bookmarks."""
    from rowbank.cli import main
    from rowbank.tables import pages, table_copy

    pages._PAGE_BYTES, table_copy._BOOKMARK_SECONDS = 6000, 0.02
    if prepare:
        prepare()
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv[1:] = arguments
    main()
