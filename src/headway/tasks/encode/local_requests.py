"""The requests that only a local encoder can serve, and their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from headway.errors import Cause, RequestError
from headway.protocol.inputs import Floats
from headway.service.catalog import Catalog
from headway.service.context import RequestContext
from headway.service.request import ServiceRequest
from headway.tasks.encode.chunks import map_chunks
from headway.tasks.encode.inputs import DEFAULT_OPTIONS, EncodeOptions, Item
from headway.tasks.encode.local import LocalEncoder
from headway.tasks.encode.outputs import best_first, logits, matrix, probabilities
from headway.tasks.encode.requests import InputUsage, check_items
from headway.tasks.encode.tokenizer import MAX_CHARS_READ, Ids, ModelTokenizer, Tokens

T = TypeVar("T")


class Matrices(NamedTuple):
    matrices: list[Floats]  # one for each input
    usage: InputUsage


class Predictions(NamedTuple):
    labels: Sequence[str]
    scores: Floats
    logits: Floats
    usage: InputUsage

    def ranked(self, index: int) -> list[tuple[str, float]]:
        """One input's labels with their scores, best first."""
        return [(self.labels[at], self.scores[index, at]) for at in best_first(self.logits[index])]


@dataclass
class LocalEncode(ServiceRequest[LocalEncoder, T]):
    is_local = True

    items: Sequence[Item]
    options: EncodeOptions = DEFAULT_OPTIONS


class EmbedTokens(LocalEncode[Matrices]):
    """Every token's hidden state. The options must ask for them."""

    kinds = ("embed",)

    async def run(self, model: LocalEncoder, context: RequestContext) -> Matrices:
        if model.inputs.tokenizer is None:
            raise RequestError(Cause.WRONG_MODEL, f"The model {model.name} gives no token states.")
        outputs, lengths, usage = await model.encode(context, self.items, self.options)
        return Matrices(list(map(matrix, outputs, lengths)), usage)


class EmbedSparse(LocalEncode[Matrices]):
    """Two rows for each input: the ids of its terms, and their weights."""

    kinds = ("sparse",)

    async def run(self, model: LocalEncoder, context: RequestContext) -> Matrices:
        outputs, _, usage = await model.encode(context, self.items, self.options)
        return Matrices([matrix(output, 2) for output in outputs], usage)


@dataclass
class Classify(LocalEncode[Predictions]):
    kinds = ("classify", "rerank")

    activation: Literal["sigmoid", "softmax", "none"] | None = None  # None: the model's own

    async def run(self, model: LocalEncoder, context: RequestContext) -> Predictions:
        outputs, _, usage = await model.encode(context, self.items, self.options)
        scores = raw = logits(outputs)
        if (activation := self.activation) != "none":
            exclusive = activation == "softmax" if activation else model.spec.exclusive_labels
            scores = probabilities(raw, exclusive=exclusive)
        return Predictions(model.spec.labels, scores, raw, usage)


class AnyEncoderRequest(ServiceRequest[LocalEncoder, T]):
    kinds, is_local = ("embed", "sparse", "rerank", "classify"), True
    is_routed = False

    def choose(self, catalog: Catalog) -> str:
        return catalog.choose_any(self.model, self.kinds, "an encoder")


class Describe(AnyEncoderRequest[LocalEncoder]):
    async def run(self, model: LocalEncoder, context: RequestContext) -> LocalEncoder:
        return model


@dataclass
class Tokenize(AnyEncoderRequest[list[Tokens]]):
    texts: Sequence[str]
    prompt_name: str | None
    special_tokens: bool

    async def run(self, model: LocalEncoder, context: RequestContext) -> list[Tokens]:
        tokenizer = _tokenizer_for(context, model, self.texts)
        split = partial(tokenizer.split, special_tokens=self.special_tokens)
        prompt = model.inputs.prompt(self.prompt_name)
        return await map_chunks(context, split, [prompt + text for text in self.texts])


@dataclass
class Detokenize(AnyEncoderRequest[list[str]]):
    lists: Sequence[Ids]
    special_tokens: bool

    async def run(self, model: LocalEncoder, context: RequestContext) -> list[str]:
        tokenizer = _tokenizer_for(context, model, self.lists)
        join = partial(tokenizer.join, special_tokens=self.special_tokens)
        return await map_chunks(context, join, self.lists)


def _tokenizer_for(
    context: RequestContext, model: LocalEncoder, items: Sequence[Item]
) -> ModelTokenizer:
    if check_items(context, items) > MAX_CHARS_READ:
        message = f"One request may hold {MAX_CHARS_READ:,} characters or ids."
        raise RequestError(Cause.INVALID, message)
    if model.inputs.tokenizer is None:
        raise RequestError(Cause.WRONG_MODEL, f"The model {model.name} has no tokenizer.")
    return model.inputs.tokenizer
