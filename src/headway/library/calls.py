"""An engine's calls, as they run on its own event loop."""

import asyncio
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from headway.errors import Cause, RequestError, quoted
from headway.library import arguments, generating
from headway.library.results import Completion, Ranked
from headway.protocol.messages import Routing
from headway.service.catalog import Catalog
from headway.service.context import RequestContext
from headway.service.models import Model, Ready
from headway.service.service import Gateway
from headway.store.tenants import ANONYMOUS, PATIENT_MS
from headway.tasks.encode import outputs
from headway.tasks.encode.inputs import EncodeOptions, Item, length_of
from headway.tasks.speak import voices
from headway.telemetry.record import RequestRecord

T = TypeVar("T")

PART_INPUTS, PARTS_AHEAD = 512, 2  # so that one part is tokenized while another is computed


class Calls:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def embed(
        self,
        texts: str | Iterable[str],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        tenant: str | None = None,
        tier: str | None = None,
    ) -> NDArray[np.float32]:
        """A row for each text, or one vector for a string. A text too long for the model is cut."""
        found = self._catalog(tenant, model).find(model, "embed")
        size = outputs.checked_dimensions(found, arguments.count("dimensions", dimensions))
        if normalize is None:
            normalize = outputs.normalizes(found, is_cut=dimensions is not None)
        reading = EncodeOptions(prompt_name=prompt_name)
        raw = await self._run(found, arguments.texts(texts), reading, tenant, tier)
        if not raw:
            return np.empty((0, size), np.float32)
        rows = np.require(outputs.vectors(raw, size, normalize=normalize), requirements="W")
        return rows[0] if isinstance(texts, str) else rows

    async def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        model: str | None = None,
        top_n: int | None = None,
        raw_scores: bool = False,
        tenant: str | None = None,
        tier: str | None = None,
    ) -> list[Ranked]:
        """Best first. Scores are from 0 to 1, unless they are raw."""
        found, top_n = (
            self._catalog(tenant, model).find(model, "rerank"),
            arguments.count("top_n", top_n),
        )
        query = arguments.text("The query", query, may_be_empty=False)
        pairs = [(query, text) for text in arguments.texts(texts)]
        if not (raw := await self._run(found, pairs, EncodeOptions(), tenant, tier)):
            return []
        logits = outputs.logits(raw)
        scores = logits if raw_scores else outputs.probabilities(logits, exclusive=False)
        return [Ranked(at, float(scores[at, 0])) for at in outputs.best_first(logits[:, 0])[:top_n]]

    async def classify(
        self,
        texts: str | Iterable[str | tuple[str, str]],
        *,
        model: str | None = None,
        raw_scores: bool = False,
        tenant: str | None = None,
        tier: str | None = None,
    ) -> list[dict[str, float]]:
        """For each text or pair, every label with its score, best first."""
        found = self._catalog(tenant, model).find(model, "classify", "rerank")
        if not (
            raw := await self._run(found, arguments.items(texts), EncodeOptions(), tenant, tier)
        ):
            return []
        spec, logits = found.spec, outputs.logits(raw)
        shares = outputs.probabilities(logits, exclusive=spec.exclusive_labels)
        return [
            {spec.labels[at]: float(row[at]) for at in outputs.best_first(order)}
            for row, order in zip(logits if raw_scores else shares, logits, strict=True)
        ]

    async def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        temperature: float = 1,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        json_schema: Mapping[str, Any] | None = None,
        chat: bool = True,
        tenant: str | None = None,
        tier: str | None = None,
    ) -> Completion:
        """Answers a question or a list of messages. With `chat` off, it continues a text."""
        found = self._catalog(tenant, model).find_generator(model)
        asked = arguments.checked(
            generating.Asked,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop=[stop] if isinstance(stop, str) else stop,
            json_schema=json_schema,
            chat=chat,
        )
        with self._visit(found, tenant, tier) as visit:
            return await generating.complete(self._gateway, visit, found, asked)

    async def speak(
        self,
        text: str,
        *,
        model: str | None = None,
        voice: str | None = None,
        format: Literal["wav", "pcm", "mp3", "opus", "aac", "flac"] = "wav",
        speed: float = 1,
        tenant: str | None = None,
        tier: str | None = None,
    ) -> bytes:
        """A whole audio file: mono, at 24 kHz."""
        found, speaker = voices.choose(self._catalog(tenant, model), model, voice)
        asked = arguments.checked(arguments.Spoken, text=text, format=format, speed=speed)

        from headway.tasks.speak.audio import with_wav_sizes
        from headway.tasks.speak.synthesis import Delivery, Speech

        delivery, audio = Delivery(speaker, asked.speed, asked.format), bytearray()
        with (
            self._visit(found, tenant, tier) as visit,
            closing(Speech(self._gateway, found, visit, asked.text, delivery)) as speech,
        ):
            while more := await speech.next():
                audio += more
        return bytes(with_wav_sizes(audio) if format == "wav" else audio)

    def _catalog(self, tenant: str | None, model: str | None) -> Catalog:
        arguments.text("The model", model or "")
        name = arguments.text("The tenant", tenant or ANONYMOUS)
        if tenant and not self._gateway.tenants.exists(name):
            raise RequestError(Cause.INVALID, f"No tenant is named {quoted(name)}.")
        return self._gateway.catalog.seen_by(self._gateway.tenants.named(name))

    async def _run(
        self,
        model: Model,
        items: Sequence[Item],
        reading: EncodeOptions,
        tenant: str | None,
        tier: str | None,
    ) -> list[bytes]:
        async def run_parts() -> None:
            for start in starts:
                with self._visit(model, tenant, tier) as visit, _counting_from(start):
                    outcome = await gateway.run(visit, model, items[start : start + size], reading)
                raw[start : start + size] = outcome.outputs

        for index, item in enumerate(items):
            if not length_of(item):
                raise RequestError(Cause.EMPTY, f"Input {index} is empty.")
        gateway, raw = self._gateway, [b""] * len(items)
        size = min(PART_INPUTS, gateway.config.server.max_inputs)
        starts = iter(range(0, len(items), size))
        running = [asyncio.create_task(run_parts()) for _ in range(PARTS_AHEAD)]
        try:
            await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()
        return raw

    @contextmanager
    def _visit(
        self, model: Ready, tenant: str | None, tier: str | None
    ) -> Iterator[RequestContext]:
        """A program would only have to try again, so it waits unless its tier sets a limit."""
        gateway = self._gateway
        if tier is not None and tier not in (tiers := gateway.config.all_tiers):
            message = f"No tier is named {quoted(str(tier))}; there are {', '.join(tiers)}."
            raise RequestError(Cause.INVALID, message)
        caller = gateway.tenants.named(tenant or ANONYMOUS)
        given = caller.tier(tier)
        given = replace(given, max_queue_ms=given.max_queue_ms or PATIENT_MS)
        record = RequestRecord(
            time=round(time.time(), 6), id=f"req_{secrets.token_hex(12)}", route="library"
        )
        record.model, record.task = model.name, model.spec.task
        visit, status = gateway.visit(record), 0
        try:
            gateway.begin_visit(visit, caller, given)
            visit.direct(Routing(caller.tenant, given, model.name))
            visit.note_read()
            yield visit
            status = 200
        except RequestError as error:
            visit.error = error
            raise
        except asyncio.CancelledError:
            visit.error = RequestError(Cause.HUNG_UP, "The call was cancelled.")
            raise
        finally:
            gateway.end_visit(visit, status)


@contextmanager
def _counting_from(start: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if start and error.cause is Cause.MODEL_FAILED:
            error.message += f" (counting from input {start})"
        raise
