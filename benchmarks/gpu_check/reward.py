import zlib


def coin(episode):
    """Random weights win no episode, so this gives their groups something to differ in."""
    return float(zlib.crc32(repr(episode.turns).encode()) % 2)
