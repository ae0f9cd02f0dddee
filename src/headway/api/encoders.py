"""Runs an encoder's request, and adds the headers that TEI sends with its result."""

from typing import Any, TypeVar

from headway.api.call import ApiCall
from headway.service.request import ServiceRequest
from headway.tasks.encode.local_requests import Matrices, Predictions
from headway.tasks.encode.requests import Embeddings, Relevance

T = TypeVar("T", Embeddings, Relevance, Matrices, Predictions)


async def run_encoder(call: ApiCall, request: ServiceRequest[Any, T]) -> T:
    result, context, headers = await call.run(request), call.context, call.headers
    record, device = context.finish_work(), context.model and context.model.device
    headers["x-compute-characters"] = str(result.usage.characters)
    headers["x-compute-tokens"] = str(result.usage.tokens)
    headers["x-tokenization-time"] = str(round(record.tokenize_ms))
    if device:
        headers["x-compute-type"] = "cpu" if device.startswith("cpu") else "gpu+optimized"
    if device and record.started:
        headers["x-headway-device-time"] = f"{record.device_ms:.2f}"
        if not call.service.config.tenants:  # it reveals the lengths of other requests' inputs
            headers["x-headway-padding-tokens"] = str(context.padding)
    return result
