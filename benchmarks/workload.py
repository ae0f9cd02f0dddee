"""The mixed workload: short, medium and long texts cut from English prose."""

import random
import re
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHORT, MEDIUM, LONG = (5, 25), (40, 120), (200, 256)


@dataclass(frozen=True)
class Text:
    text: str
    tokens: int  # special tokens included, padding not


def mixed_lengths(count, seed=0):
    """70% short, 20% medium and 10% long, shuffled."""
    rng = random.Random(seed)
    spans = ([SHORT] * 7 + [MEDIUM] * 2 + [LONG]) * (count // 10)
    rng.shuffle(spans)
    return [rng.randint(*span) for span in spans]


def mixed(count=600, seed=0):
    return _cut(mixed_lengths(count, seed), seed)


def between(span, count, seed=0):
    rng = random.Random(seed)
    return _cut([rng.randint(*span) for _ in range(count)], seed)


def poisson_gaps_s(count, per_second):
    rng = random.Random(0)
    return [rng.expovariate(per_second) for _ in range(count)]


def prose():
    return " ".join(re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())))


def sentences(count, chars=(20, 260), seed=0):
    """Whole sentences of plain words, which every text normalizer reads the same way."""
    paragraphs = (" ".join(part.split()) for part in "\n".join(topics.values()).split("\n\n"))
    found = {each for part in paragraphs for each in re.split(r"(?<=\.) ", part)}
    plain = sorted(each for each in found if re.fullmatch(r"[A-Z][a-z, ]+\.", each))
    return random.Random(seed).choices(
        [s for s in plain if chars[0] <= len(s) <= chars[1]], k=count
    )


@cache
def _prose():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    text = prose()
    return tokenizer, text, tokenizer.encode(text, add_special_tokens=False).offsets


def _cut(lengths, seed):
    tokenizer, prose, offsets = _prose()
    rng, texts = random.Random(seed), []
    for length in lengths:
        while True:  # a cut inside a word can change the count
            first = rng.randrange(len(offsets) - length)
            text = prose[offsets[first][0] : offsets[first + length - 3][1]]
            if len(tokenizer.encode(text)) == length:
                break
        texts.append(Text(text, length))
    return texts
