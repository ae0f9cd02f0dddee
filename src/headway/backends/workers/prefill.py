"""Disaggregated prefill: one worker computes a prompt, and its KV blocks move to another."""

import asyncio
import secrets

from msgspec import structs

from headway.backends.handle import RequestHandle
from headway.backends.workers.client import Submission
from headway.backends.workers.pool import WorkerPool
from headway.errors import RequestError
from headway.protocol import messages
from headway.protocol.generation import Prompt, SamplingParams, decode_token
from headway.scheduling.blocks import BLOCK
from headway.scheduling.placement import Assignment

# Past either limit the blocks are dropped, and the decode worker computes them again.
MAX_TRANSFER_BYTES = 128 * 2**20
MAX_TRANSFER_S = 10  # after the prefill ends
GREEDY = SamplingParams(temperature=0)


async def prefill_then_decode(
    pool: WorkerPool,
    handle: RequestHandle[bytes],
    message: messages.Command,
    prefill: Assignment,
    decode: Assignment,
) -> None:
    """The decode worker finds the prompt in its prefix cache, and computes what is missing."""
    assert isinstance(message, messages.Generate)
    decoder, routing = pool.workers[decode.worker], message.routing
    prompt = structs.replace(message.prompts[0], salt=secrets.token_hex(16))

    def transfer(pages: messages.KVBlocks) -> None:
        handle.started = handle.started or own.started
        if decoder.state != "starting" and decoder.link.unsent_bytes < MAX_TRANSFER_BYTES:
            adopt = messages.ImportBlocks(pool.new_id(), routing.model, pages)
            transfers.append(asyncio.ensure_future(decoder.call(adopt)))

    # Each chunk's blocks are transferred while the next chunk is computed.
    transfers: list[asyncio.Future[messages.Reply]] = []
    own = pool.open_handle(1, [prefill], streams=True)
    ids = prompt.ids[: prefill.request.lengths[0]]
    head = Prompt(ids, 1, prompt.salt, export_from=decode.cached // BLOCK)
    first = messages.Generate(own.jobs.start, pool.routing_for(routing, prefill), [head], GREEDY)
    try:
        pool.workers[prefill.worker].send(first, own.jobs, Submission(own, prefill, transfer))
        [(_, output)] = await own.take()
        own.close()
        if transfers:
            await asyncio.wait(transfers, timeout=MAX_TRANSFER_S)
        prompt = structs.replace(prompt, cached=decode_token(output).cached)
        message = structs.replace(message, prompts=[prompt])
        decoder.send(message, handle.jobs, Submission(handle, decode))
    except RequestError as error:
        handle.fail(error)
    finally:
        own.close()
        handle.add_times(own)
        for each in transfers:
            if not each.cancel() and not each.cancelled():
                each.exception()  # a lost decode worker has already failed the request
