"""Embedding and reranking at an upstream, in OpenAI's and Jina's words or in TEI's."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from headway.backends.upstream.errors import malformed
from headway.backends.upstream.request import Part
from headway.backends.upstream.server import Server, read
from headway.checkpoints.encoder import ModelKind

Options = tuple[tuple[str, bytes], ...]  # a request's other fields, each as its JSON
Tokens = Annotated[int, Meta(ge=0, le=2**31)]
T = TypeVar("T")


class Counts(Struct):
    prompt_tokens: Tokens | None = None
    total_tokens: Tokens | None = None


class Row(Struct):
    index: int


class Vector(Row):
    embedding: str | list[float]


class Vectors(Struct):
    data: list[Vector]
    usage: Counts | None = None


class Rank(Row):
    relevance_score: float


class Ranks(Struct):
    results: list[Rank]
    usage: Counts | None = None


class TeiRank(Row):
    score: float


RowT = TypeVar("RowT", bound=Row)


@dataclass(frozen=True)
class Embedding:
    options: Options
    has_ids: bool  # servers take a list of texts or a list of ids, and no mixture
    task: ClassVar[ModelKind] = "embed"

    async def run(
        self, server: Server, parts: Sequence[Part], headers: Mapping[str, str]
    ) -> list[bytes]:
        call, items = _Call(server, parts, self.options, headers), [part.item for part in parts]
        rows: Sequence[str | list[float]]
        if server.dialect.is_tei:
            rows = await call.post("/embed", list[list[float]], inputs=items)
        else:
            reply = await call.post("/embeddings", Vectors, input=items, encoding_format="base64")
            rows = [row.embedding for row in _in_order(reply.data)]
            call.count(reply.usage)
        return call.outputs(rows)


@dataclass(frozen=True)
class Ranking:
    options: Options
    query: str
    task: ClassVar[ModelKind] = "rerank"

    async def run(
        self, server: Server, parts: Sequence[Part], headers: Mapping[str, str]
    ) -> list[bytes]:
        call, texts = _Call(server, parts, self.options, headers), [part.item for part in parts]
        if server.dialect.is_tei:
            ranks = await call.post("/rerank", list[TeiRank], query=self.query, texts=texts)
            return call.outputs([[rank.score] for rank in _in_order(ranks)])
        reply = await call.post(
            "/rerank", Ranks, query=self.query, documents=texts, top_n=len(texts)
        )
        call.count(reply.usage)
        return call.outputs([[rank.relevance_score] for rank in _in_order(reply.results)])


class _Call:
    def __init__(
        self, server: Server, parts: Sequence[Part], options: Options, headers: Mapping[str, str]
    ) -> None:
        self._server, self._parts, self._options, self._headers = server, parts, options, headers
        self._tokens = 0

    async def post(self, path: str, shape: type[T], **fields: Any) -> T:
        own = fields | {"model": self._server.dialect.model}
        others = {name: Raw(value) for name, value in self._options}
        async with self._server.post(path, joined(others, own), self._headers) as reply:
            body, told = await read(reply), reply.headers.get("x-compute-tokens", "")
        self._tokens = int(told) if told.isascii() and told.isdigit() and len(told) < 10 else 0
        return decoded(body, shape)

    def count(self, usage: Counts | None) -> None:
        self._tokens = (usage and (usage.prompt_tokens or usage.total_tokens)) or self._tokens

    def outputs(self, rows: Sequence[str | list[float]]) -> list[bytes]:
        if len(rows) != len(self._parts):
            raise malformed(f"it has {len(rows)} results for {len(self._parts)} inputs")
        outputs = list(map(_floats, rows))
        if len(set(map(len, outputs))) > 1 or not outputs[0] or len(outputs[0]) % 4:
            raise malformed("its vectors are empty, or differ in length")
        if not np.isfinite(np.frombuffer(b"".join(outputs), np.float32)).all():
            raise malformed("it holds a number that is not finite")
        self._apportion()
        return outputs

    def _apportion(self) -> None:
        """A server counts a whole call's tokens, so each input gets a part, by its estimate."""
        sums = [0, *accumulate(part.trip.usage.lengths[part.index] for part in self._parts)]
        edges = pairwise(round(each * self._tokens / sums[-1]) for each in sums)
        for part, (start, end) in zip(self._parts, edges, strict=True) if self._tokens else ():
            part.trip.usage.lengths[part.index] = end - start


def joined(others: Mapping[str, Raw], own: Mapping[str, object]) -> bytes:
    """Servers in Go read `Model` as `model`, by which a tenant could name any that they have."""
    kept = {name: value for name, value in others.items() if name.casefold() not in own}
    return msgspec.json.encode({**kept, **own})


def decoded(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError as error:
        raise malformed(str(error)[:200]) from None
    except (ValueError, RecursionError):
        raise malformed("it is not JSON") from None


def _in_order(rows: list[RowT]) -> list[RowT]:
    rows = sorted(rows, key=attrgetter("index"))
    if any(row.index != at for at, row in enumerate(rows)):
        raise malformed("its results skip or repeat an index")
    return rows


def _floats(row: str | list[float]) -> bytes:
    if isinstance(row, list):
        with np.errstate(over="ignore"):
            return np.array(row, np.float32).tobytes()
    try:
        return b64decode(row, validate=True)
    except ValueError:
        raise malformed("a vector is not base64") from None
