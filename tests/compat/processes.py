"""Shards, trainers and programs of a chosen release. Each proves which code it imported."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.servers import Server

# The memory tiers hold a small part of the workload's rows, so that most are in RocksDB.
CRAMPED = {"device": "cpu", "hot_memory": "3KiB", "warm_memory": "3KiB"}


class Shard(Server):
    """Keeps its address and directory when another release takes over."""

    def __init__(self, data_dir, **flags):
        super().__init__(data_dir, **CRAMPED | flags)

    def begin(self, release):
        self.release, self.env = release, release.environment
        self._earlier = len(self.log) if self.log_path.exists() else 0
        self.launch()

    def wait(self):
        assert self.came_up(), self.log
        self.release.assert_ran(self.latest_log)

    @property
    def latest_log(self):
        """What it has logged since it last started."""
        return self.log[self._earlier :]


@contextlib.contextmanager
def pair(folder, **flags):
    """Two shards that are not yet started, and are killed at the end."""
    shards = [Shard(folder / f"shard{i}", **flags) for i in range(2)]
    try:
        yield shards
    finally:
        for shard in shards:
            shard.kill()


def start(shards, release):
    for shard in shards:
        shard.begin(release)
    for shard in shards:
        shard.wait()
    return shards


class Trainer:
    """A process that runs workload.py. Calling it calls a method of that file's `Job`."""

    def __init__(self, release, log_path):
        self._log_path = log_path
        with open(log_path, "wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("workload.py")],
                env=os.environ | release.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        self._release = release
        self.owed = 1  # The answers still to come. The first says that it is ready.

    def __call__(self, method, *arguments):
        self.process.stdin.write(json.dumps([method, *arguments], default=str).encode() + b"\n")
        self.owed += 1
        while self.owed:
            line = self.process.stdout.readline()
            assert line, self._log_path.read_text()
            self.owed -= 1
        self._release.assert_ran(self._log_path.read_text())
        return json.loads(line)

    def connect(self, shards, namespace):
        self("connect", [shard.address for shard in shards], namespace)

    def kill(self):
        self.process.kill()
        self.process.communicate()


def environment_of(release, shards):
    environment = os.environ | release.environment | {"GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "200"}
    environment.pop("ROWBANK_SHARDS", None)
    if shards:
        environment["ROWBANK_SHARDS"] = ",".join(shard.address for shard in shards)
    return environment


def run(release, *arguments, cwd, shards=()):
    """Run Python to its end, and return what it printed."""
    command, environment = [sys.executable, *arguments], environment_of(release, shards)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    release.assert_ran(done.stderr)
    return done.stdout
