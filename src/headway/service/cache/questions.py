"""Finding a question that means the same as one which was answered."""

import asyncio
import time
from itertools import islice

import numpy as np

from headway.errors import RequestError
from headway.protocol.inputs import Floats
from headway.protocol.messages import Routing
from headway.service import relaying
from headway.service.cache.store import Cache
from headway.service.catalog import Catalog
from headway.service.context import RequestContext
from headway.service.service import Gateway
from headway.store.tenants import Caller
from headway.tasks.encode.inputs import EncodeOptions
from headway.tasks.encode.outputs import vectors
from headway.telemetry.record import RequestRecord

MAX_CHARS = 1000
MAX_UPSTREAM_BYTES = 250  # it may cut more in silence, just where two questions differ
MAX_COMPARED = 1000  # the newest, of those with the same history and parameters
PATIENCE_S = 1


async def embed(
    gateway: Gateway,
    catalog: Catalog,
    caller: Caller,
    asking: RequestContext,
    model: str,
    question: str,
) -> Floats | None:
    """Under the tenant's own share. None if it cannot be had, or not soon."""
    name = catalog.names.get(model)
    if name is None or len(question) > MAX_CHARS:
        return None
    if name in catalog.upstreams and len(question.encode()) > MAX_UPSTREAM_BYTES:
        return None
    record = RequestRecord(
        time=round(time.time(), 6), id=f"{asking.record.id}:cache", route="cache"
    )
    record.model, record.task = name, "embed"
    visit, tier, status = gateway.visit(record), asking.route.tier, 0
    gateway.begin_visit(visit, caller, tier, is_limited=False)
    visit.direct(Routing(caller.tenant, tier, name))
    visit.note_read()
    try:
        async with asyncio.timeout(PATIENCE_S):
            if upstream := catalog.upstreams.get(name):
                outcome = await relaying.embed(
                    gateway, visit, upstream, (), [question], EncodeOptions()
                )
            else:
                found = catalog.find(name, "embed")
                outcome = await gateway.run(visit, found, [question], EncodeOptions(truncate=False))
        status = 200
    except RequestError as error:
        visit.error = error
        return None
    except TimeoutError:
        return None
    finally:
        gateway.end_visit(visit, status)
    vector: Floats = vectors(outcome.outputs, len(outcome.outputs[0]), normalize=True)[0]
    return vector


def nearest(cache: Cache, tenant: str, context: bytes, vector: Floats) -> bytes | None:
    """The key of the most similar question, if that is similar enough."""
    newest = islice(cache.group(tenant, context), MAX_COMPARED)
    entries = [entry for entry in newest if entry.value.vector.shape == vector.shape]
    if not entries:
        return None
    cosines = np.array([entry.value.vector for entry in entries]) @ vector
    return entries[cosines.argmax()].key if cosines.max() >= (cache.config.threshold or 1) else None
