"""A GGUF file's tokenizer: built by transformers, with what it leaves out put right."""

from pathlib import Path
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from headway.errors import SetupError
from headway.models.quantized.gguf.header import GgufHeader

# Values of tokenizer.ggml.pre. transformers takes any that it does not know for GPT-2's.
SINGLE_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
# A file names one end token, and a chat model may end its turn with another.
END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
)


def stop_ids(header: GgufHeader) -> list[int]:
    ids = [header.values.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    ids += [index for index, token in _added(header).items() if token in END_TOKENS]
    return [each for each in dict.fromkeys(ids) if each is not None]


def save_tokenizer(header: GgufHeader, out: Path) -> None:
    try:
        from transformers.integrations.gguf import gguf_tokenizer_mapping as mapping
    except ImportError:
        raise SetupError("GGUF needs a newer transformers: pip install -U transformers") from None

    kind, pre = (header.values.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if kind not in ("gpt2", "llama"):
        raise header.unsupported(f"the tokenizer {kind}")
    if kind == "gpt2" and pre not in ("gpt-2", *SINGLE_DIGITS, *mapping.GGUF_PRE_TOKENIZER_SPLITS):
        raise header.unsupported(f"the pre-tokenizer {pre or 'default'}")
    architecture, described, settings = mapping.get_gguf_tokenizer(str(header.path))
    tokenizer, _ = mapping.convert_gguf_tokenizer(architecture, described)
    if kind == "gpt2":
        _mend_byte_level(tokenizer, str(pre))
        settings.setdefault("add_bos_token", pre in LLAMA_3)
    else:
        _mend_sentencepiece(tokenizer, header)
    whole: Any = transformers.PreTrainedTokenizerFast
    whole(tokenizer_object=tokenizer, **settings).save_pretrained(out)


def _mend_byte_level(tokenizer: Any, pre: str) -> None:
    if pre in SINGLE_DIGITS:
        steps = [pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if pre in ("qwen2", "deepseek-r1-qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.model.ignore_merges = pre in LLAMA_3  # a word in the vocabulary is one token


def _mend_sentencepiece(tokenizer: Any, header: GgufHeader) -> None:
    if header.architecture == "phi3":  # its markers swallow the line break that follows them
        markers = [t for t in _added(header).values() if t not in ("<unk>", "<s>", "<|endoftext|>")]
        swallowing = [AddedToken(token, rstrip=True, normalized=False) for token in markers]
        tokenizer.add_special_tokens(swallowing)
    elif header.architecture == "llama":  # SentencePiece adds a space even before another
        spaces = int(header.values.get("tokenizer.ggml.add_space_prefix", True))
        marks = [normalizers.Prepend("▁")] * spaces + [normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(marks), None
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaces)


def _added(header: GgufHeader) -> dict[int, str]:
    tokens, types = (header.values.get(f"tokenizer.ggml.{k}", []) for k in ("tokens", "token_type"))
    kinds = (TokenType.CONTROL, TokenType.USER_DEFINED)
    return {index: tokens[index] for index, kind in enumerate(types) if kind in kinds}
