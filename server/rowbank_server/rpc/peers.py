"""Which user of this host a loopback connection comes from."""

import ipaddress
import struct
from pathlib import Path
from urllib.parse import unquote

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))  # The second is absent without IPv6.
_ESTABLISHED = "01"  # In other states Linux may no longer know a socket's user, and gives root.


def users_at(peer: str, port: int) -> set[int]:
    """The users with a connection to `port` from `peer`, which is as gRPC names it."""
    host, _, peer_port = unquote(peer).partition(":")[2].rpartition(":")
    address = ipaddress.ip_address(host.strip("[]")).packed
    # An IPv6 socket shows an IPv4 address in its mapped form.
    forms = [address, bytes(10) + b"\xff\xff" + address] if len(address) == 4 else [address]
    words = ("".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", f)) for f in forms)
    sources, target = {f"{text}:{int(peer_port):04X}" for text in words}, f":{port:04X}"
    lines = (line for path in _TABLES if path.exists() for line in path.read_text().splitlines())
    return {
        int(fields[7])
        for fields in (line.split() for line in lines if target in line)
        if fields[1] in sources and fields[2].endswith(target) and fields[3] == _ESTABLISHED
    }
