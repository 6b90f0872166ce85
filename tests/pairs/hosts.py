"""Pairs and an etcd on hosts of their own, which a test can cut off from each other.

A host is a network namespace, cabled to a bridge in this process's. So this process must be in a
namespace that the test has made.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys

from tests.pairs.support import Etcd, Pair
from tests.recovery.forked import Forked
from tests.servers import Server

# Everything in the namespace ends with its first process.
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
CLIENTS, ETCD = "192.0.2.1", "192.0.2.2"
_PORT = 7400
_CALLS = f"ipproto tcp dport {_PORT} blackhole"
_BRIDGE = f"""
    ip link set dev lo up; ip link add name hub address 02:00:00:00:00:01 type bridge
    ip addr add {CLIENTS}/24 dev hub; ip addr add {ETCD}/24 dev hub; ip link set dev hub up"""
_CLONE_NEWNET = 0x40000000
_STARTS_OVER = 75  # An exit code.


def can_make_hosts():
    trial = f"{_BRIDGE}; ip link add name near type veth peer name far; ip rule add {_CALLS}"
    has_programs = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    return has_programs and not subprocess.call([*ALONE, "sh", "-ec", trial])


class Network:
    def __init__(self):
        assert os.getpid() == 1, "it would change this machine's own network"
        subprocess.run(["sh", "-ec", _BRIDGE], check=True)
        self._holders = {}

    def add_host(self):
        """Returns its address, and the path of its namespace."""
        number = 11 + len(self._holders)
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holder.stdout.readline()
        self._holders[host := f"192.0.2.{number}"] = holder
        cable = f"ip link add name near{number} type veth peer name far netns {holder.pid}"
        self._run(CLIENTS, f"{cable}; ip link set dev near{number} master hub up")
        self._run(host, f"ip addr add {host}/24 dev far; ip link set dev far up")
        self._run(host, "ip link set dev lo up")
        return host, f"/proc/{holder.pid}/ns/net"

    @contextlib.contextmanager
    def dropping(self, source, target):
        """Packets vanish in that direction, since they go to a network card that nobody has."""
        entry = f"{target} dev {'far' if source in self._holders else 'hub'}"
        self._run(source, f"ip neigh replace {entry} lladdr 02:00:00:00:00:ff nud permanent")
        yield
        self._run(source, f"ip neigh del {entry}")

    @contextlib.contextmanager
    def barring(self, source, target):
        """One server cannot call another, but can still answer its calls."""
        self._run(source, f"ip rule add to {target} {_CALLS}")
        yield
        self._run(source, f"ip rule del to {target} {_CALLS}")

    def _run(self, host, script):
        holder = self._holders.get(host)
        enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"] if holder else []
        subprocess.run([*enter, "sh", "-ec", script], check=True)


class HostedEtcd(Etcd):
    def __init__(self, folder, network):
        super().__init__(folder, "--heartbeat-interval=20", "--election-timeout=200")
        if network:
            local, hosted = f"127.0.0.1:{self.port}", f"{ETCD}:{self.port}"
            self.url = f"etcd://{hosted}"
            self._command = [str(word).replace(local, hosted) for word in self._command]


class HostedServer(Server):
    """It is forked, so it starts in a moment. Without a network, it is on loopback."""

    def __init__(self, data_dir, network, **flags):
        super().__init__(data_dir, **flags)
        self.host, self._namespace = network.add_host() if network else ("127.0.0.1", None)
        self._launches = 0
        self.port = _PORT if network else self._reserve_port()
        self.flags["health"] = f"{self.host}:{_PORT + 1 if network else self._reserve_port()}"

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    @property
    def copy(self):
        return json.loads((self.data_dir / "pair.json").read_text())["copy"]

    def launch(self, stop_at=None):
        """It stops itself once it has the answer to its first call of that name to its peer."""
        self.kill()
        flags = {"listen": self.address, "data_dir": self.data_dir} | self.flags
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        # Starting over imports everything again, so a new fork mostly stands in for that.
        is_quick, self._launches = self._launches % 8 > 0, self._launches + 1
        self.process = Forked(self.log_path, _serve, arguments, self._namespace, stop_at, is_quick)

    def check(self):
        if self.process and self.process.poll() == _STARTS_OVER:
            self.launch()
        assert not self.process or self.process.poll() in (None, _STARTS_OVER), self.log[-5000:]

    def kill(self):
        process, self.process = self.process, None
        if process:
            process.kill()
            process.wait()


class HostedPair(Pair):
    def __init__(self, folder, name, etcd, network, **flags):
        self.name, self.etcd = name, etcd
        self.servers = [HostedServer(folder / f"{name}-{own}", network, **flags) for own in "ab"]
        for server, peer in zip(self.servers, self.servers[::-1]):
            server.flags |= {"pair": name, "peer": peer.address, "arbiter": etcd.url}
        self.address = "+".join(server.address for server in self.servers)


def _serve(arguments, namespace, stop_at, is_quick):
    from rowbank_server.cli import main
    from rowbank_server.pair.peer import Peer

    if namespace:
        with open(namespace) as file:
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0
    start = Peer.start
    moments = {stop_at, "Follow"} if stop_at else set()  # There may be no file to fetch.

    def start_and_stop(peer, method, *rest):
        reply = start(peer, method, *rest)
        if method not in moments:
            return reply
        moments.clear()
        return lambda: (reply(), os.kill(os.getpid(), signal.SIGSTOP))[0]

    Peer.start = start_and_stop
    if is_quick:
        os.execv = lambda *_: os._exit(_STARTS_OVER)
    # A server that starts over runs this command line.
    sys.orig_argv = [sys.executable, "-m", "rowbank_server", *arguments]
    sys.argv[1:] = arguments
    main()
