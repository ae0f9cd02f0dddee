"""Which tier a trace's request asks for."""

import re
from collections.abc import Container
from functools import cache
from zlib import crc32

from headway.store.tenants import SERVICE_TIERS
from headway.tools.traces.requests import Request


@cache
def tier_name(workload: str) -> str:
    """A name that is safe in a header. A changed name gets a checksum, to stay unique."""
    plain = re.sub(r"[^\w.-]+", "-", workload, flags=re.ASCII)
    return workload if plain == workload else f"{plain.strip('-')}-{crc32(workload.encode()):08x}"


def asked_tier(request: Request, configured: Container[str]) -> str:
    """The tier named after the workload, as `advise` writes it, or else the request's tier."""
    named = tier_name(request.workload)
    return named if named in configured else SERVICE_TIERS.get(request.tier, request.tier)
