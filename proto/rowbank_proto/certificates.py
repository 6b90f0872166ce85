"""Which certificates gRPC can use.

Its TLS library accepts fewer types of key than OpenSSL does, and reports the others as a
connection that failed. Both ends read the type from the certificate, so that they can name it.
"""

import base64
import contextlib
import re
from pathlib import Path

from .errors import InvalidInput

_USABLE = ("RSA", "P-256", "P-384")  # For a shard's or a client's own key.
UNREADABLE = ("Ed448", "uncommon elliptic-curve")  # These are no use even as an authority's.

# By the DER bytes that begin the key's AlgorithmIdentifier. The first match counts.
_ELLIPTIC = "06072a8648ce3d0201"
_KEY_TYPES = {
    "06092a864886f70d010101": "RSA",
    "06092a864886f70d01010a": "RSA-PSS",
    _ELLIPTIC + "06082a8648ce3d030107": "P-256",
    _ELLIPTIC + "06052b81040022": "P-384",
    _ELLIPTIC + "06052b81040023": "P-521",
    _ELLIPTIC + "06052b81040021": "P-224",
    _ELLIPTIC: "uncommon elliptic-curve",
    "06032b6570": "Ed25519",
    "06032b6571": "Ed448",
}
_PEM = re.compile(rb"-----BEGIN (?:X509 |TRUSTED )?CERTIFICATE-----(.*?)-----END", re.DOTALL)


def _split(der: bytes) -> tuple[bytes, bytes]:
    """The contents of the first DER value, and whatever follows it."""
    start, length = 2, der[1]
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(der[2:start], "big")
    return der[start : start + length], der[start + length :]


def _key_type(certificate: bytes) -> str | None:
    """The key type of a DER certificate that OpenSSL accepted, or None if it has no name here."""
    try:
        fields = _split(_split(certificate)[0])[0]
        # The key follows an optional version, the serial number, the signature's algorithm, the
        # issuer, the dates and the subject.
        for _ in range(5 + (fields[0] == 0xA0)):
            fields = _split(fields)[1]
        algorithm = _split(_split(fields)[0])[0].hex()
    except IndexError:
        return None
    return next((name for start, name in _KEY_TYPES.items() if algorithm.startswith(start)), None)


def key_types(path: Path) -> list[str | None]:
    """The key type of each certificate in a PEM file that OpenSSL has accepted."""
    kinds = []
    for text in _PEM.findall(path.read_bytes()):
        with contextlib.suppress(ValueError):  # OpenSSL skips what is commented out, for example.
            kinds.append(_key_type(base64.b64decode(text)))
    return kinds


def complaint(kind: str | None) -> str | None:
    """What is wrong with a shard's or a client's certificate that has this type of key."""
    if kind is None or kind in _USABLE:
        return None
    return f"has a type of key that gRPC cannot use ({kind}); issue one with RSA, P-256 or P-384"


def check_authorities(path: Path) -> None:
    """Raises if gRPC can use none of the file's certificates."""
    kinds = key_types(path)
    if kinds and all(kind in UNREADABLE for kind in kinds):
        raise InvalidInput(f"the authority {path} {complaint(kinds[0])}")
