"""Randomness that comes from names, never from call order."""

import hashlib
import json

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """Hash, say, (seed, "train", round, client name) to a 63-bit seed."""
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def derive_rng(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))
