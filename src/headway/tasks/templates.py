"""What chat and encoder templates share: their Jinja dialect, and keeping users' text as text."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Regex, Tokenizer, normalizers

from headway.errors import SetupError

BREAK = "\ufdd0"  # a noncharacter, put inside a control token's name
OWN_BREAK = f"{BREAK}\ufdd1"  # stands for that character where the user wrote it
QUOTED_BREAK = "\\ufdd0"  # as repr and ASCII JSON write it


def compile_template(source: str) -> Template:
    """With the settings, filters and functions that transformers gives a chat template."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's escapes HTML

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    # That block only marks the assistant's words, for training.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    try:
        return environment.from_string(source)
    except TemplateError as error:
        raise SetupError(f"its chat template is not valid: {error}") from None


class ControlTokens:
    """Lets a template write control tokens, while their names in its values stay plain text.

    `escape` puts a break in each name. A tokenizer finds added tokens before it normalizes, so a
    normalizer that drops the breaks leaves the text whole. Tokenizing the two sides of a break
    apart would not: SentencePiece would put a space before the second.
    """

    def __init__(self, tokenizer: Tokenizer, *, but: tuple[str, ...] = ()) -> None:
        """The special tokens in `but` may be written by anyone."""
        added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
        self.names = {i: t.content for i, t in added.items() if t.special and t.content not in but}
        names = sorted((n for n in self.names.values() if len(n) > 1), key=len, reverse=True)
        self._name = _any_of(names)
        self._quoted_name = _any_of([f"{name[0]}{QUOTED_BREAK}{name[1:]}" for name in names])
        self._tokenizer = tokenizer
        self._mender = mender = Tokenizer(tokenizer.model)  # shares the vocabulary's memory
        steps = [normalizers.Replace(Regex(f"(?!{OWN_BREAK}){BREAK}"), "")]
        steps += [normalizers.Replace(OWN_BREAK, BREAK)]
        if tokenizer.normalizer is not None:
            steps.append(tokenizer.normalizer)
        mender.normalizer = normalizers.Sequence(steps)
        if tokenizer.pre_tokenizer is not None:
            mender.pre_tokenizer = tokenizer.pre_tokenizer
        mender.add_tokens([_raw(t) if id_ in self.names else t for id_, t in added.items()])
        self._own_ids = {mender.token_to_id(token.content): id_ for id_, token in added.items()}

    def escape(self, value: Any) -> Any:
        """Breaks the names in a JSON value's strings."""
        if isinstance(value, str):
            text = value.replace(BREAK, OWN_BREAK)
            return self._name.sub(lambda found: f"{found[0][0]}{BREAK}{found[0][1:]}", text)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        """Tokenizes what a template made of escaped values, and adds no special tokens."""
        if QUOTED_BREAK in text:
            text = self._quoted_name.sub(lambda found: found[0].replace(QUOTED_BREAK, BREAK), text)
        # Unlike `encode`, the methods for batches release the GIL.
        if BREAK not in text:
            [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
            return list(encoding.ids)
        [encoding] = self._mender.encode_batch([text], add_special_tokens=False)
        ids = []
        for found, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            name = self.names.get(id_ := self._own_ids.get(found, found))
            # A Unigram vocabulary has the control tokens among its pieces, and may pick one.
            if name and f"{name[0]}{BREAK}{name[1:]}" in text[start:stop]:
                model = self._tokenizer.model
                ids += [token.id for part in (name[0], name[1:]) for token in model.tokenize(part)]
            else:
                ids.append(id_)
        return ids


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _raw(token: AddedToken) -> AddedToken:
    """The token, found only in the text as it was before normalizing."""
    sides = {"lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
    return AddedToken(token.content, normalized=False, **sides)
