"""Seeds that depend on what is being drawn, and not on the rank or on what was drawn before."""

import hashlib


def derive_seed(*path: int | str) -> int:
    """A 63-bit seed for a path such as (run seed, step, round, task, rollout, turn)."""
    return int.from_bytes(hashlib.blake2b(repr(path).encode(), digest_size=8).digest()) >> 1
