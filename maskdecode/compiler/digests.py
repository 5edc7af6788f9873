"""Names for records, by which the kernels share their work between all the tables that hold one."""

from hashlib import blake2b


def digest(words: memoryview) -> int:
    """One word, and never 0."""
    return int.from_bytes(blake2b(words, digest_size=8).digest(), signed=True) | 1
