"""A certificate authority, the SuperLink's certificate, and the nodes' keys."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from scope_flwr.privacy.identity import new_key

SERVER_DAYS = 825
AUTHORITY_DAYS = 3650

_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def authority_certificate(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    """Return the self-signed certificate that the sites trust."""
    builder = _builder(
        "scope-flwr authority", key, key, ("key_cert_sign", "crl_sign"), AUTHORITY_DAYS
    )
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return builder.sign(key, hashes.SHA384())


def server_certificate(
    key: ec.EllipticCurvePrivateKey, authority: ec.EllipticCurvePrivateKey, host: str
) -> x509.Certificate:
    """Return the SuperLink's certificate for `host`, signed by `authority`.

    It also names loopback, where the coordinator's own commands look for it.
    """
    names = [_name(name) for name in dict.fromkeys([host, "localhost", "127.0.0.1", "::1"])]
    builder = _builder("scope-flwr SuperLink", key, authority, ("digital_signature",), SERVER_DAYS)
    builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
    builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
    return builder.sign(authority, hashes.SHA384())


def certificate_pem(certificate: x509.Certificate) -> bytes:
    """Return a certificate as the content of a PEM file."""
    return certificate.public_bytes(formats.Encoding.PEM)


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return a private key as the content of a PEM file, without a password."""
    return key.private_bytes(
        formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption()
    )


def node_key_pair() -> tuple[bytes, bytes]:
    """Return a new private and public key, in the OpenSSH formats that Flower reads."""
    key = new_key()
    private = key.private_bytes(
        formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption()
    )
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return private, public + b"\n"


def _builder(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    uses: tuple[str, ...],
    days: int,
) -> x509.CertificateBuilder:
    def named(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])

    now = datetime.datetime.now(datetime.UTC)
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(named(subject))
        .issuer_name(named("scope-flwr authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # the sites' clocks may lag
        .not_valid_after(now + datetime.timedelta(days=days - 1))
        .add_extension(x509.KeyUsage(**{use: use in uses for use in _USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signed_by, critical=False)
    )


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
