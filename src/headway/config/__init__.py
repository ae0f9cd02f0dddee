"""The configuration: what it may say, and reading it from a file."""

from headway.config.reading import build_config, read_config
from headway.config.schema import (
    BUILT_IN_TIERS,
    DEFAULT_MODEL,
    Config,
    ModelConfig,
    WorkerConfig,
    key_digest,
)

__all__ = [
    "BUILT_IN_TIERS",
    "DEFAULT_MODEL",
    "Config",
    "ModelConfig",
    "WorkerConfig",
    "build_config",
    "key_digest",
    "read_config",
]
