"""Calls to the other server of the pair, with the token and TLS that clients use."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from rowbank_proto import errors
from rowbank_proto.channels import open_channel
from rowbank_proto.network import PAIR_SERVICE, TICKET_KEY, split_address

_OPTIONS = {"grpc.max_receive_message_length": -1}  # A record is larger than its request.
_PROBE_SECONDS = 0.5


@dataclass(frozen=True)
class PeerSettings:
    address: str
    token: str | None = field(default=None, repr=False)
    ca: Path | None = None  # It signed the other's certificate. By default, a public authority did.
    cert: Path | None = None  # This server's own.
    key: Path | None = None
    server_name: str | None = None


class Peer:
    """A channel for one thread. A call raises the other's error, or Busy if it has no answer."""

    def __init__(self, settings: PeerSettings) -> None:
        self._settings, self._place = settings, split_address(settings.address, "--peer")
        self._channel: grpc.Channel | None = None
        self._secret, self.ticket = None, ""
        if settings.cert:
            try:
                files = (settings.ca, settings.key, settings.cert)
                texts = [file.read_bytes() if file else None for file in files]
                self._secret = grpc.ssl_channel_credentials(*texts)
            except OSError as error:
                raise errors.InvalidInput(f"cannot read a TLS file: {error}") from None

    def call(self, method: str, request: Any, timeout: float) -> bytes:
        return self.start(method, request, timeout)()

    def start(self, method: str, request: Any, timeout: float) -> Callable[[], bytes]:
        """Send a request, and return what waits for its reply."""
        metadata, own = [(TICKET_KEY, self.ticket)], self._settings
        if own.token:
            metadata.append(("authorization", f"Bearer {own.token}"))
        channel = self._channel = self._channel or open_channel(
            own.address, self._secret, own.server_name, _OPTIONS
        )
        stub: Any = channel.unary_unary(f"/{PAIR_SERVICE}/{method}")
        call = stub.future(request.SerializeToString(), timeout, metadata)

        def result() -> bytes:
            if call.code() == grpc.StatusCode.OK:
                return call.result()
            if name := dict(call.trailing_metadata() or ()).get(errors.CLASS_KEY):
                raise errors.by_name(name)(call.details())
            channel.close()  # A new one looks the name up again, and does not back off.
            self._channel = None
            raise errors.Busy(f"at {own.address} does not answer: {call.details()}")

        return result

    def is_refusing(self) -> bool:
        """Whether its host says that nothing listens there, as it does once the server has died."""
        host, port = self._place
        try:
            socket.create_connection((host.strip("[]"), port), _PROBE_SECONDS).close()
        except (OSError, UnicodeError) as error:
            return isinstance(error, ConnectionRefusedError)
        return False
