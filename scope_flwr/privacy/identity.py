"""A site's node key, with which it signs its keys for a sum, and the other sites' public keys."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec

from scope_flwr.errors import ScopeError, SharedError

_SIGNED_AS = b"scope-flwr keys for a sum\0"  # so that nothing else the key signs can pass for this


def new_key() -> ec.EllipticCurvePrivateKey:
    """Return a new private key for ECDSA on P-384."""
    return ec.generate_private_key(ec.SECP384R1())


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read an ECDSA private key in OpenSSH's format, or raise a ScopeError."""
    try:
        key = formats.load_ssh_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise ScopeError(f"Cannot read the node key {path}: {error}") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ScopeError(f"{path} is not an ECDSA key. Make one with `scope-flwr deploy key`.")
    return key


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    """Read an ECDSA public key in OpenSSH's format, or raise a ScopeError."""
    try:
        key = formats.load_ssh_public_key(path.read_bytes())
    except OSError as error:
        raise ScopeError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ScopeError(
            f"{path} is not the public half of an ECDSA key, as `scope-flwr deploy key` writes it."
        )
    return key


def as_text(key: ec.EllipticCurvePublicKey) -> str:
    """Return a public key as one line in OpenSSH's format."""
    return key.public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH).decode()


def fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """Return a digest of a public key that is short enough to read out on the telephone."""
    return hashlib.sha256(as_text(key).encode()).digest()[:16].hex("-", 2)


@dataclass(frozen=True)
class Identity:
    """The key with which a site signs in a secure sum, and the other sites that it trusts.

    Attributes:
        key: Its node key. A virtual site has none, and makes one up.
        peers: A folder with the other sites' public keys, each as NAME.pub.
        strict: Whether a site that has no key in `peers` is refused.
    """

    key: ec.EllipticCurvePrivateKey = field(default_factory=new_key)
    peers: Path | None = None
    strict: bool = False

    def sign(self, content: bytes) -> dict[str, str]:
        """Return this site's public key and its signature of `content`, both as text."""
        signature = self.key.sign(_SIGNED_AS + content, ec.ECDSA(hashes.SHA384()))
        return {"node": as_text(self.key.public_key()), "signature": signature.hex()}

    def check(self, site: str, content: bytes, signed: dict[str, str]) -> None:
        """Raise a SharedError unless `site` signed `content`, with a key that this site accepts."""
        known = {path.stem: path for path in self.peers.glob("*.pub")} if self.peers else {}
        if site in known and as_text(read_public_key(known[site])) != signed["node"]:
            raise SharedError(f"The key that it was shown for {site} is not its peers/{site}.pub.")
        if site not in known and self.strict:
            raise SharedError(
                f"Its policy requires secure aggregation with sites that it knows, and it has no "
                f"peers/{site}.pub."
            )
        if not is_signed(content, signed):
            raise SharedError(f"The keys that it was shown for {site} are not signed by {site}.")


def is_signed(content: bytes, signed: dict[str, str]) -> bool:
    """Whether `signed`, as `Identity.sign` returns it, is a good signature of `content`."""
    try:
        key = formats.load_ssh_public_key(signed["node"].encode())
        if not isinstance(key, ec.EllipticCurvePublicKey):
            return False
        signature = bytes.fromhex(signed["signature"])
        key.verify(signature, _SIGNED_AS + content, ec.ECDSA(hashes.SHA384()))
    except (InvalidSignature, ValueError, UnsupportedAlgorithm):
        return False
    return True
