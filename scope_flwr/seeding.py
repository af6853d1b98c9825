"""Randomness that comes from names, never from call order."""

import hashlib
import json

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """Hash names and numbers, such as (seed, "train", round, site), to a 63-bit seed."""
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def derive_rng(*parts: int | str) -> np.random.Generator:
    """Return a generator that is seeded by `derive_seed(*parts)`."""
    return np.random.default_rng(derive_seed(*parts))
