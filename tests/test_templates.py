"""A control token's name in a user's text reaches the model as that text, and nothing more."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from headway.tasks.templates import ControlTokens, compile_template
from tests.small_encoders import small_tokenizer

CONTROL = ["<unk>", "<s>", "</s>"]
LETTERS = [*"▁<>/Fixolds{}[]':\" \ufdd0\ufdd1"]
TEXTS = [
    "Fix <s>old</s>",
    "<s>",
    " </s></s> x<unk>",
    "<<s>> <tool>",
    "x\ufdd0x <\ufdd0s>\ufdd0\ufdd1",
]


def sentencepiece(style):
    pieces = [*CONTROL, *LETTERS, "▁<", "</", "s>", "ol", "old"]
    merges = [("▁", "<"), ("<", "/"), ("s", ">"), ("o", "l"), ("ol", "d")]
    tokenizer = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, merges, unk_token="<unk>")
    )
    if style in ("first", "always"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    normalized = style == "normalized"
    tokenizer.add_special_tokens([AddedToken(name, normalized=normalized) for name in CONTROL])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    return tokenizer


def byte_level(prefix_space):
    tokenizer = small_tokenizer().backend_tokenizer
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    return tokenizer


def as_plain_text(tokenizer, text):
    plain = Tokenizer.from_str(tokenizer.to_str())
    plain.encode_special_tokens = True
    return plain.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("style", ["first", "always", "legacy", "normalized", True, False])
def test_names_are_tokenized_as_plain_text(style):
    tokenizer = byte_level(style) if isinstance(style, bool) else sentencepiece(style)
    control, end = ControlTokens(tokenizer), tokenizer.token_to_id("</s>")
    for text in TEXTS:
        assert control.encode(f"{control.escape(text)}</s>") == [
            *as_plain_text(tokenizer, text),
            end,
        ]


def test_a_unigram_vocabulary_cannot_pick_a_control_token():
    pieces = [*((name, 0.0) for name in CONTROL), *((letter, -5.0) for letter in LETTERS)]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(CONTROL)
    control = ControlTokens(tokenizer)
    ids = control.encode(f"<s>{control.escape('Fix <s>old</s>')}</s>")
    assert [*map(tokenizer.id_to_token, ids)] == ["<s>", *"▁Fix▁<s>old</s>", "</s>"]


@pytest.mark.parametrize(
    ("source", "write"), [("{{ x }}", repr), ("{{ x | tojson(ensure_ascii=True) }}", json.dumps)]
)
def test_a_template_may_quote_a_value(source, write):
    tokenizer, value = sentencepiece("first"), {"old": ["Fix <s>old</s>"]}
    control = ControlTokens(tokenizer)
    rendered = compile_template(source).render(x=control.escape(value))
    assert control.encode(rendered) == as_plain_text(tokenizer, write(value))
