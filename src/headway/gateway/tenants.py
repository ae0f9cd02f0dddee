"""Who is asking, and in which tier."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from headway.config import Config, key_digest
from headway.errors import Cause, RequestError
from headway.scheduling import Tenant, Tier

log = logging.getLogger(__name__)

ANONYMOUS = "default"
MAX_NAME_CHARS = 256


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: Tenant
    default_tier: Tier
    allowed_tiers: Mapping[str, Tier]

    def tier(self, asked: str | None) -> Tier:
        return self.allowed_tiers.get(asked or "", self.default_tier)


class Tenants:
    """Keys are looked up by their digests, so the time that takes tells nothing about a key."""

    def __init__(self, config: Config) -> None:
        self._tiers = config.all_tiers
        self._server_keys = set(map(key_digest, config.server.api_keys))
        self._has_tenants = bool(config.tenants)
        self._by_key: dict[bytes, Caller] = {}
        for name, tenant in config.tenants.items():
            if not tenant.keys:
                log.warning("the tenant %s has no keys, so nothing can call as it", name)
            default = self._tiers[tenant.tier]
            lighter = [tier.name for tier in self._tiers.values() if tier.weight < default.weight]
            allowed = {tier: self._tiers[tier] for tier in tenant.allowed_tiers or lighter}
            caller = Caller(Tenant(name, tenant.weight), default, allowed)
            self._by_key.update(dict.fromkeys(map(key_digest, tenant.keys), caller))

    @property
    def need_keys(self) -> bool:
        return self._has_tenants or bool(self._server_keys)

    def identify(self, key: str | None, named: str | None) -> Caller:
        if self.need_keys:
            if not key:
                message = "No API key was given. Send it as 'Authorization: Bearer KEY'."
                raise RequestError(Cause.UNAUTHORIZED, message)
            digest = hashlib.sha256(key.encode()).digest()
            if digest in self._by_key:
                return self._by_key[digest]
            if digest not in self._server_keys:
                raise RequestError(Cause.UNAUTHORIZED, "The API key is not valid.")
        if named and len(named) > MAX_NAME_CHARS:
            message = f"x-headway-tenant is longer than {MAX_NAME_CHARS} characters."
            raise RequestError(Cause.INVALID, message)
        return Caller(Tenant(named or ANONYMOUS), self._tiers["interactive"], self._tiers)
