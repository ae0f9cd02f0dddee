"""What the front asks of a decoder, and what it gets back. No torch."""

from llguidance import LLTokenizer
from msgspec import Struct, field, msgpack

from headway.checkpoints.decoder import DecoderSpec
from headway.errors import SetupError, one_line
from headway.scheduling import Tenant


class Sampling(Struct, frozen=True):
    n: int = 1  # answers to each prompt
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen
    grammar: str | None = None  # in llguidance's Lark


class Prompt(Struct, frozen=True, array_like=True):
    ids: list[int]
    max_tokens: int  # of its answer
    # Where prefill and decoding are apart:
    salt: str = ""  # stands for the owner of a prefix cache that is off
    export_from: int | None = None  # a block, from which on they are reported as they are computed
    cached: int | None = None  # tokens, before any were moved


class Token(Struct, frozen=True, array_like=True, gc=False):
    id: int
    finish: str | None  # "stop" or "length", on the last one
    cached: int  # how many tokens of the prompt the prefix cache spared
    logprob: float = 0
    likeliest: tuple[tuple[int, float], ...] = ()
    problem: str | None = None  # with the request's grammar, which ends the answer


encode_token = msgpack.Encoder().encode
decode_token = msgpack.Decoder(Token).decode


def cache_owner(prefix_cache: str, tenant: Tenant) -> str | None:
    """Whose prefix cache a tenant's prompts use, if any."""
    shared = "" if tenant.isolation == "shared" else tenant.name
    return {"tenant": tenant.name, "shared": shared}.get(prefix_cache)


def guide_tokenizer(description: str, spec: DecoderSpec) -> LLTokenizer:
    """The vocabulary as bytes, for grammars. A model may have more logits than there are tokens."""
    try:
        guide = LLTokenizer(description, eos_token=spec.stop_ids)
        if guide.vocab_size < spec.vocabulary:
            guide = LLTokenizer(description, spec.vocabulary, spec.stop_ids)
    except ValueError as error:
        raise SetupError(f"its tokens cannot be read as bytes ({one_line(error)})") from None
    return guide
