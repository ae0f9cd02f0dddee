"""`/v1/files`."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

from fastapi import Response
from msgspec import structs

from headway.api import bodies
from headway.api.encoding import json_response
from headway.api.exchange import HttpContext
from headway.api.openai.paging import asked_page, page_response, whole_number
from headway.api.openai.uploads import FORM_BYTES, Form
from headway.api.streams import PART_BYTES, Stream
from headway.batches.disk import fault
from headway.batches.files import MAX_FILE_BYTES, Files
from headway.errors import Cause, RequestError, overloaded
from headway.store.records import KEPT_S, FileRecord

MAX_LISTED = 10_000
MAX_TRANSFERS, MAX_ALL_TRANSFERS = 64, 512
ANCHOR, SECONDS = "expires_after[anchor]", "expires_after[seconds]"


async def create_file(exchange: HttpContext) -> Response:
    """Takes a batch's input, as a multipart form with the fields `file` and `purpose`."""
    files, request = await _files(exchange), exchange.request
    with ExitStack() as stack:
        stack.callback(_begin_transfer(exchange))
        upload = stack.enter_context(files.upload(exchange.tenant))
        form = Form(request.headers.get("content-type", ""), upload.write)
        upload.check_room(max(bodies.declared_size(request) - FORM_BYTES, 0))
        patience_s = exchange.gateway.config.server.receive_timeout_s
        await bodies.pour(request, form.take, MAX_FILE_BYTES + FORM_BYTES, patience_s)
        fields = form.fields()
        if form.filename is None:
            raise RequestError(Cause.INVALID, "The form has no field named file.", param="file")
        if fields.get("purpose") != "batch":
            raise RequestError(Cause.INVALID, "purpose must be 'batch'.", param="purpose")
        if fields.get(ANCHOR, "created_at") != "created_at":
            raise RequestError(Cause.INVALID, f"{ANCHOR} must be 'created_at'.", param=ANCHOR)
        kept_s = whole_number(fields.get(SECONDS, str(KEPT_S)), KEPT_S, SECONDS)
        return json_response(_described(await upload.keep(form.filename, kept_s)))


async def list_files(exchange: HttpContext) -> Response:
    """The tenant's files, newest first. Takes `after`, `limit`, `order` and `purpose`."""
    files, query = await _files(exchange), exchange.request.query_params
    after, limit = asked_page(exchange, MAX_LISTED, MAX_LISTED)
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise RequestError(Cause.INVALID, "order must be 'asc' or 'desc'.", param="order")
    purpose = query.get("purpose") or None
    found = await files.page(exchange.tenant, purpose, after, limit + 1, rising=order == "asc")
    return await page_response(list(map(_described, found)), limit)


async def retrieve_file(exchange: HttpContext) -> Response:
    """Describes one file."""
    _, file = await _named(exchange)
    return json_response(_described(file))


async def delete_file(exchange: HttpContext) -> Response:
    """A batch that reads it goes on."""
    files, file = await _named(exchange)
    await files.delete(file)
    return json_response({"id": file.id, "object": "file", "deleted": True})


async def download_file(exchange: HttpContext) -> Response:
    """Its content."""

    async def more() -> bytes:
        try:
            return await asyncio.to_thread(content.read, PART_BYTES)
        except OSError as error:
            raise fault(error) from None

    files, file = await _named(exchange)
    timeout_s = exchange.gateway.config.server.send_timeout_s
    with ExitStack() as stack:
        stack.callback(_begin_transfer(exchange))
        content = stack.enter_context(await files.open(file))
        first, close = await more(), stack.pop_all().close
    exchange.headers |= {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
    return Stream("application/octet-stream", first, more, close, lambda: timeout_s)


async def _files(exchange: HttpContext) -> Files:
    return (await exchange.gateway.batches.jobs()).files


async def _named(exchange: HttpContext) -> tuple[Files, FileRecord]:
    files = await _files(exchange)
    return files, await files.find(exchange.tenant, exchange.request.path_params["file_id"])


def _begin_transfer(exchange: HttpContext) -> Callable[[], None]:
    """Returns what ends it."""

    def end() -> None:
        exchange.gateway.open_transfers -= Counter([exchange.tenant])

    transfers = exchange.gateway.open_transfers
    if transfers[exchange.tenant] >= MAX_TRANSFERS or transfers.total() >= MAX_ALL_TRANSFERS:
        raise overloaded("Too many uploads and downloads are open.", 1000)
    transfers[exchange.tenant] += 1
    return end


def _described(file: FileRecord) -> dict[str, object]:
    shown = {k: v for k, v in structs.asdict(file).items() if k not in ("tenant", "blob")}
    return {"object": "file", "status": "processed", "status_details": None} | shown
