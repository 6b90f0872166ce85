"""Calls to one shard, retried until a deadline."""

import logging
import random
import threading
import time
from typing import Any

import grpc

from rowbank_proto import errors
from rowbank_proto.framing import unframe
from rowbank_proto.limits import PROTOCOL_VERSION
from rowbank_proto.transport import GRPC_OPTIONS, SERVICE
from rowbank_proto.v1 import shard_pb2 as pb

from .tls import TLS, credentials, diagnose

log = logging.getLogger("rowbank")

_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # Otherwise $http_proxy captures even 127.0.0.1.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_metadata_size", 1 << 16),
]
_REPLIES = {
    method.name: getattr(pb, method.output_type.name)
    for method in pb.DESCRIPTOR.services_by_name["Shard"].methods
}
_CHANGES = {"Claim", "Alter", "Write", "Stage", "Finish"}
_Code = grpc.StatusCode
_TRANSIENT = {_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED, _Code.UNKNOWN}
_LOG_AFTER_SECONDS, _LOG_EVERY_SECONDS = 0.25, 10.0
_RECONNECT_SECONDS = 1.0  # Enough for gRPC to notice that a shard is back.
_RETRIES = random.Random()  # Jitter must not disturb the program's seeded generator.


def _error_name(error: Any) -> str | None:
    """The class of the error, if it is a shard's own answer."""
    return dict(error.trailing_metadata() or ()).get(errors.METADATA_KEY)


class Link:
    """Thread-safe. Every call is idempotent, so any of them can be retried."""

    def __init__(
        self, address: str, namespace: str, timeout: float, token: str | None, tls: TLS | None
    ) -> None:
        self.address = address
        self.info = pb.ShardInfo()
        self.epoch = 0
        self.outage = ""  # A new object each time that a call runs out of time.
        self.bytes_sent = self.bytes_received = self.calls = 0
        self._namespace, self._timeout, self._tls = namespace, timeout, tls
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._seen = (0, 0)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        target = f"dns:///{address}"
        if tls:
            name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
            self._channel = grpc.secure_channel(target, credentials(tls), _OPTIONS + name)  # type: ignore[operator]
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        self._methods: dict[str, Any] = {
            name: self._channel.unary_unary(f"/{SERVICE}/{name}") for name in _REPLIES
        }

    @property
    def identity(self) -> str:
        return self.info.identity

    def greet(self, timeout: float | None = None, patient: bool = True) -> None:
        info = self.call("Hello", pb.HelloRequest(protocol=PROTOCOL_VERSION), timeout, patient)
        if info.protocol != PROTOCOL_VERSION:
            raise errors.Error(
                f"shard {self.address} speaks protocol version {info.protocol}, and this"
                f" client speaks version {PROTOCOL_VERSION}; upgrade the older one"
            )
        self.info = info

    def header(self, namespace: str | None = None) -> pb.Header:
        boot, sequence = self._seen
        return pb.Header(
            namespace=namespace or self._namespace,
            shard=self.identity,
            seen=pb.Position(boot=boot, sequence=sequence),
            epoch=self.epoch,
        )

    def call(
        self, method: str, request: Any, timeout: float | None = None, patient: bool = True
    ) -> Any:
        """`request` is a message, which gets this link's header unless it has one, or a frame.

        Unless `patient`, it waits for a slow shard but not for one that is down or recovering.
        """
        return self.exchange(method, request, timeout, patient)[0]

    def exchange(
        self, method: str, request: Any, timeout: float | None = None, patient: bool = True
    ) -> tuple[Any, memoryview]:
        """Like `call`, with the reply's payload."""
        if not isinstance(request, bytes):
            if method != "Hello" and not request.HasField("header"):
                request.header.CopyFrom(self.header())
            request = request.SerializeToString()
        data = self._retry(method, request, timeout or self._timeout, patient)
        reply, payload = unframe(_REPLIES[method], data)
        with self._lock:
            self.calls += 1
            self.bytes_sent += len(request)
            self.bytes_received += len(data)
            if method in _CHANGES:
                self._seen = max(self._seen, (reply.position.boot, reply.position.sequence))
        return reply, payload

    def notify(self, method: str, request: Any, timeout: float) -> None:
        """One attempt, whose failure does not matter."""
        try:
            self._methods[method](request.SerializeToString(), timeout, self._metadata)
        except (grpc.RpcError, ValueError):
            return

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def _retry(self, method: str, request: bytes, timeout: float, patient: bool) -> bytes:
        started = time.monotonic()
        deadline, next_log, pause = started + timeout, started + _LOG_AFTER_SECONDS, 0.002
        cause, suspicion = "", None
        while not self._closed.is_set():
            try:
                return self._methods[method](request, deadline - time.monotonic(), self._metadata)
            except ValueError:  # The channel was closed under the call.
                break
            except grpc.RpcError as error:
                if error.code() != _Code.DEADLINE_EXCEEDED or not cause:
                    cause = self._transient_cause(error)
                reached = _error_name(error) is not None
            if method == "Hello" and not reached and (left := deadline - time.monotonic()) > 0:
                # A shard that dies during a handshake looks like a refusal, but not twice.
                suspicion, before = diagnose(self.address, self._tls, left), suspicion
                if suspicion and suspicion == before:
                    raise errors.AccessDenied(f"shard {self.address}: {suspicion}")
            now = time.monotonic()
            if now + pause >= deadline:
                self.outage = f"shard {self.address} did not answer within {timeout:g} s: {cause}"
                raise errors.ShardUnavailable(self.outage)
            if not patient and not suspicion and now > started + _RECONNECT_SECONDS:
                raise errors.ShardUnavailable(f"shard {self.address} is not serving: {cause}")
            if patient and now >= next_log:
                left = deadline - now
                log.warning("waiting up to %.0f s for shard %s: %s", left, self.address, cause)
                next_log = now + _LOG_EVERY_SECONDS
            self._closed.wait(pause * _RETRIES.uniform(0.5, 1))
            pause = min(2 * pause, 0.25)
        raise errors.Error("the connection is closed")

    def _transient_cause(self, error: Any) -> str:
        """Raises unless the failure may pass."""
        code, details = error.code(), error.details() or ""
        name = _error_name(error)
        if name and errors.by_name(name) is not errors.Busy:
            raise errors.by_name(name)(f"shard {self.address}: {details}") from None
        if code == _Code.UNIMPLEMENTED:
            raise errors.Error(f"{self.address} is not a rowbank shard of this protocol") from None
        if code == _Code.RESOURCE_EXHAUSTED and "larger than max" in details:
            raise errors.LimitExceeded(f"shard {self.address}: {details}") from None
        if code not in _TRANSIENT and code != _Code.RESOURCE_EXHAUSTED:
            raise errors.Error(f"shard {self.address}: {code.name}: {details}") from None
        return details
