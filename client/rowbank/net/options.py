"""The arguments of `rb.connect`, checked and completed from the environment."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from rowbank_proto.errors import InvalidInput
from rowbank_proto.network import check_token, split_address
from rowbank_proto.specs import check_name
from rowbank_proto.tokens import token_from_environment

from ..utils.checks import ROW_TYPES, number, one_of
from .tls import TLS, tls_from_environment


@dataclass(frozen=True)
class Options:
    namespace: str
    timeout: float
    mode: str
    read_only: bool
    token: str | None = field(repr=False)
    tls: TLS | None
    wire_type: int
    rank_timeout: float
    reduction: str
    transport: str


def parse_addresses(addresses: str | Sequence[str] | None) -> list[str]:
    if addresses is None:
        addresses = os.environ.get("ROWBANK_SHARDS", "")
    if isinstance(addresses, str):
        addresses = addresses.replace(",", " ").split()
    if not isinstance(addresses, Sequence) or not all(isinstance(a, str) for a in addresses):
        raise InvalidInput(f"addresses must be a string or a list of strings, not {addresses!r}")
    if not addresses:
        raise InvalidInput(
            "no shard addresses: set ROWBANK_SHARDS, or give them as host:7400,host:7401"
        )
    return list(map(_shard_address, addresses))


def _shard_address(text: str) -> str:
    """That of a server, or those of a pair's two with a plus between them."""
    servers = ["{}:{}".format(*split_address(own, "shard address")) for own in text.split("+")]
    if len(servers) > 2 or len(set(servers)) < len(servers):
        raise InvalidInput(f"{text!r} is not a pair of two servers, such as a:7400+b:7400")
    return "+".join(servers)


def make_options(
    namespace: str = "default",
    timeout: float = 120,
    mode: str = "sync",
    read_only: bool = False,
    token: str | None = None,
    tls: TLS | bool | None = None,
    wire_dtype: torch.dtype | None = None,
    rank_timeout: float | None = None,
    reduction: str = "mean",
    transport: str | None = None,
) -> Options:
    check_name(namespace, "namespace")
    one_of(mode, "mode", "sync", "async")
    one_of(reduction, "reduction", "mean", "sum")
    source = "ROWBANK_TRANSPORT" if transport is None else "transport"
    transport = (os.environ.get(source) or "auto") if transport is None else transport
    one_of(transport, source, "auto", "grpc", "tcp", "shm")
    timeout = min(number(timeout, "timeout", positive=True), 1e8)
    if token is None:
        token = token_from_environment()
    if not isinstance(token, str | None) or not isinstance(tls, TLS | bool | None):
        raise InvalidInput("token must be a string, and tls an rb.TLS, True or False")
    if not isinstance(tls, TLS):
        tls = None if tls is False else tls_from_environment() or (TLS() if tls else None)
    return Options(
        namespace,
        timeout,
        mode,
        bool(read_only),
        None if token is None else check_token(token, "the token"),
        tls,
        one_of(wire_dtype or torch.float32, "wire_dtype", *ROW_TYPES),
        timeout if rank_timeout is None else number(rank_timeout, "rank_timeout", positive=True),
        reduction,
        transport,
    )
