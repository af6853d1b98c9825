"""The cryptography of a secure sum, each part one call of `cryptography` or PyCryptodome."""

import os
from collections.abc import Mapping

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SECRET_BYTES = 32
_SHARED_AT_ONCE = 16  # bytes: Shamir's scheme works in GF(2¹²⁸)
_NONCE_BYTES = 12


def new_secret() -> bytes:
    """Return random bytes from the operating system, for a private key or a mask's seed."""
    return os.urandom(SECRET_BYTES)


def public_key(secret: bytes) -> bytes:
    """Return the X25519 public key that belongs to `secret`."""
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agree(secret: bytes, other: bytes, purpose: str) -> bytes:
    """Return the key for `purpose` that this `secret` shares with the public key `other`."""
    ours = X25519PrivateKey.from_private_bytes(secret)
    return derive(ours.exchange(X25519PublicKey.from_public_bytes(other)), purpose)


def derive(secret: bytes, purpose: str) -> bytes:
    """Derive a key from `secret` by HKDF. Keys for different purposes are unrelated."""
    return HKDF(hashes.SHA256(), SECRET_BYTES, None, f"scope-flwr {purpose}".encode()).derive(
        secret
    )


def mask(seed: bytes, length: int) -> np.ndarray:
    """Expand `seed` to uniform 64-bit integers. A seed serves one sum, so the nonce is fixed."""
    stream = Cipher(algorithms.ChaCha20(derive(seed, "mask"), bytes(16)), None).encryptor()
    return np.frombuffer(stream.update(bytes(8 * length)), "<u8")


def pair_mask(secret: bytes, other: bytes, is_first: bool, length: int) -> np.ndarray:
    """Return the mask that two sites share. The second gets its negative, so that they cancel."""
    values = mask(agree(secret, other, "pair"), length)
    return values if is_first else -values


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """Split `secret` into `count` shares. Any `threshold` give it, and fewer give nothing."""
    halves = [Shamir.split(threshold, count, half, ssss=False) for half in _halves(secret)]
    return [b"".join(share for _, share in pair) for pair in zip(*halves, strict=True)]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Return the secret from enough `shares`, each keyed by its place in what `split` gave."""
    numbered = [[(place + 1, half) for half in _halves(share)] for place, share in shares.items()]
    return b"".join(Shamir.combine(list(half), ssss=False) for half in zip(*numbered, strict=True))


def seal(key: bytes, content: bytes, label: str) -> bytes:
    """Encrypt `content` with AES-GCM, so that it opens only with the same key and `label`."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, content, label.encode())


def unseal(key: bytes, sealed: bytes, label: str) -> bytes:
    """Decrypt what `seal` gave. It raises InvalidTag if anything was changed."""
    return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], label.encode())


def _halves(content: bytes) -> list[bytes]:
    return [content[:_SHARED_AT_ONCE], content[_SHARED_AT_ONCE:]]
