"""Calling a server over gRPC, as a client does, and the other server of a pair."""

from typing import Any

import grpc

from .network import GRPC_OPTIONS

_OPTIONS = GRPC_OPTIONS | {
    "grpc.enable_http_proxy": 0,  # Otherwise $http_proxy captures even 127.0.0.1.
    "grpc.use_local_subchannel_pool": 1,
}


def open_channel(address: str, secret: Any, name: str | None, options: Any) -> grpc.Channel:
    """A `secret` turns TLS on, and `name` is the one in the certificate, if not the address."""
    own = [*(_OPTIONS | options).items(), *[("grpc.ssl_target_name_override", name)] * bool(name)]
    if secret:
        return grpc.secure_channel(f"dns:///{address}", secret, own)
    return grpc.insecure_channel(f"dns:///{address}", own)
