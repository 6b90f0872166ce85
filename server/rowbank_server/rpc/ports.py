"""Listening, with one clear line when it cannot be done."""

import errno
import socket
from typing import Any

import grpc

from rowbank_proto.errors import InvalidInput

Address = tuple[str, int]


def resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot resolve {host!r}: {error}") from None
    return [(entry[0], entry[4]) for entry in found]


def as_grpc_listens(host: str) -> str:
    """To gRPC the IPv4 wildcard takes in IPv6 too, and a shard's other ports must do the same."""
    return "::" if host == "0.0.0.0" and socket.has_dualstack_ipv6() else host.strip("[]")


def check_port(host: str, port: int) -> None:
    """Try the port first: gRPC gives no cause for a failure, and settles for any one address."""
    addresses, failures = resolve(host, port), []
    for family, address in addresses:
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            failures.append(error)
    if any(error.errno == errno.EADDRINUSE for error in failures):
        raise InvalidInput(f"cannot listen on {host}:{port}: the port is already in use")
    if len(failures) == len(addresses):
        raise InvalidInput(f"cannot listen on {host}:{port}: {failures[0].strerror}")


def bind(
    server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None = None
) -> int:
    """Bind a server and return its port, which the system chooses if it was given as 0."""
    target = "{}:{}".format(*address)
    try:
        if credentials:
            return server.add_secure_port(target, credentials)
        return server.add_insecure_port(target)
    except RuntimeError:
        raise InvalidInput(f"cannot listen on {target}") from None
