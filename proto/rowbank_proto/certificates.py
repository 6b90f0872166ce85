"""Which certificates gRPC can use.

Its TLS library accepts fewer types of key than OpenSSL does, and reports the others as a
connection that failed. Both ends read the type from the certificate, so that they can name it.
"""

from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.x509.oid import PublicKeyAlgorithmOID

from .errors import InvalidInput

_USABLE = ("RSA", "P-256", "P-384")  # For a shard's or a client's own key.
UNREADABLE = ("Ed448", "uncommon elliptic-curve")  # These are no use even as an authority's.
_CURVES = {"secp224r1": "P-224", "secp256r1": "P-256", "secp384r1": "P-384", "secp521r1": "P-521"}
_ALGORITHMS = {
    PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5: "RSA",
    PublicKeyAlgorithmOID.RSASSA_PSS: "RSA-PSS",
    PublicKeyAlgorithmOID.ED25519: "Ed25519",
    PublicKeyAlgorithmOID.ED448: "Ed448",
}


def _key_type(certificate: x509.Certificate) -> str | None:
    if isinstance(key := certificate.public_key(), EllipticCurvePublicKey):
        return _CURVES.get(key.curve.name, "uncommon elliptic-curve")
    return _ALGORITHMS.get(certificate.public_key_algorithm_oid)


def key_types(path: Path) -> list[str | None]:
    """The key type of each certificate in a PEM file, or None for one that has no name here."""
    try:
        return list(map(_key_type, x509.load_pem_x509_certificates(path.read_bytes())))
    except (ValueError, UnsupportedAlgorithm):  # OpenSSL has accepted the file, so gRPC may too.
        return [None]


def complaint(kind: str | None) -> str | None:
    """What is wrong with a shard's or a client's certificate that has this type of key."""
    if kind is None or kind in _USABLE:
        return None
    return f"has a type of key that gRPC cannot use ({kind}); issue one with RSA, P-256 or P-384"


def check_authorities(path: Path) -> None:
    """Raises if gRPC can use none of the file's certificates."""
    kinds = key_types(path)
    if all(kind in UNREADABLE for kind in kinds):
        raise InvalidInput(f"the authority {path} {complaint(kinds[0])}")
