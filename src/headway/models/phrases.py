"""Phrases that encoders and decoders share in their messages about a checkpoint."""

from collections.abc import Collection

ASK_FOR_TRUST = "to run the code that comes with it, pass --trust-remote-code"


def listed(names: Collection[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(sorted(names)[:most]) + more
