"""Who may call: bearer tokens, TLS or, with neither, the shard's own user."""

import hashlib
import hmac
import ipaddress
import os
import secrets
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from rowbank_proto import certificates
from rowbank_proto.errors import AccessDenied, Busy, InvalidInput

from .peers import users_at
from .ports import resolve

_TO_ADMIT_OTHERS = "start it with --token-file and give clients that token, or with --insecure"


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


@dataclass
class Access:
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    cert: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None) or (self.client_ca and not self.cert):
            raise InvalidInput("TLS needs both --tls-cert and --tls-key")
        if self.token and self.token == self.read_token:
            raise InvalidInput("the read-write and read-only tokens must differ")
        # A shard that is told nothing makes up a token, and gives it only to its own user.
        self.ticket = ""
        if not (self.token or self.read_token or self.client_ca or self.insecure):
            self.token = self.ticket = secrets.token_hex(16)

    def has_ticket(self, given: str) -> bool:
        return hmac.compare_digest(_digest(given), _digest(self.ticket))

    def check_user(self, peer: str, port: int) -> None:
        """Raises unless the caller runs as the shard's user. This takes some milliseconds."""
        if not (users := users_at(peer, port)):
            raise Busy(f"the shard cannot tell which user calls it; {_TO_ADMIT_OTHERS}")
        if users != {os.geteuid()}:
            raise AccessDenied(f"the shard admits only the user who started it; {_TO_ADMIT_OTHERS}")

    def may_write(self, given: str | None) -> bool:
        """Whether an authorization header allows writing. Raises unless it allows reading."""
        if not (self.token or self.read_token):
            return True
        if given is None:
            raise AccessDenied(
                "the token is missing: set ROWBANK_TOKEN or ROWBANK_TOKEN_FILE, or pass token="
            )
        scheme, _, given = given.partition(" ")
        if scheme.lower() != "bearer":
            raise AccessDenied("the token is missing: the header is 'authorization: Bearer TOKEN'")
        # Digests are of one length, so the comparison's time says nothing about the token.
        writer, reader = (
            token is not None and hmac.compare_digest(_digest(given), _digest(token))
            for token in (self.token, self.read_token)
        )
        if not (writer or reader):
            raise AccessDenied("the token is wrong")
        return writer

    def check_exposure(self, host: str) -> None:
        addresses = (ipaddress.ip_address(address[0]) for _, address in resolve(host, 0))
        if self.ticket and not all(address.is_loopback for address in addresses):
            raise InvalidInput(
                f"anyone who can reach {host} could read and change the tables; set a token"
                " (--token-file or ROWBANK_TOKEN) or --tls-client-ca, or pass --insecure"
            )

    def credentials(self) -> grpc.ServerCredentials | None:
        if not self.cert or not self.key:
            return None
        for path in filter(None, (self.cert, self.key, self.client_ca)):
            if not os.access(path, os.R_OK):
                raise InvalidInput(f"the TLS file {path} is missing or cannot be read")
        try:  # gRPC would only say that it failed to bind.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.cert, self.key, password=b"")
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            files = ", ".join(str(path) for path in (self.cert, self.key, self.client_ca) if path)
            raise InvalidInput(
                f"cannot use the TLS files {files}; they must be PEM, and the key must be the"
                f" certificate's and have no password: {error}"
            ) from None
        if complaint := certificates.complaint(certificates.key_types(self.cert)[0]):
            raise InvalidInput(f"the certificate {self.cert} {complaint}")
        if self.client_ca:
            certificates.check_authorities(self.client_ca)
        return grpc.ssl_server_credentials(
            [(self.key.read_bytes(), self.cert.read_bytes())],
            self.client_ca.read_bytes() if self.client_ca else None,
            require_client_auth=self.client_ca is not None,
        )
