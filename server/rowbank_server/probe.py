"""`python -m rowbank_server.probe [HOST:PORT]`: exits with 0 only if the shard is serving.

A container's health check. It runs every few seconds, so it imports neither torch nor Numba.
"""

import argparse
import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rowbank_proto.channels import open_channel
from rowbank_proto.errors import Error, InvalidInput, ShardUnavailable
from rowbank_proto.network import split_address

from . import DEFAULT_LISTEN

_TIMEOUT_SECONDS = 8.0
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "127.0.0.1"}  # gRPC's wildcards take both families.


def own_address() -> str:
    """The address of the shard that this environment configures."""
    if address := os.environ.get("ROWBANK_HEALTH"):
        return address
    if os.environ.get("ROWBANK_TLS_CERT"):
        raise InvalidInput("a shard with TLS is probed on its --health port; set ROWBANK_HEALTH")
    return os.environ.get("ROWBANK_LISTEN") or DEFAULT_LISTEN


def check(address: str) -> None:
    host, port = split_address(address, "the address")
    target = f"{_LOOPBACK.get(host, host)}:{port}"
    with open_channel(target, None, None, {}) as channel:
        try:
            stub = health_pb2_grpc.HealthStub(channel)
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            raise ShardUnavailable(f"{target} did not answer: {error.details()}") from None
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise ShardUnavailable(f"{target} is starting, recovering or stopping")


def main() -> None:
    parser = argparse.ArgumentParser("python -m rowbank_server.probe")
    text = "HOST:PORT, without TLS; by default $ROWBANK_HEALTH, or else $ROWBANK_LISTEN"
    parser.add_argument("address", nargs="?", help=text)
    try:
        check(parser.parse_args().address or own_address())
    except Error as error:
        sys.exit(str(error))
    print("serving")


if __name__ == "__main__":
    main()
