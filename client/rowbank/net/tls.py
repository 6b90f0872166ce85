"""TLS settings, and finding out why a connection was refused."""

import contextlib
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from rowbank_proto import certificates
from rowbank_proto.errors import InvalidInput
from rowbank_proto.network import split_address

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_PROBE_SECONDS = 2.0
_NEEDS_TLS = "it requires TLS; set ROWBANK_TLS_CA or pass tls=rb.TLS(ca=...)"
_NEEDS_CA = (
    "; gRPC knows only the public authorities and not this system's store, so for any other set"
    " ROWBANK_TLS_CA or pass tls=rb.TLS(ca=...)"
)


@dataclass(frozen=True)
class TLS:
    """Paths of PEM files.

    `ca` signed the shards' certificates; by default the public authorities are trusted. `cert` and
    `key` identify this client to shards that have `--tls-client-ca`. `server_name` is the name in
    the shards' certificates, if their addresses differ from it.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


def tls_from_environment() -> TLS | None:
    names = ("CA", "CLIENT_CERT", "CLIENT_KEY", "SERVER_NAME")
    values = [os.environ.get(f"ROWBANK_TLS_{name}") or None for name in names]
    return TLS(*values) if any(values) else None


def _default_authorities() -> str | None:
    """The file that gRPC trusts when it is given none. Without one it takes the system's store."""
    chosen = os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "")
    bundled = os.path.join(os.path.dirname(grpc.__file__), "_cython", "_credentials", "roots.pem")
    return next(filter(os.path.isfile, (chosen, bundled)), None)


def _own_key_type(tls: TLS) -> str | None:
    return certificates.key_types(Path(tls.cert))[0] if tls.cert else None


def _context(tls: TLS) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca or _default_authorities())
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # gRPC is not strict either.
    context.set_alpn_protocols(["h2"])
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key, password=b"")
    return context


def credentials(tls: TLS) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise InvalidInput("a client certificate needs both cert and key")
    try:
        _context(tls)
        files = [Path(path).read_bytes() if path else None for path in (tls.ca, tls.key, tls.cert)]
    except (OSError, TypeError, ValueError) as error:
        raise InvalidInput(f"cannot use the files of {tls}: {error}") from None
    if tls.ca:
        certificates.check_authorities(Path(tls.ca))
    # Other unusable keys do no harm unless a shard asks for them, and `diagnose` names them then.
    if (kind := _own_key_type(tls)) in certificates.UNREADABLE:
        raise InvalidInput(f"the certificate {tls.cert} {certificates.complaint(kind)}")
    return grpc.ssl_channel_credentials(*files)


def diagnose(address: str, tls: TLS | None, timeout: float) -> str | None:
    """Why retrying cannot help, if that is so.

    gRPC reports a refused handshake as it reports a shard that is restarting, so this shakes hands
    once more, with a library that tells them apart.
    """
    host, port = split_address(address, "address")
    host = host.strip("[]")
    name = (tls and tls.server_name) or host
    with (
        contextlib.suppress(OSError, UnicodeError),
        socket.create_connection((host, port), min(timeout, _PROBE_SECONDS)) as raw,
    ):
        try:
            stream = _context(tls or TLS()).wrap_socket(raw, server_hostname=name)
        except ssl.SSLCertVerificationError as error:
            if tls:
                advice = "" if tls.ca else _NEEDS_CA
                return f"its certificate is not trusted ({error.verify_message}){advice}"
            return _NEEDS_TLS
        except ssl.SSLError as error:
            if tls and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                return "it does not use TLS, but tls= or a ROWBANK_TLS_ variable asks for it"
            return None
        with stream:
            if not tls:
                return _NEEDS_TLS
            # In TLS 1.3 the verdict on the client's certificate follows the handshake.
            with contextlib.suppress(ssl.SSLError, ConnectionError):
                stream.sendall(_PREFACE)
                if stream.recv(1):
                    return None
            if complaint := certificates.complaint(_own_key_type(tls)):
                return f"this client's certificate {complaint}"
            if tls.cert:
                return "it does not trust this client's certificate"
            return (
                "it requires a client certificate; set ROWBANK_TLS_CLIENT_CERT and"
                " ROWBANK_TLS_CLIENT_KEY, or pass tls=rb.TLS(cert=..., key=...)"
            )
    return None
