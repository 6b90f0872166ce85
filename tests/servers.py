"""Real server processes on loopback, which tests can stop, kill and start again."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

DOUBLES = bool(os.environ.get("ROWBANK_TEST_DOUBLES"))  # Every shard is on the strict device.


class Server:
    """Keeps its port and directory across restarts. Flags are keywords; True is a bare flag."""

    def __init__(self, data_dir, env=None, strict=DOUBLES, module="rowbank_server", **flags):
        self._module = "tests.devices.strict" if strict else module
        self.data_dir, self.env, self.process, self.port = data_dir, env or {}, None, 0
        self.flags = {"device": os.environ.get("ROWBANK_TEST_DEVICE", "cpu"), **flags}
        if self.flags["device"] == "cuda":  # The tests start many shards on one GPU.
            self.flags.setdefault("work_memory", "1GiB")
        elif os.environ.get("ROWBANK_TEST_KERNELS"):
            self.flags.setdefault("kernels", os.environ["ROWBANK_TEST_KERNELS"])
        self.log_path = data_dir.with_name(f"{data_dir.name}.log")
        self._lifeline = None

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text()

    def launch(self, fault=None, **flags):
        """Start without waiting. `fault` is a ROWBANK_FAULT, such as "after-log:3"."""
        self.kill()
        self.port = self.port or self._reserve_port()
        self._lifeline, theirs = socket.socketpair()
        self.flags |= flags
        flags = {"listen": self.address, "data_dir": self.data_dir, "parent_fd": theirs.fileno()}
        arguments = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in (flags | self.flags).items()
        ]
        with theirs, open(self.log_path, "ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", self._module, *arguments],
                cwd=Path(__file__).parents[1],
                env=os.environ | self.env | {"ROWBANK_FAULT": fault or ""},
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )

    def _reserve_port(self):
        """Linux gives a bound port to nobody else, even while the server is down.

        The server can still listen on it, since this socket never does.
        """
        holder = socket.socket()
        weakref.finalize(self, holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def came_up(self):
        """Wait until it serves or exits."""
        self._lifeline.settimeout(240)
        port = self._lifeline.recv(16)
        self.port = int(port or self.port)
        return bool(port)

    def start(self, fault=None, **flags):
        self.launch(fault, **flags)
        assert self.came_up(), self.log
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(120) == 0, self.log

    def freeze(self):
        """The signal takes a moment, in which the shard could still answer a call."""
        self.process.send_signal(signal.SIGSTOP)
        threads = Path(f"/proc/{self.process.pid}/task")
        while not all("\nState:\tT" in own.read_text() for own in threads.glob("*/status")):
            time.sleep(0.001)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self._lifeline.close()


def disk_bytes(folder):
    """Counts hard links once, and passes over whatever a server removes meanwhile."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def start_all(servers):
    for server in servers:
        server.launch()
    for server in servers:
        assert server.came_up(), server.log
    return addresses(servers)


def addresses(servers):
    return [server.address for server in servers]


def traffic(cluster, action):
    """The bytes that the cluster's connection sends and receives for `action()`."""

    def total():
        return sum(link.bytes_sent + link.bytes_received for link in cluster._connection.links)

    before = total()
    action()
    return total() - before
