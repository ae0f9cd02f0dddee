"""The parameters that chat and plain completions share."""

import json
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from headway.api.exchange import HttpContext
from headway.errors import Cause, RequestError, quoted
from headway.protocol.generation import SamplingParams
from headway.service.models import Generator

MAX_CHOICES = 128
Count = Annotated[int, Meta(ge=1, le=2**31)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]

# They do not change the answer.
IGNORED = {
    *("user", "metadata", "store", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
}
# Nor do these, at these values, which clients send as defaults.
NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "suffix": "",
    "echo": False,
    "modalities": ["text"],
    "verbosity": "medium",
    "functions": [],
    "min_tokens": 0,
    "stop_token_ids": [],
    "length_penalty": 1,
    "use_beam_search": False,
    "include_stop_str_in_output": False,
    "continue_final_message": False,
    "add_generation_prompt": True,
    "skip_special_tokens": True,
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Parameters(Struct, kw_only=True):
    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.1, le=10)] | None = None
    logit_bias: (
        Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] | None
    ) = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    service_tier: str | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    def sampling(
        self, model: Generator, logprobs: int | None, grammar: str | None
    ) -> SamplingParams:
        model.vocabulary.check(list(self.logit_bias or ()), "logit_bias")
        shared = Parameters.__struct_fields__
        given = {
            name: getattr(self, name) for name in SamplingParams.__struct_fields__ if name in shared
        }
        given["seed"] = None if self.seed is None else self.seed % 2**64
        return SamplingParams(
            **{name: value for name, value in given.items() if value is not None},
            stop_ids=frozenset(() if self.ignore_eos else model.spec.stop_ids),
            logprobs=logprobs,
            grammar=grammar,
        )


P = TypeVar("P", bound=Parameters)


async def read_parameters(exchange: HttpContext, shape: type[P]) -> P:
    """Refuses what it does not know, since ignoring that could change the answer in silence."""
    for name, value in (await exchange.fields()).items():
        if name in shape.__struct_fields__ or name in IGNORED:
            continue
        if len(value) > 100 or json.loads(bytes(value).decode(errors="replace")) not in (
            None,
            NEUTRAL.get(name),
        ):
            message = f"The parameter {quoted(name)} is not supported."
            raise RequestError(Cause.UNSUPPORTED, message, param=name[:100])
    return await exchange.read(shape)
