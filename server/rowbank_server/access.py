"""Who may call: bearer tokens, TLS, and the rule about listening beyond loopback."""

import hashlib
import hmac
import ipaddress
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from rowbank_proto.errors import AccessDenied, InvalidInput
from rowbank_proto.transport import check_token


def read_token(value: str | None, file: Path | None, flag: str) -> str | None:
    if file is not None:
        if value is not None:
            raise InvalidInput(f"give {flag} or {flag}-file, not both")
        try:
            value = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not text")
            raise InvalidInput(f"cannot read the token in {file}: {cause}") from None
    return None if value is None else check_token(value, f"the token of {file or flag}")


def _digest(text: str | bytes) -> bytes:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).digest()


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    cert: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None) or (self.client_ca and not self.cert):
            raise InvalidInput("TLS needs both --tls-cert and --tls-key")
        if self.token and self.token == self.read_token:
            raise InvalidInput("the read-write and read-only tokens must differ")

    def may_write(self, metadata: Any) -> bool:
        """Raises unless the caller may at least read."""
        if not (self.token or self.read_token):
            return True
        given = next((value for key, value in metadata or () if key == "authorization"), None)
        if given is None:
            raise AccessDenied("the token is missing: pass token= or set ROWBANK_TOKEN")
        # Digests are of one length, so the comparison's time says nothing about the token.
        writer, reader = (
            token is not None and hmac.compare_digest(_digest(given), _digest(f"Bearer {token}"))
            for token in (self.token, self.read_token)
        )
        if not (writer or reader):
            raise AccessDenied("the token is wrong")
        return writer

    def check_exposure(self, host: str, insecure: bool) -> None:
        if insecure or self.token or self.read_token or self.client_ca:
            return
        try:
            found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", None)
        except (OSError, UnicodeError) as error:
            raise InvalidInput(f"cannot resolve {host!r}: {error}") from None
        if not all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found):
            raise InvalidInput(
                f"anyone who can reach {host} could read and change the tables; set a token"
                " (--token-file or ROWBANK_TOKEN) or --tls-client-ca, or pass --insecure"
            )

    def credentials(self) -> grpc.ServerCredentials | None:
        if not self.cert or not self.key:
            return None
        try:  # gRPC would only say that it failed to bind.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.cert, self.key, password=b"")
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            files = ", ".join(str(path) for path in (self.cert, self.key, self.client_ca) if path)
            raise InvalidInput(f"cannot use the TLS files {files}: {error}") from None
        return grpc.ssl_server_credentials(
            [(self.key.read_bytes(), self.cert.read_bytes())],
            self.client_ca.read_bytes() if self.client_ca else None,
            require_client_auth=self.client_ca is not None,
        )
