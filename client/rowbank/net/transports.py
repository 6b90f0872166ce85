"""Choosing what carries each call to one shard, and choosing again after it restarts."""

import functools
import logging
import threading
import time

from rowbank_proto.errors import Error
from rowbank_proto.framing import Frame, unframe
from rowbank_proto.limits import PROTOCOL_VERSION
from rowbank_proto.streams import STEP_CALLS
from rowbank_proto.v1 import shard_pb2 as pb

from .grpc_transport import GrpcTransport
from .options import Options
from .stream_transport import Attempt, StreamTransport
from .transport import NoAnswer
from .workers import Workers

log = logging.getLogger("rowbank")

_TRY_SECONDS = 0.5  # For each of the two fast transports, under "auto".
_NAMED_SECONDS = 5.0
_NOT_OFFERED = "the shard offers only gRPC: it has TLS or --stream-port off"


class Transports:
    """The calls of a step take the fast path if there is one. Every other call takes gRPC."""

    def __init__(self, address: str, options: Options, workers: Workers) -> None:
        self.address, self._options, self._workers = address, options, workers
        self._grpc = GrpcTransport(address, options.token, options.tls)
        self._fast: StreamTransport | None = None
        self._is_stale = False  # A call had no answer, so the shard may have restarted.
        self._lock, self._closed = threading.Lock(), False

    @property
    def name(self) -> str:
        return fast.name if (fast := self._fast) else "grpc"

    def negotiate(self, info: pb.ShardInfo) -> None:
        """Raises NoAnswer if a transport that was asked for by name cannot be had."""
        wanted, token, causes = self._options.transport, info.ticket or self._options.token, []
        names = {"auto": ["shm", "tcp"], "grpc": []}.get(wanted, [wanted])
        offered, fast = info.HasField("streams") and not self._options.tls, None
        for name in names if offered else ():
            try:
                seconds = _TRY_SECONDS if wanted == "auto" else _NAMED_SECONDS
                host = self.address.rpartition(":")[0]
                probe = functools.partial(self._probe, info.streams.key)
                fast = StreamTransport(name, host, info.streams, token, seconds, probe)
                break
            except NoAnswer as error:
                causes.append(f"{name} is out of reach: {error}")
        why = "; ".join(causes) if offered else _NOT_OFFERED
        if names and not fast and wanted != "auto":
            raise NoAnswer(f'transport="{wanted}" cannot be had, as {why}. Try transport="auto"')
        self._fast, self._is_stale = fast, False
        if self._closed:
            self.close()
        elif names and why:
            level = logging.WARNING if offered and not fast else logging.INFO
            log.log(level, "shard %s is reached by %s, as %s", self.address, self.name, why)

    def allocate(self, size: int) -> memoryview | None:
        """Memory for a request that the shard can read where it is, if there is any."""
        return fast.allocate(size) if (fast := self._fast) else None

    def begin(self, method: str, request: Frame, timeout: float, reply_size: int) -> Attempt | None:
        """Send on the fast path, without waiting. None if `send` must carry the call."""
        fast = self._fast
        if not fast or self._is_stale or method not in STEP_CALLS:
            return None
        return fast.begin(method, request, timeout, reply_size)

    def send(self, method: str, request: Frame, timeout: float, reply_size: int = 0) -> Frame:
        """Make one attempt. Raises the shard's own error, or NoAnswer. Not for the main thread."""
        deadline = time.monotonic() + timeout
        try:
            if self._is_stale and method in STEP_CALLS:
                self._renegotiate(timeout)
            if (fast := self._fast) and method in STEP_CALLS:
                attempt = fast.begin(method, request, deadline - time.monotonic(), reply_size)
                return attempt.finish(deadline - time.monotonic())
            return self._grpc.send(method, bytes(request), deadline - time.monotonic())
        except NoAnswer:
            self.doubt()
            raise

    def doubt(self) -> None:
        self._is_stale = self._options.transport != "grpc"

    def close(self) -> None:
        self._closed = True
        self._grpc.close()
        if self._fast:
            self._fast.close()

    def hello(self, timeout: float) -> pb.ShardInfo:
        hello = pb.HelloRequest(protocol=PROTOCOL_VERSION).SerializeToString()
        return unframe(pb.ShardInfo, self._grpc.send("Hello", hello, timeout))[0]

    def _probe(self, key: bytes, timeout: float) -> None:
        """A socket cannot tell a busy shard from a frozen one whose name has moved. gRPC can."""
        try:
            if self._workers.submit(self.hello, timeout).result().streams.key != key:
                raise NoAnswer("it has restarted")
        except Error as error:
            raise NoAnswer(str(error)) from None

    def _renegotiate(self, timeout: float) -> None:
        info = self.hello(timeout)
        with self._lock:
            if self._is_stale:
                self.negotiate(info)
