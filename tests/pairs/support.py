"""A real etcd, and pairs of real servers under it."""

import json
import shutil
import socket
import subprocess
import time
import uuid

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rowbank_proto.errors import Busy
from rowbank_server.pair.arbiter import Arbiter
from tests.servers import Server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
    return found


class Etcd:
    def __init__(self, folder, *flags, scheme="http"):
        self.folder, self.process, self.port = folder, None, free_port()
        clients, peers = f"{scheme}://127.0.0.1:{self.port}", f"http://127.0.0.1:{free_port()}"
        self.url = f"etcd://127.0.0.1:{self.port}"
        self._command = [
            *("etcd", "--data-dir", folder, "--initial-cluster", f"default={peers}", *flags),
            *("--listen-client-urls", clients, "--advertise-client-urls", clients),
            *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
        ]

    def start(self, **tls):
        with open(self.folder.with_suffix(".log"), "ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        until(lambda: self.record("any", **tls) is not None)
        return self

    def record(self, pair, ca=None, cert=None, key=None):
        """None if etcd does not answer."""
        try:
            return Arbiter(pair, self.url, (ca, cert, key), (None, None)).read().record
        except Busy:
            return None

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Pair:
    """Two servers, which keep their ports and directories across restarts."""

    def __init__(self, folder, etcd, first=None, **flags):
        """`first` is a lone server that is to gain a standby."""
        self.name, self.etcd = uuid.uuid4().hex[:8], etcd
        self.servers = [
            first or Server(folder / f"{self.name}-a"),
            Server(folder / f"{self.name}-b"),
        ]
        for server in self.servers:
            server.port = server.port or server._reserve_port()
        for server, peer in zip(self.servers, self.servers[::-1]):
            server.flags |= {"pair": self.name, "peer": peer.address, "arbiter": etcd.url} | flags
            server.flags["health"] = f"127.0.0.1:{server._reserve_port()}"
        self.address = "+".join(server.address for server in self.servers)

    def start(self):
        for server in self.servers:
            server.launch()
        return self.synced()

    def synced(self):
        """Wait until it has a primary, and a standby that is in sync."""

        def is_synced():
            assert all(server.process.poll() is None for server in self.servers), self.log
            roles = sorted(map(self.role, self.servers))
            return roles == ["primary", "standby"] and all(map(is_healthy, self.servers))

        try:
            until(is_synced, 240)
        except AssertionError as error:
            raise AssertionError(self.log) from error
        return self

    def role(self, server):
        """As the server last stored it, which needs no etcd."""
        path = server.data_dir / "pair.json"
        state = json.loads(path.read_text()) if path.exists() else {}
        roles = {state.get("record", {}).get(role): role for role in ("primary", "standby")}
        return roles.get(state.get("copy", ""), "")

    def roles(self):
        """The primary and the standby of a pair that is in sync."""
        return sorted(self.synced().servers, key=self.role)

    @property
    def log(self):
        return "\n\n".join(server.log for server in self.servers)

    def kill(self):
        for server in self.servers:
            server.kill()


def is_healthy(server):
    with grpc.insecure_channel(server.flags["health"], [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 1)
        except grpc.RpcError:
            return False
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def destroy(server):
    """Lose its host, with the disk."""
    server.kill()
    shutil.rmtree(server.data_dir)
