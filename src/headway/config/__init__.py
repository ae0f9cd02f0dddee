"""The configuration: its schema, its validation, and the TOML reader."""

from headway.config.file import read_config, read_state_dir
from headway.config.schema import (
    BUILT_IN_TIERS,
    DEFAULT_MODEL,
    CacheConfig,
    Config,
    ModelConfig,
    RuleConfig,
    TenantConfig,
    WorkerConfig,
    key_digest,
)
from headway.config.validation import build_config

__all__ = [
    "BUILT_IN_TIERS",
    "DEFAULT_MODEL",
    "CacheConfig",
    "Config",
    "ModelConfig",
    "RuleConfig",
    "TenantConfig",
    "WorkerConfig",
    "build_config",
    "key_digest",
    "read_config",
    "read_state_dir",
]
