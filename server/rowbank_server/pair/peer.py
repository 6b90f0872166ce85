"""Calls to the other server of the pair, with the token and TLS that clients use."""

import contextlib
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from rowbank_proto import errors, streams
from rowbank_proto.channels import open_channel
from rowbank_proto.network import PAIR_SERVICE, TICKET_KEY, split_address
from rowbank_proto.v1.pair_pb2 import PairStatus

from .arbiter import Files

_OPTIONS = {"grpc.max_receive_message_length": -1}  # A record is larger than its request.
_PROBE_SECONDS, FOLLOW_SECONDS = 0.5, 10
_receiver = ThreadPoolExecutor(2, "log")  # A batch arrives while the last one is applied.


class Peer:
    """A link for one thread. A call raises the other's error, or Busy if it has no answer."""

    def __init__(self, address: str, token: str | None, tls: Files, name: str | None) -> None:
        self._address, self._token, self.ticket = address, token, ""
        (self._host, self._port), (ca, cert, key) = split_address(address, "--peer"), tls
        self._channel: grpc.Channel | None = None
        self._stream: socket.socket | None = None
        try:
            texts = [file.read_bytes() if cert and file else None for file in (ca, key, cert)]
        except OSError as error:
            raise errors.InvalidInput(f"cannot read a TLS file: {error}") from None
        self._tls = cert and grpc.ssl_channel_credentials(*texts), name

    def meet(self, peer: PairStatus) -> None:
        """From now on, Follow takes its stream port if that is in reach, which spares copies."""
        self.ticket, self._stream = peer.ticket, None
        if peer.HasField("streams"):
            with contextlib.suppress(OSError, UnicodeError):
                streams.tune(stream := self._connect(peer.streams.port), FOLLOW_SECONDS)
                streams.greet(stream, peer.streams.key, self.ticket or self._token)
                stream.settimeout(FOLLOW_SECONDS)
                self._stream = stream

    def call(self, method: str, request: Any, timeout: float) -> bytes:
        return self.start(method, request, timeout)()

    def start(self, method: str, request: Any, timeout: float) -> Callable[[], bytes]:
        """Send a request, and return what waits for its reply."""
        if method == "Follow" and self._stream:
            number, data = streams.STREAM_CALLS.index(method), request.SerializeToString()
            head = streams.REQUEST.pack(number, streams.INLINE, streams.INLINE, 0, len(data))
            self._on_stream(streams.send, self._stream, head, data)
            return _receiver.submit(self._on_stream, streams.receive_reply, self._stream).result
        metadata = [(TICKET_KEY, self.ticket)]
        metadata += [("authorization", f"Bearer {self._token}")] * bool(self._token)
        channel = self._channel = self._channel or open_channel(self._address, *self._tls, _OPTIONS)
        stub: Any = channel.unary_unary(f"/{PAIR_SERVICE}/{method}")
        call = stub.future(request.SerializeToString(), timeout, metadata)

        def result() -> bytes:
            if call.code() == grpc.StatusCode.OK:
                return call.result()
            if name := dict(call.trailing_metadata() or ()).get(errors.CLASS_KEY):
                raise errors.by_name(name)(call.details())
            channel.close()  # A new one looks the name up again, and does not back off.
            self._channel = None
            raise errors.Busy(f"at {self._address} does not answer: {call.details()}")

        return result

    def is_refusing(self) -> bool:
        """Whether its host says that nothing listens there, as it does once the server has died."""
        try:
            self._connect(self._port).close()
        except (OSError, UnicodeError) as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def _connect(self, port: int) -> socket.socket:
        return socket.create_connection((self._host.strip("[]"), port), _PROBE_SECONDS)

    def _on_stream(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except OSError as error:
            raise errors.Busy(f"at {self._address} does not answer: {error}") from None
