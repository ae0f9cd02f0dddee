"""From text to a model's inputs."""

from collections.abc import Sequence
from pathlib import Path

import tiktoken

from headway.checkpoints.encoder import EncoderSpec
from headway.checkpoints.tokenizer import load_tokenizer
from headway.config import ModelConfig
from headway.errors import Cause, RequestError, SetupError, one_line
from headway.runners import Input, pack_ids

Ids = list[int]
Item = str | Ids

CHARS_PER_TOKEN = 4  # typical of prose
MAX_CHARS_READ = 1_000_000  # of one text, in search of enough tokens
CUT_MARGIN = 128  # tokens next to a cut, which may differ from those of the whole text


class TextEncoder:
    """Truncates and adds special tokens itself: all threads share a tokenizer's settings."""

    def __init__(self, spec: EncoderSpec, config: ModelConfig) -> None:
        self._spec = spec
        self._tokenizer = load_tokenizer(Path(spec.folder), lower_case=spec.lower_case)
        if self._tokenizer.get_vocab_size() > spec.vocabulary:
            raise SetupError("its tokenizer has more tokens than the model has embeddings")
        self._opening, self._closing = self._special_ids()
        self._room = spec.max_length - len(self._opening) - len(self._closing)
        self._first_read = 2 * CHARS_PER_TOKEN * (spec.max_length + CUT_MARGIN)
        self._prompt = _default_prompt(spec, config)
        self._takes_own_ids = config.token_ids == "model"
        self._foreign = _foreign_vocabulary(config.token_ids)

    def estimate(self, item: Item) -> int:
        """About how many tokens an item will come to, without tokenizing it."""
        tokens = len(item) // CHARS_PER_TOKEN if isinstance(item, str) else len(item)
        return min(tokens + 2, self._spec.max_length)

    def encode(self, items: Sequence[Item]) -> list[Input]:
        prompt_ids = self._tokenize(self._prompt) if self._prompt else []
        skips = bool(self._prompt) and not self._spec.pools_prompt
        unpooled = len(self._opening) + len(prompt_ids) if skips else 0
        inputs = []
        for item in items:
            if isinstance(item, list) and self._takes_own_ids:
                body = prompt_ids + self._own_ids(item)
            else:
                body = self._tokenize(self._prompt + self._text_of(item))
            ids = [*self._opening, *body[: self._room], *self._closing]
            if not ids:
                raise RequestError(Cause.EMPTY, "An input holds nothing that the model can read.")
            inputs.append(Input(pack_ids(ids), min(unpooled, len(ids) - 1)))
        return inputs

    def _tokenize(self, text: str) -> Ids:
        """Reads only as much of a long text as it takes to fill the model."""
        chars = self._first_read
        while True:
            # Unlike `encode`, this lets go of the GIL.
            [encoding] = self._tokenizer.encode_batch_fast([text[:chars]], add_special_tokens=False)
            if chars >= min(len(text), MAX_CHARS_READ) or len(encoding) > self._room + CUT_MARGIN:
                ids: Ids = encoding.ids
                return ids
            chars = min(8 * chars, MAX_CHARS_READ)

    def _special_ids(self) -> tuple[Ids, Ids]:
        probe = self._tokenizer.encode("a")
        own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    def _own_ids(self, ids: Ids) -> Ids:
        """Less any special tokens around them, since they are added either way."""
        if not 0 <= min(ids) <= max(ids) < self._spec.vocabulary:
            message = f"Token ids must be from 0 to {self._spec.vocabulary - 1} for this model."
            raise RequestError(Cause.INVALID, message, param="input")
        if ids[: len(self._opening)] == self._opening:
            ids = ids[len(self._opening) :]
        if self._closing and ids[-len(self._closing) :] == self._closing:
            ids = ids[: -len(self._closing)]
        return ids

    def _text_of(self, item: Item) -> str:
        if isinstance(item, str):
            return item
        if self._foreign is None:
            message = (
                "The input is token ids, and nothing says which vocabulary they are in. Send text "
                "(in LangChain, pass check_embedding_ctx_length=False), or set this model's "
                'token_ids to "cl100k_base" (as LangChain sends), "o200k_base" or "model".'
            )
            raise RequestError(Cause.INVALID, message, param="input")
        try:
            return self._foreign.decode(item[: MAX_CHARS_READ // CHARS_PER_TOKEN])
        except (KeyError, OverflowError):
            message = f"The input holds a token id that is not in {self._foreign.name}."
            raise RequestError(Cause.INVALID, message, param="input") from None


def _default_prompt(spec: EncoderSpec, config: ModelConfig) -> str:
    if config.default_prompt is not None:
        return config.default_prompt
    name = config.default_prompt_name or spec.default_prompt_name
    if name is not None and name not in spec.prompts:
        raise SetupError(f"it has no prompt named {name!r}; it has {sorted(spec.prompts)}")
    return "" if name is None else spec.prompts[name]


def _foreign_vocabulary(name: str | None) -> tiktoken.Encoding | None:
    if name is None or name == "model":
        return None
    try:
        return tiktoken.get_encoding(name)
    except Exception as error:
        raise SetupError(
            f"the {name} vocabulary could not be downloaded; when offline, point "
            f"TIKTOKEN_CACHE_DIR at a copy ({one_line(error)})"
        ) from None
