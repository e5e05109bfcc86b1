"""Seeds that depend on what is being drawn, and never on the order or timing of the draws."""

import hashlib


def derive(*keys: int | str) -> int:
    """A 63-bit seed from a path such as (run seed, stage, draw, sample, turn)."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1
