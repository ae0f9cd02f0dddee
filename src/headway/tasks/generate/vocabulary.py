"""A decoder's tokens."""

import re
from typing import Any

from tokenizers import Tokenizer

from headway.checkpoints.decoder import DecoderSpec
from headway.errors import Cause, RequestError
from headway.protocol.generation import Prompt, guide_tokenizer

SEAM = "\ufdd0"  # a noncharacter. No token is read across it
FIRST_READ = 8  # characters for each token of the context; more only if those turn out to fit
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class Vocabulary:
    def __init__(self, description: str, spec: DecoderSpec) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_str(description)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._context, self._size = spec.max_length, spec.vocabulary
        self.guide = guide_tokenizer(description, spec)
        added = tokenizer.get_added_tokens_decoder()
        self._added = {id_: token.content.encode() for id_, token in added.items()}
        control = {i: t.content for i, t in added.items() if t.special and t.content not in MARKERS}
        self._silent = control.keys() | spec.stop_ids
        names = sorted((name for name in control.values() if len(name) > 1), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, names)) or "(?!)")
        # SentencePiece puts a space before the first word, and its decoder takes it off again.
        word = tokenizer.encode("a a", add_special_tokens=False).ids[-1]
        self.opens_with_space = self.spelling(word).startswith(b" ") and not tokenizer.decode(
            [word]
        ).startswith(" ")

    def as_text(self, value: Any) -> Any:
        """Any JSON value, with its strings made so that none can pass for a control token."""
        if isinstance(value, str):
            return self._control.sub(lambda found: f"{found[0][0]}{SEAM}{found[0][1:]}", value)
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return [self.as_text(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, *, special_tokens: bool, param: str) -> list[int]:
        """Of a text far past the context it reads only enough to tell."""
        chars = FIRST_READ * self._context
        while True:
            parts = [text[:chars]] if special_tokens else text[:chars].split(SEAM)
            encodings = self._tokenizer.encode_batch_fast(parts, add_special_tokens=special_tokens)
            ids = [id_ for encoding in encodings for id_ in encoding.ids]
            if chars >= len(text):
                return ids
            if len(ids) > self._context:
                raise self._past_context(f"your {param} resulted in more than that", param)
            chars *= 4

    def prompt(self, ids: list[int], max_tokens: int | None, param: str) -> Prompt:
        """With no `max_tokens`, the answer may fill the context."""
        if not ids:
            raise RequestError(Cause.EMPTY, "A prompt is empty.", param=param)
        if len(ids) >= self._context:
            raise self._past_context(f"your {param} resulted in {len(ids)} tokens", param)
        if len(ids) + (max_tokens or 0) > self._context:
            parts = f"{len(ids)} in the {param}, {max_tokens} in the completion"
            total = len(ids) + (max_tokens or 0)
            raise self._past_context(f"you requested {total} tokens ({parts})", param)
        self.check(ids, param)
        return Prompt(ids, max_tokens or self._context - len(ids))

    def check(self, ids: list[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._size:
            message = f"Token ids must be from 0 to {self._size - 1} for this model."
            raise RequestError(Cause.INVALID, message, param=param)

    def spelling(self, id_: int) -> bytes:
        if id_ in self._added:
            return self._added[id_]
        return b"" if self.guide.is_special_token(id_) else self.guide.decode_bytes([id_])

    def name(self, id_: int) -> str:
        """For logprobs. Part of a character is written as OpenAI writes it."""
        spelling = self.spelling(id_)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def text(self, id_: int) -> bytes:
        """What a token adds to an answer."""
        return b"" if id_ in self._silent else self.spelling(id_)

    def reserved_id(self, marker: str) -> int | None:
        """Its id, if it is a token that a grammar cannot spell out."""
        id_: int | None = self._tokenizer.token_to_id(marker)
        return id_ if id_ is not None and self.guide.is_special_token(id_) else None

    def _past_context(self, however: str, param: str) -> RequestError:
        # In OpenAI's words, which clients look for.
        message = f"This model's maximum context length is {self._context} tokens. However, "
        return RequestError(Cause.PAST_CONTEXT, f"{message}{however}.", param=param)
