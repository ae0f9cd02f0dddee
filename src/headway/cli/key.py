"""`headway key`."""

import secrets


def key() -> None:
    """Print a new API key, and the hash to put in the configuration."""
    from headway.config.schema import HASH_PREFIX, key_digest

    new = f"hw_{secrets.token_urlsafe(32)}"
    print(f"key:  {new}\nhash: {HASH_PREFIX}{key_digest(new).hex()}")
