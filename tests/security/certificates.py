"""Throwaway certificate authorities."""

import ipaddress
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

PEM = serialization.Encoding.PEM
KEYS = {
    "RSA": lambda: rsa.generate_private_key(65537, 2048),
    "P-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "uncommon elliptic-curve": lambda: ec.generate_private_key(ec.SECP256K1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
    "Ed448": ed448.Ed448PrivateKey.generate,
}


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


class Authority:
    """`path` is its certificate."""

    def __init__(self, folder, name, kind="P-256"):
        self._folder, self._name = folder, name
        self._key = KEYS[kind]()
        self._hash = None if kind.startswith("Ed") else hashes.SHA256()
        self.path = self._sign(name, self._key, x509.BasicConstraints(True, None), days=1)

    def issue(self, name, days=1, kind="P-256"):
        """The paths of a certificate for `name` and 127.0.0.1, and of its key."""
        key = KEYS[kind]()
        names = [x509.DNSName(name), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        cert = self._sign(name, key, x509.SubjectAlternativeName(names), days)
        form, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        cert.with_suffix(".key").write_bytes(key.private_bytes(PEM, form, plain))
        return cert, cert.with_suffix(".key")

    def _sign(self, name, key, extension, days):
        now = datetime.now(timezone.utc)
        builder = x509.CertificateBuilder(
            issuer_name=_name(self._name),
            subject_name=_name(name),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=7),
            not_valid_after=now + timedelta(days=days),
        )
        cert = builder.add_extension(extension, critical=False).sign(self._key, self._hash)
        path = self._folder / f"{self._name}-{name}.pem"
        path.write_bytes(cert.public_bytes(PEM))
        return path
