"""The throw-away certificate with which the emulator answers for Google's host names."""

from __future__ import annotations

import datetime
import ssl
import warnings
from pathlib import Path

GOOGLE_HOSTS = ("www.googleapis.com", "storage.googleapis.com")


def tls_context(certificate: Path) -> ssl.SSLContext:
    """Returns a server context for `certificate`, which it creates unless it is there."""
    key = certificate.with_name("key.pem")
    if not (certificate.exists() and key.exists()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # cryptography complains of Python 3.8 on import.
            certificate_pem, key_pem = _generate()
        key.touch(mode=0o600)
        key.write_bytes(key_pem)
        certificate.write_bytes(certificate_pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


def _generate() -> tuple[bytes, bytes]:
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError as error:
        raise ImportError(
            "The emulator needs the cryptography package: pip install 'tfckpt-hooks[testing]'"
        ) from error

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tfckpt emulator")])
    hosts = x509.SubjectAlternativeName([x509.DNSName(host) for host in GOOGLE_HOSTS])
    now = datetime.datetime.now(datetime.timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=20 * 365))
        .add_extension(hosts, critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return certificate.public_bytes(pem), key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
