"""`rb.local_cluster`: real servers on loopback, as child processes."""

import contextlib
import inspect
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

from rowbank_proto.cores import default_threads
from rowbank_proto.errors import Error, InvalidInput

from ..net.options import make_options
from ..utils.checks import integer
from .connecting import Cluster

_START_SECONDS = 900.0  # The first start on a machine compiles the kernels.
_lifelines: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _cut_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


# A forked child must not keep the servers alive after their parent has died.
os.register_at_fork(after_in_child=_cut_lifelines)


class _ChildServer:
    """Stops when its socket to this process closes, so it dies with its parent."""

    def __init__(self, folder: Path, flags: dict[str, Any]) -> None:
        self._log = folder.with_name(f"{folder.name}.log")
        self._lifeline, theirs = socket.socketpair()
        _lifelines.add(self._lifeline)
        flags = {**flags, "listen": "127.0.0.1:0", "data_dir": folder, "parent_fd": theirs.fileno()}
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        # The variables that configure this machine's own shards are not meant for these.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("ROWBANK_")}
        with theirs, open(self._log, "ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rowbank_server", *arguments],
                env=environment | {"COLUMNS": "200"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer, which may want to save.
            )

    def address(self) -> str:
        self._lifeline.settimeout(_START_SECONDS)
        with contextlib.suppress(OSError):
            if port := self._lifeline.recv(16):
                return f"127.0.0.1:{int(port)}"
        lines = self._log.read_bytes()[self._log_start :].decode(errors="replace").splitlines()
        said = [line.strip("│ ") for line in lines if re.search(r"\w{3}.*\w{3}.*\w{3}", line)]
        raise Error(f"a local shard did not start: {said[-1] if said else 'it said nothing'}")

    def stop(self, keep_rows: bool) -> None:
        self._lifeline.close()
        if not keep_rows:
            self._process.kill()

    def wait(self) -> None:
        self._process.wait()


def local_cluster(
    shards: int = 2,
    data_dir: str | os.PathLike[str] | None = None,
    hot_memory: str | int = "1GiB",
    **options: Any,
) -> Cluster:
    """Start CPU shards and connect to them. They stop when the cluster closes or this process ends.

    Rows last only if there is a `data_dir`. `options` are those of `rb.connect`, and the flags of
    `rowbank-server`, such as `device="cuda"`; a flag given as a list has a value for each shard.
    """
    shards = integer(shards, "shards", 1, 256)
    names = inspect.signature(make_options).parameters
    options = {"tls": False, **options}
    client = make_options(**{k: v for k, v in options.items() if k in names})
    flags = {k: v for k, v in options.items() if k not in names and v is not None}
    flags["hot_memory"] = hot_memory
    flags.setdefault("device", "cpu")  # The GPU is the trainer's.
    flags.setdefault("threads", default_threads(shards))
    for name, value in flags.items():
        if isinstance(value, list | tuple) and len(value) != shards:
            raise InvalidInput(f"{name} has {len(value)} values for {shards} shards")
    root = Path(tempfile.mkdtemp(prefix="rowbank-") if data_dir is None else data_dir)
    servers: list[_ChildServer] = []

    def stop() -> None:
        for server in servers:
            server.stop(keep_rows=data_dir is not None)
        for server in servers:
            server.wait()
        if data_dir is None:
            shutil.rmtree(root, ignore_errors=True)

    try:
        try:
            root.mkdir(parents=True, exist_ok=True)
            for index in range(shards):
                own = {k: v[index] if isinstance(v, list | tuple) else v for k, v in flags.items()}
                servers.append(_ChildServer(root / f"shard-{index}", own))
        except OSError as error:
            raise Error(f"cannot start local shards in {root}: {error}") from None
        addresses = [server.address() for server in servers]
    except BaseException:
        stop()
        raise
    return Cluster(addresses, client, on_close=stop)
