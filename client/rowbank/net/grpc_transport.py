"""The transport that every shard offers: unary gRPC calls."""

import threading
import time
from typing import Any

import grpc

from rowbank_proto import errors
from rowbank_proto.calls import CALLS
from rowbank_proto.channels import open_channel
from rowbank_proto.framing import unframe
from rowbank_proto.network import SERVICE, TICKET_KEY
from rowbank_proto.v1 import shard_pb2 as pb

from .tls import TLS, credentials
from .transport import NoAnswer

_OPTIONS = {
    # A silent connection is given up after 8.5 s. Shards tolerate a ping every 5 s.
    "grpc.keepalive_time_ms": 5500,
    "grpc.keepalive_timeout_ms": 3000,
    "grpc.http2.ping_timeout_ms": 3000,
    "grpc.min_reconnect_backoff_ms": 5000,  # Despite its name, how long connecting may take.
    "grpc.enable_retries": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.max_metadata_size": 1 << 16,
}
_Code = grpc.StatusCode
_TRANSIENT = {_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED, _Code.UNKNOWN}
_LEAST_CHANNEL_SECONDS = 1.0


class GrpcTransport:
    def __init__(self, address: str, token: str | None, tls: TLS | None) -> None:
        self._address, self._secret = address, credentials(tls) if tls else None
        self._name = tls.server_name if tls else None
        self._metadata = {"authorization": f"Bearer {token}"} if token else {}
        self._lock, self._closed = threading.Lock(), False
        self._open()

    def send(self, method: str, request: bytes, timeout: float) -> bytes:
        stubs = self._stubs
        try:
            reply = stubs[method](request, timeout, tuple(self._metadata.items()))
        except ValueError:
            raise NoAnswer("its connection was closed") from None
        except grpc.RpcError as error:
            failure = self._translated(error)
            if isinstance(failure, NoAnswer) and error.code() == _Code.UNAVAILABLE:
                self._reopen(stubs)
            raise failure from None
        if method == "Hello" and (ticket := unframe(pb.ShardInfo, reply)[0].ticket):
            self._metadata = self._metadata | {TICKET_KEY: ticket}
        return reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._channel.close()

    def _open(self) -> None:
        self._channel = open_channel(self._address, self._secret, self._name, _OPTIONS)
        self._opened = time.monotonic()
        self._stubs: dict[str, Any] = {
            n: self._channel.unary_unary(f"/{SERVICE}/{n}") for n in CALLS
        }

    def _reopen(self, failed: dict[str, Any]) -> None:
        """A new channel looks the name up again at once, where gRPC would wait for minutes."""
        with self._lock:
            old, age = self._channel, time.monotonic() - self._opened
            if age < _LEAST_CHANNEL_SECONDS or self._closed or self._stubs is not failed:
                return
            self._open()
        old.close()

    def _translated(self, error: Any) -> Exception:
        code, details = error.code(), error.details() or ""
        metadata = dict(error.trailing_metadata() or ())
        if name := metadata.get(errors.CLASS_KEY):
            refusal = errors.by_name(name)(details)
            refusal.progress = int(metadata.get(errors.PROGRESS_KEY, 0))
            return refusal
        if code == _Code.UNIMPLEMENTED:
            return errors.Error("it is not a rowbank shard of this protocol")
        if code == _Code.RESOURCE_EXHAUSTED and "larger than max" in details:
            return errors.LimitExceeded(details)
        if code in _TRANSIENT or code == _Code.RESOURCE_EXHAUSTED:
            return NoAnswer(details)
        return errors.Error(f"{code.name}: {details}")
