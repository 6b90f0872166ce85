"""Calls to one shard, retried until a deadline."""

import contextlib
import logging
import math
import random
import threading
import time
from dataclasses import dataclass
from typing import Any

import grpc

from rowbank_proto import errors
from rowbank_proto.framing import unframe
from rowbank_proto.limits import PROTOCOL_VERSION
from rowbank_proto.transport import GRPC_OPTIONS, SERVICE
from rowbank_proto.v1 import shard_pb2 as pb

from .tls import TLS, credentials, diagnose
from .workers import Workers

log = logging.getLogger("rowbank")

_OPTIONS = [
    # A silent connection is given up after 8.5 s. Shards tolerate a ping every 5 s.
    *(
        dict(GRPC_OPTIONS) | {"grpc.keepalive_time_ms": 5500, "grpc.keepalive_timeout_ms": 3000}
    ).items(),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # Despite its name, how long connecting may take.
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
# A release 1 shard sends this as a StorageError, although the change may be in its log.
_STOPPING = "the shard is stopping after a failure"
_RETRIES = random.Random()  # Jitter must not disturb the program's seeded generator.


def _error_name(error: Any) -> str | None:
    """The class of the error, if it is a shard's own answer."""
    return dict(error.trailing_metadata() or ()).get(errors.METADATA_KEY)


class _Channel:
    """A gRPC channel, with a stub for each method."""

    def __init__(
        self, address: str, secret: grpc.ChannelCredentials | None, name: str | None
    ) -> None:
        self.opened = time.monotonic()
        target = f"dns:///{address}"
        if secret:
            override = [("grpc.ssl_target_name_override", name)] if name else []
            self.grpc = grpc.secure_channel(target, secret, [*_OPTIONS, *override])
        else:
            self.grpc = grpc.insecure_channel(target, _OPTIONS)
        self.methods: dict[str, Any] = {
            method: self.grpc.unary_unary(f"/{SERVICE}/{method}") for method in _REPLIES
        }


@dataclass(eq=False)
class _Wait:
    """A call that has no answer yet."""

    started: float
    deadline: float
    cause: str = ""  # Of its last failed attempt.


class Link:
    """Thread-safe. Repeating a call changes nothing more, so any of them can be retried."""

    def __init__(
        self,
        address: str,
        namespace: str,
        timeout: float,
        token: str | None,
        tls: TLS | None,
        workers: Workers,
    ) -> None:
        self.address = address
        self.info = pb.ShardInfo()
        self.epoch = 0
        self.outage = ""  # A new object each time that a call runs out of time.
        self.bytes_sent = self.bytes_received = self.calls = 0
        self._namespace, self._timeout, self._tls = namespace, timeout, tls
        self._workers = workers
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._seen = (0, 0)
        self._lock = threading.Lock()
        self._closed = False
        self._waits: set[_Wait] = set()
        self._warned = -math.inf
        secret = credentials(tls) if tls else None
        self._open = lambda: _Channel(address, secret, tls.server_name if tls else None)
        self._channel = self._open()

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
        if threading.current_thread() is threading.main_thread():  # Ctrl-C must not strike gRPC.
            return self._workers.submit(self.exchange, method, request, timeout, patient).result()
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
        """One attempt, whose failure does not matter. Not for the main thread."""
        with contextlib.suppress(grpc.RpcError, ValueError):
            self._attempt(method, request.SerializeToString(), timeout)

    def warn_of_wait(self) -> None:
        """Log the oldest call if it has had no answer for long. Call this every second or so."""
        oldest = min(self._waits.copy(), key=lambda wait: wait.started, default=None)
        if oldest and time.monotonic() >= max(oldest.started, self._warned) + _LOG_EVERY_SECONDS:
            self._warn(oldest)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._channel.grpc.close()

    def _warn(self, wait: _Wait) -> None:
        self._warned = now = time.monotonic()
        cause = wait.cause or "it has not answered yet"
        log.warning(
            "waiting up to %.0f s for shard %s: %s", wait.deadline - now, self.address, cause
        )

    def _attempt(self, method: str, request: bytes, timeout: float) -> bytes:
        channel = self._channel
        try:
            return channel.methods[method](request, timeout, self._metadata)
        except grpc.RpcError as error:
            if error.code() == _Code.UNAVAILABLE and not _error_name(error):
                self._replace(channel)
            raise

    def _replace(self, old: _Channel) -> None:
        """A new channel looks the name up again at once, where gRPC would wait for minutes."""
        with self._lock:
            young = time.monotonic() < old.opened + _RECONNECT_SECONDS
            if young or self._closed or self._channel is not old:
                return
            self._channel = self._open()
        old.grpc.close()

    def _retry(self, method: str, request: bytes, timeout: float, patient: bool) -> bytes:
        started = time.monotonic()
        wait = _Wait(started, started + timeout)
        pause, suspicion, warned, unanswered = 0.002, None, False, False
        if patient:
            self._waits.add(wait)
        try:
            while not self._closed:
                try:
                    return self._attempt(method, request, wait.deadline - time.monotonic())
                except ValueError:  # The channel was closed or replaced under the call.
                    continue
                except grpc.RpcError as error:
                    if error.code() != _Code.DEADLINE_EXCEEDED or not wait.cause:
                        wait.cause = self._transient_cause(error)
                    reached = _error_name(error) is not None
                    unanswered = unanswered or not reached
                if (
                    method == "Hello"
                    and not reached
                    and (left := wait.deadline - time.monotonic()) > 0
                ):
                    # A shard that dies during a handshake looks like a refusal, but not twice.
                    suspicion, before = diagnose(self.address, self._tls, left), suspicion
                    if suspicion and suspicion == before:
                        raise errors.AccessDenied(f"shard {self.address}: {suspicion}")
                now, shard = time.monotonic(), f"shard {self.address}"
                if now + pause >= wait.deadline:
                    self.outage = f"{shard} did not answer within {timeout:g} s: {wait.cause}"
                    timed_out = errors.ShardUnavailable(self.outage)
                    timed_out.applied = None if method in ("Write", "Alter") else False
                    raise timed_out
                if not patient and not suspicion and now > started + _RECONNECT_SECONDS:
                    raise errors.ShardUnavailable(f"{shard} is not serving: {wait.cause}")
                if patient and not warned and now >= started + _LOG_AFTER_SECONDS:
                    warned = True
                    self._warn(wait)
                time.sleep(pause * _RETRIES.uniform(0.5, 1))
                pause = min(2 * pause, 0.25)
        except errors.Error as error:
            error.in_doubt = unanswered
            raise
        finally:
            self._waits.discard(wait)
        raise errors.Error("the connection is closed")

    def _transient_cause(self, error: Any) -> str:
        """Raises unless the failure may pass."""
        code, details = error.code(), error.details() or ""
        name = _error_name(error)
        if name and errors.by_name(name) is not errors.Busy and not details.startswith(_STOPPING):
            raise errors.by_name(name)(f"shard {self.address}: {details}") from None
        if code == _Code.UNIMPLEMENTED:
            raise errors.Error(f"{self.address} is not a rowbank shard of this protocol") from None
        if code == _Code.RESOURCE_EXHAUSTED and "larger than max" in details:
            raise errors.LimitExceeded(f"shard {self.address}: {details}") from None
        if code not in _TRANSIENT and code != _Code.RESOURCE_EXHAUSTED:
            raise errors.Error(f"shard {self.address}: {code.name}: {details}") from None
        return details
