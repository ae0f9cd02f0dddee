"""A small random checkpoint of any of transformers' causal LMs, and its comparison with Headway.

`python -m tests.architectures [TYPE ...]` sweeps all of them, or those named.
"""

import gc
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headway.checkpoints.decoder import generates
from headway.checkpoints.files import read_json
from headway.config import ModelConfig
from headway.errors import SetupError, one_line
from headway.scheduling.kv_cache import KVCacheManager
from tests.in_process import InProcessDecoder
from tests.small_configs import VOCABULARY, small_config

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOLERANCE = 0.02
MAX_PARAMETERS = 60e6
PROMPTS = [np.random.default_rng(n).integers(10, 250, n).tolist() for n in (45, 14, 30)]
NEW_TOKENS = 5


class Verdict(NamedTuple):
    outcome: str  # the path that serves it, "refused", "wrong" or "not built"
    detail: str


def save_random(folder, kind, seed=0, **settings):
    config = small_config(kind, **settings)
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    if not isinstance(config, model_class.config_class):
        inner = (c for c in vars(config).values() if isinstance(c, model_class.config_class))
        config = next(inner, config)
    with torch.device("meta"):
        assert (size := model_class(config).num_parameters()) < MAX_PARAMETERS, size
    torch.manual_seed(seed)
    model = model_class(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim > 1:  # large enough that attention and routing are far from uniform
            parameter.normal_(std=0.08)
        elif parameter.is_floating_point():  # biases start at zero and norms at one
            parameter += 0.2 * torch.randn_like(parameter)
    model.generation_config = transformers.GenerationConfig(eos_token_id=2)
    model.save_pretrained(folder)
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    assert len(pieces) <= VOCABULARY
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model_class


def reference_of(folder, model_class):
    """The logits of each position, from transformers' own loader and forward pass."""

    def logits(ids):
        if tuple(ids) not in known:
            known[tuple(ids)] = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
        return known[tuple(ids)]

    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = model_class.from_pretrained(folder, dtype=torch.float32, **plain).requires_grad_(False)
    known = {}
    return logits


def worst_difference(decoder, reference):
    """Over every row of logits that the worker's own loop samples from."""

    def recorded(ids, items, wanted):
        rows = yield from real(ids, items, wanted)
        sampling = [i for i in items if i.start + i.tokens == i.payload.length]
        for item, row in zip(sampling, rows, strict=True):
            seen.append((item.payload, item.payload.length, np.asarray(row).copy()))
        return rows

    def preempt(cache, entry, now, real=KVCacheManager._preempt):
        preempted.append(entry.job.done)
        return real(cache, entry, now)

    model, seen, preempted = decoder.runner.model, [], []
    real, spare = model.logits, len(PROMPTS) * model.state_blocks
    with (
        mock.patch.object(model, "logits", recorded),
        mock.patch.object(KVCacheManager, "_preempt", preempt),
    ):
        for prompts, budget, blocks in [
            (PROMPTS[:1], 512, 256),  # alone
            (PROMPTS, 512, 256),  # batched
            (PROMPTS, 13, 256),  # chunked
            (PROMPTS, 512, 8 + spare),  # preempted: the prompts fit, and then outgrow the cache
        ]:
            decoder.restart(budget, blocks)
            answers = decoder.generate(prompts, NEW_TOKENS)
            assert [len(answer) for answer in answers] == [NEW_TOKENS] * len(prompts), answers
    assert any(preempted)
    rows = [(row, reference(list(each.ids(0, each.length)))[at - 1]) for each, at, row in seen]
    ours, theirs = (np.maximum(side, -1e4) for side in zip(*rows, strict=True))  # of masked tokens
    return float(np.abs(ours - theirs).max())


def judge(folder, kind, seed=0, **settings):
    try:
        reference = reference_of(folder, save_random(folder, kind, seed, **settings))
        changed = reference([9] * 40 + PROMPTS[0][40:])[-1] - reference(PROMPTS[0])[-1]
    except Exception as error:
        return Verdict("not built", one_line(error))
    try:
        if not generates(read_json(folder / "config.json"), ModelConfig(source=str(folder))):
            return Verdict("refused", "it is not taken for a decoder")
        decoder = InProcessDecoder(folder)
    except SetupError as error:
        return Verdict("refused", str(error))
    difference, context = worst_difference(decoder, reference), np.nanmax(np.abs(changed))
    detail = f"logits within {difference:.1g}; the context moves them by {context:.1g}"
    if difference <= TOLERANCE:
        is_telling = context > 2 * TOLERANCE
        return Verdict(decoder.runner.path if is_telling else "not built", detail)
    # The cache is float16, which can tip a near-tie between experts. A fault shows with any seed.
    if seed < 2 and "expert" in (folder / "config.json").read_text():
        again = judge(folder, kind, seed + 1, **settings)
        return again._replace(detail=f"{again.detail} (after {difference:.1g} with seed {seed})")
    return Verdict("wrong", detail)


def main(kinds):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    gc.freeze()  # a path that fails is collected, which would walk all of transformers
    outcomes = Counter()
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome, detail = judge(Path(folder), kind)
            except Exception as error:
                outcome, detail = "wrong", one_line(error)
        outcomes[outcome] += 1
        print(f"{kind:28} {outcome:15} {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(outcomes)}")
    return 1 if outcomes["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or KINDS))
