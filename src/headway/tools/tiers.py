"""Which tier a trace's request asks for."""

import re
from collections.abc import Container
from functools import cache
from zlib import crc32

from headway.store.tenants import SERVICE_TIERS
from headway.tools.traces.requests import Request


@cache
def tier_name(workload: str) -> str:
    """A tier's name goes in headers. One that had to be changed gets a mark, to stay its own."""
    plain = re.sub(r"[^\w.-]+", "-", workload, flags=re.ASCII)
    return workload if plain == workload else f"{plain.strip('-')}-{crc32(workload.encode()):08x}"


def asked_tier(request: Request, configured: Container[str]) -> str:
    """One that is named after its workload, as `advise` writes them; or else its own."""
    named = tier_name(request.workload)
    return named if named in configured else SERVICE_TIERS.get(request.tier, request.tier)
